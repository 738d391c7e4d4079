"""A per-stage CPU profile of Lowsight's video pipeline."""

import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from serve.inference.detector import Detector
from serve.media.resize import get_image_size
from serve.media.video.reader import VideoReader
from serve.media.video.writer import VideoWriter
from serve.model.decoding import Decoder
from serve.model.letterbox import Letterbox

FRAME_COUNT = 40


def profile_stages(detector: Detector, video: Path) -> dict[str, float]:
    """Return each stage's CPU time per frame in ms, summed over all threads. The stages run sequentially."""
    seconds: dict[str, float] = {}

    def time_stage(stage: str, function: Callable[[], Any]) -> Any:
        start_time = time.process_time()
        result = function()
        seconds[stage] = time.process_time() - start_time
        return result

    card = detector.card
    decode = Decoder(detector.names, card.head, card.thresholds.nms_iou)
    with VideoReader(video) as reader, TemporaryDirectory() as temporary_directory:
        frames = time_stage("decode", lambda: list(islice(reader, FRAME_COUNT)))
        letterbox = Letterbox.fit(get_image_size(frames[0].picture), card.input.size)
        inputs = time_stage("scale", lambda: [letterbox.apply(frame.picture) for frame in frames])
        session = detector.model.get_session(letterbox.input_wh, detector.runtime.streams)
        session(inputs[0], detector.conf)
        results = time_stage("model", lambda: [decode(session(pixels, detector.conf), letterbox) for pixels in inputs])

        def write_video() -> None:
            with VideoWriter(Path(temporary_directory, "timed.mp4"), reader) as writer:
                for frame, detections in zip(frames, results, strict=True):
                    writer.write(frame, detections)

        time_stage("draw and encode", write_video)
    return {stage: 1000 * total / len(frames) for stage, total in seconds.items()}
