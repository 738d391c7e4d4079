"""Run requests, and the status text that explains a run's settings."""

from dataclasses import replace

import numpy as np
import pytest
from commands import read_jsonl, wait_until
from media import create_image, write_video

from serve import LowsightError
from serve.apps.demo import views
from serve.apps.demo.api import DemoApi
from serve.apps.demo.config import DemoConfig, Example
from serve.apps.demo.degradation import Degradation
from serve.apps.demo.request import RunOptions, parse_request
from serve.apps.demo.sessions import SessionManager
from serve.media.sources import find_sources
from serve.runtimes.loading import LoadedModel
from train.degradations import degrade, measure_headroom


@pytest.fixture(scope="module")
def config(blob_model):
    return DemoConfig([(blob_model, LoadedModel.from_directory(blob_model))], [], {})


@pytest.fixture
def sessions(tmp_path):
    sessions = SessionManager(tmp_path)
    yield sessions
    sessions.close_all()


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ([1], "Degraded with fog at severity 0.8."),
        ([0.1], "Not degraded with fog at severity 0.8: the source is already dark"),
        ([0.5], "Degraded with fog at severity 0.8, reduced to 0.4 because"),
        ([1, 0.1], "reduced to between 0 and 0.8 because"),
    ],
)
def test_reduced_severity_is_explained(gains, expected):
    bright = np.zeros((64, 64, 3))
    bright[32:] = 300
    degradation = Degradation(lambda rgb, severity: degrade(rgb, "fog", severity), "fog", 0.8, measure_headroom)
    for gain in gains:
        rgb = (gain * bright).clip(0, 255).astype(np.uint8)
        assert np.array_equal(degradation(rgb), rgb) == (gain == 0.1)
    assert expected in degradation.describe_severity()


@pytest.mark.parametrize("track", [True, False])
def test_tracked_boxes_below_threshold_are_explained(config, sessions, tmp_path, track):
    # The blob model's score is the brightest red level: 0.8 in frame 10, and 1 elsewhere.
    video = write_video(
        tmp_path / "a.mp4", count=20, get_frame=lambda i: create_image().clip(0, 204 if i == 10 else 255)
    )
    settings = config.build_settings(RunOptions(use_model_thresholds=False, conf=0.9, track=track))
    run = sessions.start_run("a", settings, find_sources([str(video)])[0])
    wait_until(lambda: run.state == "done")
    lines = read_jsonl(run.results[0].directory / "detections.jsonl")
    assert sum(box["score"] < 0.9 for line in lines for box in line["detections"]) == int(track)
    status = views.render_panel(config, sessions.touch_session("a"), "")["fragments"]["status"]
    assert ("1 box is below the threshold" in status) == track


@pytest.mark.parametrize(("selected", "expected"), [([], []), (["lamp"], ["lamp"])])
def test_example_classes_apply_unless_user_selects_classes(config, sessions, tmp_path, selected, expected):
    path, model = config.models[0]
    model = LoadedModel(model.card.model_copy(update={"names": ["lamp", "car"]}), model.runtime)
    example = Example("Street", write_video(tmp_path / "street.mp4"), ["car"])
    config = replace(config, models=[(path, model)], examples=[example])
    request = {"kind": "example", "name": "Street", "options": {"classes": selected}}
    DemoApi(config, sessions, tmp_path).start_run("a", request, "")
    run = sessions.touch_session("a").run
    wait_until(lambda: run.state == "done")
    assert [event.label for event in run.results[0].events] == expected


def test_resent_request_does_not_restart_run(config, sessions, tmp_path):
    (source,) = find_sources([str(write_video(tmp_path / "a.mp4"))])
    runs = [
        sessions.start_run("a", config.build_settings(RunOptions()), source, request_id=request_id)
        for request_id in "112"
    ]
    assert runs[0] is runs[1] is not runs[2]


@pytest.mark.parametrize(("digest", "filename"), [("..", "a.mp4"), ("0" * 64, "../a.mp4"), ("0" * 64, "..\\a.mp4")])
def test_upload_reference_cannot_leave_upload_directory(digest, filename):
    with pytest.raises(LowsightError, match="request is invalid"):
        parse_request({"kind": "upload", "upload": {"digest": digest, "filename": filename}})


def test_class_of_another_model_is_rejected(config):
    with pytest.raises(LowsightError, match="other classes"):
        config.build_settings(RunOptions(classes=["person"]))
