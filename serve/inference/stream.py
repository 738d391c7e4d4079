"""`Detector.stream`: frames that the caller passes one at a time."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing
from fractions import Fraction
from numbers import Real
from queue import SimpleQueue
from typing import Literal, get_args

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from serve.base.errors import LowsightError
from serve.detections import Detections
from serve.media.inputs import convert_array
from serve.media.video.frame import Frame
from serve.stages.chain import StageChain

ColorOrder = Literal["rgb", "bgr"]
_Result = tuple[Frame, Detections] | None
"""None if a stage left the frame out."""

# The garbage collector may stop a worker from any thread, even one that holds a lock that the worker needs to exit.
JOIN_TIMEOUT_SECONDS = 5
# OpenCV reports RTP's 90 kHz clock as the frame rate of some streams.
MAX_FPS = 1000
# A coarse clock can repeat a timestamp, but with a constant one no track would ever time out.
MAX_TIMESTAMP_REPEATS = 5


class Stream(AbstractContextManager["Stream"]):
    """The tracks and other stage state of one camera. `Detector.stream` creates it; call it with each frame.

    It holds one thread from its first frame until it is closed, leaves a `with` block or is garbage-collected.
    """

    def __init__(self, chain: StageChain, fps: float, color_order: ColorOrder) -> None:
        if color_order not in get_args(ColorOrder):
            raise LowsightError(f'color_order must be "rgb", or "bgr" for OpenCV\'s frames, got {color_order!r}.')
        if not _is_finite_number(fps) or not 0 < fps <= MAX_FPS:
            raise LowsightError(
                f"fps must be above 0 and at most {MAX_FPS}, got {fps!r}. If the frame rate is unknown, "
                "omit fps and pass timestamp=time.monotonic() with each frame."
            )
        self.frame: Frame | None = None
        """The last frame as the stages returned it. None before the first, or if a stage left it out."""
        self._pixel_format = f"{color_order}24"
        self._reformatter = VideoReformatter()
        self._frame_interval = 1 / Fraction(float(fps))
        self._next_index = 0
        self._next_time = Fraction(0)
        self._timestamp_origin: Fraction | None = None
        self._recent_timestamps = deque[float](maxlen=MAX_TIMESTAMP_REPEATS)
        self._lock = threading.Lock()
        self._worker = _ChainWorker(chain)
        self._finalizer = weakref.finalize(self, self._worker.stop)

    def __call__(self, frame: np.ndarray, timestamp: float | None = None) -> Detections:
        """Return the detections of the next frame, in that frame's pixels.

        Args:
            frame: a colour, colour-and-alpha or grey array. It is copied, so the caller may reuse it.
            timestamp: the capture time in seconds, from any origin. By default, `1 / fps` after the previous frame.
        """
        with self._lock:
            if not self._finalizer.alive:
                raise LowsightError("The stream is closed. Create another with detector.stream().")
            image = self._convert_frame(frame)
            request = Frame(self._next_index, self._resolve_time(timestamp), image)
            self._next_index += 1
            self._next_time = request.time + self._frame_interval
            try:
                result = self._worker.submit(request).result()
            except Exception:
                self._finalizer()  # A stage's generator cannot resume after an exception.
                raise
            self.frame, detections = result or (None, Detections.empty())
            return detections

    def close(self) -> None:
        """End the stages and release the thread. Closing again does nothing."""
        with self._lock:
            self._finalizer()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _convert_frame(self, frame: np.ndarray) -> av.VideoFrame:
        if frame is None:
            raise LowsightError(
                "frame is None: the read failed or the video ended. Check the flag that read() returns."
            )
        if not isinstance(frame, np.ndarray):
            raise LowsightError(f"frame must be a NumPy array, got {type(frame).__name__}.")
        image = av.VideoFrame.from_ndarray(convert_array(frame), format=self._pixel_format)
        return self._reformatter.reformat(image, format="rgb24", threads=1)

    def _resolve_time(self, timestamp: float | None) -> Fraction:
        """Return the seconds since the first frame."""
        if timestamp is None:
            return self._next_time
        if not _is_finite_number(timestamp):
            raise LowsightError(f"timestamp must be a finite number of seconds, got {timestamp!r}.")
        if self._recent_timestamps.count(timestamp) == MAX_TIMESTAMP_REPEATS:
            raise LowsightError(
                f"timestamp must advance, got {timestamp!r} for {MAX_TIMESTAMP_REPEATS + 1} frames in a row. "
                "Pass timestamp=time.monotonic()."
            )
        self._recent_timestamps.append(timestamp)
        seconds = Fraction(float(timestamp))
        if self._timestamp_origin is None:
            self._timestamp_origin = seconds - self._next_time
        return seconds - self._timestamp_origin


def _is_finite_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


class _ChainWorker:
    """Runs a chain on a thread, which suspends the stages' generators while they wait for the caller's next frame."""

    def __init__(self, chain: StageChain) -> None:
        self._chain = chain
        self._requests: SimpleQueue[tuple[Frame, Future[_Result]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run_chain, name="lowsight-stream", daemon=True)
        self._pending: tuple[Frame, Future[_Result]] | None = None
        self._result: _Result = None

    def submit(self, frame: Frame) -> Future[_Result]:
        """Queue a frame. The future completes when the stages ask for the next one."""
        future: Future[_Result] = Future()
        self._requests.put((frame, future))
        if self._thread.ident is None:
            self._thread.start()
        return future

    def stop(self) -> None:
        """End the frames, and wait for the thread to exit."""
        self._requests.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(JOIN_TIMEOUT_SECONDS)

    def _read_frames(self) -> Iterator[Frame]:
        while self._pending:
            frame, future = self._pending
            self._result = None
            yield frame
            future.set_result(self._result)
            self._pending = self._requests.get()

    def _run_chain(self) -> None:
        self._pending = self._requests.get()
        failure: BaseException = LowsightError("A stage ended the stream. Create another with detector.stream().")
        try:
            with closing(self._chain.run_synchronously(self._read_frames())) as results:
                for frame, detections in results:
                    self._check_order(frame)
                    self._result = frame, detections
        except BaseException as error:
            failure = error
        # A caller that was interrupted has missed the failure, and must not wait for ever on its next frame.
        while self._pending:
            self._pending[1].set_exception(failure)
            self._pending = self._requests.get()

    def _check_order(self, frame: Frame) -> None:
        if self._pending and frame.index < self._pending[0].index:
            raise LowsightError(
                f"A stage held frame {frame.index} back until frame {self._pending[0].index}. "
                "It must pass each frame on at once when context.is_live is true."
            )
