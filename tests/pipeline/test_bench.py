import shutil
import sys

import numpy as np
import pytest
from media import create_scene, write_video

from pipeline.bench.candidates import create_baseline, create_lowsight_candidate
from pipeline.bench.comparison import compare_candidates, print_results
from pipeline.bench.quality import compute_psnr, compute_recall
from pipeline.bench.timing import time_command
from serve import LowsightError
from serve.model.card import ModelCard


def test_a_real_comparison_with_ultralytics(quickstart, trained_weights, tmp_path, capsys):
    card = ModelCard.load(model := quickstart[0] / "model")
    settings = {"imgsz": 192, "conf": card.thresholds.conf, "nms": None if card.head == "nms" else False}
    candidates = [
        create_lowsight_candidate([sys.executable, "-m", "pipeline.detect"], model),
        create_baseline(".pt", shutil.copy(trained_weights, tmp_path), settings),
    ]
    results = compare_candidates(candidates, quickstart[0] / "videos/fog.mp4", True, 1, 0.5, 0.7, tmp_path)
    lowsight_result, baseline_result = results.values()
    assert (
        lowsight_result["kept"] > 0.9
        and lowsight_result["psnr"] > 35
        and "inference" in baseline_result["milliseconds"]
    )
    print_results("fog", results)
    assert f"| {lowsight_result['rate'] / baseline_result['rate']:.2f}×" in capsys.readouterr().out


def test_a_candidate_that_fails_is_reported_and_not_timed(tmp_path):
    with pytest.raises(LowsightError, match="peer failed: broken"):
        time_command("peer", [sys.executable, "-c", "raise SystemExit('broken')"], tmp_path, 1)


def test_recall_counts_confident_boxes_of_the_same_class():
    def create_line(*rows):
        return {"detections": [{"xyxy": [x, 0, x + 10, 10], "score": s, "label": label} for x, s, label in rows]}

    reference = [create_line((0, 0.9, "car"), (20, 0.9, "car"), (40, 0.3, "car")), create_line((0, 0.9, "car"))]
    assert compute_recall([create_line((1, 0.3, "car"), (20, 0.9, "bus"))], reference, 0.5) == 0.5


def test_higher_quantizer_lowers_psnr(tmp_path):
    source, fine, coarse = (
        write_video(
            tmp_path / f"{qp}.mp4", options={"qp": qp}, get_frame=lambda i: np.asarray(create_scene(i, (320, 180)))
        )
        for qp in ("0", "15", "40")
    )
    assert compute_psnr(fine, source) > compute_psnr(coarse, source) + 10
