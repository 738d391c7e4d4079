import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from commands import read_json, run_lowsight
from faster_coco_eval import COCO, COCOeval_faster
from PIL import Image

from pipeline.ablate import ablate
from pipeline.evaluate import evaluate
from serve import LowsightError
from train.model.checkpoint import load_checkpoint, save_checkpoint
from train.model.network import build_model, get_class_layers


def test_a_run_and_its_export_score_as_validation_did(quickstart, tmp_path):
    demo, _ = quickstart
    run_lowsight("evaluate", demo / "model", "--against", demo / "run", "--data", demo / "data", "--out", tmp_path)
    metrics = read_json(tmp_path / "metrics.json")
    assert metrics["map50_95"] == pytest.approx(read_json(demo / "run/metrics.json")["map50_95"], abs=0.002)
    assert metrics["against"]["map50_gain_interval"] == pytest.approx([0, 0], abs=0.002)
    assert metrics["against"]["verdict"] == "unclear" and "cannot tell" in metrics["against"]["conclusion"]
    assert set(metrics["degraded"]) == {"article", "night", "fog", "underwater"}
    assert "Worst frames" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_without_a_split_the_training_images_are_left_out_and_classes_match_by_name(quickstart, tmp_path):
    demo = quickstart[0]
    data = tmp_path / "data"
    data.mkdir()
    for image in (demo / "data/images").rglob("*.jpg"):
        shutil.copy(image, data)
        rows = (demo / "data/labels" / image.parent.name / f"{image.stem}.txt").read_text().splitlines()
        (data / f"{image.stem}.txt").write_text("\n".join(f"{2 - int(row[0])}{row[1:]}" for row in rows))
    (data / "classes.txt").write_text("Fishes\nPeople\nCars")
    evaluate(str(demo / "model"), data, tmp_path / "out", degraded=False)
    metrics = read_json(tmp_path / "out/metrics.json")
    trained = read_json(demo / "run/metrics.json")
    assert metrics["images"] == trained["images"]["val"]
    assert metrics["map50"] == pytest.approx(trained["map50"], abs=0.002)


def test_missing_split_is_reported_without_fallback_to_validated_weights(quickstart, tmp_path, info_log):
    run = shutil.copytree(quickstart[0] / "run", tmp_path / "run")
    shutil.copy(run / "best.pt", run / "validated.pt")
    with pytest.raises(LowsightError, match="has no test split"):
        evaluate(run, quickstart[0] / "data", tmp_path / "out", split="test")
    assert "has trained on all" not in info_log.text


def test_predictions_score_the_same_against_the_original_coco_file(real_data_directory, tmp_path):
    evaluate(
        str(real_data_directory / "weights/yolov10n.pt"),
        real_data_directory / "data/coco-clear",
        tmp_path,
        degraded=False,
        imgsz="256",
    )
    truth = COCO(str(real_data_directory / "data/coco-clear/annotations.json"))
    reference = COCOeval_faster(truth, truth.loadRes(str(tmp_path / "predictions.json")), "bbox")
    reference.run()
    assert read_json(tmp_path / "metrics.json")["map50_95"] == pytest.approx(reference.stats[0], abs=0.003)
    assert reference.stats[0] > 0.2


def test_ablate_tabulates_and_resumes(quickstart, trained_weights, tmp_path, capsys):
    data = shutil.copytree(quickstart[0] / "data", tmp_path / "data")
    for path in data.glob("*/*/scene-0???.*"):
        if not path.stem.startswith(("scene-000", "scene-027")):  # Keeps 12 training and 8 validation images.
            path.unlink()
    options = {"recipes": "stock,default", "weights": str(trained_weights), "epochs": 1, "imgsz": 128}
    out = tmp_path / "out"
    ablate(data, out, seeds=1, **options)
    first = (out / "runs/stock-seed0/best.pt").stat().st_mtime_ns
    ablate(data, out, seeds=2, **options)
    assert (out / "runs/stock-seed0/best.pt").stat().st_mtime_ns == first
    cell = read_json(out / "table.json")["recipes"]["default"]["map50"]
    a, b = (read_json(out / f"runs/default-seed{seed}/evaluation/metrics.json")["map50"] for seed in (0, 1))
    assert (cell["mean"], cell["margin"]) == pytest.approx(((a + b) / 2, 12.706 * abs(a - b) / 2), rel=1e-3)
    assert f"{50 * (a + b):.1f} ± " in capsys.readouterr().out
    with pytest.raises(LowsightError, match="other settings"):
        ablate(data, out, seeds=2, **options | {"epochs": 2})


