"""Inference on parts of a frame: tiles for small objects, and windows around motion."""
