"""Sparse sampling of a segment: keyframes first, and a few frames a second where the image changes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise

import av
import numpy as np

from serve.apps.search.clock_overlay import ClockOverlay
from serve.apps.search.decoding import PacketDecoder
from serve.apps.search.recording import Group, Packet
from serve.apps.search.samples import (
    Sample,
    SampleDetector,
    detect_changes,
    has_moving_object,
    has_preview_changed,
    has_unmatched_object,
    is_easy_to_track,
)
from serve.apps.search.segments import Segment
from serve.detections import Detections
from serve.media.background import compute_luma
from serve.media.video.display import normalize_frame

# Keyframes alone are enough while they are at most this far apart. The extra 0.1 s allows for 29.97 fps.
STATIC_STEP_SECONDS = 2.1
CHANGING_STEP_SECONDS = 1.1
# Decoded video is sampled once a second, and at this rate while an object moves.
MOVING_SAMPLES_PER_SECOND = 4
# An object that is easy to track needs only enough of those samples to keep within this interval.
MAX_EASY_INTERVAL_SECONDS = 0.65
# Errors accumulate from one preview to the next, so decoding restarts at the keyframe after this many.
PREVIEWS_PER_KEYFRAME = 3
PREVIEW_GRID_SIDE = 240


class SparseSampler:
    """Selects frames of `segment`, and runs `detector` on those that have changed."""

    def __init__(self, segment: Segment, decoder: PacketDecoder, detector: SampleDetector) -> None:
        self._groups = segment.groups
        self._get_time = segment.video.get_time
        self._decoder = decoder
        self._detector = detector
        self._clock_overlay = ClockOverlay()
        self._reusable: Detections | None = None

    def __iter__(self) -> Iterator[Sample]:
        for sample in self._generate_samples():
            self._clock_overlay.update(sample)
            yield sample

    def _generate_samples(self) -> Iterator[Sample]:
        groups = self._groups
        index = 0
        step_seconds = STATIC_STEP_SECONDS
        before = self._sample_keyframe(groups[0], None)
        if before:
            yield before
        while index < len(groups):
            max_time = self._get_time(groups[index][0]) + step_seconds
            next_index = index + 1
            while next_index + 1 < len(groups) and self._get_time(groups[next_index + 1][0]) <= max_time:
                next_index += 1
            after = None
            while next_index < len(groups) and not (after := self._sample_keyframe(groups[next_index], before)):
                next_index += 1  # Decoding cannot start at this keyframe, so it continues through it.
            next_keyframe = groups[next_index][0] if after else None
            yield from self._sample_between(before, groups[index:next_index], after, next_keyframe)
            if after:
                yield after
            is_static = before and after and not self._has_changed(before.grid, after.grid)
            step_seconds = STATIC_STEP_SECONDS if is_static else CHANGING_STEP_SECONDS
            before = after
            index = next_index

    def _sample_between(
        self, before: Sample | None, groups: Sequence[Group], after: Sample | None, next_keyframe: Packet | None
    ) -> Iterator[Sample]:
        """Yield the samples between two keyframes. `before` is None if the first is unusable, `after` at the end."""
        end = after.time if after else max(map(self._get_time, groups[-1]))
        duration = end - self._get_time(groups[0][0])
        if before is None or (after is None and len(before.detections)):  # No later keyframe shows when objects leave.
            active_until = end
        elif after and duration <= STATIC_STEP_SECONDS:
            has_changed = duration > CHANGING_STEP_SECONDS and self._has_changed(before.grid, after.grid)
            active_until = end if has_changed else -math.inf
        else:
            # An object in the first keyframe would show as a change in every preview, long after it has left.
            has_fewer_objects = after is not None and len(after.detections) < len(before.detections)
            active_until = self._find_last_change(groups, next_keyframe if has_fewer_objects else None)

        frames = self._decoder.decode_at_rate(groups, MOVING_SAMPLES_PER_SECOND)
        frames = (frame for frame in frames if before is None or self._get_time(frame) > before.time)
        seconds = (list(second) for _, second in groupby(frames, key=lambda frame: self._get_time(frame) // 1))
        latest = before
        is_active = False
        # An object that leaves restores the keyframe's pixels, which a preview need not show as a change.
        final = after or before
        while not latest or is_active or latest.time < active_until or (final and self._has_activity(latest, final)):
            if not (second := next(seconds, None)):
                break
            last = self._sample_frame(second[-1], latest)
            is_active = not latest or self._has_activity(latest, last)
            max_interval = 0.0 if is_active else math.inf
            if latest and is_active and is_easy_to_track(latest, last):
                max_interval = MAX_EASY_INTERVAL_SECONDS
            elif latest and before and final and self._has_changed(latest.grid, last.grid):
                # Next to an event, a change without a detection is probably a dropout.
                max_interval = 0 if self._has_activity(before, final) else max_interval
            for frame, next_frame in pairwise(second):
                if not latest or self._get_time(next_frame) - latest.time > max_interval:
                    latest = self._sample_frame(frame, latest)
                    yield latest
            latest = last
            yield latest
        if latest and not after and latest.time < end:
            yield replace(latest, time=end, is_reused=True)

    def _find_last_change(self, groups: Sequence[Group], reference: Packet | None) -> float:
        """Return the end of the last second whose largest packet shows a change when decoded onto a keyframe."""
        if len(groups) > 1:
            return math.inf
        keyframe, *others = groups[0]
        seconds = groupby(sorted(others, key=self._get_time), lambda packet: self._get_time(packet) // 1)
        largest = [max(second, key=lambda packet: len(packet.content)) for _, second in seconds]
        for stop in range(len(largest), 0, -PREVIEWS_PER_KEYFRAME):
            packets = largest[max(stop - PREVIEWS_PER_KEYFRAME, 0) : stop]
            previews = self._decoder.decode_previews(reference or keyframe, packets)
            grids = [frame and compute_luma(normalize_frame(frame), PREVIEW_GRID_SIDE) for frame in previews]
            for packet, (before, after) in reversed(list(zip(packets, pairwise(grids), strict=True))):
                if before is None or after is None or has_preview_changed(before, after, self._clock_overlay.mask):
                    return self._get_time(packet) // 1 + 1
        return -math.inf

    def _sample_keyframe(self, group: Group, previous: Sample | None) -> Sample | None:
        frame = self._decoder.decode_keyframe(group)
        return self._sample_frame(frame, previous) if frame and self._get_time(frame) >= 0 else None

    def _sample_frame(self, frame: av.VideoFrame, previous: Sample | None) -> Sample:
        image = self._decoder.convert_for_display(frame)
        is_unchanged = previous is not None and not self._has_changed(previous.grid, compute_luma(image))
        if previous and is_unchanged and previous.detections is self._reusable:
            return replace(previous, time=self._get_time(frame), is_reused=True)
        sample = self._detector.create_sample(self._get_time(frame), image)
        # Two runs must agree, or one dropout or false positive would last for as long as the image is unchanged.
        if previous and is_unchanged and len(sample.detections) == len(previous.detections):
            self._reusable = sample.detections
        return sample

    def _has_changed(self, before: np.ndarray, after: np.ndarray) -> bool:
        if self._clock_overlay.mask is not None:
            after = np.where(self._clock_overlay.mask, before, after)
        return bool(detect_changes(before, after).any())

    def _has_activity(self, before: Sample, after: Sample) -> bool:
        return has_moving_object(before, after) or has_unmatched_object(before, after, self._detector.thresholds)
