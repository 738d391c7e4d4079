"""`detect`: run a model over sources, and write the results into an output directory."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from serve.base.concurrency import prefetch_map
from serve.base.console import log, show_progress
from serve.detections import Detections
from serve.inference.detector import Detector
from serve.inference.loop import Branch, VideoLoop
from serve.media.images import read_image, read_size_and_orientation
from serve.media.sources import Source, find_sources
from serve.media.video.address import Address
from serve.media.video.live import Reader
from serve.media.video.stream_group import StreamGroup
from serve.sinks import OutputConfig, open_sinks
from serve.sinks.summary import DetectionResult, SourcesFailedError, SourceSummary, describe_failure
from serve.stages import create_stages

LIVE_REPORT_INTERVAL_SECONDS = 30
# After this timeout, the job ends without waiting for a blocked stream.
STOP_TIMEOUT_SECONDS = 5


def run_detection(
    detector: Detector,
    arguments: Sequence[str],
    output_directory: Path,
    annotate: bool = True,
    duration: float | None = None,
    suppress_stationary: bool = True,
    **stages: Any,
) -> DetectionResult:
    """Detect in the files and streams that `arguments` name, and write the results into `output_directory`.

    Files run in turn. Then all streams run at once, until Ctrl-C or for `duration` seconds. `stages` holds the
    stage keywords, such as `track=True`.

    Raises:
        SourcesFailedError: at the end, if a source could not be read. It does not stop the others.
    """
    sources = find_sources(arguments, expand_variables=True)
    streams = [source for source in sources if isinstance(source.location, Address)]
    files = [source for source in sources if isinstance(source.location, Path)]
    chain = detector.create_chain(create_stages(**stages))
    log.info("Running on %s, with a threshold of %s", detector.runtime.name, _describe_thresholds(detector))
    try:
        config = OutputConfig(
            output_directory, annotate, bool(streams), stages, suppress_stationary=suppress_stationary
        )
        with open_sinks(config) as sinks:
            job = _Job(detector, Branch(chain, sinks))
            for are_images, group in groupby(files, key=lambda source: source.image_path is not None):
                if are_images:
                    job.run_images(list(group))
                else:
                    for source in group:
                        job.run_video(VideoLoop(source, [job.branch]))
            if streams:
                job.run_streams(streams, duration)
    except (KeyboardInterrupt, OSError):
        log.warning("The results so far are in %s. Unfinished files are named *.partial.*", output_directory)
        raise

    result = DetectionResult(
        output_directory, [job.summaries.get(source) or SourceSummary(source.name) for source in sources]
    )
    if result.failures:
        raise SourcesFailedError(result)
    if result.detections_file.exists():
        log.info("Wrote %s", result.detections_file)
    return result


class _Job:
    def __init__(self, detector: Detector, branch: Branch) -> None:
        self.detector = detector
        self.branch = branch
        self.summaries: dict[Source, SourceSummary] = {}

    def run_streams(self, sources: list[Source], duration: float | None) -> None:
        def run(loop: VideoLoop, future: Future[None]) -> None:
            try:
                self.run_video(loop)
                if (reason := self.summaries[loop.source].error) and len(sources) > 1:
                    log.warning("%s", reason)  # Logged now, because the other streams may run for days.
                future.set_result(None)
            except BaseException as error:
                future.set_exception(error)

        group = StreamGroup([source.location for source in sources if isinstance(source.location, Address)])
        loops = {Future[None](): VideoLoop(source, [self.branch], group=group) for source in sources}
        with suppress(KeyboardInterrupt):  # Ctrl-C ends a stream normally.
            for future, loop in loops.items():
                # Not a pool: Python joins pool threads at exit, even if a camera blocks them.
                threading.Thread(target=run, args=(loop, future), name="lowsight-stream", daemon=True).start()
            wait(loops, duration, FIRST_EXCEPTION)
        for loop in loops.values():
            loop.stop()
        finished, blocked = wait(loops, STOP_TIMEOUT_SECONDS)
        for future, loop in loops.items():
            source = loop.source
            summary = self.summaries.setdefault(source, SourceSummary(source.name))
            if summary.error:
                continue
            if not summary.frames:
                summary.error = f"No frame came from {source.name}. Check that it is on, and its address."
            elif error := loop.get_partial_read_error():
                summary.error = str(error)
            elif future in blocked:
                log.warning(
                    "%s did not close within %d s. Its results so far are kept.", source.name, STOP_TIMEOUT_SECONDS
                )
        for future in finished:
            future.result()

    def run_video(self, loop: VideoLoop) -> None:
        source = loop.source
        with self._record_errors(source) as total, ExitStack() as stack:
            advance = lambda: None  # noqa: E731
            recent = SourceSummary(source.name)

            def on_open(reader: Reader) -> None:
                nonlocal advance
                is_file = isinstance(source.location, Path)
                advance = stack.enter_context(show_progress(source.name, reader.expected_frame_count, enabled=is_file))
                if reader.interrupt:
                    log.info("Watching %s. Press Ctrl-C to stop.", source.name)

            for ((frame, detections),) in stack.enter_context(closing(loop.run(on_open))):
                total.add(frame, detections)
                advance()
                if frame.arrival_time is not None:
                    recent.add(frame, detections)
                    if recent.seconds > LIVE_REPORT_INTERVAL_SECONDS:
                        log.info("%s", recent)
                        recent = SourceSummary(source.name)
        if not total.error:
            log.info("%s", total)

    def run_images(self, sources: list[Source]) -> None:
        streams = min(self.detector.runtime.streams, len(sources))
        expected_wh = None
        with suppress(Exception):  # The error is reported when the image is processed.
            expected_wh = read_size_and_orientation(sources[0].image_path or Path())[0]

        def process(source: Source) -> Detections | None:
            assert source.image_path
            with self._record_errors(source) as summary:
                detections, rgb = self.detector.detect_file(source.image_path, streams, expected_wh)
                read_rgb = partial(read_image, source.image_path) if rgb is None else lambda: rgb
                for sink in self.branch.sinks:
                    sink.add_pixels(source, read_rgb, detections)
                summary.add(None, detections)
                return detections
            return None

        with (
            show_progress("Images", len(sources)) as advance,
            closing(prefetch_map(process, sources, streams)) as results,
        ):
            for source, detections in zip(sources, results, strict=True):
                if detections is not None:
                    for sink in self.branch.sinks:
                        sink.add(source, None, detections)
                advance()

    @contextmanager
    def _record_errors(self, source: Source) -> Iterator[SourceSummary]:
        """Yield the summary of `source`, and record any exception in it so that the job continues."""
        summary = self.summaries[source] = SourceSummary(source.name)
        try:
            yield summary
        except Exception as error:
            summary.error = describe_failure(source, error)


def _describe_thresholds(detector: Detector) -> str:
    min_threshold = detector.thresholds.min()
    max_threshold = detector.thresholds.max()
    if min_threshold == max_threshold:
        return f"{min_threshold:g}"
    return f"{min_threshold:g} to {max_threshold:g}, by class"
