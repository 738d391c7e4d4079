"""Writing model predictions as labels, and detecting which of them are still unedited.

Boxes are compared with the record, not file contents: an editor that saves a frame rounds its coordinates, reorders its
rows and classes, deletes empty files or changes the format.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from serve.base.counts import format_count
from serve.base.errors import LowsightError
from serve.base.files import write_json, write_text
from serve.model.class_names import get_class_name_key
from train.data.boxes import find_invalid_boxes
from train.data.dataset import Dataset, Problem, Sample
from train.data.geometry import match_rounded_boxes
from train.data.parsing import LabelFileError, read_json, read_text
from train.data.tree import FileTree, normalise_name
from train.data.writing import write_yolo_labels

LABELS_DIRECTORY = "labels"
RECORD_FILE = "model-labelled.json"
TOOLS_DIRECTORY = "tools"
CLASSES_FILE = "classes.txt"
CVAT_LABELS_FILE = "cvat-labels.json"
# CVAT sets source="file" on every uploaded box, and keeps it when the class is changed or another box is deleted.
# Edits are therefore detected with a tag on each frame, whose attribute is a checksum of the predicted boxes.
CVAT_TAG = "model-labelled"
CVAT_ATTRIBUTE = "checksum"
CONFIRMATION_HINT = (
    f"If you have checked them all, delete {LABELS_DIRECTORY}/{RECORD_FILE}, or in CVAT delete the label {CVAT_TAG} "
    "and export again"
)
RECORD_NOTE = "These labels are model predictions. Frames that still have these boxes are excluded from evaluation."
# In these tools the user confirms each frame, by removing its tag or by submitting it.
_FORMATS_WITH_CONFIRMATION = ("cvat", "labelstudio")


class _Record(NamedTuple):
    rows_by_stem: dict[str, np.ndarray]
    """YOLO rows: class id, then normalised centre and size."""
    keys_by_class_id: dict[int, set[str]]
    """The `get_class_name_key` that each class id had when written, and any new name that the user has given it."""


def write_model_labels(root: Path, samples: Sequence[Sample], names: Sequence[str], model_name: str) -> None:
    """Write YOLO labels, the class list and the record for `samples`, whose images are in `root`/images."""
    rows = {}
    for sample in samples:
        path = root / LABELS_DIRECTORY / f"{sample.path.stem}.txt"
        write_yolo_labels(path, sample.xyxy[~sample.ignored], sample.class_ids[~sample.ignored], sample.size_wh)
        rows[path.name] = " ".join(path.read_text(encoding="utf-8").split())
    record = {"note": RECORD_NOTE, "model": model_name, "names": list(names), "files": rows}
    write_json(root / LABELS_DIRECTORY / RECORD_FILE, record)
    write_text(root / CLASSES_FILE, "".join(f"{name}\n" for name in names))


def has_model_labels(path: Path) -> bool:
    """Return True if `path` is a root that `write_model_labels` wrote, or its image directory."""
    return any((root / LABELS_DIRECTORY / RECORD_FILE).is_file() for root in (path, path.parent))


def is_tool_import_file(path: Path) -> bool:
    """Return True for the copies of the predictions that `label` writes for CVAT and Label Studio to import."""
    has_name = path.name in ("cvat.xml", "label-studio.json") and path.parent.name == TOOLS_DIRECTORY
    return has_name and (path.parent.parent / LABELS_DIRECTORY).is_dir()


def compute_box_checksum(boxes: Iterable[tuple[str, Sequence[float]]]) -> str:
    """Return an order-independent checksum of (class name, xyxy) `boxes`, rounded to CVAT's two decimals."""
    rows = sorted(" ".join([name, *(f"{abs(edge):.2f}" for edge in xyxy)]) for name, xyxy in boxes)
    return hashlib.sha256("\n".join(rows).encode()).hexdigest()[:8]


def mark_model_labels(dataset: Dataset, label_files: Iterable[Path], tree: FileTree) -> Dataset:
    """Set `model_labelled` on the samples whose boxes equal a record in `tree` or near the images or `label_files`."""
    if dataset.format in _FORMATS_WITH_CONFIRMATION:
        return dataset
    directories = {file.parent for file in label_files}
    directories |= {parent.parent / LABELS_DIRECTORY for parent in {sample.path.parent for sample in dataset.samples}}
    paths = {directory / RECORD_FILE for directory in directories}
    paths.update(path for path in tree.with_suffix(".json") if path.name == RECORD_FILE)
    unchanged = set()
    problems = list(dataset.problems)
    for path in sorted(filter(Path.is_file, paths)):
        record = _read_record(path, dataset.names if dataset.format == "yolo" else ())
        images = {sample.path for sample in dataset.samples if _is_unchanged(sample, dataset.names, record)}
        if images:
            unchanged |= images
            image_count = format_count(len(images), "model-labelled image")
            message = f"excludes {image_count} from evaluation. After checking all labels, delete this file"
            problems.append(Problem("model_labelled", str(path), message))
    samples = [replace(sample, model_labelled=sample.path in unchanged) for sample in dataset.samples]
    return replace(dataset, samples=samples, problems=problems)


def _read_record(path: Path, current_names: Sequence[str]) -> _Record:
    root = path.parent.parent
    try:
        document = json.loads(path.read_bytes())
        rows_by_stem = {
            normalise_name(Path(name).stem): np.array(rows.split(), float).reshape(-1, 5)
            for name, rows in document["files"].items()
        }
        names = list(map(str, document.get("names", ())))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise LowsightError(f"{path} is damaged. If a person has checked these labels, delete it.") from error
    with suppress(LabelFileError, KeyError, TypeError):  # Records of release 0.1 have no names.
        names = names or [str(label["name"]) for label in read_json(root / TOOLS_DIRECTORY / CVAT_LABELS_FILE)]
    with suppress(LabelFileError):
        current_names = current_names or read_text(root / CLASSES_FILE).splitlines()
    keys = list(map(get_class_name_key, names))
    keys_by_class_id = defaultdict(set, {class_id: {key} for class_id, key in enumerate(keys)})
    for class_id, key in enumerate(map(get_class_name_key, current_names)):
        if key not in keys:  # A recorded name under another id means that the classes were reordered.
            keys_by_class_id[class_id].add(key)
    return _Record(rows_by_stem, keys_by_class_id)


def _is_unchanged(sample: Sample, names: Sequence[str], record: _Record) -> bool:
    rows = record.rows_by_stem.get(normalise_name(sample.path.stem))
    if rows is None:
        return False
    centres = rows[:, 1:3]
    half_sizes = rows[:, 3:] / 2
    recorded_xyxy = np.hstack([centres - half_sizes, centres + half_sizes]) * np.tile(sample.size_wh, 2)
    is_same_box = match_rounded_boxes(sample.xyxy, recorded_xyxy.clip(0, np.tile(sample.size_wh, 2)))
    class_ids = rows[:, 0].astype(int).tolist()
    # Without a class list, a class is named by its id.
    keys_by_row = [{str(class_id), *record.keys_by_class_id.get(class_id, ())} for class_id in class_ids]
    for index, row in np.argwhere(is_same_box).tolist():
        key = None if sample.ignored[index] else get_class_name_key(names[sample.class_ids[index]])
        is_same_box[index, row] = key in keys_by_row[row]
    is_row_kept = is_same_box.any(axis=0)
    # A box that the reader skipped as invalid was not deleted by the user.
    is_row_kept[[row for row, _ in find_invalid_boxes(recorded_xyxy, sample.size_wh)]] = True
    return bool(is_row_kept.all() and is_same_box.any(axis=1).all())
