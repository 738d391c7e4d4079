"""Searching images. There is no tracking, so each detection is an event."""

from pathlib import Path

from serve.apps.search.results import PartialResult, StoredEvent
from serve.events.snapshots import encode_crop
from serve.inference.detector import Detector
from serve.media.images import read_image
from serve.media.resize import get_image_size


def search_image(path: Path, detector: Detector) -> PartialResult:
    """Return an event for each detection in the image at `path`."""
    detections, rgb = detector.detect_file(path, detector.runtime.streams)
    if not len(detections):
        return PartialResult()
    rgb = read_image(path) if rgb is None else rgb
    boxes = detections.xyxy / (get_image_size(rgb) * 2)
    events = [
        StoredEvent(path=[(0, box.tolist())], votes={label: score}, best_score=score, snapshot=encode_crop(rgb, box))
        for box, score, label in zip(boxes, detections.scores.tolist(), detections.labels, strict=True)
    ]
    return PartialResult(visits=events)
