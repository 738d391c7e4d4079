"""Locating and downloading pretrained weights, and the photos that `--keep` rehearses on."""

import ssl
import zipfile
import zlib
from pathlib import Path

from serve.base.console import log
from serve.base.environment import get_cache_root
from serve.base.errors import LowsightError, is_url_like
from serve.base.files import create_file_atomically
from train.environment import PHOTOS_URL, get_weights_url

BEST_FILE = "best.pt"
VALIDATED_FILE = "validated.pt"
MODEL_NAMES = tuple(f"yolov10{size}" for size in "nsmblx")
SCRATCH_SUFFIX = "-scratch"
DOWNLOAD_TIMEOUT_SECONDS = 30


class WeightsUnavailableError(LowsightError):
    """Pretrained weights are not cached and could not be downloaded."""


def is_model_name(text: str) -> bool:
    """Return True if `text` names pretrained weights, such as "yolov10n" or "YOLOv10n.pt"."""
    return text.lower().removesuffix(".pt") in MODEL_NAMES


def find_weights(name_or_path: str) -> Path:
    """Resolve a file, a run directory or a model name to a checkpoint. A name is downloaded once, into the cache."""
    path = Path(name_or_path).expanduser()
    for candidate in (path, path / BEST_FILE, path / "weights" / BEST_FILE):  # The last is in an ultralytics run.
        if candidate.is_file():
            return candidate
    if is_url_like(name_or_path):
        raise LowsightError("Weights cannot be read from a URL. Download the .pt file, and pass its path.")
    if not is_model_name(name_or_path):
        raise LowsightError(
            f"There is no checkpoint at {path}. Pass a run, a .pt file, or one of {', '.join(MODEL_NAMES)}."
        )
    filename = f"{name_or_path.lower().removesuffix('.pt')}.pt"
    advice = "Get it from https://docs.ultralytics.com/models/yolov10 and pass its path"
    return _fetch_archive(get_weights_url(), get_cache_root() / "weights" / filename, advice)


def find_validated_weights(checkpoint: Path | None) -> Path | None:
    """Return the validated.pt beside a run's best.pt, if any: the weights before training on the validation frames."""
    if checkpoint and checkpoint.name == BEST_FILE and checkpoint.with_name(VALIDATED_FILE).is_file():
        return checkpoint.with_name(VALIDATED_FILE)
    return None


def fetch_public_photos() -> Path:
    """Return a zip of 128 images from COCO's training set, for rehearsal. It is downloaded once, into the cache."""
    advice = "Pass a directory of photos that show the classes to keep as --rehearse"
    return _fetch_archive(get_weights_url(PHOTOS_URL), get_cache_root() / "photos" / "coco128.zip", advice)


def _fetch_archive(base_url: str, path: Path, advice: str) -> Path:
    """Download `path.name` from `base_url` unless `path` exists. It must be a zip with valid CRCs, as a .pt is."""
    if path.is_file():
        return path
    import pooch

    log.info("Downloading %s", path.name)
    # requests would otherwise ignore the system's certificates, which a private mirror or a proxy may need.
    certificates = ssl.get_default_verify_paths()
    verify = certificates.cafile or certificates.capath or True
    # `pooch.retrieve` is not used, because it logs the URL, which may contain a password.
    download = pooch.HTTPDownloader(chunk_size=2**16, timeout=DOWNLOAD_TIMEOUT_SECONDS, verify=verify)
    try:
        with create_file_atomically(path) as temporary_path:
            download(f"{base_url}/{path.name}", temporary_path, None)
            with zipfile.ZipFile(temporary_path) as archive:
                if archive.testzip():
                    raise zipfile.BadZipFile
        return path
    except (zipfile.BadZipFile, zlib.error):
        reason = "the response is corrupt, or is not a zip archive"
    except (OSError, ValueError) as error:  # The text of a requests error can contain the URL's password.
        reason = getattr(error, "strerror", None) or f"the transfer failed or is incomplete: {type(error).__name__}"
        if (response := getattr(error, "response", None)) is not None:
            reason = f"HTTP {response.status_code}"
    raise WeightsUnavailableError(f"Could not download {path.name} ({reason}). {advice}, or copy the file to {path}.")
