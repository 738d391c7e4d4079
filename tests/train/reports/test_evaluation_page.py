import shutil

import pytest
from commands import read_json
from media import create_image
from pages import format_percentages, read_table, read_tiles, strip_tags
from PIL import Image

from pipeline.evaluate import evaluate
from serve.base.files import compute_sha256
from serve.model.card import TUNING_FILE, ModelCard, Thresholds, Tuning


def evaluate_blob_model(blob_model, tmp_path, thresholds, image_count):
    """Score a model that finds only "lamp", on frames in which every third lamp is labelled "sign"."""
    model = shutil.copytree(blob_model, tmp_path / "model")
    (model / TUNING_FILE).write_text(Tuning(imgsz=320).model_dump_json())
    card = ModelCard.load(model)
    files = card.files | {TUNING_FILE: compute_sha256(model / TUNING_FILE)}
    card.model_copy(update={"names": ["lamp", "sign"], "thresholds": thresholds, "files": files}).save(model)
    data = tmp_path / "data"
    data.mkdir()
    (data / "classes.txt").write_text("lamp\nsign")
    for index in range(image_count):
        left = 10 + 30 * index
        Image.fromarray(create_image(box=(left, 20, left + 40, 80)).clip(0, 255 - 8 * index)).save(
            data / f"{index}.png"
        )
        (data / f"{index}.txt").write_text(f"{int(index % 3 == 2)} {(left + 20) / 320} {50 / 180} 0.125 {1 / 3}")
    result = evaluate(model, data, tmp_path / "out", split="all", against=model, degraded=False)
    return result.report, read_json(result.folder / "metrics.json")


@pytest.mark.parametrize("by_class", [{}, {"lamp": 0.95}])
def test_page_numbers_equal_those_in_metrics_json(blob_model, tmp_path, by_class):
    report, metrics = evaluate_blob_model(blob_model, tmp_path, Thresholds(conf=0.25, by_class=by_class), 9)
    rows = [metrics["at_model_threshold"], metrics["at_best_threshold"]]
    assert (rows[0]["precision"], rows[0]["recall"]) == (6 / 9, 6 / 9)
    if by_class:
        rows += metrics["per_class_thresholds"].values()
        assert (rows[2]["precision"], rows[2]["recall"]) == (1, 2 / 9)
        assert read_table(report, "Class The model's") == [
            [name, str(conf), str(rows[3]["conf_by_class"][name])] for name, conf in rows[2]["conf_by_class"].items()
        ]
    table = read_table(report, "Threshold")
    assert [cells[1:] for cells in table] == [
        [str(row.get("conf", "per class")), *format_percentages(row, "precision", "recall", "f1", "duplicate_rate")]
        for row in rows
    ]
    assert [float(cells[4]) for cells in table if "Best" in cells[0]] == [max(float(cells[4]) for cells in table)]

    assert [tile.split()[0] for tile in read_tiles(report)] == format_percentages(metrics, "map50", "map50_95")
    breakdowns = {"Class": "by_class", "Size": "by_size", "Shape": "by_slenderness", "Contrast": "by_contrast"}
    for heading, key in breakdowns.items():
        assert read_table(report, f"{heading} mAP50") == [
            [name, *format_percentages(row, "map50"), str(row["boxes"])] for name, row in metrics[key].items()
        ]
    assert read_table(report, "AP50") == [
        [name, str(row["boxes"]), *format_percentages(row, "own_map50", "map50")]
        for name, row in metrics["against"]["by_class"].items()
    ]
    text = strip_tags(report.read_text(encoding="utf-8"))
    assert "9 images and 9 boxes:" in text and len(metrics["worst_frames"]) >= 3
    for entry in metrics["worst_frames"]:
        assert "{name}: {misses} missed, {false_alarms} false".format(**entry) in text


def test_counts_of_one_are_singular(blob_model, tmp_path, info_log):
    report, _ = evaluate_blob_model(blob_model, tmp_path, Thresholds(), 1)
    assert "1 image and 1 box:" in report.read_text(encoding="utf-8")
    assert "on 1 image (" in info_log.text
