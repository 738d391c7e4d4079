"""A new stage or sink is one file, and one line in its package's list."""

import pytest
from commands import read_jsonl
from media import BOX, create_image, write_video
from PIL import Image

from serve import Detector, LowsightError, sinks, stages
from serve.apps.detect.job import run_detection

STAGE = """
from dataclasses import replace

import av
import numpy as np

from serve.stages.base import Stage


class Mirror(Stage):
    def before(self, frames, context):
        return (frame for frame in frames if frame.index % self.setting == 0)

    def detect(self, model, frame):
        mirrored = np.ascontiguousarray(frame.picture.to_ndarray(format="rgb24")[:, ::-1])
        return model(replace(frame, picture=av.VideoFrame.from_ndarray(mirrored, format="rgb24")))

    def after(self, results, context):
        for frame, found in results:
            yield frame, replace(found, labels=[f"mirrored {context.names[i]}" for i in found.class_ids])
"""
SINK = """
from collections import Counter

from serve.sinks.base import Sink


class CountSink(Sink):
    def __init__(self, config):
        super().__init__(config)
        self.counts = Counter()

    def add(self, source, frame, detections):
        self.counts[source.name] += len(detections)

    def close(self, is_complete):
        (self.config.folder / "counts.txt").write_text(str(dict(self.counts)))
"""


def test_a_new_stage_acts_before_around_and_after_the_model(blob_model, tmp_path, add_module, monkeypatch):
    detector = Detector(blob_model)
    clip = write_video(tmp_path / "a.mp4", count=7)
    with pytest.raises(LowsightError, match="no option 'mirror'"):
        next(detector.video(clip, mirror=3))

    add_module(stages, "mirror", STAGE)
    monkeypatch.setitem(stages.STAGES, "mirror", "mirror:Mirror")

    results = list(detector.video(clip, mirror=3))
    assert [(frame.index, *detections.labels) for frame, detections in results] == [
        (i, "mirrored lamp") for i in (0, 3, 6)
    ]
    assert results[0][1].xyxy[0, 0] == pytest.approx(320 - BOX[2], abs=1.5)
    run_detection(detector, [str(clip)], tmp_path / "out", mirror=3)
    assert [line["detections"] for line in read_jsonl(tmp_path / "out/detections.jsonl")] == [
        detections.to_json() for _, detections in results
    ]


def test_a_new_sink_gets_every_frame_and_image(blob_model, tmp_path, add_module, monkeypatch):
    add_module(sinks, "counts", SINK)
    monkeypatch.setattr(sinks, "SINKS", [*sinks.SINKS, "counts:CountSink"])

    Image.fromarray(create_image()).save(still := tmp_path / "b.png")
    run_detection(Detector(blob_model), [str(write_video(tmp_path / "a.mp4", count=7)), str(still)], tmp_path / "out")
    assert (tmp_path / "out/counts.txt").read_text() == "{'a.mp4': 7, 'b.png': 1}"
