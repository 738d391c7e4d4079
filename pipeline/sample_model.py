"""The models that `quickstart` creates, and that `demo` uses by default."""

import shlex
from pathlib import Path

from pipeline.detect import detect
from pipeline.examples import get_footage_examples, get_model_examples
from pipeline.export import export
from pipeline.models import find_checkpoint
from pipeline.outputs import open_output_directory
from pipeline.train import train
from serve.base.console import log
from serve.model.card import ModelCard
from train.model.weights import SCRATCH_SUFFIX, WeightsUnavailableError, find_weights

DEFAULT_WEIGHTS = "yolov10n"
EPOCHS_FROM_SCRATCH = 10
# A model trained only on daylight images has low scores in the dark.
UNTUNED_CONF = 0.1


def create_sample_model(out: Path | None, weights: str | None) -> Path:
    """Create a model and run it on example videos. Return the output directory.

    Pretrained weights are not fine-tuned, since synthetic data would reduce their accuracy on real footage.
    """
    with open_output_directory(out, "demo") as directory:
        weights = weights or _resolve_default_weights()
        if weights.endswith(SCRATCH_SUFFIX):
            _train_on_synthetic_data(weights, directory)
        else:
            log.info("Exporting and verifying")
            export_untuned(weights, directory / "model")
        log.info("Detecting in the examples")
        examples = get_model_examples(directory / "model", ModelCard.load(directory / "model"))
        for example in examples:
            example.generate_video(example.get_source(directory / "videos"))
        classes = sorted({name for example in examples for name in example.classes})
        detect(str(directory / "model"), [str(directory / "videos")], directory / "detections", classes=classes or None)
    log.info("Done. Play the videos in %s, or run: lowsight demo %s", directory / "detections", directory / "model")
    return directory


def create_footage_model(out: Path | None, weights: str | None, footage: list[Path], classes: list[str] | None) -> Path:
    """Adapt `weights` to unlabelled `footage`, and export the untuned and tuned models. Return the output directory."""
    get_footage_examples(footage)  # Validates the paths before any download.
    with open_output_directory(out, "demo") as directory:
        initial_weights = str(find_weights(weights or DEFAULT_WEIGHTS))
        log.info("Adapting to your footage")
        run = train(out=directory / "run", footage=footage, classes=classes, weights=initial_weights)
        log.info("Exporting and verifying")
        export(run.folder, directory / "model")
        export_untuned(initial_weights, directory / "untuned")
    arguments = [
        *map(str, list_demo_models(directory)),
        *(word for path in footage for word in ("--footage", str(path))),
    ]
    log.info("Done. To see untuned beside tuned, run: lowsight demo %s", shlex.join(arguments))
    return directory


def export_untuned(weights: str, out: Path) -> None:
    """Export pretrained `weights` with a low-light threshold. A tuned run keeps its head and thresholds."""
    from train.model.checkpoint import load_checkpoint

    if load_checkpoint(find_checkpoint(weights)).tuning.recipe:
        export(weights, out)
        return
    export(weights, out, head="nms")
    card = ModelCard.load(out)
    card.model_copy(update={"thresholds": card.thresholds.model_copy(update={"conf": UNTUNED_CONF})}).save(out)


def list_demo_models(directory: Path) -> list[Path]:
    """List the model directories in a `quickstart` directory, in display order."""
    return [path for path in (directory / "untuned", directory / "model") if path.exists()]


def _train_on_synthetic_data(weights: str, directory: Path) -> None:
    from train.sample import IMGSZ, write_sample_dataset

    log.info("Generating the sample")
    write_sample_dataset(directory / "data")
    log.info("Training")
    train(directory / "data", directory / "run", weights=weights, epochs=EPOCHS_FROM_SCRATCH, imgsz=IMGSZ)
    log.info("Exporting and verifying")
    export(directory / "run", directory / "model", precision="fp32")  # This small model is fast in FP32.


def _resolve_default_weights() -> str:
    """Return the pretrained weights, or random initialization if they cannot be downloaded."""
    try:
        return str(find_weights(DEFAULT_WEIGHTS))
    except WeightsUnavailableError as error:
        log.warning("%s\nUntil then, a model is trained from scratch, for synthetic images only.", error)
        return f"{DEFAULT_WEIGHTS}{SCRATCH_SUFFIX}"
