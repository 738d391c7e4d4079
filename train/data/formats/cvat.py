"""CVAT XML: "CVAT for images" lists images with their shapes, and "CVAT for video" lists tracks."""

import re
from bisect import bisect_left, bisect_right
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from xml.etree.ElementTree import Element

from serve.base.counts import format_count
from serve.base.errors import LowsightError
from serve.model.class_names import normalize_class_name
from train.data.boxes import has_ignore_flag
from train.data.builder import Box, DatasetBuilder
from train.data.geometry import NotABoxError, Xyxy, enclose_ellipse, enclose_points, enclose_rotated_box
from train.data.grouping import group_by
from train.data.model_labels import CVAT_ATTRIBUTE, CVAT_TAG, compute_box_checksum
from train.data.parsing import MAX_DATASET_BYTES, is_true, parse_number, parse_points, parse_size, read_prefix, read_xml
from train.data.tree import FileTree, find_split

TITLE = "CVAT"
SHAPES_WITHOUT_AREA = ("tag", "points", "polyline", "skeleton")


def find_label_files(tree: FileTree) -> list[Path]:
    """Return the XML files that start with <annotations>."""
    return [path for path in tree.list_label_candidates(".xml") if re.search(rb"<annotations[\s>]", read_prefix(path))]


def read(label_files: list[Path], builder: DatasetBuilder) -> None:
    """Read exports of jobs, tasks or projects."""
    builder.handled_files.update(label_files)
    for path in label_files:
        root = read_xml(path, MAX_DATASET_BYTES)
        names = (
            label.findtext("name", "")
            for label in root.findall("meta//labels/label")
            if label.findtext("type") not in SHAPES_WITHOUT_AREA and label.find("parent") is None
        )
        builder.classes.declare_names(filter(normalize_class_name, names))
        _read_images(root, path, builder)
        for task_id, tracks in group_by(root.findall("track"), lambda track: track.get("task_id")).items():
            _read_video(tracks, _get_task_metadata(root, task_id), path, builder)


def _read_images(root: Element, path: Path, builder: DatasetBuilder) -> None:
    images_by_task: dict[str | None, list[Path]] = {}
    unedited = set()
    default_subset = _get_task_metadata(root, None).findtext("subset", "")
    for element in root.findall("image"):
        name = element.get("name", "")
        subset = element.get("subset")
        if image := builder.find_image(f"{subset}/{name}" if subset else name, path):
            shapes = [shape for shape in element if shape.tag != "tag"]
            boxes = [builder.parse_box(path, name, _parse_shape, shape, shape) for shape in shapes]
            declared_wh = parse_size(element.get("width"), element.get("height"))
            split = find_split([subset or default_subset]) or builder.tree.get_split(image)
            tags = [tag.get("label", "") for tag in element.findall("tag")]
            builder.add(image, path, boxes, split, declared_wh=declared_wh, tags=tags)
            images_by_task.setdefault(element.get("task_id"), []).append(image)
            checksum = element.findtext(f"tag[@label='{CVAT_TAG}']/attribute[@name='{CVAT_ATTRIBUTE}']")
            if checksum and checksum == compute_box_checksum((box.label, box.xyxy) for box in boxes if box):
                unedited.add(image)
    for images in images_by_task.values():
        builder.drop_unlabelled_tail(images)
    unedited &= builder.samples.keys()
    if unedited:
        builder.samples |= {image: replace(builder.samples[image], model_labelled=True) for image in unedited}
        message = (
            f"has {format_count(len(unedited), 'model-labelled image')}, excluded from evaluation. In CVAT, remove the "
            f"tag {CVAT_TAG} from those that you have checked, or delete that label for all, and export again"
        )
        builder.report_problem("model_labelled", path, message)


def _read_video(tracks: list[Element], task: Element, path: Path, builder: DatasetBuilder) -> None:
    frames = _list_task_frames(tracks, task, path, builder.tree)
    boxes: dict[int, list[Box | None]] = {frame: [] for frame in frames}
    for track in tracks:
        for frame, box in _read_track(track, frames, path, builder).items():
            boxes.setdefault(frame, []).append(box)
    subset = tracks[0].get("subset") or task.findtext("subset", "")
    declared_wh = parse_size(task.findtext("original_size/width"), task.findtext("original_size/height"))
    images = []
    for frame in sorted(boxes):
        if image := builder.find_image(f"{subset}/frame_{frame:06d}".lstrip("/"), path):
            split = find_split([subset]) or builder.tree.get_split(image)
            builder.add(image, path, boxes[frame], split, declared_wh=declared_wh)
            images.append(image)
    builder.drop_unlabelled_tail(images)


