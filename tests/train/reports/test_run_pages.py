from commands import read_json
from pages import format_percentages, read_table, read_tiles

from pipeline.train import train
from train.footage import self_training, teacher
from train.footage.student import Student


def test_run_page_numbers_equal_those_in_metrics_json(tiny_dataset, published_weights, tmp_path):
    run = train(tiny_dataset, tmp_path / "run", weights=published_weights, epochs=1, imgsz=128)
    metrics = read_json(run.folder / "metrics.json")
    results = {"Before": metrics["untuned"], "After": metrics["heads"]}
    (before,) = format_percentages(metrics["untuned"][metrics["head"]], "map50")
    (after,) = format_percentages(metrics["heads"][metrics["head"]], "map50")
    assert read_tiles(run.report) == [
        f"{before} mAP50 before",
        f"{after} mAP50 after",
        f"{metrics['images']['train']} training frames",
        f"{metrics['images']['val']} validation frames",
        f"1 epoch at {metrics['imgsz']} px",
    ]
    assert [cells[:-1] for cells in read_table(run.report, "Class")] == [
        [
            name,
            str(metrics["training_boxes"][name]),
            str(row["boxes"]),
            *format_percentages(row, "untuned_map50", "map50"),
            str(row["conf"]),
            *format_percentages(row, "precision", "recall"),
        ]
        for name, row in metrics["by_class"].items()
    ]
    assert read_table(run.report, "Model") == [
        [model, head, *format_percentages(row, "map50", "map50_95")]
        for model, heads in results.items()
        for head, row in heads.items()
    ]


def test_footage_page_numbers_equal_those_in_metrics_json(tiny_dataset, published_weights, tmp_path, monkeypatch):
    monkeypatch.setattr(teacher, "TUNED_SCALES", (1.0,))
    monkeypatch.setattr(self_training, "ROUND_STEP_FRACTIONS", (1.0,))
    monkeypatch.setattr(self_training, "IN_DOMAIN_THRESHOLD", 2.0)
    monkeypatch.setattr(Student, "train_round", lambda self, *_: self.copy_model())
    run = train(out=tmp_path / "run", footage=tiny_dataset / "images/val", weights=published_weights, imgsz=160)
    footage = read_json(run.folder / "metrics.json")["footage"]
    expected_tiles = [str(footage[key]) for key in ("frames", "reliable_frames", "frames_kept_out")]
    assert [tile.split()[0] for tile in read_tiles(run.report)] == expected_tiles
    assert read_table(run.report, "Class") == [
        [name, str(counts["before"]), str(counts["after"])] for name, counts in footage["boxes_found"].items()
    ]
    untuned_row, round_row = read_table(run.report, "Round")
    (record,) = footage["rounds"]
    assert untuned_row[3:4] == format_percentages(footage, "untuned_agreement")
    assert round_row[1:3] == [str(record["frames"]), str(sum(record["boxes"].values()))]
    assert round_row[3:4] == format_percentages(record, "agreement")
