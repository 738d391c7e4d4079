"""Training settings from a config file, command-line options and earlier runs."""

from collections.abc import Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from serve.base.errors import LowsightError, is_url_like
from serve.base.yaml_files import read_yaml
from train.config import CONFIG_FILE, TrainConfig, read_run_settings
from train.model.weights import BEST_FILE
from train.recipes import Settings, merge_settings, resolve_config

Paths = str | PathLike | Sequence[str | PathLike]

# The settings that may change when a run is resumed.
MUTABLE_ON_RESUME = ("device",)


def to_path_list(paths: Any) -> list[Any]:
    """Return one or several `paths` as a list. Stream URLs are rejected, so that no password is stored in a run."""
    paths = list(paths) if isinstance(paths, list | tuple) else [paths]
    if any(is_url_like(str(path)) and not Path(str(path)).exists() for path in paths):
        raise LowsightError("Data and footage are read from files, not from an address. Record or download it first.")
    return paths


def load_settings(config_file: str | PathLike | None, **options: Any) -> Settings:
    """Merge the `options` that are set over `config_file`. Paths in the file are relative to it."""
    path = Path(config_file).expanduser() if config_file else None
    file_settings = _resolve_paths(read_settings(path), path.parent) if path else {}
    explicit_options = {key: value for key, value in options.items() if value not in (None, [])}
    return merge_settings(file_settings, _resolve_paths(explicit_options, Path()))


def inherit_from_run(settings: Settings) -> Settings:
    """Inherit the model and data settings of the run that `weights` names, if it names one."""
    weights = Path(str(settings.get("weights", "")))
    run_directory = weights.parent if weights.name == BEST_FILE else weights
    is_run = (run_directory / CONFIG_FILE).is_file() and (run_directory / BEST_FILE).is_file()
    if "weights" not in settings or not is_run:
        return settings
    previous = resolve_config(read_run_settings(run_directory))

    keys = ["imgsz", "head"]
    if "keep" not in settings:
        keys += ["keep", "rehearse"]
    if set(previous.data) <= set(settings.get("data") or previous.data):
        keys += ["data", "classes"]
    if "data" not in settings:
        keys += ["labels", "footage"]
    # A model that was trained from scratch has no pretrained layers to freeze.
    unfrozen = {} if previous.optimiser.frozen_layers else {"optimiser": {"frozen_layers": 0}}
    return merge_settings({key: getattr(previous, key) for key in keys}, unfrozen, settings)


def load_resumed_config(run_directory: Path, settings: Settings) -> TrainConfig:
    """Load the config of the run to resume. Raise an error if `settings` would change it."""
    from train.run_directory import format_continue_hint, is_finished

    saved_settings = read_run_settings(run_directory)
    saved = resolve_config(saved_settings)
    requested = resolve_config(saved_settings, settings)
    changed_keys = [key for key, value in requested if key not in MUTABLE_ON_RESUME and value != getattr(saved, key)]
    if changed_keys and is_finished(run_directory):
        raise LowsightError(format_continue_hint(run_directory))
    if changed_keys:
        raise LowsightError(
            f"A resumed run keeps the settings in {run_directory / CONFIG_FILE}, "
            f"but these differ: {', '.join(changed_keys)}. Omit them, or start a new run."
        )
    return requested


def find_training_data(run_directory: Path) -> list[Path]:
    """Return a run's datasets, or else the frames sampled from its footage. Return [] if any is missing."""
    from train.run_directory import FOOTAGE_DIRECTORY

    data = resolve_config(read_run_settings(run_directory)).data if (run_directory / CONFIG_FILE).exists() else []
    data = data or [run_directory / FOOTAGE_DIRECTORY / "images"]
    return data if all(path.exists() for path in data) else []


def read_settings(path: Path, example: str = "epochs: 50") -> Settings:
    """Read a YAML file of settings."""
    settings = read_yaml(path)
    if not isinstance(settings, dict | None):
        raise LowsightError(f"{path} should hold settings such as `{example}`.")
    return settings or {}


def _resolve_paths(settings: Settings, base_directory: Path) -> Settings:
    def resolve_path(path: object) -> Path:
        return (base_directory / Path(path if isinstance(path, PathLike) else str(path)).expanduser()).resolve()

    settings = dict(settings)
    for key in ("data", "footage"):
        if paths := settings.get(key):
            settings[key] = [resolve_path(path) for path in to_path_list(paths)]
    if settings.get("rehearse"):
        settings["rehearse"] = resolve_path(settings["rehearse"])
    for key in ("weights", "teacher"):
        model = settings.get(key)
        if isinstance(model, str | PathLike):
            settings[key] = str(resolve_path(model)) if resolve_path(model).exists() else fspath(model)
    return settings
