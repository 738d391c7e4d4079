"""The `search` command and Python function."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import compress
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated

import typer

from pipeline import cli
from pipeline.api import wrap_public_api
from pipeline.config import Paths, to_path_list
from pipeline.models import find_model, load_model
from pipeline.outputs import open_output_directory
from serve.base.console import log
from serve.base.errors import LowsightError
from serve.events.clips import DEFAULT_MAX_SECONDS
from serve.events.event import Event
from serve.events.report import EVENTS_PAGE
from serve.events.table import read_events
from serve.inference.detector import Detector
from serve.model.class_names import select_classes
from serve.runtimes import RuntimeName


@dataclass(frozen=True)
class SearchResult:
    """The events that `search` found, and its output directory."""

    folder: Path
    events: list[Event]
    """The rows of events.csv."""


@wrap_public_api
def search(
    model: str | PathLike,
    footage: Paths,
    out: str | PathLike | None = None,
    classes: Sequence[str] | None = None,
    conf: float | None = None,
    cluster: str | None = None,
    runtime: RuntimeName | None = None,
    clip_seconds: float = DEFAULT_MAX_SECONDS,
    suppress_stationary: bool = True,
) -> SearchResult:
    """Find the events in recordings, with a snapshot and a clip of each.

    Args:
        model: a model directory, a run, a checkpoint, or a name such as yolov10n.
        footage: videos, or directories of videos or images.
        out: a new or empty directory, or that of an unfinished search, to resume it.
        classes: the class names to search for, as for `--class`. Default: all.
        conf: the score threshold. Default: the model's thresholds.
        cluster: the HOST:PORT of a Ray cluster's head node. Default: search on this machine.
        runtime: the inference runtime. Default: the fastest available, or OpenVINO on a cluster.
        clip_seconds: the maximum duration of an event's clip.
        suppress_stationary: report one event per stationary object, however often it is detected again.
    """
    from serve.apps.search.checkpoints import open_checkpoints
    from serve.apps.search.input_files import find_input_files
    from serve.apps.search.job import SearchJob
    from serve.apps.search.settings import SearchSettings, compute_model_checksum
    from serve.apps.search.workers import LocalWorkers, Workers

    if not clip_seconds > 0:
        raise LowsightError(f"--clip-seconds must be greater than 0, got {clip_seconds}.")
    path = find_model(model)
    if cluster is not None and path.is_dir():
        runtime = runtime or "openvino"  # Ray tasks reserve CPU cores only.
    detector = Detector(load_model(path, runtime), conf, classes=classes or None)
    names = list(detector.names)
    class_names = sorted(compress(names, select_classes(classes or names, names)))
    runtime_name = detector.runtime.name if path.is_dir() else None
    settings = SearchSettings(
        compute_model_checksum(path), runtime_name, conf, class_names, None if suppress_stationary else True
    )
    with open_output_directory(out, "search", resumable=True) as directory, ExitStack() as stack:
        files = find_input_files([fspath(source) for source in to_path_list(footage)], directory)
        workers: Workers = LocalWorkers(detector)
        if cluster is not None:
            from serve.apps.search.cluster import ClusterWorkers, connect_cluster

            workers = ClusterWorkers(stack.enter_context(connect_cluster(cluster)), path, load_model, settings)
        checkpoints = stack.enter_context(open_checkpoints(directory, settings, list(files)))
        SearchJob(files, workers, checkpoints, directory, clip_seconds, suppress_stationary).run()
    result = SearchResult(directory, read_events(directory))
    log.info("Events found: %d. Open %s", len(result.events), directory / EVENTS_PAGE)
    return result


def search_command(
    model: cli.ModelArgument,
    footage: cli.FootageArgument,
    out: cli.ResumableOutOption = None,
    classes: cli.ClassFilterOption = None,
    conf: cli.ConfOption = None,
    cluster: Annotated[str | None, typer.Option(help="The HOST:PORT of a Ray cluster's head node.")] = None,
    runtime: cli.RuntimeOption = None,
    clip_seconds: Annotated[float, typer.Option(help="The maximum duration of a clip.")] = DEFAULT_MAX_SECONDS,
    suppress_stationary: cli.SuppressStationaryOption = True,
) -> None:
    """Find the events in recordings, with snapshots and clips."""
    search(**locals())


if __name__ == "__main__":
    cli.run_command(search_command)
