"""Searching on a Ray cluster. The nodes are sent the model and the packets, so they need no shared disk."""

import ipaddress
import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from serve.apps.search import node
from serve.apps.search.results import PartialResult
from serve.apps.search.segments import Segment
from serve.apps.search.settings import SearchSettings, list_model_files
from serve.apps.search.workers import WorkersFailedError
from serve.base.console import log
from serve.base.counts import format_count
from serve.base.errors import LowsightError, format_install_hint
from serve.runtimes.loading import LoadedModel

CONNECT_TIMEOUT_SECONDS = 5
POLL_SECONDS = 0.2
# A segment that this many workers died on is probably the cause.
MAX_RETRIES = 5
# Each segment in flight is also held in this machine's memory.
MAX_SEGMENTS_IN_FLIGHT = 64
_ADDRESS_ADVICE = (
    "Give the head node's HOST:PORT, as `ray start --head` prints it, and run `search` on one of the nodes."
)

ModelLoader = Callable[[Path, str | None], LoadedModel]


class ClusterWorkers:
    """Searches each segment as a Ray task, which Ray retries elsewhere if its worker or node dies."""

    def __init__(self, ray: Any, model: Path, load_model: ModelLoader, settings: SearchSettings) -> None:
        if not (cpu_count := int(ray.cluster_resources().get("CPU", 0))):
            raise LowsightError("The cluster has no processor cores. Add a node with `ray start --address`.")
        node_count = sum(member["Alive"] for member in ray.nodes())
        log.info("Searching on %s of %s", format_count(cpu_count, "core"), format_count(node_count, "node"))
        self.thread_count = min(cpu_count, MAX_SEGMENTS_IN_FLIGHT)
        self._ray = ray
        self._stopped = threading.Event()
        files = ray.put({name: path.read_bytes() for name, path in list_model_files(model).items()})
        self._job = {
            "version": version("lowsight"),
            "settings": asdict(settings),
            "loader": (load_model.__module__, load_model.__name__),
            "files": [files],  # Inside a list, so that a worker fetches them only for its first task.
        }

        # Ray pickles a nested function by value, so it can report an import error on a node without Lowsight.
        def search_task(module: str, *arguments: Any) -> tuple[str, str]:
            import importlib
            import platform

            try:
                status, text = importlib.import_module(module).run_task(*arguments)
            except ImportError as error:
                status = "node_error"
                text = f"{error}."
            return status, f"The node {platform.node()} cannot search: {text}" if status == "node_error" else text

        to_remote = ray.remote(name="search_task", num_cpus=1, max_retries=MAX_RETRIES, scheduling_strategy="SPREAD")
        self._task = to_remote(search_task)

    def search(self, work: Segment | Path) -> PartialResult:
        ray = self._ray
        payload = (str(work), work.read_bytes()) if isinstance(work, Path) else work.to_builtins()
        try:
            result = self._task.remote(node.__name__, self._job, isinstance(work, Path), payload)
            while not ray.wait([result], timeout=POLL_SECONDS)[0]:
                if self._stopped.is_set():
                    ray.cancel(result)
                    raise CancelledError
            status, text = ray.get(result)
        except (ray.exceptions.RayTaskError, ray.exceptions.WorkerCrashedError) as error:
            raise RuntimeError(str(getattr(error, "cause", "its workers crashed repeatedly"))) from error
        except ray.exceptions.RayError as error:
            raise WorkersFailedError(f"The cluster failed ({type(error).__name__}). See `ray status`.") from error
        if status == "node_error":
            raise WorkersFailedError(f"{text}\nEvery node needs the same Lowsight. {format_install_hint('cluster')}")
        if status == "input_error":
            raise LowsightError(text)
        return PartialResult.model_validate_json(text)

    def stop(self) -> None:
        self._stopped.set()


@contextmanager
def connect_cluster(address: str) -> Iterator[Any]:
    """Join the cluster whose head node is at HOST:PORT, and yield the `ray` module."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if _probe_address(address).is_loopback:
        # Otherwise Ray replaces a loopback address with the one that it finds by a route to a public server.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    try:
        import ray
    except ModuleNotFoundError as error:
        raise LowsightError(f"--cluster needs ray. {format_install_hint('cluster')}") from error
    with ExitStack() as stack:
        if not ray.is_initialized():  # If the caller initialised Ray, the caller shuts it down.
            try:
                ray.init(address.strip(), log_to_driver=False, logging_level=logging.ERROR)
            except Exception as error:
                raise LowsightError(f"Cannot join the cluster at {address}: {error}\n{_ADDRESS_ADVICE}") from error
            stack.callback(ray.shutdown)
        yield ray


def _probe_address(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Connect to `address` and return the peer's IP address. Ray itself would retry for minutes."""
    try:
        parts = urlsplit(f"//{address.strip()}")
        if not parts.hostname or not parts.port or parts.path:
            raise ValueError
        with socket.create_connection((parts.hostname, parts.port), CONNECT_TIMEOUT_SECONDS) as connection:
            return ipaddress.ip_address(connection.getpeername()[0])
    except ValueError:
        raise LowsightError(f"--cluster {address} is not an address such as 10.0.0.5:6379. {_ADDRESS_ADVICE}") from None
    except OSError as error:
        raise LowsightError(f"No cluster answers at {address}: {error.strerror or error}. {_ADDRESS_ADVICE}") from None
