"""Export code that depends on YOLOv10's layout or on ultralytics' internals. Review it when either changes."""
