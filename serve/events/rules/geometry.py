"""The geometry of zones and lines. Points and boxes are normalised to the frame's width and height."""

from collections.abc import Sequence

import numpy as np

Point = tuple[float, float]
FULL_FRAME = [(0.0, 0.0), (1.0, 0.0), (1.0, 1.0), (0.0, 1.0)]
# A box that is cut off by the frame's edge is still inside a zone that reaches that edge.
EDGE_MARGIN = 1e-3
# Opposite edges must both shift by this fraction of the box. Occlusion or a lighting change shifts only one.
MIN_SHIFT_FRACTION = 0.3
# An object that moves along the camera's axis only changes its size.
MIN_SCALE_RATIO = 1.3
MAX_ADJACENT_SIZES = 2


def get_foot_point(xyxy: np.ndarray) -> Point:
    """Return the midpoint of a box's lower edge."""
    x, y = np.clip([(xyxy[0] + xyxy[2]) / 2, xyxy[3]], EDGE_MARGIN, 1 - EDGE_MARGIN).tolist()
    return x, y


def is_inside(point: Point, polygon: Sequence[Point]) -> bool:
    """Return whether `point` lies in `polygon`, by the even-odd rule."""
    x, y = point
    edges = zip(polygon, [*polygon[1:], polygon[0]], strict=True)
    hits = sum((y1 > y) != (y2 > y) and x < x1 + (y - y1) * (x2 - x1) / (y2 - y1) for (x1, y1), (x2, y2) in edges)
    return hits % 2 == 1


def encloses_area(points: Sequence[Point]) -> bool:
    """Return whether `points` are not all collinear."""
    return len(points) >= 3 and int(np.linalg.matrix_rank(np.subtract(points, points[0]), 1e-6)) == 2


def compute_signed_distance(start: Point, end: Point, point: Point) -> float:
    """Return the distance of `point` from the line from `start` to `end`: positive on its right."""
    dx = end[0] - start[0]
    dy = end[1] - start[1]
    return (dx * (point[1] - start[1]) - dy * (point[0] - start[0])) / (float(np.hypot(dx, dy)) or 1)


def has_moved(before: np.ndarray, after: np.ndarray) -> bool:
    """Return whether two boxes of one object differ by more than jitter, in position or in both dimensions."""
    near_shift, far_shift = (after - before).reshape(2, 2)
    sizes = np.array([before[2:] - before[:2], after[2:] - after[:2]])
    shift = np.where(near_shift * far_shift > 0, np.minimum(abs(near_shift), abs(far_shift)), 0)
    has_scaled = (sizes.max(axis=0) > MIN_SCALE_RATIO * sizes.min(axis=0)).all()
    return bool((shift > MIN_SHIFT_FRACTION * sizes.max(axis=0)).any() or has_scaled)


def is_adjacent(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether the centres of two boxes are within `MAX_ADJACENT_SIZES` times the larger box on both axes."""
    corners = np.array([first, second]).reshape(2, 2, 2)
    distance = np.ptp(corners.mean(axis=1), axis=0)
    return bool((distance <= MAX_ADJACENT_SIZES * np.ptp(corners, axis=1).max(axis=0)).all())
