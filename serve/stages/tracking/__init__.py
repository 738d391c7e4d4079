"""The tracking stage. It adds track ids, and never removes a detection that reaches its threshold."""

from serve.media.resize import get_image_size
from serve.media.video.frame import Frame
from serve.stages.base import FrameResults, Stage, StageContext
from serve.stages.tracking.features import FeatureExtractor, create_thumbnail
from serve.stages.tracking.reporting import Reporter
from serve.stages.tracking.tracker import Tracker

# A file's output is delayed by this many frames, so that a track has its id from its first frame and gaps are filled.
LOOK_AHEAD_FRAMES = 16


class Tracking(Stage):
    """Gives each object an id that it keeps from frame to frame."""

    threshold_ratio = 0.5
    """Detections down to this fraction of the threshold can extend a track, but not start one."""

    def after(self, results: FrameResults, context: StageContext) -> FrameResults:
        extractor = FeatureExtractor(context.thresholds)
        tracker = Tracker(context.thresholds)
        reporter = Reporter[Frame](context.names, context.is_live)
        try:
            for frame, detections in results:
                features = None
                if not frame.skipped:
                    thumbnail = create_thumbnail(frame.picture)
                    features = extractor.extract_features(thumbnail, get_image_size(frame.picture), detections)
                reporter.enqueue(frame, tracker.update(float(frame.time), detections, features))
                yield from reporter.flush(0 if context.is_live else LOOK_AHEAD_FRAMES)
        except (Exception, KeyboardInterrupt):
            yield from reporter.flush()  # Frames read before a failure or Ctrl-C are still results.
            raise
        yield from reporter.flush()
