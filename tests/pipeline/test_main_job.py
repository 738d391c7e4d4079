import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from commands import build_command, read_json, read_jsonl, run_lowsight
from media import decode_video, write_video

from pipeline.export import export
from pipeline.models import load_model
from serve import Detector
from serve.detections import pairwise_iou
from serve.media.video.reader import VideoReader
from train.sample import NAMES, VIDEO_FRAMES, VIDEO_SEEDS, render_scene


def test_the_demo_says_that_it_trains_from_scratch_and_really_finds_the_objects(quickstart):
    output_directory, output = quickstart
    assert "trained from scratch" in output
    assert len(decode_video(output_directory / "detections/night.mp4")) == VIDEO_FRAMES
    hit_count = 0
    label_count = 0
    detection_count = 0
    for line in read_jsonl(output_directory / "detections/detections.jsonl")[::5]:
        _, xyxy, class_ids = render_scene(VIDEO_SEEDS[line["source"].removesuffix(".mp4")], line["frame"])
        boxes = np.array([detection["xyxy"] for detection in line["detections"]]).reshape(-1, 4)
        same_class = class_ids[:, None] == [NAMES.index(detection["label"]) for detection in line["detections"]]
        hit_count += ((pairwise_iou(xyxy, boxes) > 0.5) & same_class).any(axis=1).sum()
        label_count += len(xyxy)
        detection_count += len(boxes)
    assert hit_count / label_count > 0.8 and hit_count / detection_count > 0.8


def test_a_run_logs_short_lines_and_reports_its_adaptive_values(quickstart):
    output_directory, output = quickstart
    lines = [line for line in output.splitlines() if "box loss" in line]
    assert lines[0].startswith("Epoch 1/10  mAP50") and lines[-1].startswith("Epoch 10/10  mAP50")
    assert max(map(len, lines)) <= 80 and all(line.endswith(" left") for line in lines[:-1])
    for head in read_json(output_directory / "run/metrics.json")["epochs"][0]["training"].values():
        assert head["share_past_knee"] == pytest.approx(0.3, abs=0.02)
        assert head["gamma"] == pytest.approx(-np.log(head["p_hat"]))
    report = (output_directory / "run/report.html").read_text(encoding="utf-8")
    assert "Knee k" in report and "began from random weights" in report


def test_verify_repeats_the_checks_without_torch(quickstart):
    program = (
        "import sys; sys.modules.update(torch=None, cv2=None, scipy=None); import pipeline.__main__ as m; m.main()"
    )
    report = json.loads(subprocess.check_output([sys.executable, "-c", program, "verify", quickstart[0] / "model"]))
    assert report["passed"] and report["parity"]["runtimes"]["openvino"]["comparisons"] > 100


def test_a_checkpoint_detects_as_its_export_does(quickstart):
    rgb = render_scene(VIDEO_SEEDS["night"], 0)[0]
    checkpoint_result, export_result = (
        Detector(load_model(quickstart[0] / name, None))(rgb) for name in ("run", "model")
    )
    assert len(checkpoint_result) > 1 and checkpoint_result.xyxy == pytest.approx(export_result.xyxy, abs=0.1)


def test_user_train_py_does_not_shadow_the_package(blob_model, tmp_path):
    for name in ("train", "serve", "export"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    run_lowsight("detect", blob_model, write_video(tmp_path / "a.mp4").name, "--no-video", "--out", "out", cwd=tmp_path)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["detections.jsonl"]


def test_ctrl_c_leaves_readable_partial_results(blob_model, tmp_path):
    clip = write_video(tmp_path / "a.mp4", count=5000, options={"preset": "ultrafast"})
    lines = tmp_path / "out/detections.partial.jsonl"
    with subprocess.Popen(
        build_command("detect", blob_model, clip, "--out", tmp_path / "out"), stderr=subprocess.PIPE
    ) as job:
        while job.poll() is None and not (lines.exists() and lines.stat().st_size > 5000):
            time.sleep(0.01)
        job.send_signal(signal.SIGINT)
        assert b"Traceback" not in job.stderr.read()
    assert job.returncode != 0 and not (tmp_path / "out/detections.jsonl").exists()
    assert len(decode_video(tmp_path / "out/a.partial.mp4")) == pytest.approx(len(read_jsonl(lines)), abs=2)


def test_user_error_exits_with_one_message(tmp_path):
    output = run_lowsight("train", "--out", "out", expect_failure=True, cwd=tmp_path).stderr
    assert "--data" in output and output.count("Error") == 1


@pytest.fixture(scope="module")
def coco_model(real_data_directory, tmp_path_factory):
    export(str(real_data_directory / "weights/yolov10n.pt"), output_directory := tmp_path_factory.mktemp("coco"))
    return output_directory


def test_tracking_keeps_the_person_in_the_dark_yard(real_data_directory, coco_model):
    results = Detector(coco_model).video(real_data_directory / "data/videos/dark-yard-1080p.mp4", track=True)
    ids = [detections.track_ids[detections.class_ids == 0] for _, detections in results]
    people = np.array([len(in_frame) for in_frame in ids])
    assert (people >= 1).mean() >= 0.95 and (people >= 2).mean() <= 0.01
    assert set(np.concatenate(ids)) - {-1} == {1}


def test_the_authors_weights_find_the_people_that_ultralytics_finds(real_data_directory, coco_model):
    from ultralytics import YOLO

    stock = YOLO(real_data_directory / "weights/yolov10n.pt")
    matched = []
    with VideoReader(real_data_directory / "data/videos/plaza-720p.mp4") as reader:
        frames = (frame for frame in reader if frame.index % 20 == 0)
        for frame, detections in Detector(coco_model).frames(frames, track=False, skip_still=False):
            people = stock(frame.picture.to_ndarray(format="bgr24"), conf=0.5, classes=[0])[0].boxes.xyxy.numpy()
            actual = detections.xyxy[np.array(detections.labels) == "person"]
            matched += (pairwise_iou(people, actual).max(axis=1) > 0.5).tolist()
    assert len(matched) > 50 and np.mean(matched) >= 0.95
