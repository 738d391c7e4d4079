"""The task that runs on cluster nodes. Its arguments and result are built-in types."""

from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from serve.apps.search.segments import Segment
from serve.apps.search.settings import SearchSettings
from serve.apps.search.workers import LocalWorkers
from serve.base.environment import get_cache_root
from serve.base.errors import LowsightError
from serve.base.files import write_bytes
from serve.inference.detector import Detector

_workers: dict[str, LocalWorkers] = {}
"""A worker process keeps its model from one task to the next."""


def run_task(job: dict[str, Any], is_image: bool, work: tuple[Any, ...]) -> tuple[str, str]:
    """Search an image or a segment. Return ("ok", JSON), or "input_error" or "node_error" with a message."""
    if (node_version := version("lowsight")) != job["version"]:
        return "node_error", f"it has version {node_version}, and not {job['version']}."
    settings = SearchSettings(**job["settings"])
    try:
        if (key := repr(settings)) not in _workers:
            _workers[key] = LocalWorkers(_load_detector(job, settings))
    except (LowsightError, OSError) as error:
        return "node_error", str(error)
    if not is_image:
        return "ok", _workers[key].search(Segment.from_builtins(*work)).model_dump_json()
    name, content = work
    with TemporaryDirectory() as directory:
        (copy := Path(directory, f"image{Path(name).suffix}")).write_bytes(content)
        try:
            return "ok", _workers[key].search(copy).model_dump_json()
        except LowsightError as error:
            return "input_error", str(error).replace(str(copy), name)


def _load_detector(job: dict[str, Any], settings: SearchSettings) -> Detector:
    import ray

    model_directory = get_cache_root() / "cluster" / settings.model
    for name, content in ray.get(job["files"][0]).items():
        write_bytes(model_directory / name, content)
    module, function = job["loader"]
    model = getattr(import_module(module), function)(next(model_directory.glob("[!.]*")), settings.runtime)
    return Detector(model, settings.conf, classes=settings.classes)
