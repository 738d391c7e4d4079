"""Copies of the videos and images with the boxes drawn on them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from serve.base.files import write_bytes
from serve.detections import Detections
from serve.media.brightening import brighten_image
from serve.media.drawing import draw_on_image
from serve.media.images import Pixels, encode_jpeg
from serve.media.sources import Source
from serve.media.video.frame import Frame
from serve.media.video.recording import VideoRecorder
from serve.sinks.base import FrameWriter, OpenVideo, OutputConfig, Sink

JPEG_QUALITY = 92


class AnnotatedSink(Sink):
    """Writes an MP4 for each video, a series of them for each stream, and a JPEG for each image."""

    @classmethod
    def is_enabled(cls, config: OutputConfig) -> bool:
        return config.annotate

    @contextmanager
    def open_video(self, video: OpenVideo) -> Iterator[FrameWriter]:
        path = self.config.folder / video.source.output
        with VideoRecorder(path, video.reader, self.config.segment_seconds) as recording:

            def write(frame: Frame, detections: Detections) -> None:
                recording.write(frame, detections)
                if video.recording != recording.files[-1]:
                    video.recording = recording.files[-1]
                    video.recording_start = frame.time

            yield write

    def add_pixels(self, source: Source, read_rgb: Callable[[], Pixels], detections: Detections) -> None:
        rgb = brighten_image(read_rgb()) if self.config.stages.get("brighten") else read_rgb()  # Images bypass stages.
        write_bytes(self.config.folder / source.output, encode_jpeg(draw_on_image(rgb, detections), JPEG_QUALITY))
