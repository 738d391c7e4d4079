"""`detect`: run a model over images, videos and streams."""
