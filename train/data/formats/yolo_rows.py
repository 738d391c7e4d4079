"""Parsing the rows of a YOLO label file."""

from collections.abc import Sequence

from serve.base.counts import format_count
from train.data.builder import Box
from train.data.classes import MAX_CLASSES
from train.data.geometry import BORDER_TOLERANCE, Xyxy, enclose_points
from train.data.parsing import parse_number


def parse_row(row: str, names: Sequence[str] | None, has_keypoints: bool = False) -> Box:
    """Parse `class x y w h [score]`, a pose row or a polygon into a normalised box.

    Without `names`, a class is named by its id. Raises ValueError if the row is malformed or ambiguous.
    """
    fields = row.replace(";", " ").split()
    # Commas are decimal marks, unless the row has decimal points or nothing else separates its values.
    if "." in row or len(fields) == 1 or (fields[:1] and fields[0].endswith(",")):
        fields = [field for value in fields for field in value.split(",") if field]
    if len(fields) < 5:
        raise ValueError(f"expected a class and a box or a polygon, but found {format_count(len(fields), 'value')}")
    class_id, *values = (parse_number(field.strip('"')) for field in fields)

    class_count = MAX_CLASSES if names is None else len(names)
    if not class_id.is_integer() or not 0 <= class_id < class_count:
        raise ValueError(f"class {fields[0]} is not an integer from 0 to {class_count - 1}")
    xyxy = _xywh_to_xyxy(values) if has_keypoints or len(values) == 4 else _parse_long_row(values)
    if max(xyxy) > 2:
        raise ValueError("coordinates must be normalised to the range 0 to 1, not pixels")
    return Box(str(int(class_id)) if names is None else names[int(class_id)], xyxy)


def _parse_long_row(values: list[float]) -> Xyxy:
    """Parse more than four `values`: a box with a score, a box with keypoints, or a polygon."""
    box = _xywh_to_xyxy(values)
    extra = values[4:]
    if len(extra) == 1:
        if not _is_inside(box) and _is_inside(_xywh_to_xyxy(values[1:])):
            raise ValueError("the box fits the image only if a score or track id comes before it. Remove that column")
        return box
    # A keypoint is x, y and a visibility of 0, 1 or 2.
    if len(extra) % 3 == 0 and set(extra[2::3]) <= {0, 1, 2}:
        if len(values) % 2 or 2 in extra[2::3]:
            return box
        if _is_inside(box):
            raise ValueError("the row could be a polygon or a pose. For poses, set kpt_shape in data.yaml")
    if len(values) % 2:
        raise ValueError(f"expected a class and a box or a polygon, but found {len(values) + 1} values")
    if len(extra) == 2 and extra[1].is_integer() and extra[1] >= 1 and _is_inside(box):
        raise ValueError("the row could be a triangle, or a box with a score and a track id. Keep only the box")
    return enclose_points(zip(values[::2], values[1::2], strict=True))


def _xywh_to_xyxy(values: list[float]) -> Xyxy:
    x, y, width, height = values[:4]
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _is_inside(xyxy: Xyxy) -> bool:
    return min(xyxy) >= -BORDER_TOLERANCE and max(xyxy) <= 1 + BORDER_TOLERANCE
