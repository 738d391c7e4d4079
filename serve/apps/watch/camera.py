"""One camera's thread, with unlimited retries and the `camera_lost` and `camera_back` alerts."""

import threading
import time
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import av

from serve.apps.watch.config import CameraConfig
from serve.apps.watch.frame_rate import FrameRateLimiter
from serve.apps.watch.sink import RuleSink
from serve.apps.watch.storage.database import Database, build_state_update
from serve.apps.watch.storage.events import EventLog, WatchEvent, generate_event_id
from serve.base.console import log
from serve.base.errors import LowsightError
from serve.inference.loop import Branch, VideoLoop
from serve.media.sources import Source
from serve.media.video.keyframe_gate import KeyframeGate
from serve.media.video.live import LiveReader, get_retry_seconds, open_video
from serve.media.video.options import OPEN_TIMEOUT_SECONDS
from serve.stages.chain import StageChain

# A camera also counts as lost if its packets yield no result for this long: corrupt video, or a stalled model.
RESULT_TIMEOUT_SECONDS = 90


class Camera:
    """Runs a camera through its chain and its sink. A video file is read once."""

    def __init__(
        self, name: str, config: CameraConfig, chain: StageChain, sink: RuleSink, database: Database, events: EventLog
    ) -> None:
        self.name = name
        self.config = config
        self.sink = sink
        if config.fps:
            chain = replace(chain, stages=[*chain.stages, FrameRateLimiter(config.fps)])
        self._branch = Branch(chain, [sink])
        self._events = events
        self._gate = KeyframeGate(name, config.ignore) if config.keyframes_when_still else None
        self.frame_count = 0
        self.dropped_count = 0
        self.is_lost: bool = database.load_state(f"lost/{name}", False)
        self.error: str | None = None
        """The message of the last failure to open or read it."""
        self._loop: VideoLoop | None = None
        self._stopped = threading.Event()
        self._started_at = self._packet_at = self._result_at = self._lost_at = time.monotonic()
        self._is_first_attempt = True
        self.thread = threading.Thread(target=self._run_with_retries, name="lowsight-camera", daemon=True)

    @property
    def is_connected(self) -> bool:
        """Whether frames are arriving."""
        return self.frame_count > 0 and not self.is_lost

    def get_problem(self) -> str | None:
        """Return the entry for `problems` in /health, or None while the camera is connected."""
        if self.is_connected:
            return None
        reader = self._loop.reader if self._loop else None
        reason = "login refused" if isinstance(reader, LiveReader) and reader.is_login_refused else self.error
        return f"{self.name} sends no frames" + (f": {reason}" if reason else "")

    def stop(self) -> None:
        """Signal the thread to stop, without waiting for it."""
        self._stopped.set()
        if self._loop:
            self._loop.stop()

    def check_connection(self) -> None:
        """Alert if the camera was lost or has recovered. Call it about once a second."""
        self.sink.expire_if_idle()
        now = time.monotonic()
        timeout = self.config.lost_seconds + (OPEN_TIMEOUT_SECONDS if self._is_first_attempt else 0)
        is_silent = now - self._packet_at > timeout or now - self._result_at > timeout + RESULT_TIMEOUT_SECONDS
        is_file = isinstance(self.config.url, Path) or not self.sink.clips.is_live
        if not self.is_lost and is_silent and not is_file:
            self.sink.end_all_events()
            self._publish_state(is_lost=True)
        elif self.is_lost and not is_silent and self._result_at > self._lost_at:
            self._publish_state(is_lost=False)

    def _publish_state(self, is_lost: bool) -> None:
        self.is_lost = is_lost
        self._lost_at = time.monotonic()
        kind = "camera_lost" if is_lost else "camera_back"
        local_time = datetime.now().astimezone()
        seconds = self._lost_at - self._started_at
        event = WatchEvent(self.name, id=generate_event_id(), kind=kind, first_clock=local_time, last_clock=local_time)
        event = replace(event, first_time=seconds, last_time=seconds, best_time=seconds)
        log.info("%s: %s", self.name, event.title)
        self._events.publish_event(kind, event, build_state_update(f"lost/{self.name}", is_lost))

    def _run_with_retries(self) -> None:
        while not self._stopped.is_set():
            try:
                self._process_video()
                return
            except Exception as error:
                # A library's message can contain the URL, and so the password.
                reason = str(error) if isinstance(error, LowsightError) else f"Failed with {type(error).__name__}."
                is_final = isinstance(self.config.url, Path) or self._stopped.is_set()
                if reason != self.error and not is_final:
                    log.warning("%s: %s Retrying.", self.name, reason)
                self.error = reason
                self._is_first_attempt = False
                if is_final:
                    return
                self._stopped.wait(get_retry_seconds(error))

    def _process_video(self) -> None:
        reader = open_video(self.config.url, self._on_packet, self._gate, is_camera=True)
        if not isinstance(self.config.url, Path) and not isinstance(reader, LiveReader):
            log.warning("%s: %s is a video file, not a stream, so it is read once.", self.name, reader.location)
        self._loop = VideoLoop(Source(self.config.url, self.name, Path()), [self._branch], reader=reader)
        if self._stopped.is_set():
            self._loop.stop()
        with closing(self._loop.run()) as results:
            for ((frame, _),) in results:
                self.frame_count += 1
                self.dropped_count += frame.dropped
                self._result_at = time.monotonic()
                self.error = None

    def _on_packet(self, packet: av.Packet, is_live: bool) -> None:
        self._packet_at = time.monotonic()
        self._is_first_attempt = False
        self.sink.clips.is_live = is_live
        self.sink.clips.add_packet(packet)
