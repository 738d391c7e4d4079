"""Resolving the image names in label files, and recording the files that cause problems."""

import math
from collections.abc import Container, Sequence
from pathlib import Path

from serve.media.images import UnreadableImageError, read_size_and_orientation
from train.data.backgrounds import has_background_name
from train.data.dataset import Problem
from train.data.modalities import parse_modality
from train.data.references import Reference, find_conflicting_directory, make_reference
from train.data.tree import FileTree, normalise_name, parse_path


class ImageLocator:
    """Finds the images that labels refer to. Matches in `mismatches`, from an earlier pass, count as missing."""

    def __init__(self, tree: FileTree, mismatches: Container[Reference] = ()) -> None:
        self.tree = tree
        self.problems: list[Problem] = []
        self.handled_files: set[Path] = set()
        """The files that were read or reported. Any other image or label file is reported as unused afterwards."""
        self.references: set[Reference] = set()
        self.listed_images: Container[Path] | None = None
        """The only images that may share a label file, if the format lists its images separately."""
        self._mismatches = mismatches
        self._modality_specific: set[Path] = set()

    def report_problem(self, kind: str, file: Path, message: str, line: int | None = None) -> None:
        """Record a `Problem`, and mark `file` as handled."""
        self.handled_files.add(file)
        self.problems.append(Problem(kind, str(file), message, line))

    def skip_ambiguous_images(self, images: Sequence[Path], label_file: Path) -> None:
        """Report and exclude different `images` that all match one label."""
        choices = " or ".join(map(self.tree.format_path, images[:3]))
        more = f" or {len(images) - 3} more" if len(images) > 3 else ""
        hint = "Rename or move one of them. For an aligned pair, use directories named visible and infrared"
        self.report_problem("ambiguous_image", label_file, f"could label {choices}{more}; skipped. {hint}")
        self.handled_files.update(images)

    def find_images(self, name: str, label_file: Path) -> list[Path]:
        """Return the images that the path `name` in `label_file` could mean, without reporting a problem."""
        images = []
        # A directory that `name` specifies and that exists is significant, even if none of its images is labelled.
        if sibling := self.tree.image_by_directory_name.get(normalise_name(parse_path(name).parent.name)):
            self.references.add(make_reference(name, label_file, sibling, self.tree))
        for image in self.tree.find_images(name, label_file):
            reference = make_reference(name, label_file, image, self.tree)
            if has_background_name(image, self.tree):  # The docs tell users to move such images.
                images.append(image)
            elif reference not in self._mismatches:
                self.references.add(reference)
                images.append(image)
        return images

    def find_image(self, name: str, label_file: Path) -> Path | None:
        """Return the image that the path `name` in `label_file` means, or report that it is missing or ambiguous.

        For a visible and infrared pair that shares the label, the result is one of the two.
        """
        images = self.find_images(name, label_file)
        if not images:
            others = self.tree.find_images(name, label_file)
            note = f" ({self.tree.format_path(others[0])} is in another directory)" if others else ""
            message = f"labels {name[:200]!r}, but there is no such image{note}; skipped"
            self.report_problem("missing_image", label_file, message)
            return None
        if parse_modality([name]).modality:
            self._modality_specific.update(images)
        pair = self.get_images_sharing_label(images[0], label_file)
        if not set(images).issubset(pair):
            self.skip_ambiguous_images(images, label_file)
            return None
        self.check_directory(name, label_file, images[0])
        return next((image for image in (*images, *pair) if self._is_listed(image)), images[0])

    def check_directory(self, name: str, label_file: Path, image: Path) -> None:
        """Warn if `image` matches the path `name` by file name only: its directory was renamed, or is another's."""
        directory = find_conflicting_directory(name, label_file, image, self.tree)
        if directory and not has_background_name(image, self.tree):
            message = (
                f"is not the directory {directory[:200]!r} that the labels name; its images are matched by file name. "
                "If they are different images, remove those labels or add the missing directory"
            )
            self.problems.append(Problem("ambiguous_directory", str(image.parent), message))

    def get_images_sharing_label(self, image: Path, label_file: Path) -> list[Path]:
        """Return `image`, then its other modalities unless the labels are specific to one modality."""
        if image in self._modality_specific or self.tree.modalities.is_modality_specific(label_file):
            return [image]
        return [image, *self.tree.modalities.find_other_modalities(image)]

    def read_headers(self, image: Path, label_file: Path, is_scalable: bool) -> dict[Path, tuple[tuple[int, int], int]]:
        """Return the displayed size and EXIF orientation of `image` and the images that share its `label_file`.

        Unreadable images are reported and omitted, as is a pair whose sizes differ. `is_scalable` means that the
        boxes can be scaled, so that equal aspect ratios suffice.
        """
        _, *others = self.get_images_sharing_label(image, label_file)
        paths = [image, *filter(self._is_listed, others)]
        self.handled_files.update([label_file, *paths])
        headers = {}
        for path in paths:
            try:
                headers[path] = read_size_and_orientation(path)
            except UnreadableImageError as error:
                self.report_problem("unreadable_image", path, f"{error.reason}; image skipped")
        sizes_wh = {size_wh for size_wh, _ in headers.values()}
        ratios = [width / height for width, height in sizes_wh]
        if len(sizes_wh) <= 1 or (is_scalable and math.isclose(min(ratios), max(ratios), rel_tol=0.01)):
            return headers
        choices = " and ".join("{} ({}×{})".format(self.tree.format_path(path), *headers[path][0]) for path in headers)
        message = f"could label {choices}, whose sizes do not match; skipped. Give each modality its own labels"
        self.report_problem("ambiguous_image", label_file, message)
        return {}

    def _is_listed(self, image: Path) -> bool:
        return self.listed_images is None or image in self.listed_images
