"""The tracker's inputs that need pixels. `search` extracts them on its workers and tracks in another process."""

from dataclasses import dataclass

import av
import numpy as np

from serve.detections import Detections
from serve.media.images import Pixels
from serve.media.resize import get_image_size
from serve.model.letterbox import Letterbox
from serve.stages.scene_change import SceneChangeDetector
from serve.stages.tracking.appearance import compute_appearances
from serve.stages.tracking.association import estimate_camera_motion

THUMBNAIL_SIDE = 320
# Camera motion is estimated only if the median luma difference between two frames reaches this.
MIN_CAMERA_MOTION_LEVELS = 1


@dataclass(frozen=True)
class FrameFeatures:
    """What the tracker uses of one frame's pixels."""

    size_wh: tuple[int, int]
    appearances: np.ndarray
    """One descriptor for each detection."""
    is_scene_change: bool
    camera_motion: np.ndarray | None
    """The 2×3 affine transform from the previous frame, in pixels. None if the camera has not moved."""


def create_thumbnail(image: av.VideoFrame) -> Pixels:
    """Downscale `image` to at most `THUMBNAIL_SIDE` pixels, as RGB."""
    size_wh = get_image_size(image)
    return Letterbox.fit(size_wh, min(THUMBNAIL_SIDE, max(size_wh))).scale_image(image)


class FeatureExtractor:
    """Extracts features from the frames of one video, in order. `thresholds` is indexed by class id."""

    def __init__(self, thresholds: np.ndarray) -> None:
        self._thresholds = thresholds
        self._scene_changes = SceneChangeDetector()
        self._previous: Pixels = np.zeros((0, 0, 3), np.uint8)

    def extract_features(self, thumbnail: Pixels, size_wh: tuple[int, int], detections: Detections) -> FrameFeatures:
        """Process the thumbnail of the next frame, whose full size is `size_wh`."""
        scale = max(size_wh) / max(get_image_size(thumbnail))
        is_scene_change = self._scene_changes(thumbnail, bool(detections.meets_thresholds(self._thresholds).any()))
        camera_motion = None
        if not self._scene_changes.is_blank:
            is_comparable = not is_scene_change and self._previous.shape == thumbnail.shape
            if is_comparable and self._scene_changes.change >= MIN_CAMERA_MOTION_LEVELS:
                camera_motion = estimate_camera_motion(self._previous, thumbnail) * (1, 1, scale)
            self._previous = thumbnail
        return FrameFeatures(
            size_wh, compute_appearances(thumbnail, detections.xyxy / scale), is_scene_change, camera_motion
        )
