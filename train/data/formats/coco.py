"""COCO: one JSON file for each split."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from serve.base.counts import format_count
from serve.base.errors import LowsightError
from serve.media.images import UnreadableImageError, read_size_and_orientation
from serve.model.class_names import normalize_class_name
from train.data.boxes import has_ignore_flag
from train.data.builder import Box, DatasetBuilder
from train.data.formats.coco_masks import get_segmentation_box
from train.data.geometry import NotABoxError, enclose_rotated_box, is_misread_xyxy
from train.data.parsing import get_object, has_markers, is_true, parse_number, parse_size, read_json, read_prefix
from train.data.tree import FileTree, find_split

TITLE = "COCO"
OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")

Entry = dict[str, Any]
Size = tuple[float, float]


def find_label_files(tree: FileTree) -> list[Path]:
    """Return the JSON files that contain an object with images and annotations."""
    paths = [
        path
        for path in tree.list_label_candidates(".json")
        if (tree.selected_file or not path.name.startswith(OTHER_TASK_PREFIXES))
        and read_prefix(path).startswith(b"{")
        and has_markers(path, b'"images"', b'"annotations"')
    ]
    # A file for one split precedes a file for the whole dataset, which may repeat its images.
    return sorted(paths, key=lambda path: find_split([path.stem]) is None)


def read(label_files: list[Path], builder: DatasetBuilder) -> None:
    """Read COCO files. Categories are merged by name, so their ids may differ between files."""
    documents = {path: _load_document(path) for path in label_files}
    ids: dict[str, Any] = {}
    for document in documents.values():
        ids = _get_category_ids(document) | ids
    builder.classes.declare_names(sorted(ids, key=lambda name: (len(str(ids[name])), str(ids[name]))))
    builder.classes.coco_ids = {name: coco_id for name, coco_id in ids.items() if isinstance(coco_id, int)}
    builder.handled_files.update(label_files)
    for path, document in documents.items():
        _read_document(document, path, builder)


def _read_document(document: Entry, path: Path, builder: DatasetBuilder) -> None:
    file_split = find_split([path.stem]) or builder.tree.get_split(path)
    sizes = {str(entry.get("id")): parse_size(entry.get("width"), entry.get("height")) for entry in document["images"]}
    boxes_by_image, tags = _read_annotations(document, sizes, path, builder)
    for category in document["categories"]:
        if category.get("name") in (None, ""):
            builder.report_problem("no_class_names", path, f"category {category.get('id')} has no name; its id is used")
    images = []
    for entry in document["images"]:
        image_id = str(entry.get("id"))
        boxes = boxes_by_image.pop(image_id, [])
        if image := builder.find_image(str(entry.get("file_name", "")), path):
            declared_wh = sizes[image_id]
            if declared_wh and get_object(document, "info").get("contributor") == "Label Studio":
                boxes, declared_wh = _fix_label_studio_size(boxes, declared_wh, image)
            coco_id = entry["id"] if isinstance(entry.get("id"), int) else None
            split = file_split or builder.tree.get_split(image)
            builder.add(image, path, boxes, split, declared_wh=declared_wh, coco_id=coco_id, tags=tags[image_id])
            images.append(image)
    for image_id, boxes in boxes_by_image.items():
        builder.skip_box(path, f"image {image_id} is not listed, but has {format_count(len(boxes), 'annotation')}")
    if any(map(_is_from_cvat, document["annotations"][:1])):
        builder.drop_unlabelled_tail(images)  # CVAT lists every frame of a job.
    mask_count = sum(_is_from_cvat(entry) and is_true(entry.get("iscrowd")) for entry in document["annotations"])
    if mask_count:
        message = f"has {format_count(mask_count, 'mask')} marked iscrowd, as CVAT marks all; each is used as an object"
        builder.report_problem("cvat_masks", path, f"{message}. Give a real crowd the attribute difficult")


def _load_document(path: Path) -> Entry:
    document: Entry = read_json(path, _drop_redundant_segmentation)
    for key in ("images", "annotations", "categories"):
        entries = document.get(key)
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise LowsightError(f"{path} is not a COCO file: {key!r} must be a list of objects.")
    image_ids = [str(entry.get("id")) for entry in document["images"]]
    categories = {(str(entry.get("id")), _get_category_name(entry)) for entry in document["categories"]}
    for key, ids in (("images", image_ids), ("categories", [category_id for category_id, _ in categories])):
        if repeated := [entry_id for entry_id, count in Counter(ids).items() if count > 1]:
            raise LowsightError(f"{path} gives several {key} the same id, {repeated[0]}. Make the ids unique.")
    return document


def _drop_redundant_segmentation(entry: Entry) -> Entry:
    if entry.get("segmentation") and _has_bbox(entry):
        entry["segmentation"] = True  # Polygons take most of a large file's memory.
    return entry


def _has_bbox(annotation: Entry) -> bool:
    return annotation.get("bbox") not in (None, [], [0, 0, 0, 0])


def _is_from_cvat(annotation: Entry) -> bool:
    return "occluded" in get_object(annotation, "attributes")


def _fix_label_studio_size(boxes: list[Box | None], declared_wh: Size, image: Path) -> tuple[list[Box | None], Size]:
    """Return the boxes and the size of `image` after its EXIF rotation.

    Label Studio's exporter declares the stored size, and scales polygons by it, but rectangles by the displayed size.
    """
    try:
        size_wh, orientation = read_size_and_orientation(image)
    except UnreadableImageError:
        return boxes, declared_wh  # The builder reports it.
    if orientation == 1 or declared_wh != size_wh[::-1]:
        return boxes, declared_wh
    scale = np.tile(np.divide(size_wh, declared_wh), 2)
    return [box._replace(xyxy=(box.xyxy * scale).tolist()) if box and box.is_segment else box for box in boxes], size_wh


def _get_category_ids(document: Entry) -> dict[str, Any]:
    """Return the id of each category name, without the unused root category that Roboflow adds."""
    used_ids = {str(annotation.get("category_id")) for annotation in document["annotations"]}
    parent_names = {str(category.get("supercategory")) for category in document["categories"]}
    return {
        _get_category_name(category): category.get("id")
        for category in document["categories"]
        if str(category.get("id")) in used_ids
        or category.get("supercategory") != "none"
        or str(category.get("name")) not in parent_names
    }


def _get_category_name(category: Entry) -> str:
    name = category.get("name")
    return normalize_class_name("" if name is None else str(name)) or str(category.get("id"))


def _read_annotations(
    document: Entry, sizes: dict[str, Size | None], path: Path, builder: DatasetBuilder
) -> tuple[dict[str, list[Box | None]], dict[str, list[str]]]:
    """Return the boxes and the image-level labels, both by image id. COCO Camera Traps has the latter."""
    names = {str(category.get("id")): _get_category_name(category) for category in document["categories"]}
    boxes: dict[str, list[Box | None]] = defaultdict(list)
    tags = defaultdict(list)
    for number, annotation in enumerate(document["annotations"], 1):
        image_id = str(annotation.get("image_id"))
        name = names.get(str(annotation.get("category_id")))
        if name and not _has_bbox(annotation) and not annotation.get("segmentation"):
            tags[image_id].append(name)
        else:
            location = f"annotation {annotation.get('id', number)}"
            box = builder.parse_box(path, location, _parse_annotation, annotation, name, sizes.get(image_id))
            boxes[image_id].append(box)
    for image_id in filter(boxes.get, tags):
        for name in tags[image_id]:
            builder.skip_box(path, NotABoxError(f"a {name!r} annotation has no bbox"), f"image {image_id}")
    rows = [(*box.xyxy, *size, *size) for key, size in sizes.items() if size for box in boxes.get(key, ()) if box]
    xyxy, scales = np.hsplit(np.array(rows).reshape(-1, 8), 2)
    if is_misread_xyxy(xyxy / scales, is_centred=False):
        raise LowsightError(
            f"{path}: many boxes extend past the image border, and every bbox would fit as [left, top, right, bottom]. "
            "Convert them to COCO's [left, top, width, height]."
        )
    return boxes, tags


def _parse_annotation(annotation: Entry, name: str | None, image_wh: Size | None) -> Box:
    if name is None:
        raise ValueError(f"category {annotation.get('category_id')} is not listed")
    attributes = get_object(annotation, "attributes")
    if not _has_bbox(annotation):
        xyxy = get_segmentation_box(annotation["segmentation"], image_wh)
    elif isinstance(annotation["bbox"], list) and len(annotation["bbox"]) == 4:
        x, y, width, height = map(parse_number, annotation["bbox"])
        # CVAT stores a rotated box as the unrotated box and an angle.
        xyxy = enclose_rotated_box((x, y, x + width, y + height), parse_number(attributes.get("rotation") or 0))
    else:
        raise ValueError("bbox must be 4 numbers")
    flags = annotation | {"iscrowd": 0} if _is_from_cvat(annotation) else annotation  # CVAT sets it on every mask.
    ignored = has_ignore_flag((*flags.items(), *attributes.items()))
    return Box(name, xyxy, ignored=ignored, is_segment=bool(annotation.get("segmentation")))
