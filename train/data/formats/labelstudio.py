"""Label Studio's JSON and JSON-MIN exports: a list of tasks, with coordinates in per cent of the image size."""

from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from serve.base.errors import LowsightError
from serve.media.images import is_image
from serve.model.class_names import normalize_class_name
from train.data.builder import Box, DatasetBuilder
from train.data.geometry import NotABoxError, enclose_ellipse, enclose_points, enclose_rotated_box
from train.data.parsing import get_object, has_markers, parse_number, parse_points, parse_size, read_json, read_prefix
from train.data.tree import FileTree, find_split

TITLE = "Label Studio"
# A result with none of these keys is image-level, such as a choice or a comment.
_SHAPE_KEYS = {"x", "points", "rle", "sequence", "vertices", "imageDataURL"}

Entry = dict[str, Any]


def find_label_files(tree: FileTree) -> list[Path]:
    """Return the JSON files that contain a list of tasks."""
    marker_sets = [(b'"data"', b'"result"'), (b'"annotation_id"',), (b'"original_width"',)]
    paths = (path for path in tree.list_label_candidates(".json") if read_prefix(path).startswith(b"["))
    return [path for path in paths if any(has_markers(path, *markers) for markers in marker_sets)]


def read(label_files: list[Path], builder: DatasetBuilder) -> None:
    """Read the submitted annotations. Drafts, skipped tasks and predictions are not labels."""
    builder.handled_files.update(label_files)
    for path in label_files:
        tasks = read_json(path)
        if not all(isinstance(task, dict) for task in tasks):
            raise LowsightError(f"{path} is not a Label Studio export: it must be a list of tasks. Export as JSON.")
        # JSON-MIN repeats a task for each of its annotations.
        annotations: dict[tuple[str, str], list[Entry]] = defaultdict(list)
        for number, task in enumerate(tasks, 1):
            location = f"task {task.get('id', number)}"
            names = _get_image_names(task)
            if len(names) == 1:
                annotations[location, names[0]] += _get_submitted_annotations(task)
            else:
                builder.report_problem("unreadable_label", path, f"{location} has {len(names)} images, not 1; skipped")
        for (location, name), submitted in annotations.items():
            if image := builder.find_image(name, path):
                _read_task(submitted, location, image, path, builder)


def _read_task(annotations: list[Entry], location: str, image: Path, path: Path, builder: DatasetBuilder) -> None:
    if not annotations:
        builder.report_problem("not_labelled", image, f"has no submitted annotation in {path.name}; skipped")
        return
    best = max(annotations[::-1], key=lambda entry: (entry.get("ground_truth") is True, str(entry.get("created_at"))))
    if len(annotations) > 1:
        used = "ground truth" if best.get("ground_truth") else "newest"
        builder.report_problem("several_annotations", path, f"{location} has {len(annotations)}; the {used} is used")
    results = _get_objects(best.get("result"))
    boxes = [builder.parse_box(path, location, _parse_region, region) for region in _merge_regions(results)]
    choice_lists = (get_object(result, "value").get("choices") for result in results)
    tags = [str(choice) for choices in choice_lists if isinstance(choices, list) for choice in choices]
    split = builder.tree.get_split(image) or find_split([path.stem])
    builder.add(image, path, boxes, split, normalised=True, tags=tags)


def _get_image_names(task: Entry) -> list[str]:
    data = task["data"] if isinstance(task.get("data"), dict) else task
    # For local storage the query string contains the path (?d=). For cloud storage it contains a signature.
    urls = {key: value for key, value in data.items() if isinstance(value, str)}
    paths = {key: unquote(url.partition("?d=")[2] or url.partition("?")[0]) for key, url in urls.items()}
    images = dict.fromkeys(path for path in paths.values() if is_image(Path(path[-20:])))
    return [paths["image"]] if "image" in paths else list(images)


def _get_submitted_annotations(task: Entry) -> list[Entry]:
    """Return the submitted annotations of `task`. JSON-MIN is converted to the structure of the full export."""
    if isinstance(task.get("data"), dict):
        annotations = _get_objects(task.get("annotations") or task.get("completions"))
        return [entry for entry in annotations if not entry.get("was_cancelled") and not entry.get("skipped")]
    results = [{"value": value} for values in task.values() for value in _get_objects(values)]
    is_submitted = results or task.get("annotation_id") is not None
    return [{"result": results, "created_at": task.get("created_at")}] if is_submitted else []


def _merge_regions(results: list[Entry]) -> list[Entry]:
    """Return one entry for each shape. A shape and its label may be two `results` with the same id and geometry."""
    regions: dict[object, Entry] = defaultdict(dict)
    for result in results:
        value = get_object(result, "value")
        if value.keys() & _SHAPE_KEYS:
            key = str([result.get("id"), *map(value.get, ("x", "y", "width", "height", "points"))])
            # Two results with the same type of label are two objects.
            is_new_object = any(name.endswith("labels") and name in regions.get(key, ()) for name in value)
            regions[len(regions) if is_new_object else key] |= result | value
    return list(regions.values())


def _parse_region(region: Entry) -> Box:
    label_lists = [value for key, value in region.items() if key.endswith("labels") and isinstance(value, list)]
    names = (normalize_class_name(str(name)) for label_list in label_lists for name in label_list)
    labels = list(dict.fromkeys(filter(None, names)))
    if len(labels) != 1:
        raise ValueError(f"a shape has several labels ({', '.join(labels)})" if labels else "a shape has no label")
    if "points" in region:
        return Box(labels[0], [value / 100 for value in enclose_points(parse_points(region["points"]))])
    keys = ("x", "y", "radiusX", "radiusY") if "radiusX" in region else ("x", "y", "width", "height")
    if not region.keys() >= set(keys):
        raise NotABoxError("only rectangles, polygons and ellipses are read, not points, brushes or video tracks")
    degrees = parse_number(region.get("rotation") or 0)
    size_wh = parse_size(region.get("original_width"), region.get("original_height"))
    if degrees and size_wh is None:
        raise ValueError("a rotated shape needs original_width and original_height")
    # Rotation applies in pixels, where both axes have the same scale.
    scales = (size_wh or (1, 1)) * 2
    x, y, size_x, size_y = (parse_number(region[key]) / 100 * scale for key, scale in zip(keys, scales, strict=True))
    if "radiusX" in region:
        xyxy = enclose_ellipse(x, y, size_x, size_y, degrees)
    else:
        xyxy = enclose_rotated_box((x, y, x + size_x, y + size_y), degrees, pivot=(x, y))
    return Box(labels[0], [value / scale for value, scale in zip(xyxy, scales, strict=True)])


def _get_objects(value: object) -> list[Entry]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
