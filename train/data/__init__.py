"""Dataset readers, validation and train/validation splitting."""
