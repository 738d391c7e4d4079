"""The environment variables that only training reads or sets."""

import os

PUBLISHER_URL = "https://github.com/ultralytics/assets/releases/download/v8.4.0"
PHOTOS_URL = "https://github.com/ultralytics/assets/releases/download/v0.0.0"


def get_weights_url(default_url: str = PUBLISHER_URL) -> str:
    """Return the base URL for downloads: LOWSIGHT_WEIGHTS_URL if it is set, and otherwise `default_url`."""
    return (os.environ.get("LOWSIGHT_WEIGHTS_URL") or default_url).rstrip("/")


def get_torchrun_ranks() -> tuple[int, int, int, int]:
    """Return the global rank, world size, local rank and local world size that torchrun set."""
    rank = int(os.environ.get("RANK", 0))
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    return rank, world_size, int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def enlarge_kernel_caches() -> None:
    """Raise oneDNN's cache capacity from 1024, so that every batch shape fits. Call before the first convolution."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "16384")


def disable_hugging_face_telemetry() -> None:
    """Disable Hugging Face's telemetry, warnings and safetensors conversion requests. Call before importing it."""
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DISABLE_SAFETENSORS_CONVERSION="1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
