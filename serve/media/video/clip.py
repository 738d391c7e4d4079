"""Generation of short example videos from images."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageOps

from serve.base.files import create_file_atomically
from serve.media.images import Pixels

DEFAULT_FRAME_RATE = 25
PAN_RATIO = 0.08


def write_clip(path: Path, images: Iterable[Pixels], rate: int = DEFAULT_FRAME_RATE) -> None:
    """Encode `images` as H.264 at `rate` frames a second. They must all have the same size, with even sides."""
    with create_file_atomically(path) as temporary_path, av.open(temporary_path.absolute(), "w") as container:
        stream = container.add_stream("libx264", rate=rate, options={"preset": "veryfast"})
        assert isinstance(stream, av.VideoStream)
        for index, rgb in enumerate(images):
            if not index:
                stream.codec_context.height, stream.codec_context.width = rgb.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, format="rgb24")))
        container.mux(stream.encode(None))


def generate_pan_frames(images: Sequence[Pixels], size_wh: tuple[int, int], frame_count: int) -> Iterator[Pixels]:
    """Yield up to `frame_count` frames of `size_wh` that pan horizontally across each image in turn."""
    width, height = size_wh
    pan_pixels = round(PAN_RATIO * width)
    for rgb in images:
        padded = np.asarray(ImageOps.pad(Image.fromarray(rgb), (width + pan_pixels, height)))
        for left in np.linspace(0, pan_pixels, frame_count // len(images)).astype(int):
            yield np.ascontiguousarray(padded[:, left : left + width])
