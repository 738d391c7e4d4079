"""Recording of a source's annotated video: one file, or a series of segments for a live source."""

from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

from serve.base.files import get_partial_path
from serve.detections import Detections
from serve.media.resize import get_image_size
from serve.media.video.frame import Frame
from serve.media.video.live import Reader
from serve.media.video.live_buffer import LiveFrameBuffer
from serve.media.video.writer import VideoWriter

SEGMENT_SECONDS = 60


class VideoRecorder(AbstractContextManager["VideoRecorder"]):
    """Writes annotated frames to `path`. Each file has `.partial` in its name until it is complete."""

    def __init__(self, path: Path, reader: Reader, segment_seconds: float | None = None) -> None:
        self._segment_seconds = segment_seconds or SEGMENT_SECONDS
        self._path = path
        self._reader = reader
        self._open_file = ExitStack()
        self._size_wh: tuple[int, int] | None = None
        self._segment_start_time = Fraction(0)
        self.files: list[Path] = []

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type:
            self._open_file.close()
        else:
            self._finish_file()

    def write(self, frame: Frame, detections: Detections) -> None:
        """Write a frame. For a live source, start a new file after `segment_seconds` or when the frame size changes."""
        is_live = isinstance(self._reader, LiveFrameBuffer)
        has_new_size = get_image_size(frame.picture) != self._size_wh
        is_segment_complete = has_new_size or frame.time - self._segment_start_time >= self._segment_seconds
        if not self.files or (is_live and is_segment_complete):
            self._finish_file()
            path = self._path.with_stem(f"{self._path.stem}-{len(self.files) + 1:05}") if is_live else self._path
            self._writer = self._open_file.enter_context(VideoWriter(get_partial_path(path), self._reader))
            self._segment_start_time = frame.time
            self._size_wh = get_image_size(frame.picture)
            self.files.append(path)
        self._writer.write(replace(frame, time=frame.time - self._segment_start_time), detections)

    def _finish_file(self) -> None:
        self._open_file.close()
        if self.files:
            get_partial_path(self.files[-1]).replace(self.files[-1])
