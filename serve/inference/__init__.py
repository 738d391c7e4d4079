"""The Detector, and the loops that run it on images, videos and streams."""
