"""The demo's launch configuration."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from serve.apps.demo.degradation import Degradation
from serve.apps.demo.request import RunOptions
from serve.apps.demo.settings import RunSettings
from serve.base.errors import LowsightError
from serve.inference.detector import Detector
from serve.media.images import Pixels
from serve.media.sources import Source, find_sources
from serve.model.class_names import match_classes
from serve.runtimes.loading import LoadedModel


@dataclass(frozen=True)
class Example:
    """A source that the page offers as a button."""

    title: str
    video: Path | Callable[[Path], None]
    """A file, or a function that writes one to a path. The function is called when the example is first run."""
    classes: Sequence[str] = ()
    """The class filter to apply if the user has not set one. Empty means every class."""
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def get_source(self, directory: Path) -> Source:
        """Return the example's source. A generated video is in `directory`, once `generate_video` has run."""
        if isinstance(self.video, Path):
            return find_sources([str(self.video)])[0]
        name = f"{self.title.lower().replace(' ', '-')}.mp4"
        return Source(directory / name, name, Path(name))

    def generate_video(self, source: Source) -> None:
        """Write the video of `source`, unless it exists."""
        assert isinstance(source.location, Path)
        with self._lock:
            if callable(self.video) and not source.location.exists():
                self.video(source.location)


@dataclass(frozen=True)
class DemoConfig:
    """The models, examples, degradations and streams that the page offers."""

    models: Sequence[tuple[Path, LoadedModel]]
    examples: Sequence[Example]
    degradations: Mapping[str, Callable[[Pixels, float], Pixels]]
    streams: Sequence[Source] = ()
    any_stream: bool = False
    has_synthetic_model: bool = False
    """True if a model was trained only on the synthetic sample. The page then offers no upload and no webcam."""
    opens_on_example: bool = False
    """True to run the first example when the page loads."""
    get_headroom: Callable[[Pixels], float] = lambda _: 1.0
    """Returns the factor, from 0 to 1, by which the `degradations` scale the severity for an image."""

    @cached_property
    def titles(self) -> list[str]:
        """A distinct name for each model: that of its directory, unless that is just "model"."""
        names = []
        for directory, model in self.models:
            name = directory.resolve().name
            if name == "model":
                name = "tuned" if model.card.provenance.recipe else model.card.provenance.architecture
            names.append(name)
        is_distinct = len({name.casefold() for name in names}) == len(names)
        return names if is_distinct else [f"{name}-{number}" for number, name in enumerate(names, 1)]

    @cached_property
    def class_names(self) -> list[str]:
        """The union of the models' classes. An index into this list is a shared class id."""
        names: list[str] = []
        for _, model in self.models:
            indices = match_classes(model.card.names, names)
            names += [name for name, index in zip(model.card.names, indices, strict=True) if index is None]
        return names

    @property
    def common_threshold(self) -> float | None:
        """The threshold of every class of every model, or None if they differ."""
        thresholds = [model.card.thresholds for _, model in self.models]
        values = {value for each in thresholds for value in (each.conf, *each.by_class.values())}
        return values.pop() if len(values) == 1 else None

    def build_settings(self, options: RunOptions, default_classes: Sequence[str] = ()) -> RunSettings:
        """Build a run's detectors and degradation. `default_classes` apply if `options.classes` is empty."""
        classes = options.classes or default_classes
        selected_ids = match_classes(classes, self.class_names)
        if None in selected_ids:
            raise LowsightError("The demo has restarted with a model that has other classes. Reload the page.")
        conf = None if options.use_model_thresholds else options.conf
        detectors = []
        shared_ids = []
        for _, model in self.models:
            ids = np.array(match_classes(model.card.names, self.class_names), np.int64)
            names = [name for name, shared_id in zip(model.card.names, ids, strict=True) if shared_id in selected_ids]
            detectors.append(Detector(model, conf, classes=names if classes else None, tile=options.tile))
            shared_ids.append(ids)
        degradation = None
        if options.severity:
            effect = self.degradations[options.condition]
            degradation = Degradation(effect, options.condition, options.severity, self.get_headroom)
        return RunSettings(self.titles, detectors, shared_ids, options, classes, degradation)

    def get_example(self, title: str | None) -> Example:
        for example in self.examples:
            if example.title == title:
                return example
        raise LowsightError("The demo has restarted without this example. Reload the page.")

    def get_stream(self, name: str | None) -> Source:
        """Return the stream `name`, or open it as a URL if `any_stream` is set. Passwords stay on the server."""
        for source in self.streams:
            if source.name == name:
                return source
        if not self.any_stream:
            raise LowsightError("Choose one of the streams that the demo was started with.")
        if not name or "://" not in name:
            raise LowsightError("Enter a stream's URL, such as rtsp://camera/live.")
        return find_sources([name])[0]
