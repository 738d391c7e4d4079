"""Preprocessing, runtimes and video. Never imports torch."""

from serve.base.errors import LowsightError
from serve.detections import Detections
from serve.inference.detector import Detector

__all__ = ["Detections", "Detector", "LowsightError"]
