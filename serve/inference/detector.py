"""A model, ready to run on arrays, images, videos and cameras."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, overload

import av
import numpy as np
from numpy.typing import NDArray

from serve.base.concurrency import prefetch_map
from serve.base.errors import LowsightError
from serve.detections import Detections
from serve.inference.detector_warnings import DetectorWarnings
from serve.inference.loop import Branch, VideoLoop
from serve.inference.stream import ColorOrder, Stream
from serve.media.images import Pixels, read_image
from serve.media.inputs import ImageInput, get_display_size, validate_image
from serve.media.resize import get_image_size
from serve.media.sources import Source
from serve.media.video.address import parse_location
from serve.media.video.frame import Frame
from serve.model.class_names import select_classes
from serve.model.decoding import EVALUATION_CONF, MAX_CANDIDATES, Decoder
from serve.model.letterbox import MAX_DETECTIONS
from serve.runtimes import RuntimeName
from serve.runtimes.loading import LoadedModel
from serve.stages import create_stages
from serve.stages.base import FrameResults, Stage
from serve.stages.chain import StageChain
from serve.stages.regions.merging import merge_views
from serve.stages.regions.views import Region, View, convert_for_cropping, get_views


class Detector:
    """Detects objects in images, videos and streams. It is thread-safe.

    Args:
        model: a directory that `lowsight export` wrote.
        conf: the score threshold. By default, the model's own thresholds, which may differ by class.
        runtime: by default, the fastest that works on this machine.
        classes: the names to report. By default, all.
        tile: also run on full-resolution tiles of large images, to detect small objects.
        quiet: log no warnings about tiles and thresholds, for callers whose users cannot set them.
    """

    def __init__(
        self,
        model: str | PathLike | LoadedModel,
        conf: float | None = None,
        runtime: RuntimeName | None = None,
        classes: Sequence[str] | None = None,
        tile: bool = False,
        *,
        quiet: bool = False,
    ) -> None:
        if conf is not None and not 0 <= conf <= 1:
            raise LowsightError(f"The confidence threshold must be from 0 to 1, such as 0.25, not {conf:g}.")
        self.model = model if isinstance(model, LoadedModel) else LoadedModel.from_directory(Path(model), runtime)
        self.card = self.model.card
        self.runtime = self.model.runtime
        self.names = self.model.card.names
        self.conf = self.card.thresholds.conf if conf is None else conf
        by_class = self.card.thresholds.by_class if conf is None else {}
        self.thresholds = np.array([by_class.get(name, self.conf) for name in self.names], np.float32)
        """The score thresholds, indexed by class id."""
        self._decode = Decoder(self.names, self.card.head, self.card.thresholds.nms_iou)
        is_selected = [True] * len(self.names) if classes is None else select_classes(classes, self.names)
        self._is_selected = np.array(is_selected)
        self._min_threshold = self.thresholds[self._is_selected].min(initial=1)
        self.tile = tile
        self._warnings = DetectorWarnings(is_quiet=quiet or self.conf <= EVALUATION_CONF)

    @overload
    def __call__(self, picture: ImageInput) -> Detections: ...
    @overload
    def __call__(self, picture: list[ImageInput] | tuple[ImageInput, ...]) -> list[Detections]: ...
    def __call__(
        self, picture: ImageInput | list[ImageInput] | tuple[ImageInput, ...]
    ) -> Detections | list[Detections]:
        """Detect in one image, or in each of a list: files, Pillow images, or RGB, RGBA or grey arrays."""
        if isinstance(picture, list | tuple):
            return list(self.map(picture))
        pixels = validate_image(picture)
        return self.detect_file(pixels)[0] if isinstance(pixels, Path) else self.detect(pixels)

    def map(self, pictures: Iterable[ImageInput]) -> Generator[Detections, None, None]:
        """Yield the detections of each image in order, with several images in flight at once.

        `pictures` is consumed lazily, on another thread. Images of the first one's size
        run fastest, because the model is compiled for that size.
        """
        streams = self.runtime.streams

        def pair_with_first_size() -> Iterator[tuple[Pixels | av.VideoFrame | Path, tuple[int, int]]]:
            first_wh = None
            for image in map(validate_image, pictures):
                first_wh = first_wh or get_display_size(image)
                yield image, first_wh

        def detect(task: tuple[Pixels | av.VideoFrame | Path, tuple[int, int]]) -> Detections:
            image, first_wh = task
            if isinstance(image, Path):
                return self.detect_file(image, streams, first_wh)[0]
            return self.detect(image, streams, get_image_size(image) == first_wh)

        return prefetch_map(detect, pair_with_first_size(), streams)

    def video(
        self, source: str | int | PathLike, track: bool = False, skip_still: bool = False, **stages: Any
    ) -> FrameResults:
        """Yield each frame of a file with its detections, in order. A live source yields its newest frame.

        Args:
            track: give each object an id, in `Detections.track_ids`.
            skip_still: for a fixed camera, run the model only around what moves, and keep the other boxes.
        """
        chain = self.create_chain(create_stages(track=track, skip_still=skip_still, **stages))
        location = parse_location(source)
        with closing(VideoLoop(Source(location, str(location), Path()), [Branch(chain)]).run()) as results:
            for (result,) in results:
                yield result

    def frames(
        self, frames: Iterable[Frame], track: bool = False, skip_still: bool = False, **stages: Any
    ) -> FrameResults:
        """Yield results as `video` does, for frames that the caller decodes."""
        return self.create_chain(create_stages(track=track, skip_still=skip_still, **stages))(frames)

    def stream(
        self,
        track: bool = False,
        fps: float = 25,
        color_order: ColorOrder = "rgb",
        skip_still: bool = False,
        **stages: Any,
    ) -> Stream:
        """Create the state for one camera whose frames the caller passes one at a time, with the stages of `video`.

        Args:
            fps: how many frames make a second, for those passed without a timestamp.
            color_order: "bgr" for OpenCV's frames.
        """
        chain = self.create_chain(create_stages(track=track, skip_still=skip_still, **stages), streams=1)
        return Stream(chain, fps, color_order)

    def create_chain(self, stages: Sequence[Stage], streams: int | None = None) -> StageChain:
        """Wrap the model in `stages`, innermost first. `streams` is as for `detect`; by default, the runtime's."""
        streams = streams or self.runtime.streams

        def detect(image: av.VideoFrame, thresholds: NDArray[np.float32], region: Region | None = None) -> Detections:
            if not region:
                return self.detect(image, streams, same_size=True, thresholds=thresholds)
            if not region.view.is_tiled:
                self._warnings.check_downscale(region.view.letterbox)
            return self._detect_region(region.crop_input(image), region, streams, True, thresholds)

        stages = [*create_stages(tile=self.tile), *stages]
        return StageChain(detect, self.runtime.streams, self.names, self.thresholds, stages, self.card.input.size)

    def detect(
        self,
        image: Pixels | av.VideoFrame,
        streams: int = 1,
        same_size: bool = False,
        thresholds: NDArray[np.float32] | None = None,
    ) -> Detections:
        """Detect in one RGB array or video frame.

        Args:
            streams: how many threads call this at once, and so share the hardware.
            same_size: more images of this size will follow, so the model is compiled for it.
            thresholds: score thresholds by class id, which override the detector's.
        """
        views = self._get_views(get_image_size(image))
        if len(views) > 1 and isinstance(image, av.VideoFrame):
            image = convert_for_cropping(image)
        detections = [
            self._detect_region(part.crop_input(image), part, streams, same_size, thresholds)
            for part in map(Region, views)
        ]
        return merge_views(views, detections)

    def detect_file(
        self, path: Path, streams: int = 1, expected_wh: tuple[int, int] | None = None
    ) -> tuple[Detections, Pixels | None]:
        """Detect in an image file. Also return its pixels, unless it is a large JPEG, which is decoded smaller."""
        size_wh = get_display_size(path)
        whole, *tiles = self._get_views(size_wh)
        if tiles:
            return self.detect(rgb := read_image(path), streams, size_wh == expected_wh), rgb
        rgb = read_image(path, max(whole.letterbox.scaled_wh))
        canvas = whole.letterbox.apply(rgb)
        detections = self._detect_region(canvas, Region(whole), streams, size_wh == expected_wh, None)
        return detections, rgb if get_image_size(rgb) == size_wh else None

    def _get_views(self, size_wh: tuple[int, int]) -> Sequence[View]:
        views = get_views(size_wh, self.card.input.size, self.tile)
        if not views[0].is_tiled:
            self._warnings.check_downscale(views[0].letterbox)
        return views

    def _detect_region(
        self, canvas: Pixels, region: Region, streams: int, same_size: bool, thresholds: NDArray[np.float32] | None
    ) -> Detections:
        session = self.model.get_session(get_image_size(canvas) if same_size else None, streams)
        min_scores = np.where(self._is_selected, self.thresholds if thresholds is None else thresholds, np.inf)
        rows = session(canvas, min(float(min_scores.min()), 1))
        detections = region.decode(rows[rows[:, 4] >= min_scores[rows[:, 5].astype(int)]], self._decode)
        # A full list has lost detections only if its last score reaches the reporting threshold.
        limits = (rows[:, 4], MAX_CANDIDATES[self.card.head]), (detections.scores, MAX_DETECTIONS)
        if not any(len(scores) >= limit and scores[-1] >= self._min_threshold for scores, limit in limits):
            return detections
        self._warnings.warn_truncated()
        return replace(detections, truncated=True)
