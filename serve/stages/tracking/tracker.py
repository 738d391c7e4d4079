"""Assigning a video's detections to tracks, which end at each scene change or gap."""

from dataclasses import dataclass
from itertools import count

import numpy as np

from serve.detections import Detections, pairwise_iou
from serve.stages.clock import Clock
from serve.stages.tracking.association import Associator
from serve.stages.tracking.features import FrameFeatures
from serve.stages.tracking.identities import IdAssigner
from serve.stages.tracking.track import Track, TrackObservation

# Above this IoU with a higher-scoring box, a box is a duplicate. A rider and their motorcycle overlap less.
DUPLICATE_IOU = 0.7
DUPLICATE_IOU_ACROSS_CLASSES = 0.85


@dataclass(frozen=True)
class TrackedFrame:
    """A frame's detections, low-score ones included, with their tracks."""

    detections: Detections
    is_confident: np.ndarray
    """Which detections reach their class's threshold."""
    tracks: dict[int, Track]
    """By row of `detections`."""
    time: float
    """Seconds on the tracker's clock."""
    starts_scene: bool = False


class Tracker:
    """Assigns the detections of one video to tracks. `thresholds` is indexed by class id."""

    def __init__(self, thresholds: np.ndarray) -> None:
        self._thresholds = thresholds
        self._clock = Clock()
        self._new_ids = count(1)
        self._tracks_by_box: dict[bytes, Track] = {}
        self._start_scene((0, 0))

    def update(self, time: float, detections: Detections, features: FrameFeatures | None) -> TrackedFrame:
        """Track the frame at `time` seconds. `features` is None if `detections` are copied from an earlier frame."""
        self._clock.advance(time)
        now = self._clock.now
        is_confident = detections.meets_thresholds(self._thresholds)
        keys = [row.tobytes() for row in np.column_stack([detections.xyxy, detections.class_ids])]
        if features is None:
            tracks = {row: self._tracks_by_box[key] for row, key in enumerate(keys) if key in self._tracks_by_box}
            return TrackedFrame(detections, is_confident, tracks, now)

        starts_scene = features.is_scene_change or self._clock.follows_gap or features.size_wh != self._size_wh
        if starts_scene:
            self._start_scene(features.size_wh)
        elif features.camera_motion is not None:
            self._associator.apply_camera_motion(features.camera_motion)
        tracks = self._associator.assign_tracks(self._create_observations(detections, features.appearances), now)
        for earlier in self._id_assigner.confirm_tracks(
            self._associator.open_tracks.values(), now, self._clock.frame_interval
        ):
            self._associator.close_track(earlier)
        self._tracks_by_box = {keys[row]: track for row, track in tracks.items()}
        return TrackedFrame(detections, is_confident, tracks, now, starts_scene)

    def _start_scene(self, size_wh: tuple[int, int]) -> None:
        self._size_wh = size_wh
        self._associator = Associator()
        self._id_assigner = IdAssigner(self._new_ids, size_wh)

    def _create_observations(self, detections: Detections, appearances: np.ndarray) -> dict[int, TrackObservation]:
        """Return an observation for each row of `detections` that is not a duplicate."""
        thresholds = self._thresholds[detections.class_ids]
        margins = (detections.scores - thresholds) / np.maximum(1 - thresholds, 1e-6)
        rows = np.argsort(-margins, kind="stable")
        boxes = detections.xyxy.astype(np.float32)
        class_ids = detections.class_ids
        max_iou = np.where(class_ids[rows, None] == class_ids[rows], DUPLICATE_IOU, DUPLICATE_IOU_ACROSS_CLASSES)
        is_duplicate = np.triu(pairwise_iou(boxes[rows], boxes[rows]) > max_iou, 1).any(axis=0)
        reused = np.zeros(len(detections), bool) if detections.reused is None else detections.reused
        now = self._clock.now
        return {
            row: TrackObservation(
                now, boxes[row], int(class_ids[row]), float(margins[row]), appearances[row], reused[row]
            )
            for row in rows[~is_duplicate].tolist()
        }
