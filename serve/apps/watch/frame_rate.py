"""A camera's `fps` setting."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from serve.media.video.frame import Frame
from serve.media.video.rate_limit import RateLimiter
from serve.stages.base import Stage, StageContext


class FrameRateLimiter(Stage):
    """Limits the frame rate to `setting` per second. Only frames missing from that rate count as dropped."""

    def before(self, frames: Iterable[Frame], context: StageContext) -> Iterator[Frame]:
        limit = RateLimiter(self.setting)
        last_time = 0.0
        for frame in frames:
            time = float(frame.time)
            if limit.accept_frame(time):
                missed_count = max(round((time - last_time) * self.setting) - 1, 0)
                last_time = time
                yield replace(frame, dropped=min(frame.dropped, missed_count))
