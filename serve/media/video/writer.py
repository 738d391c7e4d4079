"""Encoding of annotated frames as H.264 in MP4, which browsers play."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import av
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from serve.base.console import log
from serve.base.environment import get_codec_thread_count
from serve.base.errors import LowsightError
from serve.detections import Detections
from serve.media.drawing import draw_on_frame
from serve.media.resize import get_planes
from serve.media.video.audio import AudioTrack
from serve.media.video.frame import Frame
from serve.media.video.live import Reader
from serve.media.video.reader import VideoReader

# Fragments keep the file readable after a crash or a full disk. Closing converts it to a regular MP4.
MP4_OPTIONS = {"movflags": "hybrid_fragmented+delay_moov", "frag_duration": "2000000", "flush_packets": "1"}
# A constant quantiser avoids the lookahead of rate control, which is a third of x264's encoding time.
X264_OPTIONS = {"preset": "ultrafast", "qp": "23"}
KEYFRAME_INTERVAL_SECONDS = 4


class VideoWriter(AbstractContextManager["VideoWriter"]):
    """Writes the frames of `reader` with their original timestamps, and the audio if the source is a file."""

    def __init__(self, path: Path, reader: Reader, x264_options: dict[str, str] = X264_OPTIONS) -> None:
        self._path = path.absolute()
        self._reader = reader
        self._x264_options = x264_options
        self._resources = ExitStack()
        self._reformatter = VideoReformatter()
        self._stream: av.VideoStream | None = None
        self._audio: AudioTrack | None = None

    def write(self, frame: Frame, detections: Detections) -> None:
        """Draw `detections` on a copy of `frame` and encode it."""
        with self._translate_errors():
            image = self._convert_to_yuv420(frame.picture)
            stream = self._stream or self._open_output(image)
            # Draw on a copy, because the decoder still uses the frame as a reference.
            for canvas_plane, source_plane in zip(self._planes, get_planes(image), strict=True):
                canvas_plane[:] = source_plane
            draw_on_frame(self._canvas, detections)
            self._canvas.pts = round(frame.time / self._reader.time_base)
            self._canvas.time_base = self._reader.time_base
            if self._audio:
                self._audio.write_until(frame.time)
            self._mux_packets(stream.encode(self._canvas))

    def __exit__(self, *_: object) -> None:
        with self._translate_errors(), self._resources:
            if self._stream:
                self._mux_packets(self._stream.encode(None))
            if self._audio and isinstance(self._reader, VideoReader) and self._reader.is_finished:
                self._audio.write_until(float("inf"))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert encoding errors to `LowsightError`, which fails only this source. An `OSError` ends the job."""
        try:
            yield
        except av.FFmpegError as error:
            if isinstance(error, OSError):
                raise
            message = f"Cannot write an annotated copy of {self._reader.location}: {error.strerror}. Try --no-video."
            raise LowsightError(message) from error

    def _mux_packets(self, packets: list[av.Packet]) -> None:
        for packet in packets:
            # The muxer uses this only for the last packet. Without it, players drop that frame.
            packet.duration = max(1, round(1 / self._reader.rate / packet.time_base))
            self._container.mux(packet)

    def _convert_to_yuv420(self, image: av.VideoFrame) -> av.VideoFrame:
        width, height = (side + side % 2 for side in (image.width, image.height))  # 4:2:0 needs even sides.
        has_output_format = (image.format.name, image.width, image.height) == ("yuv420p", width, height)
        if has_output_format and image.color_range != ColorRange.JPEG:
            return image
        matrix = Colorspace.ITU601 if image.format.is_rgb or image.format.has_palette else None
        return self._reformatter.reformat(
            image, width, height, "yuv420p", dst_colorspace=matrix, dst_color_range=ColorRange.MPEG, threads=1
        )

    def _open_output(self, first_frame: av.VideoFrame) -> av.VideoStream:
        self._container = self._resources.enter_context(av.open(self._path, "w", "mp4", container_options=MP4_OPTIONS))
        stream = self._container.add_stream("libx264", rate=self._reader.rate, options=self._x264_options)
        assert isinstance(stream, av.VideoStream)
        stream.codec_context.width = first_frame.width
        stream.codec_context.height = first_frame.height
        stream.codec_context.pix_fmt = "yuv420p"
        stream.time_base = stream.codec_context.time_base = self._reader.time_base
        stream.codec_context.gop_size = max(1, round(KEYFRAME_INTERVAL_SECONDS * self._reader.rate))
        stream.codec_context.thread_type = "FRAME"
        stream.codec_context.thread_count = get_codec_thread_count()
        self._canvas = av.VideoFrame(first_frame.width, first_frame.height, "yuv420p")
        self._planes = get_planes(self._canvas)
        for tag in ("colorspace", "color_range", "color_primaries", "color_trc"):
            setattr(stream.codec_context, tag, getattr(first_frame, tag))
            setattr(self._canvas, tag, getattr(first_frame, tag))
        if isinstance(self._reader, VideoReader):
            location = self._reader.location
            if isinstance(location, Path) and not location.is_file():
                # `AudioTrack` opens the source again, which would consume the data of a pipe.
                log.warning("%s is a pipe or device, so its annotated copy has no audio.", location)
            else:
                self._audio = AudioTrack(self._reader, self._container)
                self._resources.callback(self._audio.close)
        self._stream = stream
        return stream
