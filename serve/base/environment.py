"""Environment variables and CPU resources. Those that only training uses are in train/environment.py."""

import os
import sys
from pathlib import Path

from platformdirs import user_cache_path


def get_cache_root() -> Path:
    """Return the directory for downloads, extracted archives and compiled models."""
    return Path(os.environ.get("LOWSIGHT_CACHE") or user_cache_path("lowsight", appauthor=False))


def get_demo_password() -> str | None:
    """Return the demo's login password, or None if it is not set."""
    return os.environ.get("LOWSIGHT_DEMO_PASSWORD") or None


def get_camera_certificates() -> str | None:
    """Return the path of the trusted certificates for streams, "any" to disable verification, or None."""
    return os.environ.get("LOWSIGHT_CAMERA_CERTIFICATES") or None


def get_cpu_count() -> int:
    """Return the number of CPUs available to this process."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def get_codec_thread_count() -> int:
    """Return the thread count for a video decoder or encoder, which leaves half of the CPUs for inference."""
    return min(max(1, get_cpu_count() // 2), 8)


def disable_runtime_telemetry() -> None:
    """Disable the telemetry of ONNX Runtime and OpenVINO. Call this before importing them."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # OpenVINO has no setting for this, but falls back to a no-op stub if the package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


def configure_gradio_environment(directory: Path) -> None:
    """Restrict Gradio to the files in `directory`, and disable its telemetry. Call this before importing it."""
    os.environ.update(GRADIO_TEMP_DIR=str(directory), GRADIO_ANALYTICS_ENABLED="False", HF_HUB_DISABLE_TELEMETRY="1")
    os.environ["GRADIO_RUN_HISTORY"] = "False"  # It would store users' secrets and URLs in the browser.
    os.environ.pop("GRADIO_ALLOWED_PATHS", None)


def configure_ultralytics_environment() -> None:
    """Disable ultralytics' analytics, package installs and unrestricted unpickling. Call this before importing it.

    It is in `serve` because both `train` and `export` import ultralytics, and neither may import the other.
    """
    os.environ.update(
        YOLO_OFFLINE="1",
        YOLO_AUTOINSTALL="0",
        YOLO_VERBOSE="0",
        ULTRALYTICS_SAFE_LOAD="1",
        YOLO_CONFIG_DIR=str(get_cache_root()),
    )
    # ultralytics defaults this to 1.
    os.environ.setdefault("OMP_NUM_THREADS", str(get_cpu_count()))
