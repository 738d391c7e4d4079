"""Output sinks: JSONL, annotated videos and images, and events."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pkgutil import resolve_name

from serve.base.files import require_empty_directory
from serve.sinks.base import OutputConfig, Sink

__all__ = ["SINKS", "OutputConfig", "Sink", "open_sinks"]

# Each sink's module in this package and its class, in the order in which they receive a frame.
# Events come after the annotated video, because they name its file.
SINKS = [
    "jsonl:JsonlSink",
    "annotated:AnnotatedSink",
    "events:EventSink",
]


@contextmanager
def open_sinks(config: OutputConfig) -> Iterator[list[Sink]]:
    """Create the output directory, and open the sinks that `config` enables."""
    require_empty_directory(config.folder)
    config.folder.mkdir(parents=True, exist_ok=True)
    sink_classes = [resolve_name(f"{__name__}.{path}") for path in SINKS]
    with ExitStack() as stack:
        yield [stack.enter_context(sink_class(config)) for sink_class in sink_classes if sink_class.is_enabled(config)]
