"""Pascal VOC: one XML file for each image, and optional lists of each split's images."""

import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from serve.base.counts import format_count
from serve.model.class_names import get_class_name_key, normalize_class_name
from train.data.boxes import has_ignore_flag
from train.data.builder import Box, DatasetBuilder
from train.data.classes import EMPTY_IMAGE_LABELS
from train.data.dataset import Split
from train.data.geometry import enclose_points, enclose_rotated_box
from train.data.parsing import LabelFileError, parse_number, parse_size, read_image_list, read_prefix, read_xml
from train.data.tree import FileTree, find_split, parse_split

TITLE = "Pascal VOC"
# VOC also has a list for each class, such as car_val.txt, whose rows end in a presence flag: -1, 0 or 1.
_CLASS_LIST_ROW = re.compile(rb"[^\r\n]*[ \t]-?[01][ \t]*([\r\n]|$)")


def find_label_files(tree: FileTree) -> list[Path]:
    """Return the XML files that start with <annotation> or have the stem of an image, except CVAT's."""

    def is_voc(path: Path) -> bool:
        prefix = read_prefix(path)
        has_voc_tag = bool(re.search(rb"<annotation[\s>]|<bndbox>", prefix))
        return has_voc_tag or (tree.has_image(path.stem) and b"<annotations" not in prefix)

    return list(filter(is_voc, tree.list_label_candidates(".xml")))


def read(label_files: list[Path], builder: DatasetBuilder) -> None:
    tree = builder.tree
    splits = _read_split_lists(builder)
    for path in label_files:
        try:
            root = read_xml(path)
            if root.tag != "annotation":
                raise LabelFileError(path, f"is not Pascal VOC: its root is <{root.tag}>, not <annotation>")
        except LabelFileError as error:
            builder.skip_image(next(iter(builder.find_images(path.stem, path)), None), error)
            continue
        if image := builder.find_image(tree.resolve_image_name(root.findtext("filename", ""), path), path):
            objects = [(i, item) for i, item in enumerate(root.findall("object"), 1) if not _is_empty_marker(item)]
            boxes = [builder.parse_box(path, f"object {number}", _parse_object, item) for number, item in objects]
            declared_wh = parse_size(root.findtext("size/width"), root.findtext("size/height"))
            split = splits.get(image) or tree.get_split(image) or tree.get_split(path)
            builder.add(image, path, boxes, split, declared_wh=declared_wh)
    for image in builder.select_remaining_backgrounds():
        builder.add(image, image, [], splits.get(image) or tree.get_split(image))


def _parse_object(element: Element) -> Box:
    name = normalize_class_name(element.findtext("name", ""))
    if not name:
        raise ValueError("it has no <name>")
    xyxy = _parse_coordinates(element)
    # CVAT stores a rotated box as the unrotated box and an angle.
    degrees = parse_number(element.findtext("attributes/attribute[name='rotation']/value") or 0)
    flags = [(child.tag, child.text) for child in element]
    flags += [(flag.findtext("name", ""), flag.findtext("value")) for flag in element.findall("attributes/attribute")]
    return Box(name, enclose_rotated_box(xyxy, degrees), ignored=has_ignore_flag(flags))


def _parse_coordinates(element: Element) -> Sequence[float]:
    if element.find("bndbox") is not None:
        return [parse_number(element.findtext(f"bndbox/{edge}", "")) for edge in ("xmin", "ymin", "xmax", "ymax")]
    # A polygon is written as <x1>, <y1> and so on, or as <pt> elements with <x> and <y>.
    coordinates = element.findall("polygon//*")
    xs = [parse_number(item.text) for item in coordinates if re.fullmatch(r"x\d*", item.tag)]
    ys = [parse_number(item.text) for item in coordinates if re.fullmatch(r"y\d*", item.tag)]
    if not xs or len(xs) != len(ys):
        raise ValueError("it has no <bndbox>, and no <polygon> with pairs of x and y")
    return enclose_points(zip(xs, ys, strict=True))


def _is_empty_marker(element: Element) -> bool:
    """Return True for an <object> with no shape whose name means that the image is a negative."""
    has_shape = element.find("bndbox") is not None or element.find("polygon") is not None
    return not has_shape and get_class_name_key(element.findtext("name", "")) in EMPTY_IMAGE_LABELS


def _read_split_lists(builder: DatasetBuilder) -> dict[Path, Split]:
    """Return the split of each listed image. An image in two lists is kept out of training."""
    splits: dict[Path, Split] = {}
    list_names = {path: _classify_list(path, builder.tree) for path in builder.tree.with_suffix(".txt")}
    # trainval.txt repeats val.txt by design, so it only fills gaps.
    for list_name in ("val", "test", "train", "trainval"):
        split = parse_split(list_name) or "train"
        for path in (path for path in list_names if list_names[path] == list_name):
            builder.handled_files.add(path)
            listed = filter(None, (builder.find_image(row, path) for _, row in read_image_list(path)))
            images = (paired for image in listed for paired in builder.get_images_sharing_label(image, path))
            repeated = [image for image in images if splits.setdefault(image, split) != split]
            if repeated and list_name != "trainval":
                example = f"{repeated[0].name} is used in {splits[repeated[0]]}"
                message = f"shares {format_count(len(repeated), 'image')} with another split; for example, {example}"
                builder.report_problem("leak", path, message)
    return splits


def _classify_list(path: Path, tree: FileTree) -> str | None:
    """Return the split whose images the text file `path` lists, or "trainval", or None if it is no such list."""
    is_in_image_sets = path.parent.name.lower() in ("main", "imagesets")
    if not is_in_image_sets and path.parent not in tree.roots:
        return None
    if path.stem.lower() == "trainval":
        return "trainval"
    if is_in_image_sets and not _CLASS_LIST_ROW.match(read_prefix(path)):
        return find_split([path.stem])
    return parse_split(path.stem)
