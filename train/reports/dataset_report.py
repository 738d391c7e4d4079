"""`check`: a dataset's summary.json and report.html."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from serve.base.files import create_directory_atomically, write_json
from serve.detections import compute_box_areas
from train.data.dataset import ANY_CLASS, SPLITS, Problem, Sample, count_boxes
from train.data.inspection import Inspection
from train.data.splits import split_for_training
from train.degradations import DEGRADATIONS, degrade
from train.reports.figures import plot_histogram, read_scaled_image, render_frame, render_labelled_frame, to_jpeg_url
from train.reports.page import write_page

SAMPLE_FRAME_COUNT = 9
MAX_EXAMPLE_PAIRS = 12
THUMBNAIL_SIDE = 256
# At a 640 px input, a box with a shorter side than this is smaller than a cell of the finest feature map.
TINY_SIDE = 8


@dataclass(frozen=True)
class CheckResult:
    """A dataset's statistics and problems. `folder` is the output directory."""

    folder: Path
    images: int
    boxes: int
    classes: dict[str, int]
    """The number of boxes of each class."""
    split_verdict: Literal["sound", "leaks", "none"]
    problems: list[Problem]
    summary: dict[str, Any] = field(repr=False)
    """Everything in summary.json."""

    @property
    def report(self) -> Path:
        """The path of the HTML report."""
        return self.folder / "report.html"


def write_dataset_report(inspection: Inspection, title: str, out: Path) -> CheckResult:
    """Write report.html and summary.json, with the split that training would use and the problems that it has."""
    samples = inspection.dataset.samples
    names = inspection.dataset.names
    summary = summarise_dataset(inspection)
    problems = [Problem(**problem) for problem in summary["problems"]]
    sides = _compute_box_sides(samples)
    box_counts = [len(sample.xyxy) for sample in samples]
    statistics = inspection.image_statistics
    charts = [
        plot_histogram("Box sizes", "Side in pixels at a 640 px input", sides.clip(max=256), (0, 256)),
        plot_histogram("Boxes in each image", "Boxes", box_counts, (0, max(32, *box_counts))),
        plot_histogram("Brightness", "Mean grey level", [each.brightness for each in statistics], (0, 255)),
        plot_histogram("Contrast", "Grey-level standard deviation", [each.contrast for each in statistics], (0, 128)),
    ]
    displayed_samples = samples[:: max(1, len(samples) // SAMPLE_FRAME_COUNT)][:SAMPLE_FRAME_COUNT]
    preview_image = read_scaled_image(displayed_samples[len(displayed_samples) // 2])
    frames = [{"name": sample.path.name, "url": render_labelled_frame(sample, names)} for sample in displayed_samples]
    with create_directory_atomically(out) as directory:
        write_page(
            directory / "report.html",
            "dataset.html",
            title=title,
            summary=summary,
            problems=problems,
            charts=charts,
            frames=frames,
            previews=[{"name": name, "url": to_jpeg_url(degrade(preview_image, name))} for name in DEGRADATIONS],
            leaks=[_render_example_pair(samples, indices) for indices in inspection.leaks[:MAX_EXAMPLE_PAIRS]],
            copies=[_render_example_pair(samples, indices) for indices in inspection.copies[:MAX_EXAMPLE_PAIRS]],
        )
        write_json(directory / "summary.json", summary)
    counts = {key: summary[key] for key in ("images", "boxes", "classes", "split_verdict")}
    return CheckResult(out, **counts, problems=problems, summary=summary)


def summarise_dataset(inspection: Inspection) -> dict[str, Any]:
    """Return the contents of summary.json, which is the only source of the numbers on the page.

    The totals count every image. `splits` and `exact_copies` partition them, as training would.
    """
    dataset = inspection.dataset
    samples = dataset.samples
    training_dataset = split_for_training(inspection)
    partition: dict[str, list[Sample]] = {split: training_dataset.get_split(split) for split in SPLITS}
    used_paths = {sample.path for sample in training_dataset.samples}
    partition["exact_copies"] = [sample for sample in samples if sample.path not in used_paths]
    sides = _compute_box_sides(samples)

    def list_paths(sets: list[list[int]]) -> list[list[str]]:
        return [[str(samples[i].path) for i in members] for members in sets]

    split_verdict = "leaks" if inspection.leaks else "sound"
    return {
        "format": dataset.format,
        **_count_contents(samples, dataset.names),
        "ignored_boxes": sum(int(sample.ignored.sum()) for sample in samples),
        "background_images": sum(not len(sample.xyxy) for sample in samples),
        "tiny_box_fraction": float((sides < TINY_SIDE).mean()) if len(sides) else 0.0,
        "model_labelled_images": sum(sample.model_labelled for sample in samples),
        "splits": {split: len(partition[split]) for split in SPLITS if partition[split]},
        "partition": {name: _count_contents(members, dataset.names) for name, members in partition.items() if members},
        "split_verdict": split_verdict if dataset.get_split("val") or dataset.get_split("test") else "none",
        "exact_copies": len(partition["exact_copies"]),
        "copy_sets": list_paths(inspection.copies),
        "related_sets": list_paths([group for group in inspection.groups if len(group) > 1]),
        "pairs": list_paths(inspection.pairs),
        "leaks": list_paths(inspection.leaks),
        "problems": [asdict(problem) for problem in training_dataset.problems],
    }


def _compute_box_sides(samples: list[Sample]) -> np.ndarray:
    """Return the square root of each box's area, in pixels of a 640 px input."""
    return np.concatenate([np.sqrt(compute_box_areas(sample.xyxy)) * 640 / max(sample.size_wh) for sample in samples])


def _count_contents(samples: list[Sample], names: list[str]) -> dict[str, Any]:
    return {
        "images": len(samples),
        "boxes": sum(len(sample.xyxy) for sample in samples),
        "classes": count_boxes(samples, names),
        "ignore_regions": sum(int((sample.class_ids == ANY_CLASS).sum()) for sample in samples),
    }


def _render_example_pair(samples: list[Sample], indices: list[int]) -> list[dict[str, str]]:
    """Return thumbnails of two of the samples at `indices`, from different splits if possible."""
    members = [samples[index] for index in indices]
    other = next((sample for sample in members if sample.split != members[0].split), members[1])
    return [
        {
            "name": f"{sample.split}: {sample.path.name}" if sample.split else sample.path.name,
            "url": render_frame(sample, side=THUMBNAIL_SIDE),
        }
        for sample in (members[0], other)
    ]
