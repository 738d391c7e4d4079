import json

import pytest

from serve import LowsightError
from serve.model.card import Tuning
from train.data.inspection import inspect
from train.sample import NAMES
from train.scoring.precision_set import load_precision_set


@pytest.fixture(scope="module")
def samples(tiny_dataset):
    return inspect([tiny_dataset]).dataset.samples


def load_test_split(data, run, trained_on):
    split = load_precision_set(
        [data], list(NAMES), Tuning(imgsz=192, trained_on=[s.digest for s in trained_on]), run, 99
    )
    assert split.calibration and not set(split.calibration) & set(split.test)
    return set(split.test), split.trained_count


def get_paths(samples):
    return {sample.path for sample in samples}


def test_recorded_split_is_used_and_counted_as_trained_on(tiny_dataset, samples, tmp_path):
    (tmp_path / "split.json").write_text(json.dumps({"train": [], "val": [str(s.path) for s in samples[:4]]}))
    assert load_test_split(tiny_dataset, tmp_path, samples) == (get_paths(samples[:4]), 4)


def test_run_without_split_file_is_tested_on_unseen_images(tiny_dataset, samples, tmp_path):
    assert load_test_split(tiny_dataset, tmp_path, samples[4:]) == (get_paths(samples[:4]), 0)


@pytest.mark.parametrize(("seen", "trained_on"), [(0, 0), (2, 0), (None, 6)])
def test_validation_split_is_the_fallback(tiny_dataset, samples, tmp_path, seen, trained_on):
    assert load_test_split(tiny_dataset, tmp_path, samples[:seen]) == (
        get_paths(s for s in samples if s.split == "val"),
        trained_on,
    )


def test_damaged_split_file_is_reported(tiny_dataset, tmp_path):
    (tmp_path / "split.json").write_text("[")
    with pytest.raises(LowsightError, match=r"split\.json is damaged"):
        load_test_split(tiny_dataset, tmp_path, [])
