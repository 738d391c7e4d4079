"""Building a `Dataset` from the output of a format reader, with box validation and problem reporting."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from serve.base.errors import LowsightError
from serve.model.class_names import get_class_name_key
from train.data.backgrounds import find_backgrounds, find_unlabelled_tail, has_background_name
from train.data.boxes import Box, find_invalid_boxes, merge_groups
from train.data.classes import EMPTY_IMAGE_LABELS, ClassRegistry, remap_classes
from train.data.dataset import ANY_CLASS, Dataset, Problem, Sample, Split
from train.data.geometry import NotABoxError, fit_to_image
from train.data.locator import ImageLocator
from train.data.orientation import OrientationResolver
from train.data.parsing import LabelFileError
from train.data.references import Reference
from train.data.tree import FileTree
from train.data.unused import find_possible_label_files

__all__ = ["Box", "DatasetBuilder"]

MAX_BOXES_PER_IMAGE = 10_000
_BACKGROUND_HINT = "If it shows no object, move it into a subdirectory named background"


class DatasetBuilder(ImageLocator):
    """Collects the images, boxes and problems that a format reader finds.

    `mismatches` and `is_exif_applied` are the results of an earlier pass over the same label files.
    """

    def __init__(self, tree: FileTree, mismatches: Container[Reference] = (), is_exif_applied: bool = False) -> None:
        super().__init__(tree, mismatches)
        self.classes = ClassRegistry()
        self.samples: dict[Path, Sample] = {}
        self.conflict: LowsightError | None = None
        """The first image with two different sets of labels. `build` raises it, as a second pass may resolve it."""
        self._label_files: dict[Path, Path] = {}
        self._tags: dict[Path, Sequence[str]] = {}
        self._paired_samples: list[tuple[Path, Sample]] = []
        self.orientations = OrientationResolver()
        self._is_exif_applied = is_exif_applied

    def parse_box(self, label_file: Path, location: int | str, parse: Callable[..., Box], *args: object) -> Box | None:
        """Return `parse(*args)`, or report its ValueError and return None. `location` is as for `skip_box`."""
        try:
            box = parse(*args)
        except ValueError as error:
            self.skip_box(label_file, error, location)
            return None
        return box._replace(line=location) if isinstance(location, int) else box

    def skip_box(self, label_file: Path, reason: object, location: int | str | None = None) -> None:
        """Report an unreadable box. `location` is a line number, or a description such as "shape 3"."""
        kind = "not_a_box" if isinstance(reason, NotABoxError) else "unreadable_label"
        if isinstance(location, str):
            self.report_problem(kind, label_file, f"{location}: {reason}; box skipped")
        else:
            self.report_problem(kind, label_file, f"{reason}; box skipped", location)

    def skip_image(self, image: Path | None, error: LabelFileError) -> None:
        """Exclude an image whose label file is unreadable, so that it is not used as a negative."""
        message = f"{error.reason}; {image.name if image else 'its image'} is skipped"
        self.report_problem("unreadable_label", error.path, message, error.line)
        self.handled_files.update([image] if image else [])

    def add(
        self,
        image: Path,
        label_file: Path,
        boxes: Sequence[Box | None],
        split: Split | None = None,
        *,
        normalised: bool = False,
        declared_wh: tuple[float, float] | None = None,
        coco_id: int | None = None,
        tags: Sequence[str] = (),
    ) -> None:
        """Add `image` with its `boxes`, in which None stands for an unreadable box.

        Coordinates are in pixels, or from 0 to 1 if `normalised`. `declared_wh` is the image size according to
        `label_file`. `tags` are image-level labels: an image tagged with a class is not a negative.
        """
        if len(boxes) > MAX_BOXES_PER_IMAGE:
            raise LowsightError(f"{label_file} has {len(boxes)} boxes per image; the limit is {MAX_BOXES_PER_IMAGE}.")
        headers = self.read_headers(image, label_file, is_scalable=normalised or bool(declared_wh))
        merged, ambiguous = merge_groups(box for box in boxes if box is not None)
        for box in ambiguous:
            message = (
                f"{image.name}: group {box.group_id} has several {box.label} rectangles; each is used as one object. "
                "If they are parts of one object, draw one rectangle around them"
            )
            self.report_problem("ambiguous_group", label_file, message)
        for path, (size_wh, orientation) in headers.items():
            xyxy = np.array([box.xyxy for box in merged], np.float64).reshape(-1, 4).clip(-1e12, 1e12)
            if normalised:
                xyxy *= np.tile(size_wh, 2)
            else:
                self.orientations.observe_boxes(path, xyxy, size_wh, orientation)
                if declared_wh and declared_wh != size_wh:
                    xyxy, warning = fit_to_image(xyxy, declared_wh, size_wh, orientation, self._is_exif_applied)
                    if warning:
                        self.report_problem("wrong_size", label_file, f"{path.name}: {warning}")
            sample = Sample(path, size_wh, *self._validate_boxes(merged, xyxy, size_wh, label_file), split)
            if boxes and not len(sample.xyxy):
                self.skip_image(path, LabelFileError(label_file, "no box is usable"))
            elif path == image:
                self._store_sample(replace(sample, coco_id=coco_id), label_file, tags)
            else:
                self._paired_samples.append((image, sample))

    def select_backgrounds(
        self, images: list[Path], labelled: Iterable[Path] = (), has_split: bool = False
    ) -> set[Path]:
        """Report the `images` without a label file, and return those that the reader should add as negatives."""
        labelled = self.handled_files.union(labelled)
        # The other modality of a labelled image shows its objects, whether or not it shares the labels.
        labelled.update([other for image in labelled for other in self.tree.modalities.find_other_modalities(image)])
        backgrounds = find_backgrounds(images, labelled, self.tree, has_split)
        for image, label_file in find_possible_label_files(backgrounds, self.tree, self.handled_files).items():
            backgrounds.remove(image)
            message = f"has no label file, but its labels may be in {self.tree.format_path(label_file)}; skipped"
            self.report_problem("not_labelled", image, f"{message}. Rename, convert or remove that file")
        for image in images:
            if image in backgrounds:
                self.report_problem("no_label_file", image, "has no label file; used as a background image")
            elif image not in labelled and image not in self.handled_files:
                self.report_problem("not_labelled", image, f"has no label file; skipped. {_BACKGROUND_HINT}")
        return backgrounds

    def select_remaining_backgrounds(self) -> list[Path]:
        """Apply `select_backgrounds` to the directories of the added images. Call it after reading all label files."""
        tree = self.tree
        directories = {image.parent for image in self.samples}
        images = [path for path in tree.images if path.parent in directories or has_background_name(path, tree)]
        return [] if tree.selected_file else sorted(self.select_backgrounds(images))

    def drop_unlabelled_tail(self, job_images: Iterable[Path]) -> None:
        """Remove a long run of images without boxes from the end of a labelling job."""
        images = [image for image in job_images if image in self.samples]
        without_boxes = {image for image in images if not len(self.samples[image].xyxy)}
        for image in find_unlabelled_tail(images, without_boxes, self.tree):
            del self.samples[image]
            self.report_problem("not_labelled", image, f"follows the last labelled image; skipped. {_BACKGROUND_HINT}")

    def build(self, label_format: str) -> Dataset:
        """Return the collected dataset, with final class ids."""
        if self.conflict:
            raise self.conflict
        self._drop_tagged_without_boxes()
        for source, sample in self._paired_samples:
            # An image's own labels take precedence over those of its other modality.
            if source in self.samples and sample.path not in self.samples:
                self.samples[sample.path] = replace(sample, model_labelled=self.samples[source].model_labelled)
        samples = list(map(self.orientations.orient_sample, self.samples.values()))
        used_ids = {class_id for sample in samples for class_id in sample.class_ids.tolist()}
        names, new_ids, warnings = self.classes.resolve_names(used_ids)
        problems = self.problems + [Problem("class_names", str(self.tree.root), warning) for warning in warnings]
        problems += self.orientations.find_problems()
        coco_ids = {name: coco_id for name, coco_id in self.classes.coco_ids.items() if name in names}
        return Dataset(names, remap_classes(samples, new_ids), list(dict.fromkeys(problems)), label_format, coco_ids)

    def _validate_boxes(
        self, boxes: list[Box], xyxy: np.ndarray, size_wh: tuple[int, int], label_file: Path
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the clipped corners, class ids and ignore flags of the usable `boxes`, and report the others."""
        xyxy = np.sort(xyxy.reshape(-1, 2, 2), axis=1).reshape(-1, 4)  # A box may be dragged from any corner.
        clipped = xyxy.clip(0, np.tile(size_wh, 2)).astype(np.float32)
        reasons = dict(find_invalid_boxes(xyxy, size_wh))
        first_indices: dict[tuple[str, bytes], int] = {}
        for index, box in enumerate(boxes):
            if index in reasons:
                self.skip_box(label_file, reasons[index], box.line)
            elif first_indices.setdefault((box.label, clipped[index].tobytes()), index) != index:
                self.report_problem("repeated_box", label_file, "the same box is listed twice; one is used", box.line)
        kept = list(first_indices.values())
        class_ids = np.array([self.classes.register_name(boxes[index].label) for index in kept], np.int64)
        ignored = np.array([boxes[index].ignored for index in kept], bool) | (class_ids == ANY_CLASS)
        return clipped[kept], class_ids, ignored

    def _drop_tagged_without_boxes(self) -> None:
        class_keys = self.classes.get_name_keys().difference(EMPTY_IMAGE_LABELS)
        for image, tags in self._tags.items():
            tag = next((tag for tag in tags if get_class_name_key(tag) in class_keys), None)
            if tag is not None and image in self.samples and not len(self.samples[image].xyxy):
                del self.samples[image]
                self.report_problem("not_labelled", image, f"is tagged {tag!r} but has no box; skipped. Draw the box")

    def _store_sample(self, sample: Sample, label_file: Path, tags: Sequence[str]) -> None:
        """Store `sample`, unless its image already has one. In that case, compare their labels and splits."""
        if tags:
            self._tags[sample.path] = tags
        stored = self.samples.setdefault(sample.path, sample)
        stored_file = self._label_files.setdefault(sample.path, label_file)
        if stored is sample or self.conflict:
            return
        if _list_rows(stored) != _list_rows(sample):
            files = f"Two entries in {label_file}" if stored_file == label_file else f"{stored_file} and {label_file}"
            self.conflict = LowsightError(
                f"{files} give different labels for {self.tree.format_path(sample.path)}. Pass the JSON file or XML "
                "file that you mean, remove the other labels, or add their image if it is missing."
            )
        if stored.split and sample.split and stored.split != sample.split:
            message = f"lists {sample.path.name}, which is also in {stored.split}; it is used there only"
            self.report_problem("leak", label_file, message)


def _list_rows(sample: Sample) -> list[list[float]]:
    return sorted(np.c_[sample.class_ids, sample.xyxy].tolist())
