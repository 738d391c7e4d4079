"""The browser's webcam, whose frames the page sends one at a time."""

import base64
import io
import math
import time
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

from serve.base.errors import LowsightError
from serve.media.sources import Source
from serve.media.video.containers import READ_TIMEOUT_SECONDS
from serve.media.video.live_buffer import LiveFrameBuffer

WEBCAM = Source(Path("webcam"), "webcam", Path("webcam.mp4"))
# templates/webcam.js applies the same limits.
MAX_SIDE = 1280
MAX_RATE = Fraction(15)


class Webcam(LiveFrameBuffer):
    """A live source, so that it is tracked, recorded and stopped as a camera is."""

    def __init__(self) -> None:
        super().__init__(WEBCAM.location, MAX_RATE)
        self._last_frame_at = math.inf

    def receive_frame(self, jpeg_base64: str) -> None:
        """Decode the page's next frame, and queue it."""
        try:
            image = Image.open(io.BytesIO(base64.b64decode(jpeg_base64)), formats=["JPEG"])
            if max(image.size) > MAX_SIDE:
                raise ValueError("too large")
            rgb = np.asarray(image.convert("RGB"))
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise LowsightError(f"A webcam frame was not a JPEG of at most {MAX_SIDE} px.") from error
        self.check_timeout()
        self._last_frame_at = time.monotonic()
        self.put_frame(av.VideoFrame.from_ndarray(rgb, format="rgb24"))

    def check_timeout(self) -> None:
        """Set `is_lost` if frames have stopped arriving."""
        self.is_lost = time.monotonic() - self._last_frame_at > READ_TIMEOUT_SECONDS
