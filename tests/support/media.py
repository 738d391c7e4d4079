"""Generated images and videos with a white box at a known position."""

import os
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
from PIL import ExifTags, Image

BOX = (40, 20, 100, 60)


def create_image(size_wh=(320, 180), box=BOX, background=30):
    rgb = np.full((size_wh[1], size_wh[0], 3), background, np.uint8)
    rgb[box[1] : box[3], box[0] : box[2]] = 255
    return rgb


def create_scene(seed, size_wh=(200, 100), level=120, spread=60):
    """Return a smooth random Pillow image that is uncorrelated with that of any other seed."""
    cells = np.random.default_rng(seed).uniform(level - spread, level + spread, (40, 40, 3)).astype(np.uint8)
    return Image.fromarray(cells).resize(size_wh, Image.Resampling.BICUBIC)


def write_video(
    path,
    codec="libx264",
    pix_fmt="yuv420p",
    size_wh=(320, 180),
    rate=25,
    count=12,
    times=None,
    audio=None,
    options=None,
    container_options=None,
    configure_stream=lambda stream: None,
    get_frame=None,
):
    with av.open(str(path), "w", container_options=container_options or {}) as container:
        stream = container.add_stream(codec, rate=rate, options=options or {})
        stream.codec_context.width, stream.codec_context.height = size_wh
        stream.codec_context.pix_fmt = pix_fmt
        if times:
            stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        configure_stream(stream)
        audio_stream = (
            container.add_stream(audio, rate=48000 if audio == "libopus" else 8000, layout="mono") if audio else None
        )
        for index in range(len(times) if times else count):
            frame = av.VideoFrame.from_ndarray(get_frame(index) if get_frame else create_image(size_wh), format="rgb24")
            frame.pts = round(1000 * times[index]) if times else index
            frame.time_base = Fraction(1, 1000) if times else 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        if audio_stream:
            tone = (8000 * np.sin(np.arange(round(8000 * count / rate)) / 3)).astype(np.int16)
            samples = av.AudioFrame.from_ndarray(tone[None], format="s16", layout="mono")
            samples.sample_rate = 8000
            samples.pts = 0
            container.mux([*audio_stream.encode(samples), *audio_stream.encode(None)])
    return path


def decode_video(path):
    """Return the time and RGB pixels of each frame."""
    with av.open(str(path)) as container:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]


def write_heic(path, rgb, orientation=1):
    """Write a HEIC in tiles of 512 px, as phones do."""
    import pillow_heif

    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    photo = pillow_heif.from_pillow(Image.fromarray(rgb))
    photo.save(path, tile_size=512, exif=exif.tobytes(), enc_params={"preset": "ultrafast"})
    return path


def run_unprivileged(*arguments):
    """Run Python subject to file permissions, even if the tests run as root."""
    prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    command = [*prefix, sys.executable, *map(str, arguments)]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300)
