"""The stage that brightens dark frames for display."""

from dataclasses import replace

from serve.media.brightening import brighten_frame
from serve.stages.base import FrameResults, Stage, StageContext


class Brighten(Stage):
    """Brightens frames after inference, so the detections are unchanged."""

    def after(self, results: FrameResults, context: StageContext) -> FrameResults:
        for frame, detections in results:
            yield replace(frame, picture=brighten_frame(frame.picture)), detections