@pytest.fixture(scope="module")
def baseline(trained_weights, tmp_path_factory):
    """The sample model as a third-party checkpoint: 640 px, the NMS-free head, and no fish class."""
    source = load_checkpoint(trained_weights)
    model = build_model(source, names := ["car", "person"])
    model.names = dict(enumerate(names))
    torch.save({"model": model}, path := tmp_path_factory.mktemp("baseline") / "baseline.pt")
    return path


def test_baseline_runs_at_the_models_size_on_shared_classes(quickstart, baseline, tmp_path, info_log):
    demo = quickstart[0]
    result = evaluate(demo / "run", demo / "data", tmp_path, against=baseline, degraded=False)
    against = result.metrics["against"]
    assert (against["imgsz"], against["head"], against["left_out"]) == (192, result.metrics["head"], ["fish"])
    assert against["verdict"] == "unclear" and abs(against["map50_gain"]) < 0.005 and against["map50"] > 0.8
    assert all(text in result.conclusion for text in (f"{100 * against['map50']:.1f} for {baseline}", "192 px", "fish"))
    assert "On their shared classes, mAP50 is" in result.conclusion
    assert result.conclusion in info_log.text and 'class="good"' not in result.report.read_text(encoding="utf-8")


def test_classes_that_map_to_one_baseline_class_are_merged(quickstart, baseline, tmp_path):
    source = load_checkpoint(quickstart[0] / "run/best.pt")
    names = ["car", "pedestrian", "people"]
    model = build_model(source, names)
    for layer in get_class_layers(model):
        layer.bias.data[1] = -100  # The model then labels every person "people".
    save_checkpoint(replace(source, model=model, names=names), candidate := tmp_path / "candidate.pt")
    data = tmp_path / "data"
    data.mkdir()
    for number, image in enumerate(sorted((quickstart[0] / "data/images/val").iterdir())):
        shutil.copy(image, data)
        rows = (quickstart[0] / "data/labels/val" / f"{image.stem}.txt").read_text().splitlines()
        people = [f"{1 + number % 2}{row[1:]}" for row in rows if row[0] == "1"]
        (data / f"{image.stem}.txt").write_text("\n".join([*people, *(row for row in rows if row[0] == "0")]))
    (data / "classes.txt").write_text("\n".join(names))
    against = evaluate(candidate, data, tmp_path / "out", against=baseline, degraded=False).metrics["against"]
    assert list(against["by_class"]) == ["car", "pedestrian"]
    assert against["map50"] > 0.8 and abs(against["map50_gain"]) < 0.005
    swapped = evaluate(baseline, data, tmp_path / "swapped", against=candidate, degraded=False).metrics["against"]
    assert swapped["map50"] == pytest.approx(against["own_map50"], abs=0.005)


def test_tiles_are_scored_in_the_pixels_of_the_large_image(quickstart, tmp_path):
    demo = quickstart[0]
    data = tmp_path / "data"
    data.mkdir()
    for path in sorted((demo / "data/images/val").glob("*.jpg"))[:3]:
        (small := Image.open(path)).thumbnail((192, 192))
        large = Image.new("RGB", (6 * small.width, small.height), small.getpixel((0, 0)))
        large.paste(small, (2 * small.width, 0))
        large.save(data / f"{path.stem}.png")
        rows = np.loadtxt(demo / "data/labels/val" / f"{path.stem}.txt", ndmin=2)
        np.savetxt(data / f"{path.stem}.txt", (rows + np.array([0, 2, 0, 0, 0])) / (1, 6, 1, 6, 1), "%g")
    (data / "classes.txt").write_text("\n".join(read_json(demo / "model/model.json")["names"]))
    options = {"split": "all", "degraded": False, "against": demo / "model"}
    whole, tiled = (evaluate(demo / "model", data, tmp_path / str(t), tile=t, **options) for t in (False, True))
    assert tiled.map50 > whole.map50 + 0.3
    assert tiled.metrics["against"]["map50"] == pytest.approx(tiled.map50)
    assert "with tiles" in tiled.report.read_text(encoding="utf-8")
