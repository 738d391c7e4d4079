"""LabelMe and X-AnyLabeling: one JSON file of shapes for each image."""

import base64
import math
from pathlib import Path
from typing import Any

from serve.base.files import write_bytes
from serve.model.class_names import normalize_class_name
from train.data.archives import get_cache_directory
from train.data.boxes import has_ignore_flag
from train.data.builder import Box, DatasetBuilder
from train.data.geometry import NotABoxError, enclose_ellipse, enclose_points
from train.data.parsing import LabelFileError, get_object, has_markers, is_true, parse_points, parse_size, read_json
from train.data.tree import FileTree

TITLE = "LabelMe"
SHAPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def find_label_files(tree: FileTree) -> list[Path]:
    """Return the JSON files that contain shapes, if any of them has an imagePath or the stem of an image."""
    paths = [path for path in tree.list_label_candidates(".json") if has_markers(path, b'"shapes"')]
    return paths if any(has_markers(path, b'"imagePath"') or tree.has_image(path.stem) for path in paths) else []


def read(label_files: list[Path], builder: DatasetBuilder) -> None:
    tree = builder.tree
    for path in label_files:
        try:
            document = read_json(path)
            shapes = document.get("shapes") if isinstance(document, dict) else None
            if not isinstance(shapes, list) or not all(isinstance(shape, dict) for shape in shapes):
                raise LabelFileError(path, "is not a LabelMe file: 'shapes' must be a list of objects")
            name = tree.resolve_image_name(str(document.get("imagePath") or ""), path)
            is_embedded = document.get("imageData") and not builder.find_images(name, path)
            image = _extract_image(document["imageData"], path) if is_embedded else builder.find_image(name, path)
        except LabelFileError as error:
            builder.skip_image(next(iter(builder.find_images(path.stem, path)), None), error)
            continue
        if image:
            boxes = [builder.parse_box(path, f"shape {i}", _parse_shape, shape) for i, shape in enumerate(shapes, 1)]
            declared_wh = parse_size(document.get("imageWidth"), document.get("imageHeight"))
            split = tree.get_split(path) or (tree.get_split(image) if tree.has_image(image.name) else None)
            tags = [tag for tag, value in get_object(document, "flags").items() if is_true(value)]
            builder.add(image, path, boxes, split, declared_wh=declared_wh, tags=tags)
    for image in builder.select_remaining_backgrounds():
        builder.add(image, image, [], tree.get_split(image))


def _extract_image(image_data: Any, label_file: Path) -> Path:
    """Write the base64 JPEG or PNG `image_data` to the cache, and return its path."""
    try:
        contents = base64.b64decode(image_data)
    except (ValueError, TypeError) as error:
        raise LabelFileError(label_file, "has no image beside it, and its imageData is not valid base64") from error
    suffix = ".jpg" if contents.startswith(b"\xff\xd8") else ".png"
    # One cache directory for each label directory keeps the frames of a clip together.
    image = get_cache_directory(label_file.parent.name, bytes(label_file.parent)) / f"{label_file.stem}{suffix}"
    if not image.is_file() or image.read_bytes() != contents:
        write_bytes(image, contents)
    return image


def _parse_shape(shape: dict[str, Any]) -> Box:
    label = shape.get("label")
    if label is None or not normalize_class_name(str(label)):
        raise ValueError("it has no label")
    shape_type = shape.get("shape_type")
    if shape_type in SHAPES_WITHOUT_AREA:
        raise NotABoxError(f"a {shape_type} does not outline an object")
    points = parse_points(shape.get("points"))
    xyxy = enclose_points(points)
    if shape_type == "circle":
        radius = math.dist(points[0], points[-1])  # The centre, then a point on the circle.
        xyxy = enclose_ellipse(*points[0], radius, radius)
    ignored = has_ignore_flag((shape | get_object(shape, "flags") | get_object(shape, "attributes")).items())
    group_id = None if shape.get("group_id") in (None, "") else str(shape["group_id"])
    return Box(str(label), xyxy, ignored=ignored, group_id=group_id, is_segment=shape_type in ("polygon", "mask", None))
