"""Captions as data, from which templates/captions.js overlays legible text on a scaled-down frame."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from serve.detections import Detections
from serve.media.drawing import compute_font_size, format_caption
from serve.media.palette import get_class_color
from serve.media.resize import get_image_size
from serve.media.video.frame import Frame
from serve.sinks.base import FrameWriter, OpenVideo, Sink

# The player fetches captions in chunks of this duration, so its memory use does not depend on the video's length.
CHUNK_SECONDS = 10


class CaptionSink(Sink):
    """Writes one JSON line for each frame of a recording. It must follow the sink that writes the recording."""

    @contextmanager
    def open_video(self, video: OpenVideo) -> Iterator[FrameWriter]:
        def write_captions(frame: Frame, detections: Detections) -> None:
            assert video.recording
            time = float(frame.time - video.recording_start)
            directory = get_caption_directory(video.recording)
            directory.mkdir(parents=True, exist_ok=True)
            record = {"time": time, **describe_captions(get_image_size(frame.picture), detections)}
            with (directory / f"{int(time // CHUNK_SECONDS)}.jsonl").open("a", encoding="utf-8") as file:
                print(json.dumps(record), file=file)

        yield write_captions


def get_caption_directory(recording: Path) -> Path:
    """Map RUN/models/MODEL/VIDEO to RUN/captions/MODEL/VIDEO, which is not part of the downloads."""
    return recording.parents[2] / "captions" / recording.parent.name / recording.name


def describe_captions(size_wh: tuple[int, int], detections: Detections) -> dict[str, Any]:
    """Return the frame's size, the drawn font size, and each caption as (left, top, text, CSS colour)."""
    corners = detections.xyxy[:, :2].round().astype(int).tolist()
    captions = [
        (left, top, format_caption(detections, index), format_css_colour(int(detections.class_ids[index])))
        for index, (left, top) in enumerate(corners)
    ]
    return {"size_wh": size_wh, "font_size": compute_font_size(size_wh), "captions": captions}


def format_css_colour(class_id: int) -> str:
    return f"rgb{get_class_color(class_id)}"
