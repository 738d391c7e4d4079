"""The rules that start, end and suppress events. Thresholds are in seconds and object sizes."""
