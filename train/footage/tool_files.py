"""The files with which CVAT and Label Studio import pre-labelled frames."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from serve.base.files import write_json, write_text
from train.data.dataset import Sample
from train.data.model_labels import CVAT_ATTRIBUTE, CVAT_LABELS_FILE, CVAT_TAG, TOOLS_DIRECTORY, compute_box_checksum
from train.footage.frames import IMAGES_DIRECTORY

README = """# Frames to label

A model drew the boxes in `labels/`, and nobody has checked them. Correct every frame: add what is missing, delete what
is wrong, and fix the classes. Below, DIR is this directory.

## With CVAT

1. Create a task. Under Labels, open Raw and paste `tools/cvat-labels.json`. Add the files in `images/`.
2. Choose Actions, Upload annotations, the format CVAT 1.1, and `tools/cvat.xml`.
3. Correct the frames. One that you leave unchanged counts as yours only once you remove its tag `model-labelled`.
   If you have checked every frame, delete that label from the task, which removes all the tags.
4. Choose Export task dataset, CVAT for images 1.1. Leave Save images off: CVAT Online charges for it.
5. Unzip the export, and put its `annotations.xml` in DIR. It takes precedence over `labels/`.
6. Run `lowsight train --data DIR --footage FOOTAGE`

## With Label Studio

1. Start it with `LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true` and `LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT` set to
   the full path of DIR.
2. Create a project, and paste `tools/label-studio.xml` as its labelling interface's code.
3. Under Settings, Cloud Storage, add Local files with the full path of `images/`. Do not sync it.
4. Import `tools/label-studio.json`. Submit every frame, even one that needs no change.
5. Export as JSON, save the file in DIR, and run `lowsight train --data DIR --footage FOOTAGE`

## With a tool that edits YOLO files

Correct `labels/` in place. A frame whose boxes are unchanged stays model-labelled, even if the tool saves it again.
Once you have checked every frame, delete `labels/model-labelled.json`, so that those count as yours too.
"""


def write_tool_files(directory: Path, samples: Sequence[Sample], names: list[str], labeller: str) -> None:
    """Write the import files of both tools, and a README, for `samples` in `directory`/images."""
    tools = directory / TOOLS_DIRECTORY
    write_text(tools / "cvat.xml", _serialize_xml(_build_cvat_annotations(samples, names)))
    write_json(tools / CVAT_LABELS_FILE, _build_cvat_labels(names))
    write_text(tools / "label-studio.xml", _serialize_xml(_build_label_studio_interface(names)))
    write_json(tools / "label-studio.json", [_build_label_studio_task(sample, names, labeller) for sample in samples])
    write_text(directory / "README.md", README)


def _list_boxes(sample: Sample, names: list[str]) -> list[tuple[str, list[float]]]:
    kept = ~sample.ignored
    return [(names[i], box) for i, box in zip(sample.class_ids[kept], sample.xyxy[kept].tolist(), strict=True)]


def _build_cvat_labels(names: list[str]) -> list[dict[str, Any]]:
    checksum = {"name": CVAT_ATTRIBUTE, "input_type": "text", "mutable": False, "values": ["-"], "default_value": "-"}
    classes = [{"name": name, "type": "rectangle", "attributes": []} for name in names]
    return [*classes, {"name": CVAT_TAG, "type": "tag", "attributes": [checksum]}]


def _build_cvat_annotations(samples: Sequence[Sample], names: list[str]) -> Element:
    root = Element("annotations")
    SubElement(root, "version").text = "1.1"
    labels = SubElement(SubElement(SubElement(root, "meta"), "task"), "labels")
    for name in names:
        SubElement(SubElement(labels, "label"), "name").text = name
    for index, sample in enumerate(samples):
        width, height = map(str, sample.size_wh)
        image = SubElement(root, "image", id=str(index), name=sample.path.name, width=width, height=height)
        for name, box in _list_boxes(sample, names):
            edges = {key: f"{edge:.2f}" for key, edge in zip(("xtl", "ytl", "xbr", "ybr"), box, strict=True)}
            # The source "auto" is how CVAT marks a box that a model drew.
            SubElement(image, "box", {"label": name, "source": "auto", "occluded": "0", **edges, "z_order": "0"})
        tag = SubElement(image, "tag", label=CVAT_TAG, source="auto")
        SubElement(tag, "attribute", name=CVAT_ATTRIBUTE).text = compute_box_checksum(_list_boxes(sample, names))
    return root


def _build_label_studio_interface(names: list[str]) -> Element:
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image", zoomControl="true", brightnessControl="true")
    labels = SubElement(view, "RectangleLabels", name="label", toName="image")
    for name in names:
        SubElement(labels, "Label", value=name)
    return view


def _build_label_studio_task(sample: Sample, names: list[str], labeller: str) -> dict[str, Any]:
    """Build a task. Its boxes are predictions, which become annotations only when a person submits them."""
    width, height = sample.size_wh
    common = {"type": "rectanglelabels", "from_name": "label", "to_name": "image", "image_rotation": 0}
    common |= {"original_width": width, "original_height": height}
    results = []
    for index, (name, (left, top, right, bottom)) in enumerate(_list_boxes(sample, names)):
        position = {"x": 100 * left / width, "y": 100 * top / height, "rotation": 0}
        size = {"width": 100 * (right - left) / width, "height": 100 * (bottom - top) / height}
        results.append({"id": f"box{index}", **common, "value": {**position, **size, "rectanglelabels": [name]}})
    return {
        "data": {"image": f"/data/local-files/?d={IMAGES_DIRECTORY}/{sample.path.name}"},
        "predictions": [{"model_version": f"model-labelled by {labeller}", "result": results}],
    }


def _serialize_xml(element: Element) -> str:
    indent(element)
    return tostring(element, encoding="unicode") + "\n"
