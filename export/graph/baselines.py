"""Compressed stock YOLOv10 graphs, which a model directory stores for the graph and latency checks."""

import gzip
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from onnx import ModelProto

from serve.model.card import ModelCard


def get_baseline_name(graph_file: str) -> str:
    """Return the file name of the stock graph that has the same precision as `graph_file`."""
    return graph_file.replace("model", "reference/baseline", 1) + ".gz"


def save_baseline(baseline: ModelProto, directory: Path, graph_file: str) -> None:
    """Compress and store the baseline of `graph_file` in the model directory."""
    path = directory / get_baseline_name(graph_file)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(baseline.SerializeToString(), compresslevel=6, mtime=0))


@contextmanager
def extract_baselines(directory: Path, card: ModelCard, graph_files: Sequence[str]) -> Iterator[dict[str, Path]]:
    """Yield the path of each graph's uncompressed baseline. `directory` is not modified, so it may be read-only."""
    with TemporaryDirectory(prefix="lowsight-") as temporary_directory:
        yield {name: _extract_baseline(directory, card, name, Path(temporary_directory)) for name in graph_files}


def _extract_baseline(directory: Path, card: ModelCard, graph_file: str, output_directory: Path) -> Path:
    name = get_baseline_name(graph_file)
    if name.removesuffix(".gz") in card.files:  # Earlier releases did not compress baselines.
        card.verify_files(directory, [name.removesuffix(".gz")])
        return directory / name.removesuffix(".gz")
    card.verify_files(directory, [name])
    path = output_directory / graph_file
    path.write_bytes(gzip.decompress((directory / name).read_bytes()))
    return path
