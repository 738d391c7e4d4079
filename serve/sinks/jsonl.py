"""detections.jsonl: one line of JSON for every frame and image."""

import json
import time
from typing import Any

from serve.base.files import LineWriter, get_partial_path
from serve.detections import Detections
from serve.media.sources import Source
from serve.media.video.frame import Frame
from serve.sinks.base import OutputConfig, Sink, get_arrival_time

DETECTIONS_FILE = "detections.jsonl"


class JsonlSink(Sink):
    """Writes every result. With streams, the file has its final name at once, so that other programs can follow it."""

    def __init__(self, config: OutputConfig) -> None:
        super().__init__(config)
        self._final_path = config.folder / DETECTIONS_FILE
        self._path = self._final_path if config.has_streams else get_partial_path(self._final_path)
        self._lines = LineWriter(self._path)

    def add(self, source: Source, frame: Frame | None, detections: Detections) -> None:
        line = {"source": source.name, **_describe_frame(frame)} | ({"truncated": True} if detections.truncated else {})
        self._lines.append(json.dumps(line | {"detections": detections.to_json()}) + "\n")

    def close(self, is_complete: bool) -> None:
        self._lines.close()
        if not self._path.stat().st_size:  # An empty output directory can be used again.
            self._path.unlink()
        elif is_complete:
            self._path.replace(self._final_path)


def _describe_frame(frame: Frame | None) -> dict[str, Any]:
    if frame is None:
        return {"frame": 0, "time": 0.0}
    fields: dict[str, Any] = {"frame": frame.index, "time": round(float(frame.time), 4)}
    if frame.arrival_time is not None and (clock := get_arrival_time(frame)):
        age = round(time.monotonic() - frame.arrival_time, 3)
        fields |= {"clock": clock.isoformat(timespec="milliseconds"), "age": age, "dropped": frame.dropped}
    return fields | ({"skipped": True} if frame.skipped else {})
