"""The command lines that are timed against each other."""

import hashlib
import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml
from PIL import Image

from serve.base.console import log
from serve.base.environment import configure_ultralytics_environment
from serve.base.errors import LowsightError
from serve.base.files import compute_sha256, create_directory_atomically
from serve.media.images import Pixels
from serve.model.card import ModelCard
from serve.runtimes import list_available_runtimes

BASELINE_COMMAND = [sys.executable, str(Path(__file__).with_name("baseline.py"))]
LOWSIGHT_NAME = "Lowsight"


@dataclass(frozen=True)
class Candidate:
    """A program to be timed."""

    name: str
    build_command: Callable[[Path, Path, bool], list[str]]
    """Builds its command line from the source, the output directory, and whether to write annotated output."""


def create_lowsight_candidate(detect_command: list[str], model: Path, *options: str) -> Candidate:

    def build_command(source: Path, output_directory: Path, annotate: bool) -> list[str]:
        video_option = "--video" if annotate else "--no-video"
        return [*detect_command, str(model), str(source), "--out", str(output_directory), video_option, *options]

    return Candidate(" ".join([LOWSIGHT_NAME, *options]), build_command)


def create_baselines(
    checkpoint: Path, card: ModelCard, frames: list[Pixels], fastest_only: bool, cache_directory: Path
) -> list[Candidate]:
    """Return ultralytics candidates for the checkpoint, its ONNX export and its fastest export, sized as `frames`."""
    shape = list(frames[0].shape[:2])
    use_nms = None if card.head == "nms" else False
    if "tensorrt" in list_available_runtimes():
        fastest = {"TensorRT FP16": {"format": "engine", "quantize": 16, "imgsz": shape}}
    else:
        fastest = {"OpenVINO INT8": {"format": "openvino", "quantize": 8, "imgsz": shape}}
    common_settings = {"conf": card.thresholds.conf, "iou": card.thresholds.nms_iou, "nms": use_nms}
    baselines = [] if fastest_only else [create_baseline(".pt", checkpoint, common_settings | {"imgsz": max(shape)})]
    other_formats = {} if fastest_only else {"ONNX": {"format": "onnx", "imgsz": max(shape), "simplify": False}}
    for name, settings in (other_formats | fastest).items():
        try:
            model = export_with_ultralytics(
                checkpoint, settings | {"nms": use_nms}, frames, card.names, cache_directory
            )
        except subprocess.CalledProcessError as error:
            log.warning("ultralytics could not export %s, so it is skipped: %s", name, error.stderr.splitlines()[-1])
        else:
            baselines.append(create_baseline(name, model, common_settings | {"imgsz": settings["imgsz"]}))
    if not baselines:
        raise LowsightError("No baseline could be exported. Omit --fastest-only.")
    return baselines


def export_with_ultralytics(
    checkpoint: Path, settings: dict, frames: list[Pixels], names: list[str], cache_directory: Path
) -> Path:
    """Export with ultralytics, or return the result cached in `cache_directory`. INT8 is calibrated on `frames`."""
    configure_ultralytics_environment()  # The baseline's subprocess inherits the environment.
    cache_key = [compute_sha256(checkpoint), settings, *map(version, ("ultralytics", "openvino"))]
    digest = hashlib.sha256(repr(cache_key).encode())
    for image in frames:
        digest.update(image.tobytes())
    export_directory = cache_directory / f"{settings['format']}-{digest.hexdigest()[:16]}"
    if not export_directory.exists():
        log.info("Exporting with ultralytics, to %s", settings["format"])
        with (
            create_directory_atomically(export_directory) as staging_directory,
            TemporaryDirectory() as temporary_directory,
        ):
            if settings.get("quantize") == 8:
                dataset = _write_calibration_dataset(frames, names, Path(temporary_directory, "calibration"))
                settings = settings | {"data": str(dataset)}
            arguments = ["export", str(shutil.copy(checkpoint, temporary_directory)), json.dumps(settings)]
            process = subprocess.run([*BASELINE_COMMAND, *arguments], capture_output=True, text=True, check=True)
            shutil.move(Path(process.stdout.splitlines()[-1]), staging_directory)
    return next(export_directory.glob("[!.]*"))


def create_baseline(name: str, model: Path, settings: dict) -> Candidate:
    def build_command(source: Path, output_directory: Path, annotate: bool) -> list[str]:
        run_settings = {"source": str(source), "project": str(output_directory), "save": annotate}
        return [*BASELINE_COMMAND, "predict", str(model), json.dumps(settings | run_settings)]

    return Candidate(f"ultralytics {name}", build_command)


def _write_calibration_dataset(frames: list[Pixels], names: list[str], directory: Path) -> Path:
    (directory / "images").mkdir(parents=True)
    for index, image in enumerate(frames):
        Image.fromarray(image).save(directory / "images" / f"{index}.png")
    path = directory / "data.yaml"
    path.write_text(yaml.safe_dump({"train": "images", "val": "images", "names": names}))
    return path
