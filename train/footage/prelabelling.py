"""`label`: selecting frames of footage, and pre-labelling them for a person to correct."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from serve.base.console import log
from serve.base.counts import format_count
from serve.base.files import create_directory_atomically
from serve.runtimes.loading import LoadedModel
from train.data.dataset import count_objects
from train.data.model_labels import write_model_labels
from train.footage.frames import IMAGES_DIRECTORY, SampledFrames
from train.footage.pseudo_labels import find_reliable_frames
from train.footage.sampling import sample_footage
from train.footage.selection import select_frames
from train.footage.teacher import Teacher, build_exported_teacher, build_teacher, infer_class_names
from train.footage.tool_files import write_tool_files
from train.model.checkpoint import Checkpoint

# The pool to select from has this many frames per requested frame, within this range.
POOL_FACTOR = 8
POOL_SIZE_RANGE = (120, 1000)
STORED_SIDE = 1920


@dataclass(frozen=True)
class LabellingResult:
    """A directory of pre-labelled frames. It can be passed wherever a dataset's path can."""

    folder: Path
    names: list[str]
    images: list[Path]
    boxes: dict[str, int]
    """The number of model-labelled boxes of each class."""

    def __fspath__(self) -> str:
        return str(self.folder)


def prelabel_footage(
    footage: Sequence[Path],
    out: Path,
    count: int,
    model: Checkpoint | LoadedModel | None,
    teacher_name: str | None,
    names: list[str],
    device: torch.device,
) -> LabellingResult:
    """Select the `count` most informative frames, and write them into `out` with a model's boxes."""
    pool_size = max(min(max(POOL_FACTOR * count, POOL_SIZE_RANGE[0]), POOL_SIZE_RANGE[1]), count)
    with create_directory_atomically(out) as directory:
        pool = sample_footage(footage, directory / IMAGES_DIRECTORY, pool_size, STORED_SIDE, burst_frames=1)
        frames = SampledFrames(pool, directory)
        teacher, names = _resolve_teacher(model, teacher_name, names, frames, device)
        candidates = teacher.label_images(frames.paths)
        reliable = find_reliable_frames(candidates, frames.scenes)
        labelled = frames.build_samples(frames.refine_candidates(candidates, reliable))
        selected = select_frames(labelled, frames.scenes.descriptors, len(names), count)
        for rejected_index in set(range(len(frames))) - set(selected):
            frames.paths[rejected_index].unlink()
        samples = [labelled[i] for i in selected]
        write_model_labels(directory, samples, names, teacher.name)
        write_tool_files(directory, samples, names, teacher.name)
        SampledFrames([frames.frames[i] for i in selected], directory).save()
    if len(samples) < count:
        log.warning("The footage gave only %s.", format_count(len(samples), "frame"))
    images = [out / IMAGES_DIRECTORY / sample.path.name for sample in samples]
    return LabellingResult(out, names, images, count_objects(samples, names))


def _resolve_teacher(
    model: Checkpoint | LoadedModel | None,
    teacher_name: str | None,
    names: list[str],
    frames: SampledFrames,
    device: torch.device,
) -> tuple[Teacher, list[str]]:
    if model and not names:
        names = infer_class_names(model, frames.paths, device)
    if isinstance(model, LoadedModel):
        if not teacher_name:
            return build_exported_teacher(model, names), names
        model = None
    return build_teacher(teacher_name, model, names, frames.paths, device), names
