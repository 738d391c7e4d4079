"""Per-camera configuration of the event engine and the model's stages."""
