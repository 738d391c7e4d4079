"""One detection run: its worker thread and its state."""

import math
import secrets
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Literal

from serve.apps.demo.captions import CaptionSink
from serve.apps.demo.progress import Progress
from serve.apps.demo.results import ModelResults, collect_results, write_archive
from serve.apps.demo.settings import RunSettings
from serve.apps.demo.webcam import WEBCAM, Webcam
from serve.base.errors import LowsightError
from serve.inference.loop import VideoLoop
from serve.media.images import read_image
from serve.media.sources import Source
from serve.media.video.live import Reader
from serve.media.video.live_buffer import LiveFrameBuffer
from serve.media.video.reader import VideoReader
from serve.sinks import OutputConfig, Sink, open_sinks

MAX_LIVE_MINUTES = 10

State = Literal[
    "waiting", "starting", "running", "lost", "stopping", "done", "incomplete", "stopped", "cancelled", "failed"
]


class Run:
    """Detection on one source. Each model writes its own output directory, as `detect` does.

    Args:
        parent: where the run creates its directory, which has a random, unguessable name.
        prepare: slow work that `source` needs before it can be opened. It runs on the worker thread.
    """

    def __init__(
        self, settings: RunSettings, source: Source, parent: Path, prepare: Callable[[Source], None] | None = None
    ) -> None:
        self.settings = settings
        self.source = source
        self._prepare = prepare
        self.id = secrets.token_hex(16)
        self.directory = parent / f"run-{self.id}"
        self.archive = self.directory / f"{source.output.stem}-results.zip"
        self.webcam = Webcam() if source is WEBCAM else None
        self.progress = Progress(settings.get_shared_thresholds())
        self.results: list[ModelResults] = []
        """Set once every file, including `archive`, is complete."""
        self.message: str | None = None
        """Why the run failed, is incomplete, or was stopped by the server."""
        self._lock = threading.Lock()
        self._is_started = self._is_stopped = self._has_failed = self._is_discarded = False
        self._ended_at: float | None = None
        self._loop: VideoLoop | None = None

    @property
    def state(self) -> State:
        if not self._is_started:
            return "cancelled" if self._is_stopped else "waiting"
        if self._ended_at is None:
            if self._is_stopped:
                return "stopping"
            if not self.progress.frame_count:
                return "starting"
            return "lost" if self.outage_seconds else "running"
        if self._has_failed:
            return "failed"
        if self._is_stopped:
            return "stopped"
        return "incomplete" if self.message else "done"

    @property
    def is_active(self) -> bool:
        """True while the run counts towards `MAX_ACTIVE_RUNS`."""
        return self.state in ("starting", "running", "lost")

    @property
    def reader(self) -> Reader | None:
        """The video's reader, once it is open."""
        return self._loop.reader if self._loop else None

    @property
    def outage_seconds(self) -> float:
        """The duration of a live source's current outage, up to the end of the run, or 0 if there is none."""
        if self.webcam and self._ended_at is None:
            self.webcam.check_timeout()
        is_lost = isinstance(self.reader, LiveFrameBuffer) and self.reader.is_lost and self.progress.frame_count
        return (self._ended_at or time.monotonic()) - self.progress.last_frame_at if is_lost else 0.0

    @property
    def is_login_refused(self) -> bool:
        """True if the source is lost because the camera rejected the credentials on reconnection."""
        return self.state == "lost" and isinstance(self.reader, LiveFrameBuffer) and self.reader.is_login_refused

    def start(self, on_end: Callable[[], None]) -> None:
        """Start the worker thread, unless the run was cancelled."""
        with self._lock:
            if not self._is_stopped:
                self._is_started = True
                threading.Thread(target=self._run_worker, args=(on_end,), name="lowsight-demo", daemon=True).start()

    def stop(self, reason: str | None = None) -> None:
        """Stop the run and keep its results so far, or cancel it if it has not started. Does not block."""
        with self._lock:
            if self._is_stopped or self._ended_at is not None:
                return
            self._is_stopped = True
            self.message = reason
            if self._loop:
                self._loop.stop()

    def discard(self) -> None:
        """Stop the run, and delete its directory as soon as the worker has ended."""
        self.stop()
        with self._lock:
            self._is_discarded = True
            if self._ended_at is not None:
                shutil.rmtree(self.directory, ignore_errors=True)

    def _run_worker(self, on_end: Callable[[], None]) -> None:
        try:
            self._run_detection()
        except LowsightError as error:
            self._set_failure(str(error).replace(str(self.source.location), self.source.name))
        except OSError as error:
            self._set_failure(f"The results could not be written: {error.strerror}.")
        except Exception:
            self._set_failure("The server's log has the details.")
            raise
        finally:
            with self._lock:
                if self._is_discarded:
                    shutil.rmtree(self.directory, ignore_errors=True)
                self._ended_at = time.monotonic()
            on_end()

    def _set_failure(self, message: str) -> None:
        self._has_failed = True
        self.message = message

    def _run_detection(self) -> None:
        if self._prepare:
            self._prepare(self.source)
        directories = [self.directory / "models" / title for title in self.settings.titles]
        stages = {"track": self.settings.options.track and not self.source.image_path}
        with ExitStack() as stack:
            sinks_by_model = []
            for directory in directories:
                config = OutputConfig(directory, stages=stages, segment_seconds=math.inf)
                sinks_by_model.append([*stack.enter_context(open_sinks(config)), CaptionSink(config)])
            if self.source.image_path:
                self._process_image(self.source.image_path, sinks_by_model)
            else:
                self._process_video(sinks_by_model)
        if self.progress.frame_count and not self._is_discarded:
            write_archive(self.archive, directories)
            link_directory = self.directory if len(directories) > 1 else None
            self.results = [collect_results(directory, link_directory) for directory in directories]

    def _process_image(self, path: Path, sinks_by_model: list[list[Sink]]) -> None:
        results = self.settings.detect_image(read_image(path))
        for sinks, (rgb, detections) in zip(sinks_by_model, results, strict=True):
            for sink in sinks:
                sink.add_pixels(self.source, rgb.view, detections)
                sink.add(self.source, None, detections)
        self.progress.latest_results = results
        self.progress.frame_count = 1

    def _process_video(self, sinks_by_model: list[list[Sink]]) -> None:
        loop = self.settings.build_video_loop(self.source, sinks_by_model, self.webcam)
        with self._lock:
            if self._is_stopped:
                return
            self._loop = loop
        # A check in the frame loop would never run while the camera is lost.
        timer = threading.Timer(60 * MAX_LIVE_MINUTES, self.stop, [f"A live run lasts {MAX_LIVE_MINUTES} minutes."])
        previous_outage_count = 0

        def start_timer_if_live(reader: Reader) -> None:
            if isinstance(reader, LiveFrameBuffer):
                timer.start()

        with ExitStack() as stack:
            stack.callback(timer.cancel)
            for results in stack.enter_context(closing(loop.run(start_timer_if_live))):
                outage_count = loop.reader.outage_count if isinstance(loop.reader, LiveFrameBuffer) else 0
                self.progress.add_frame(results, follows_outage=outage_count > previous_outage_count)
                previous_outage_count = outage_count
        if isinstance(loop.reader, VideoReader) and loop.reader.damage:
            self.message = f"The video {loop.reader.damage}. The results cover the frames that could be read."
