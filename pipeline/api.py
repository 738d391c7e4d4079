"""Logging, error translation and argument validation shared by the Python API and the command line."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar, get_args

from serve.base.console import log_to_console
from serve.base.errors import LowsightError, format_install_hint

P = ParamSpec("P")
R = TypeVar("R")

_EXTRAS_BY_MODULE = {
    **dict.fromkeys(("torch", "ultralytics", "faster_coco_eval", "jinja2", "matplotlib", "scipy"), "train"),
    "transformers": "teacher",
    **dict.fromkeys(("pooch", "psutil"), "export"),
    **dict.fromkeys(("paho", "paho.mqtt", "prometheus_client"), "watch"),
    **{"cv2": "all", "gradio": "demo", "onnxruntime": "onnxruntime", "trackers": "track"},
}


def wrap_public_api(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate an API function so that it logs progress and raises errors as the command line does."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        with log_to_console(), translate_errors():
            return function(*args, **kwargs)

    return wrapper


@contextmanager
def translate_errors() -> Iterator[None]:
    """Raise a missing extra or a failed file operation as a `LowsightError`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS_BY_MODULE:
            raise
        raise LowsightError(f"This needs {error.name}. {format_install_hint(_EXTRAS_BY_MODULE[error.name])}") from error
    except OSError as error:
        raise LowsightError(f"{error.filename}: {error.strerror}." if error.filename else str(error)) from error


def validate_choice(name: str, value: object, literal_type: object, optional: bool = True) -> None:
    """Raise an error unless the `value` of parameter `name` is in `literal_type` or is an `optional` None."""
    choices = get_args(literal_type)
    if value not in choices and not (value is None and optional):
        raise LowsightError(f"There is no {name} {value!r}. Choose from: {', '.join(choices)}.")
