"""Transcoding a clip to H.264 when browsers cannot play its codec."""

from dataclasses import replace
from pathlib import Path

from serve.base.files import get_partial_path, sync_file
from serve.detections import Detections
from serve.media.resize import fit_size
from serve.media.video.reader import VideoReader
from serve.media.video.writer import VideoWriter

BROWSER_CODECS = ("h264", "vp9", "av1")
BROWSER_PIXEL_FORMATS = ("yuv420p", "yuvj420p")
MAX_SIDE = 1920
# Rate control keeps sensor noise from inflating the file.
X264_OPTIONS = {"preset": "ultrafast", "crf": "26"}


def transcode_for_browser(path: Path) -> bool:
    """Atomically replace `path` with H.264 in MP4, unless browsers already play it. Return True if replaced."""
    temporary_path = get_partial_path(path)
    try:
        with VideoReader(path) as reader:
            context = reader.stream.codec_context
            if context.codec.canonical_name in BROWSER_CODECS and context.pix_fmt in BROWSER_PIXEL_FORMATS:
                return False
            with VideoWriter(temporary_path, reader, X264_OPTIONS) as writer:
                for frame in reader:
                    image = frame.picture
                    if max(image.width, image.height) > MAX_SIDE:
                        image = image.reformat(*fit_size((image.width, image.height), (MAX_SIDE, MAX_SIDE)))
                    writer.write(replace(frame, picture=image), Detections.empty())
        sync_file(temporary_path)
        path.stat()  # Raises if retention deleted the clip meanwhile, which replacing it would undo.
        temporary_path.replace(path)
        return True
    finally:
        temporary_path.unlink(missing_ok=True)
