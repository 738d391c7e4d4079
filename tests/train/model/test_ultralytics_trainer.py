import csv
import pickletools
import shutil
import zipfile

import pytest

from serve.base.environment import configure_ultralytics_environment

configure_ultralytics_environment()

from ultralytics import YOLO  # noqa: E402

import lowsight  # noqa: E402
from train.model.checkpoint import load_checkpoint  # noqa: E402
from train.sample import write_sample_dataset  # noqa: E402

OPTIONS = {"imgsz": 128, "batch": 4, "nbs": 4, "epochs": 3, "plots": False, "val": False, "amp": False, "workers": 0}


class NeutralTrainer(lowsight.DetectionTrainer):
    box_loss = {"distance": False, "aspect": False}  # noqa: RUF012
    class_loss = {"adaptive_alpha": False, "adaptive_gamma": False}  # noqa: RUF012


def get_loss_states(trainer):
    criterion = trainer.model.criterion
    heads = [criterion.one2one, criterion.one2many] if hasattr(criterion, "one2one") else [criterion]
    return [
        {
            "is_smooth": head.bbox_loss.box_loss.distance and head.bbox_loss.box_loss.aspect,
            "knee": head.bbox_loss.box_loss.knee.item(),
            "mean_alpha": head.bbox_loss.box_loss.mean_alpha.item(),
            "p_hat": head.bce.p_hat.item(),
            "head_weight": getattr(criterion, "o2m", None),
        }
        for head in heads
    ]


def train_and_record(weights, trainer, **options):
    """Return the state of each head's losses at the start of each epoch."""
    model = YOLO(weights)
    states = []
    model.add_callback("on_train_epoch_start", lambda trainer: states.append(get_loss_states(trainer)))
    model.train(trainer=trainer, **options)
    return states


def read_losses(run_directory):
    with (run_directory / "results.csv").open() as table:
        return [float(value) for row in csv.DictReader(table) for key, value in row.items() if "train/" in key]


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ultralytics")
    write_sample_dataset(directory / "data", train_images=8, val_images=2)
    return OPTIONS | {"data": str(directory / "data/data.yaml"), "project": str(directory), "save_period": 1}


@pytest.fixture(scope="module")
def run(published_weights, options, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    options = options | {"project": str(directory), "name": "train"}
    return directory / "train", train_and_record(published_weights, lowsight.DetectionTrainer, **options)


@pytest.fixture(scope="module")
def stock_run(published_weights, options, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stock")
    YOLO(published_weights).train(**options | {"project": str(directory), "name": "train"})
    return directory / "train"


def test_both_heads_warm_up_then_use_a_fitted_knee(run):
    warm_up, second, third = run[1]
    assert len(warm_up) == 2
    for before, after, last in zip(warm_up, second, third, strict=True):
        assert not before["is_smooth"] and after["is_smooth"]
        assert before["knee"] == pytest.approx(0.3) and last["knee"] == after["knee"] < 0.25
        assert len({state["p_hat"] for state in (before, after, last)}) == 3


def test_only_neutral_settings_reproduce_the_stock_run(published_weights, run, stock_run, options, tmp_path):
    YOLO(published_weights).train(trainer=NeutralTrainer, **options | {"project": str(tmp_path), "name": "train"})
    expected = read_losses(stock_run)[:3]
    assert read_losses(tmp_path / "train")[:3] == pytest.approx(expected, rel=1e-2)
    assert read_losses(run[0])[:3] != pytest.approx(expected, rel=1e-2)


def test_a_resumed_run_keeps_its_settings_and_state(run, tmp_path):
    checkpoint = shutil.copy(run[0] / "weights/epoch1.pt", tmp_path / "last.pt")
    assert train_and_record(checkpoint, NeutralTrainer, resume=True, save_dir=str(tmp_path)) == run[1][2:]


def test_resuming_a_stock_run_starts_with_the_warm_up(stock_run, tmp_path):
    options = {"resume": True, "save_dir": str(tmp_path)}
    warm_up, smooth = train_and_record(stock_run / "weights/epoch0.pt", lowsight.DetectionTrainer, **options)
    assert not warm_up[0]["is_smooth"] and smooth[0]["is_smooth"] and smooth[0]["knee"] < 0.25


@pytest.mark.parametrize("name", ["epoch1.pt", "best.pt"])
def test_checkpoints_pickle_no_lowsight_class(run, name):
    path = run[0] / "weights" / name
    with zipfile.ZipFile(path) as archive:
        operations = pickletools.genops(
            archive.read(next(entry for entry in archive.namelist() if entry.endswith(".pkl")))
        )
    packages = {argument.partition(".")[0] for opcode, argument, _ in operations if opcode.name == "GLOBAL"}
    assert "ultralytics" in packages and not packages & {"lowsight", "train", "serve", "pydantic"}
    assert load_checkpoint(path).names == ["car", "person", "fish"]


def test_a_model_with_one_head_trains(options):
    states = train_and_record("yolov8n.yaml", lowsight.DetectionTrainer, **options | {"epochs": 2})
    assert [len(heads) for heads in states] == [1, 1] and states[1][0]["knee"] < 0.25


@pytest.mark.parametrize(("settings", "message"), [({"kne": 0.1}, "box_loss.kne"), ({"clip_norm": 5}, "clip_norm")])
def test_an_unusable_setting_is_refused(settings, message):
    with pytest.raises(lowsight.LowsightError, match=message):
        type("CustomTrainer", (lowsight.DetectionTrainer,), {"box_loss": settings})()
