"""Resolution of a MODEL argument: a model directory, a training run, a checkpoint, or a name such as yolov10n."""

import zipfile
from os import PathLike, fspath
from pathlib import Path

from pipeline.outputs import RUNS_DIRECTORY
from serve.base.errors import LowsightError, is_url_like
from serve.model.card import CARD_FILE, VERIFY_FILE, ModelCard
from serve.runtimes import RuntimeName
from serve.runtimes.loading import LoadedModel, list_compatible_runtimes
from serve.runtimes.nvidia import ENGINE_DIRECTORY
from train.config import CONFIG_FILE
from train.model.weights import BEST_FILE, MODEL_NAMES, find_weights, is_model_name

_MODEL_USAGE = (
    f"MODEL is an exported model directory, a run, a .pt file, or one of {', '.join(MODEL_NAMES)}. "
    "It comes first, as in: lowsight detect MODEL FOOTAGE, or lowsight evaluate MODEL --data FRAMES"
)


def find_model(model: str | PathLike) -> Path:
    """Return the model directory or checkpoint file for `model`. Named weights are downloaded on first use."""
    if is_url_like(fspath(model)):
        raise LowsightError(f"A stream URL was given as the model. {_MODEL_USAGE}")
    path = Path(model).expanduser()
    if (path / CARD_FILE).is_file():
        return path
    for checkpoint in (path, path / BEST_FILE, path / "weights" / BEST_FILE):  # The last is ultralytics' run layout.
        if _is_checkpoint(checkpoint):
            return checkpoint
    if is_model_name(fspath(model)):
        return find_weights(fspath(model))
    raise LowsightError(_describe_invalid_model(path))


def find_checkpoint(model: str | PathLike) -> Path:
    """Resolve `model` to a checkpoint file. A model directory is rejected, since it has no PyTorch weights."""
    path = find_model(model)
    if path.is_dir():
        raise LowsightError(f"{path} is an exported model, without PyTorch weights. Pass the run or its .pt file.")
    return path


def find_model_directory(model: str | PathLike) -> Path:
    """Resolve `model` to a model directory. A run or checkpoint is rejected."""
    path = find_model(model)
    if not path.is_dir():
        raise LowsightError(f"{path} is a checkpoint, not a model directory. Run `lowsight export {path}` first.")
    return path


def load_model(model: str | PathLike, runtime: RuntimeName | None = None) -> LoadedModel:
    """Load `model` for inference on `runtime` (default: the fastest available). A checkpoint runs on PyTorch."""
    path = find_model(model)
    if path.is_dir():
        return _load_model_directory(path, runtime)
    if runtime:
        raise LowsightError(f"A checkpoint runs on PyTorch only. For {runtime}, run `lowsight export` on it first.")
    from train.model.runtime import load_for_detection

    return load_for_detection(path)


def find_latest_quickstart() -> Path | None:
    """Return the newest completed `quickstart` directory in runs/, or None."""
    cards = sorted(RUNS_DIRECTORY.glob(f"demo-*/model/{CARD_FILE}"), key=lambda card: card.stat().st_mtime)
    return cards[-1].parents[1] if cards else None


def _load_model_directory(directory: Path, runtime: RuntimeName | None) -> LoadedModel:
    card = ModelCard.load(directory)
    # A directory with an engine for another GPU or TensorRT version gets one for this machine too.
    had_engine = (directory / ENGINE_DIRECTORY).is_dir()
    if runtime == "tensorrt" or (runtime is None and had_engine and "tensorrt" in list_compatible_runtimes(card)):
        from export.verification import ensure_engine

        ensure_engine(directory, card)
    return LoadedModel.from_directory(directory, runtime, card)


def _is_checkpoint(path: Path) -> bool:
    return path.is_file() and (path.suffix == ".pt" or zipfile.is_zipfile(path))


def _describe_invalid_model(path: Path) -> str:
    if not path.exists():
        return f"There is no model at {path}. {_MODEL_USAGE}"
    if path.is_file() and (path.parent / CARD_FILE).is_file():
        return f"{path} is one file of a model directory. Pass the directory: {path.parent}"
    if path.is_file():
        return f"{path} is not a PyTorch checkpoint. {_MODEL_USAGE}"
    if (path / VERIFY_FILE).exists():
        return f"{path} has no {CARD_FILE}: its export failed a check (see {VERIFY_FILE}), or the copy is incomplete."
    if (path / CONFIG_FILE).exists():
        return f"The run in {path} has no {BEST_FILE} yet. Continue it with: lowsight train --resume --out {path}"
    return f"{path} has no {CARD_FILE} or {BEST_FILE}. {_MODEL_USAGE}"
