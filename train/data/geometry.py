"""Converting annotated shapes to axis-aligned boxes in the displayed image, that is, after EXIF rotation."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

Xyxy = tuple[float, float, float, float]

# For each EXIF orientation that swaps width and height: whether to flip x and y before transposing.
TRANSPOSED_FLIPS = {5: (False, False), 6: (False, True), 7: (True, True), 8: (True, False)}
# In normalised coordinates: a box that extends further past the image border is out of bounds.
BORDER_TOLERANCE = 0.02
# xyxy values that were read as xywh are detected only from this number, and this ratio, of out-of-bounds boxes.
MIN_OUT_OF_BOUNDS_COUNT = 5
MIN_OUT_OF_BOUNDS_RATIO = 0.2
# Editors round or truncate to whole pixels, and then to a few decimals of the image size.
MAX_ROUNDING_PIXELS = 2


class NotABoxError(ValueError):
    """A well-formed shape that has no area, such as a point or a line."""


def enclose_points(points: Iterable[Sequence[float]]) -> Xyxy:
    """Return the bounding box of the (x, y) `points`."""
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def enclose_rotated_box(xyxy: Sequence[float], degrees: float, pivot: Sequence[float] | None = None) -> Xyxy:
    """Return the bounding box of `xyxy` rotated clockwise about `pivot`, by default its centre."""
    left, top, right, bottom = xyxy
    if not degrees:
        return left, top, right, bottom
    x0, y0 = pivot or ((left + right) / 2, (top + bottom) / 2)
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    offsets = [(x - x0, y - y0) for x in (left, right) for y in (top, bottom)]
    return enclose_points((x0 + x * cos - y * sin, y0 + x * sin + y * cos) for x, y in offsets)


def enclose_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Xyxy:
    """Return the bounding box of an ellipse that is rotated about its centre (`x`, `y`)."""
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    half_width = math.hypot(radius_x * cos, radius_y * sin)
    half_height = math.hypot(radius_x * sin, radius_y * cos)
    return x - half_width, y - half_height, x + half_width, y + half_height


def match_rounded_boxes(first_xyxy: np.ndarray, second_xyxy: np.ndarray) -> np.ndarray:
    """Return a boolean matrix of the pairs of boxes whose edges all lie within `MAX_ROUNDING_PIXELS`."""
    return np.abs(first_xyxy[:, None] - second_xyxy[None]).max(axis=2) <= MAX_ROUNDING_PIXELS


def fit_to_image(
    xyxy: np.ndarray,
    declared_wh: tuple[float, float],
    size_wh: tuple[int, int],
    orientation: int,
    is_exif_applied: bool,
) -> tuple[np.ndarray, str | None]:
    """Map boxes to an image whose displayed size `size_wh` differs from the `declared_wh` in its label file.

    `is_exif_applied` means that the boxes of other images show that the labelling tool applied EXIF rotation.
    Returns the boxes, and a warning unless the EXIF `orientation` is the only possible explanation.
    """
    sizes = "declares {:g}×{:g} but the image is {}×{}".format(*declared_wh, *size_wh)
    if orientation not in TRANSPOSED_FLIPS or declared_wh != size_wh[::-1]:
        scale_xy = np.array(size_wh) / declared_wh
        if math.isclose(*scale_xy, rel_tol=0.01) and is_within_size(xyxy, declared_wh):
            return xyxy * np.tile(scale_xy, 2), f"{sizes}; boxes scaled to match"
        return xyxy, f"{sizes}; boxes used unscaled"
    # The label file has the size before rotation: either the tool ignored EXIF, or only its exporter did.
    fits_displayed = len(xyxy) > 0 and is_within_size(xyxy, size_wh)
    if fits_displayed and (is_exif_applied or not is_within_size(xyxy, declared_wh)):
        return xyxy, f"{sizes} after EXIF rotation, and some boxes fit only the rotated image; boxes used unrotated"
    corners = xyxy.reshape(-1, 2, 2)
    corners = np.where(TRANSPOSED_FLIPS[orientation], np.array(declared_wh) - corners, corners)
    warning = (
        f"{sizes} after EXIF rotation, and the boxes fit either orientation; boxes rotated with the image. "
        "If the labelling tool showed the image upright, swap width and height in this file"
    )
    return corners[..., ::-1].reshape(-1, 4), warning if fits_displayed else None


def is_within_size(xyxy: np.ndarray, size_wh: Sequence[float]) -> bool:
    """Return True if no box extends more than 5% past the right or bottom edge of an image of `size_wh`."""
    return bool((xyxy <= np.tile(size_wh, 2) * 1.05).all())


def is_misread_xyxy(xyxy: np.ndarray, is_centred: bool) -> bool:
    """Return True if the values that were parsed as xywh to give the normalised boxes `xyxy` were already xyxy.

    `is_centred` means that x and y were parsed as the centre of the box, not its top left corner.
    """
    sizes = xyxy[:, 2:] - xyxy[:, :2]
    positions = xyxy[:, :2] + sizes / 2 if is_centred else xyxy[:, :2]
    out_of_bounds_count = int(((xyxy < -BORDER_TOLERANCE) | (xyxy > 1 + BORDER_TOLERANCE)).any(axis=1).sum())
    is_valid_xyxy = bool((sizes > positions).all() and (sizes <= 1 + BORDER_TOLERANCE).all())
    return is_valid_xyxy and out_of_bounds_count >= max(MIN_OUT_OF_BOUNDS_COUNT, MIN_OUT_OF_BOUNDS_RATIO * len(xyxy))
