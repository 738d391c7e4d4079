"""Example videos for the demo, selected to match a model's training domain."""

from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from pipeline.models import find_model
from serve.apps.demo.config import Example
from serve.base.errors import LowsightError
from serve.media.images import Pixels, read_image
from serve.media.sources import find_sources
from serve.media.video.clip import PAN_RATIO, generate_pan_frames, write_clip
from serve.model.card import ModelCard
from train.config import Condition

CLIP_SIDE = 640
CLIP_FRAME_COUNT = 60
SEVERITY = 0.6
MAX_VIDEOS = 6
MAX_IMAGES = 100
SLIDESHOW_FPS = 5
# An untuned model has a low threshold for all 80 classes. A pan over one photo repeats each weak false positive in
# every frame, so tracking cannot reject it. The street examples therefore filter by class, as a street camera would.
STREET_CLASSES = ("person", "bicycle", "car", "motorcycle", "bus", "truck")


def get_model_examples(model: Path, card: ModelCard) -> list[Example]:
    """Return synthetic scenes for the sample model, training frames for a tuned one, or a street scene."""
    from train import sample

    if sample.is_synthetic_model(card):
        return [Example(name.capitalize(), partial(sample.write_sample_video, name)) for name in sample.CONDITIONS]
    if card.provenance.recipe:
        return [Example("Frames from training", partial(_write_reference_clip, model, 4, None))]
    # A pretrained model's first reference image is a street scene, so there is no underwater example.
    classes = STREET_CLASSES if set(STREET_CLASSES) <= set(card.names) else ()
    return [
        Example(condition.capitalize(), partial(_write_reference_clip, model, 1, condition), classes)
        for condition in ("night", "fog")
    ]


def get_footage_examples(footage: list[Path]) -> list[Example]:
    """Return the first `MAX_VIDEOS` videos in `footage`, and a slideshow of its images."""
    sources = find_sources([str(path) for path in footage])
    files = [(source, source.location) for source in sources if isinstance(source.location, Path)]
    if len(files) < len(sources):
        raise LowsightError("--footage takes videos, images and directories of them. For a camera, use --stream.")
    examples = [Example(source.name, path) for source, path in files if not source.image_path][:MAX_VIDEOS]
    images = [path for source, path in files if source.image_path][:MAX_IMAGES]
    if len(images) > 1:
        return [*examples, Example("Your images", partial(_write_slideshow, images))]
    return [*examples, *(Example(path.name, path) for path in images)]


def _write_reference_clip(model: Path, count: int, condition: Condition | None, video: Path) -> None:
    from train.degradations import degrade

    images = [degrade(rgb, condition, SEVERITY) if condition else rgb for rgb in _load_reference_frames(model)[:count]]
    height, width = np.array(images[0].shape[:2]) * CLIP_SIDE / max(images[0].shape)
    size_wh = _round_to_even(width / (1 + PAN_RATIO)), _round_to_even(height)
    write_clip(video, generate_pan_frames(images, size_wh, CLIP_FRAME_COUNT))


def _load_reference_frames(model: Path) -> list[Pixels]:
    if (path := find_model(model)).is_dir():
        from export.reference import ReferenceData

        return ReferenceData.load(path).inputs
    from train.run_directory import find_parity_frames

    return [read_image(file) for file in sorted(find_parity_frames(path).iterdir())]


def _write_slideshow(files: list[Path], video: Path) -> None:
    height, width = read_image(files[0]).shape[:2]
    scale = min(1, 3 * CLIP_SIDE / max(width, height))
    size_wh = _round_to_even(scale * width), _round_to_even(scale * height)
    images = (np.asarray(ImageOps.pad(Image.fromarray(read_image(file)), size_wh)) for file in files)
    write_clip(video, images, SLIDESHOW_FPS)


def _round_to_even(side: float) -> int:
    return max(2, 2 * round(side / 2))
