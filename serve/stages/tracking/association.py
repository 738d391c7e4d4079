"""Matching each frame's detections to tracks, with BoT-SORT from the `trackers` library."""

import logging
from collections import deque
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from serve.base.errors import LowsightError, format_install_hint
from serve.media.images import Pixels
from serve.media.resize import get_image_size
from serve.stages.tracking.similarity import (
    compute_position_errors,
    compute_similarity,
    find_displaced_track,
    is_part_of,
)
from serve.stages.tracking.track import Track, TrackObservation

try:
    import supervision
    from trackers import BoTSORTTracker
    from trackers.utils.cmc import CMC, CMCConfig
    from trackers.utils.iou import BIoU
except ModuleNotFoundError as error:
    raise LowsightError(f"Tracking needs {error.name}. {format_install_hint('track')}") from error

# It logs a warning for every frame that has too few keypoints.
logging.getLogger("trackers.cmc").setLevel(logging.ERROR)

CAMERA_MOTION = CMCConfig(downscale=1, sof_max_corners=100, sof_min_distance=10)
HIGH_PASS_RADIUS = 3
LOST_SECONDS = 2.0
# The frame rate that scales the Kalman filter's process noise. A lower one expects steadier motion.
FILTER_RATE = 15
# Buffered IoU: boxes grow by this fraction on each side, since those of a fast object do not overlap.
BOX_BUFFER = 0.75
MIN_SIMILARITY = 0.02
MIN_WEAK_SIMILARITY = 0.2
# BoT-SORT has one threshold for all classes, so scores are mapped to this scale.
WEAK_SCORE = 0.3
CONFIDENT_SCORE = 0.6


def estimate_camera_motion(before: Pixels, after: Pixels) -> np.ndarray:
    """Return the 2×3 affine transform from `before` to `after`, by sparse optical flow."""
    estimator = CMC(CAMERA_MOTION)
    estimator.estimate(before)
    transform = estimator.estimate(after)
    # Optical flow also follows a moving light, so the transform must align the edges better than the identity does.
    before_edges = _compute_edges(before)
    after_edges = _compute_edges(after)
    aligned = Image.fromarray(after_edges).transform(get_image_size(after), Image.Transform.AFFINE, transform.ravel())
    return transform if np.sum((np.asarray(aligned) - after_edges) * before_edges) > 0 else np.eye(2, 3)


def _compute_edges(rgb: Pixels) -> np.ndarray:
    luma = Image.fromarray(rgb).convert("L")
    return np.asarray(luma, np.float32) - np.asarray(luma.filter(ImageFilter.BoxBlur(HIGH_PASS_RADIUS)))


class Associator(BoTSORTTracker):
    """BoT-SORT for one scene, with a similarity that weighs class and appearance as well as overlap."""

    tracker_id = search_space = None  # Stay out of the library's list of trackers.

    def __init__(self) -> None:
        super().__init__(
            lost_track_buffer=round(30 * LOST_SECONDS),  # The library counts it in thirtieths of a second.
            frame_rate=FILTER_RATE,
            track_activation_threshold=CONFIDENT_SCORE,
            high_conf_det_threshold=CONFIDENT_SCORE,
            minimum_consecutive_frames=1,
            minimum_iou_threshold_first_assoc=MIN_SIMILARITY,
            minimum_iou_threshold_second_assoc=MIN_WEAK_SIMILARITY,
            enable_cmc=False,  # It would run on every frame, at full size. See `estimate_camera_motion`.
            iou=BIoU(BOX_BUFFER),
        )
        self.open_tracks: dict[int, Track] = {}
        """The tracks that can still be extended, by the library's own ids."""
        self._observations: dict[bytes, TrackObservation] = {}
        self._expected: dict[Track, np.ndarray] = {}
        self._previous_times = deque([-1.0], maxlen=2)

    def assign_tracks(self, observations: dict[int, TrackObservation], time: float) -> dict[int, Track]:
        """Extend or start a track with each of `observations` that can, and return the tracks under the same keys."""
        self._observations = {observation.xyxy.tobytes(): observation for observation in observations.values()}
        boxes = np.array([observation.xyxy for observation in observations.values()], np.float32).reshape(-1, 4)
        margins = np.array([observation.margin for observation in observations.values()])
        scores = np.where(margins < 0, WEAK_SCORE, CONFIDENT_SCORE + (1 - CONFIDENT_SCORE) * margins)
        self._expected = {}
        self.frame_id = 0  # In frame 0, BoT-SORT gives new tracks their ids at once.
        for tracklet in self.tracks:
            if self.open_tracks[tracklet.tracker_id].id:
                tracklet.time_since_update = 0  # Or one missed frame would exclude it from low-score matching.
        detections = supervision.Detections(boxes, confidence=scores, data={"key": np.array(list(observations))})
        result = self.update(detections, timestamp=time)
        ids = dict(zip(map(int, result.data.get("key", ())), result.tracker_id.tolist(), strict=True))
        assigned = {
            key: self.open_tracks[tracker_id] for key, tracker_id in ids.items() if tracker_id in self.open_tracks
        }
        for key, track in assigned.items():
            track.add(
                observations[key],
                compute_position_errors(self._expected[track][None], observations[key].xyxy[None])[0, 0],
            )
        for key, tracker_id in ids.items():
            if tracker_id >= 0 and key not in assigned and not is_part_of(observations[key], assigned.values()):
                if displaced := find_displaced_track(observations[key], self._list_unmatched_tracks(time)):
                    displaced.add(observations[key], displaced.mean_position_error)
                    self.close_track(displaced)
                assigned[key] = self.open_tracks[tracker_id] = displaced or Track(observations[key])
        self.tracks: list[Any] = [tracklet for tracklet in self.tracks if tracklet.tracker_id in self.open_tracks]
        self.open_tracks = {tracklet.tracker_id: self.open_tracks[tracklet.tracker_id] for tracklet in self.tracks}
        self._previous_times.append(time)
        return assigned

    def apply_camera_motion(self, transform: np.ndarray) -> None:
        """Move the tracks by the 2×3 affine `transform`."""
        if self.tracks:
            CMC.apply_batch(transform, self.tracks)

    def close_track(self, track: Track) -> None:
        """Exclude `track` from further matching."""
        self.tracks = [other for other in self.tracks if self.open_tracks.get(other.tracker_id) is not track]

    def _list_unmatched_tracks(self, time: float) -> list[Track]:
        """Return the tracks last seen in the previous frame. An unconfirmed one may have missed that frame too."""
        tracks = self.open_tracks.values()
        return [track for track in tracks if self._previous_times[-1 if track.id else 0] <= track.last.time < time]

    def _get_iou_matrix(self, tracklets: list[Any], boxes: np.ndarray, predicted: dict[int, np.ndarray]) -> np.ndarray:
        if not (len(tracklets) and len(boxes)):
            return np.zeros((len(tracklets), len(boxes)))
        tracks = [self.open_tracks[tracklet.tracker_id] for tracklet in tracklets]
        observations = [self._observations[box.tobytes()] for box in boxes]
        # Only the position is predicted. A box that was shrinking behind something would shrink to nothing.
        last = np.array([track.last.xyxy for track in tracks])
        shift = np.array([predicted[id(tracklet)] for tracklet in tracklets]) - last
        expected = last + np.tile((shift[:, :2] + shift[:, 2:]) / 2, 2)
        self._expected.update(zip(tracks, expected, strict=True))
        return compute_similarity(tracks, expected, observations, self.iou.compute(expected, boxes))
