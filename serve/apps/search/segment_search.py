"""Detecting in one segment: sparse samples, then every frame wherever the tracker needs it."""

import heapq
import io
import math
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import pairwise, starmap

import numpy as np
from PIL import Image

from serve.apps.search.decoding import PacketDecoder
from serve.apps.search.results import DetectedFrame, PartialResult
from serve.apps.search.sampler import SparseSampler
from serve.apps.search.samples import Sample, SampleDetector, is_ambiguous
from serve.apps.search.segments import Segment
from serve.inference.detector import Detector
from serve.stages.clock import MAX_STEP_SECONDS, Clock
from serve.stages.tracking.features import FeatureExtractor

# The full frame rate starts this long before an ambiguous interval, so that the tracks' velocities settle, and ends
# as long after it.
DENSE_MARGIN_SECONDS = 2
# The event engine compares pixels less often than this.
MIN_LUMA_INTERVAL_SECONDS = 0.09
LUMA_JPEG_QUALITY = 95


def search_segment(segment: Segment, detector: Detector, stopped: threading.Event) -> PartialResult:
    """Run `detector` on the frames of `segment` that can affect an event. The result depends on nothing else."""
    decoder = PacketDecoder(segment.video, stopped)
    sample_detector = SampleDetector(detector)
    sparse = list(SparseSampler(segment, decoder, sample_detector))
    times = sorted(segment.video.get_time(packet) for group in segment.groups for packet in group)
    dense_times = _select_dense_times(sparse, times, detector.thresholds)
    sparse = [sample for sample in sparse if not (sample.is_reused and sample.time in dense_times)]
    missing_times = set(filter(segment.contains_time, dense_times)) - {sample.time for sample in sparse}
    dense = starmap(sample_detector.create_sample, decoder.decode_at_times(segment.groups, missing_times))
    samples = heapq.merge(sparse, dense, key=lambda sample: sample.time)
    result = _serialize_samples(samples, segment, times, detector)
    if decoder.damage_time is not None:
        result.damage = f"is damaged near {decoder.damage_time:.2f} s"
    return result


def _select_dense_times(samples: Sequence[Sample], times: Sequence[float], thresholds: np.ndarray) -> set[float]:
    """Return those of the frames' sorted `times` that lie around an ambiguous interval or next to a gap."""
    selected: set[float] = set()
    for before, after in pairwise(samples):
        if is_ambiguous(before, after, thresholds):
            start = bisect_left(times, before.time - DENSE_MARGIN_SECONDS)
            stop = bisect_right(times, after.time + DENSE_MARGIN_SECONDS)
            selected.update(times[start:stop])
    clock = Clock()
    for index, time in enumerate(times):
        clock.advance(time)
        if clock.follows_gap:
            selected.update(times[index - 1 : index + 1])
    return selected


def _serialize_samples(
    samples: Iterable[Sample], segment: Segment, times: Sequence[float], detector: Detector
) -> PartialResult:
    """Return those of `samples` that belong to `segment`. An earlier one is only a reference for the features."""
    result = PartialResult(thresholds=list(zip(detector.names, detector.thresholds.tolist(), strict=True)))
    crop_indices: dict[bytes, int] = {}
    extractor = FeatureExtractor(detector.thresholds)
    frame_intervals = {time: time - earlier for earlier, time in pairwise(times)}
    previous_time = max(segment.start, 0)
    luma = None
    luma_time = -math.inf
    for sample in samples:
        detections = sample.detections
        features = extractor.extract_features(sample.thumbnail, sample.size_wh, detections)
        if not segment.contains_time(sample.time):
            continue
        jpeg = io.BytesIO()
        if sample.luma is not luma and sample.time - luma_time >= MIN_LUMA_INTERVAL_SECONDS:
            luma = sample.luma
            luma_time = sample.time
            Image.fromarray(luma).save(jpeg, "JPEG", quality=LUMA_JPEG_QUALITY)
        # Nothing changed in the frames that were skipped, so the tracker must not take them for a gap.
        max_interval = max(MAX_STEP_SECONDS, frame_intervals.get(sample.time, 0))
        rows = np.column_stack([detections.xyxy, detections.scores, detections.class_ids, features.appearances])
        frame = DetectedFrame(
            time=sample.time,
            tracker_interval=min(sample.time - previous_time, max_interval),
            rows=rows.tolist(),
            is_scene_change=features.is_scene_change,
            camera_motion=None if features.camera_motion is None else features.camera_motion.tolist(),
            luma=jpeg.getvalue() or None,
            crop_indices={row: crop_indices.setdefault(crop, len(crop_indices)) for row, crop in sample.crops.items()},
        )
        result.frames.append(frame)
        result.size_wh = sample.size_wh
        previous_time = sample.time
    result.crops = list(crop_indices)
    return result
