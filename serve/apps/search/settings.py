"""The settings that a search's results depend on. A search resumes only with equal settings."""

from dataclasses import dataclass
from pathlib import Path

from serve.base.files import compute_sha256, walk_files
from serve.model.card import CARD_FILE, ModelCard


@dataclass(frozen=True)
class SearchSettings:
    """What a stored result depends on, apart from its file. The field names are stored keys."""

    model: str
    """The checksum of the model's files."""
    runtime: str | None
    """None for a checkpoint, which runs on PyTorch."""
    conf: float | None
    classes: list[str] | None
    no_suppress_stationary: bool | None = None
    """True or None, since a search from an earlier release has not stored this key."""


def list_model_files(model: Path) -> dict[str, Path]:
    """Return the files of a model directory or a checkpoint, by location-independent name."""
    if not model.is_dir():
        return {"model.pt": model}
    listed = {CARD_FILE, *ModelCard.load(model).files}
    return {
        f"model/{name}": path for path in walk_files(model) if (name := path.relative_to(model).as_posix()) in listed
    }


def compute_model_checksum(model: Path) -> str:
    """Return the SHA-256 of a checkpoint, or of a directory's card, which lists its other files' checksums."""
    return compute_sha256(model / CARD_FILE if model.is_dir() else model)
