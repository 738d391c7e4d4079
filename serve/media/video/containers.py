"""Opening files, streams and local cameras with FFmpeg."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import av
from av.container import InputContainer

from serve.base.console import log
from serve.base.errors import LowsightError
from serve.media.images import MAX_PIXELS
from serve.media.video.address import Address, Location
from serve.media.video.open_errors import translate_open_error
from serve.media.video.options import (
    COMMON_OPTIONS,
    CONTAINER_FORMATS,
    METADATA_OPTIONS,
    RAW_FORMATS,
    READ_TIMEOUT_SECONDS,
)

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".wmv", ".flv"),
    *(".3gp", ".dav", ".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".asf", ".tlv", ".gif"),
    *(".ogv", ".mxf", ".vob", ".y4m"),
}
# Never probed: label files, which are numerous, and previews and raw photos, which FFmpeg would accept as video.
NON_VIDEO_SUFFIXES = {".txt", ".json", ".xml", ".csv", ".yaml", ".lrv", ".lrf", ".thm", ".cr3"}

# Cameras that stream over HTTP may send a placeholder Content-Length of about 1 or 2 GB.
MIN_PLACEHOLDER_BYTES = 999_999_999
# These formats have no header that lists their streams, and by default FFmpeg probes only the first seconds.
HEADERLESS_FORMATS = ("mpegts", "mpeg", "flv", "live_flv", "dhav")
FULL_PROBE_OPTIONS = {
    "probesize": str(2**50),
    "analyzeduration": str(2**50),
    "scan_all_pmts": "1",
    "fflags": "+nobuffer",
}


def is_video(path: Path) -> bool:
    """Return True if `path` is a video. A file with an unknown suffix is probed, as cameras use proprietary ones."""
    suffix = path.suffix.lower()
    if suffix in VIDEO_SUFFIXES or suffix in NON_VIDEO_SUFFIXES:
        return suffix in VIDEO_SUFFIXES
    with suppress(OSError, av.FFmpegError, LowsightError):
        if path.is_file():  # Probing a pipe would block.
            with _open_file(path, CONTAINER_FORMATS) as container:
                return bool(get_video_streams(container))
    return False


def get_video_streams(container: InputContainer) -> list[av.VideoStream]:
    """Return the video streams of `container`, excluding cover art."""
    return [stream for stream in container.streams.video if not stream.disposition & av.stream.Disposition.attached_pic]


def select_video_stream(container: InputContainer, location: Location) -> av.VideoStream:
    """Return the video stream to read. Raise `LowsightError` if there is none or it exceeds `MAX_PIXELS`."""
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
        raise LowsightError(f"{location} has no video that can be decoded.")
    if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
        raise LowsightError(f"{location} is over the limit of {MAX_PIXELS // 10**6} megapixels a frame.")
    track_count = len(get_video_streams(container))
    if track_count > 1 and not isinstance(location, Address):
        log.warning("%s has %d video tracks. Only track %d is read.", location, track_count, stream.index)
    return stream


def has_known_length(container: InputContainer) -> bool:
    """Return True if a source states its duration, or is a single image of a stated size."""
    is_image = container.format.name.endswith("_pipe") and 0 < (container.size or 0) < MIN_PLACEHOLDER_BYTES
    return bool(container.duration) or is_image


def is_file_download(container: InputContainer) -> bool:
    """Return True if an HTTP server sends a video file and states its size."""
    is_file_format = container.format.name.split(",")[0] in (*CONTAINER_FORMATS.split(","), "h264", "hevc")
    return is_file_format and 0 < (container.size or 0) < MIN_PLACEHOLDER_BYTES


def demux_packets(container: InputContainer, *streams: av.stream.Stream) -> Iterator[av.Packet]:
    """Yield the packets of `streams`, or by default of every stream that was detected when opening."""
    try:
        # At the end of the file, PyAV raises for a stream that appeared after opening, such as late audio.
        with suppress(IndexError):
            yield from container.demux(*streams)
    except av.InvalidDataError:
        # The HXVS demuxer fails on the trailing index. The index states the duration, so truncation is still detected.
        if container.format.name != "hxvs" or not container.streams.video[0].duration:
            raise
        for stream in streams or container.streams:
            flush_packet = av.Packet()
            flush_packet.stream = stream
            yield flush_packet


def open_container(location: Location, read_timeout: float = READ_TIMEOUT_SECONDS) -> InputContainer:
    """Open `location` for reading. A stream's reads time out after `read_timeout` seconds without data."""
    try:
        if isinstance(location, Path):
            return _open_file(location, f"{CONTAINER_FORMATS},{RAW_FORMATS}")
        if location.is_local_camera:
            return _open_camera(int(location.url))
        from serve.media.video.streams import open_stream  # Imports urllib and ssl, which files do not need.

        return open_stream(location, read_timeout)
    except (av.FFmpegError, OSError, ValueError) as error:
        if isinstance(error, InterruptedError) and isinstance(location, Path):
            raise KeyboardInterrupt from None  # PyAV discards the original if a signal arrives while opening a pipe.
        translated_error = translate_open_error(location, error)
    raise translated_error  # Outside the handler: PyAV's error contains the password, and must not be chained.


def open_audio_container(location: Location) -> InputContainer:
    """Open `location` so that its audio stream is detected, even if that starts in the middle of the file."""
    container = open_container(location)
    name = container.format.name
    if container.streams.best("audio") or name not in HEADERLESS_FORMATS or not isinstance(location, Path):
        return container
    container.close()
    container = _open_file(location, name, FULL_PROBE_OPTIONS)
    if container.streams.best("audio"):  # Probing discarded the packets that it read, so rewind.
        is_mpeg = name.startswith("mpeg")  # MPEG timestamps may restart, so seek by byte offset.
        container.seek(0 if is_mpeg else container.start_time or 0, unsupported_byte_offset=is_mpeg)
    return container


def _open_file(path: Path, formats: str, options: dict[str, str] | None = None) -> InputContainer:
    if path.is_dir():
        next(path.iterdir(), None)  # Raises the `OSError` of an unreadable directory.
        raise LowsightError(f"{path} is a directory, not a video.")
    # The path is absolute, because FFmpeg would parse the "12" of "12:30.mp4" as a protocol.
    options = COMMON_OPTIONS | {"format_whitelist": formats} | (options or {})
    container = av.open(path.absolute(), "r", options=options, **METADATA_OPTIONS)
    is_heif = "mif1" in container.metadata.get("compatible_brands", "")
    if is_heif and all(stream.frames <= 1 for stream in container.streams.video):
        container.close()  # FFmpeg would decode only one tile.
        raise LowsightError(f"{path} is a HEIF photo, not a video. Rename it to end in .heic.")
    return container


def _open_camera(index: int) -> InputContainer:
    if sys.platform == "darwin":
        # Apple's cameras reject FFmpeg's default of 29.97 frames a second.
        return av.open(f"{index}:none", "r", "avfoundation", options={"framerate": "30"})
    if sys.platform == "win32":
        # DirectShow selects cameras by name, not by index.
        cameras = [device for device in av.enumerate_input_devices("dshow") if "video" in device.media_types]
        if index >= len(cameras):
            raise LowsightError(f"There is no camera {index}. Windows lists {len(cameras)}, numbered from 0.")
        return av.open(f"video={cameras[index].name}", "r", "dshow")
    return av.open(f"/dev/video{index}", "r", "v4l2")
