import logging
import os
import shutil
import signal
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from blob_model import write_blob_model
from commands import run_lowsight
from filelock import FileLock
from hypothesis import HealthCheck, settings

settings.register_profile(
    "fast", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("fast")

# A shell's background job ignores SIGINT. Subprocesses would inherit that, and tests stop them with SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)

if "PYTEST_XDIST_WORKER" in os.environ:
    # OpenMP threads otherwise busy-wait, which makes training many times slower on shared cores.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Order the test files so that no xdist worker idles while another builds the `quickstart` fixture."""
    dependent_paths = [item.path for item in items if "quickstart" in item.fixturenames]
    if "PYTEST_XDIST_WORKER" not in os.environ or not dependent_paths:
        return
    first_path = max(dependent_paths, key=dependent_paths.count)
    serve_directory = Path(__file__).with_name("serve")

    def get_rank(item):
        if item.path == first_path:
            return 0
        if serve_directory in item.path.parents and item.path not in dependent_paths:
            return 1
        return 2

    items.sort(key=get_rank)


class SilentRequestHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="session", autouse=True)
def weights_server_directory(tmp_path_factory):
    """A directory served on loopback as LOWSIGHT_WEIGHTS_URL, so that no test downloads. The cache starts empty."""
    directory = tmp_path_factory.mktemp("weights-server")
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SilentRequestHandler, directory=directory))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOWSIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("LOWSIGHT_WEIGHTS_URL", f"http://127.0.0.1:{server.server_port}")
        patch.setenv("no_proxy", "127.0.0.1")
        yield directory
    server.shutdown()


@pytest.fixture(scope="session")
def real_data_directory():
    """The directory of real datasets and weights. A test that uses it is skipped if LOWSIGHT_DATA is not set."""
    if not os.environ.get("LOWSIGHT_DATA"):
        pytest.skip("LOWSIGHT_DATA, the directory of real datasets and weights, is not set")
    return Path(os.environ["LOWSIGHT_DATA"]).resolve()


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """A function (name, populate) that calls `populate(directory)` once across workers. The result is read-only."""
    base_directory = tmp_path_factory.getbasetemp()
    root = base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory

    def get_or_build_directory(name, populate):
        directory = root / f"once-{name}"
        marker_path = root / f"once-{name}.done"
        with FileLock(root / f"once-{name}.lock"):
            if not marker_path.exists():
                shutil.rmtree(directory, ignore_errors=True)  # Another worker's build may have failed.
                directory.mkdir()
                populate(directory)
                marker_path.touch()
        return directory

    return get_or_build_directory


@pytest.fixture(scope="session")
def quickstart(build_once, weights_server_directory):
    """The output directory and the stderr of `make demo` when pretrained weights are unavailable."""

    def run_quickstart(directory):
        result = run_lowsight("quickstart", "--out", directory / "demo")
        (directory / "printed").write_text(result.stderr, encoding="utf-8")

    directory = build_once("quickstart", run_quickstart)
    return directory / "demo", (directory / "printed").read_text(encoding="utf-8")


@pytest.fixture(scope="session")
def trained_weights(quickstart):
    return quickstart[0] / "run" / "best.pt"


@pytest.fixture(scope="session")
def published_weights(trained_weights, tmp_path_factory):
    """`trained_weights` as a third-party checkpoint, without Lowsight's training metadata."""
    import torch

    from train.model.checkpoint import load_checkpoint

    checkpoint = load_checkpoint(trained_weights)
    path = tmp_path_factory.mktemp("published") / "yolov10n.pt"
    torch.save({"model": checkpoint.model, "train_args": {"imgsz": checkpoint.tuning.imgsz}}, path)
    return path


@pytest.fixture(scope="session")
def tiny_dataset(tmp_path_factory):
    """A synthetic dataset of 16 training and 6 validation images."""
    from train.sample import write_sample_dataset

    directory = tmp_path_factory.mktemp("tiny") / "data"
    write_sample_dataset(directory, train_images=16, val_images=6)
    return directory


@pytest.fixture(scope="session")
def blob_model(tmp_path_factory):
    """A model directory whose graph detects the bright region of an image."""
    return write_blob_model(tmp_path_factory.mktemp("blob"))


@pytest.fixture(scope="session")
def require_executable():
    """A function that returns the path of an executable, or skips the test if it is not installed."""

    def find_executable(name):
        return shutil.which(name) or pytest.skip(f"{name} is not installed")

    return find_executable


@pytest.fixture
def info_log(caplog):
    """`caplog`, with Lowsight's logger at level INFO."""
    caplog.set_level(logging.INFO, "lowsight")
    return caplog


@pytest.fixture
def add_module(tmp_path, monkeypatch):
    """A function (package, name, source_code) that adds a module to a package without writing to its directory."""
    module_names = []

    def write_module(package, name, source_code):
        (tmp_path / f"{name}.py").write_text(source_code)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
        module_names.append(f"{package.__name__}.{name}")

    yield write_module
    for name in module_names:
        sys.modules.pop(name, None)
