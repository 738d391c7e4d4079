"""The files of a training run."""

import json
import shlex
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from PIL import Image

from serve.base.files import acquire_lock, create_file_atomically, require_empty_directory, write_json, write_text
from serve.media.images import read_image
from serve.model.letterbox import Letterbox
from train.config import CONFIG_FILE, TrainConfig
from train.data.dataset import Dataset, Sample
from train.model.weights import BEST_FILE

STATE_FILE = "resume.state"
METRICS_FILE = "metrics.json"
REPORT_FILE = "report.html"
SPLIT_FILE = "split.json"
PARITY_FRAMES_DIRECTORY = "parity-frames"
FOOTAGE_DIRECTORY = "footage"
LOCK_FILE = ".lock"
FORMAT_VERSION = 2
PARITY_FRAME_COUNT = 6


@dataclass(frozen=True)
class TrainingResult:
    """A finished run. It can be passed wherever a run's path can. Scores run from 0 to 1."""

    folder: Path
    names: list[str]
    map50: float | None
    """On the validation set, before the model trained on it. None if there were no ground-truth labels."""
    map50_95: float | None
    untuned_map50: float | None
    """None if the run began from random weights, or has no score."""
    metrics: dict[str, Any] = field(repr=False)
    """Everything in metrics.json."""

    @classmethod
    def read(cls, run: Path) -> "TrainingResult":
        """Read the result of the finished run in the directory `run`."""
        metrics = json.loads((run / METRICS_FILE).read_bytes())
        untuned = metrics["untuned"] and metrics["untuned"][metrics["head"]]["map50"]
        return cls(run, metrics["names"], metrics["map50"], metrics["map50_95"], untuned, metrics)

    @property
    def weights(self) -> Path:
        """The path of the trained checkpoint."""
        return self.folder / BEST_FILE

    @property
    def report(self) -> Path:
        """The path of the HTML report."""
        return self.folder / REPORT_FILE

    def __fspath__(self) -> str:
        return str(self.folder)


def is_finished(run: Path) -> bool:
    """Return True if `run` is complete. metrics.json is written last."""
    return (run / METRICS_FILE).exists() and (run / CONFIG_FILE).exists()


def format_resume_hint(run: Path) -> str:
    """Format the instructions for resuming the interrupted `run`."""
    return f"Stopped. To continue: lowsight train --resume --out {shlex.quote(str(run))}"


def format_continue_hint(run: Path) -> str:
    """Format the instructions for training the finished `run` further."""
    return (
        f"{run} is already finished. To train its model further, start a new run from it:\n"
        f"  lowsight train --weights {shlex.quote(str(run))} --out NEW_RUN\n"
        "That uses the same data, and --epochs sets its length.\n"
        "For more frames or classes, give --data for the old dataset and again for the new."
    )


def require_empty_run(run: Path) -> None:
    """Raise an error unless the directory `run` is empty or missing."""
    require_empty_directory(run, "Pass --resume to continue the run in it, or choose another --out.")


def lock_run(run: Path) -> AbstractContextManager[object]:
    """Lock `run` against other training processes, until the returned context exits."""
    return acquire_lock(run / LOCK_FILE, f"Another process is training in {run}. Wait for it, or stop it first.")


def save_inputs(run: Path, config: TrainConfig, dataset: Dataset) -> None:
    """Save the config, the split and a few images, so that the run can be exported without its dataset."""
    save_config(run, config)
    save_split(run, dataset.get_split("train"), dataset.get_split("val"))
    save_parity_frames(run, dataset.get_split("val"), config.imgsz)


def save_config(run: Path, config: TrainConfig) -> None:
    """Write config.yaml, unless it exists."""
    if not (run / CONFIG_FILE).exists():
        settings = config.model_dump(mode="json")
        write_text(run / CONFIG_FILE, yaml.safe_dump(settings, allow_unicode=True, sort_keys=False))


def save_split(run: Path, train: list[Sample], val: list[Sample]) -> None:
    """Write the paths of the training and validation images to split.json."""
    splits = {"train": train, "val": val}
    write_json(run / SPLIT_FILE, {name: [str(s.path.absolute()) for s in samples] for name, samples in splits.items()})


def save_parity_frames(run: Path, samples: list[Sample], imgsz: int) -> None:
    """Save evenly spaced `samples` at `imgsz`, for the parity check of `export`."""
    for index, sample in enumerate(samples[:: max(1, len(samples) // PARITY_FRAME_COUNT)][:PARITY_FRAME_COUNT]):
        rgb = Letterbox.fit(sample.size_wh, imgsz).scale_image(read_image(sample.path))
        with create_file_atomically(run / PARITY_FRAMES_DIRECTORY / f"{index}.png") as temporary_path:
            Image.fromarray(rgb).save(temporary_path)


def find_parity_frames(checkpoint: Path) -> Path:
    """Return the parity images of the run that holds `checkpoint`, or else ultralytics' two sample photos."""
    from train.model.ultralytics_api import ASSETS

    directory = checkpoint.parent / PARITY_FRAMES_DIRECTORY
    return directory if directory.is_dir() else ASSETS
