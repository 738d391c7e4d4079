"""The bounding box of a COCO `segmentation`: polygons, or a run-length encoded (RLE) mask."""

from itertools import accumulate

from train.data.geometry import Xyxy, enclose_points
from train.data.parsing import parse_number, parse_size


def get_segmentation_box(segmentation: object, image_wh: tuple[float, float] | None) -> Xyxy:
    """Return the box around `segmentation`, in pixels. Raises ValueError if it is malformed or empty."""
    if isinstance(segmentation, dict):
        return _get_rle_box(segmentation.get("counts"), segmentation.get("size"), image_wh)
    if not isinstance(segmentation, list):
        raise ValueError("segmentation must be a list of polygons, or an RLE mask")
    polygons = segmentation if all(isinstance(polygon, list) for polygon in segmentation) else [segmentation]
    if not all(len(polygon) >= 6 and len(polygon) % 2 == 0 for polygon in polygons):
        raise ValueError("each polygon in segmentation must be a flat list of at least 3 pairs of x and y")
    values = [parse_number(value) for polygon in polygons for value in polygon]
    return enclose_points(zip(values[::2], values[1::2], strict=True))


def _get_rle_box(counts: object, size_hw: object, image_wh: tuple[float, float] | None) -> Xyxy:
    """Return the box around an RLE mask. Its runs alternate between 0 and 1, in column-major order."""
    mask_wh = parse_size(*size_hw[::-1]) if isinstance(size_hw, list) and len(size_hw) == 2 else None
    if mask_wh is None or mask_wh != (image_wh or mask_wh):
        raise ValueError(f"the RLE mask's size must be the image's [height, width], got {str(size_hw)[:40]}")
    width, height = mask_wh
    runs = _decode_counts(counts) if isinstance(counts, str) else counts
    if not isinstance(runs, list) or not all(isinstance(run, int) and run >= 0 for run in runs):
        raise ValueError("the RLE mask's counts must be non-negative integers")
    if sum(runs) != width * height:
        raise ValueError(f"the RLE mask's counts must add up to {width:g}×{height:g} pixels")
    offsets = list(accumulate(runs))
    corners: list[tuple[float, float]] = []
    for start, stop in zip(offsets[::2], offsets[1::2], strict=False):
        if stop > start:
            left, top = divmod(start, height)
            right, bottom = divmod(stop - 1, height)
            # A run that continues in the next column touches the bottom and the top row.
            corners += [(left, top), (right + 1, bottom + 1)] if left == right else [(left, 0), (right + 1, height)]
    if not corners:
        raise ValueError("the RLE mask is empty")
    return enclose_points(corners)


def _decode_counts(text: str) -> list[int]:
    """Decode COCO's compressed counts: signed base-32 varints, from the fourth on as deltas to the last but one.

    The C decoders of the COCO libraries do not validate their input, so they are not used on users' files.
    """
    runs: list[int] = []
    value = 0
    shift = 0
    for character in text:
        code = ord(character) - ord("0")
        if not 0 <= code < 64 or shift > 64:
            raise ValueError("the RLE mask's counts are not in COCO's compressed encoding")
        value |= (code & 0x1F) << shift
        shift += 5
        if not code & 0x20:
            if code & 0x10:  # The sign bit.
                value -= 1 << shift
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = 0
            shift = 0
    return runs