def _list_task_frames(tracks: list[Element], task: Element, path: Path, tree: FileTree) -> list[int]:
    """Return the numbers of the images frame_000000.png and so on that are within the range and step of `task`."""
    matches = (re.fullmatch(r"frame_(\d{6,9})", image.stem) for image in tree.images)
    exported = sorted({int(match[1]) for match in matches if match})
    if not exported:
        raise LowsightError(
            f"{path} labels video frames, but there are no images called frame_000000.png and so on beside it. Export "
            'with "Save images", or run: ffmpeg -i VIDEO -fps_mode passthrough -start_number 0 frame_%06d.png. '
            'If the task was made from images, export it as "CVAT for images".'
        )
    try:
        frames = [int(shape.get("frame", "")) for track in tracks for shape in track]
        # A project numbers its tasks' frames consecutively, so there only the tracks give this task's range.
        bounds = [] if tracks[0].get("task_id") else [task.findtext("start_frame"), task.findtext("stop_frame")]
        frames += [int(bound) for bound in bounds if bound]
    except ValueError as error:
        raise LowsightError(f"{path} has a frame number that is not an integer. Export it again.") from error
    step_match = re.search(r"step\s*=\s*([1-9]\d{0,8})", task.findtext("frame_filter", ""))
    step = int(step_match[1]) if step_match else 1
    frame_range = range(min(frames, default=0), max(frames, default=-1) + 1)
    return [frame for frame in exported if frame in frame_range and (frame - frames[0]) % step == 0]


def _read_track(track: Element, frames: list[int], path: Path, builder: DatasetBuilder) -> dict[int, Box | None]:
    """Return the box of `track` by frame number, interpolated for the `frames` between its keyframes."""
    shapes = {int(shape.attrib["frame"]): shape for shape in track}
    boxes = {
        frame: builder.parse_box(path, f"frame {frame}", _parse_shape, shape, track)
        for frame, shape in shapes.items()
        if not is_true(shape.get("outside"))
    }
    # CVAT writes every frame, but converters may keep only the keyframes.
    for start, stop in pairwise(sorted(shapes)):
        if start_box := boxes.get(start):
            stop_box = boxes.get(stop) or start_box
            for frame in frames[bisect_right(frames, start) : bisect_left(frames, stop)]:
                weight = (frame - start) / (stop - start)
                xyxy = [a + weight * (b - a) for a, b in zip(start_box.xyxy, stop_box.xyxy, strict=True)]
                boxes[frame] = start_box._replace(xyxy=xyxy)
    return boxes


def _parse_shape(shape: Element, owner: Element) -> Box:
    """Parse `shape`. The label and group id are on `owner`: the track in a video, and otherwise `shape` itself."""
    label = owner.get("label", "")
    if not normalize_class_name(label):
        raise ValueError(f"a <{shape.tag}> has no label")
    ignored = has_ignore_flag((flag.get("name", ""), flag.text) for flag in shape.findall("attribute"))
    group_id = None if owner.get("group_id") in ("", "0") else owner.get("group_id")
    is_segment = shape.tag in ("polygon", "mask")
    return Box(label, _enclose_shape(shape), ignored=ignored, group_id=group_id, is_segment=is_segment)


def _enclose_shape(shape: Element) -> Xyxy:
    def get_numbers(*names: str) -> list[float]:
        return [parse_number(shape.get(name, "")) for name in names]

    degrees = parse_number(shape.get("rotation") or 0)
    if shape.tag == "box":
        return enclose_rotated_box(get_numbers("xtl", "ytl", "xbr", "ybr"), degrees)
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = get_numbers("cx", "cy", "rx", "ry")
        return enclose_ellipse(x, y, radius_x, radius_y, degrees)
    if shape.tag == "polygon":
        points = shape.get("points", "").strip("; ").split(";")
        return enclose_points(parse_points([point.split(",") for point in points]))
    if shape.tag == "mask":
        left, top, width, height = get_numbers("left", "top", "width", "height")
        return left, top, left + width, top + height
    if shape.tag == "cuboid":
        corners = ("tl1", "tl2", "bl1", "bl2", "tr1", "tr2", "br1", "br2")
        return enclose_points(get_numbers(f"x{corner}", f"y{corner}") for corner in corners)
    raise NotABoxError(f"a <{shape.tag}> does not outline an object")


def _get_task_metadata(root: Element, task_id: str | None) -> Element:
    """Return the part of <meta> that describes a job, a task, or one of a project's tasks."""
    metadata = Element("task")
    for task in (*root.findall("meta/job"), *root.findall("meta/task"), *root.findall("meta/project/tasks/task")):
        if task_id in (None, task.findtext("id")):
            metadata.extend(task)
    metadata.extend(root.findall("meta/original_size"))
    return metadata
