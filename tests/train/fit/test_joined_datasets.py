"""100 old frames of cars, joined with 30 new ones that alone label buses."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from datasets import CAR_ROW, write_tree
from media import create_scene

from serve.detections import Detections
from train.data.classes import merge_datasets
from train.data.dataset import count_boxes
from train.data.inspection import inspect
from train.data.splits import split_for_training
from train.fit.batches import BatchLoader
from train.fit.rehearsal import Rehearsal
from train.fit.schedule import Schedule
from train.fit.state import RunState
from train.model.hardware import Hardware
from train.recipes import resolve_config
from train.scoring.coco import compute_average_precision
from train.scoring.matches import match_detections

BUS = 1


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    old = tmp_path_factory.mktemp("old")
    new = tmp_path_factory.mktemp("new")
    for index in range(130):
        directory, names, rows = (old, "car", CAR_ROW) if index < 100 else (new, "car\nbus", CAR_ROW + "1 .2 .2 .2 .2")
        write_tree(directory, {f"{index}.txt": rows, "classes.txt": names})
        create_scene(index).save(directory / f"{index}.jpg")
    return [old, new]


@pytest.fixture(scope="module")
def joined(directories):
    return split_for_training(inspect(directories))


def test_counts_and_the_split_stay_as_they_were(joined):
    assert count_boxes(joined.samples, joined.names) == {"car": 130, "bus": 30}
    assert count_boxes(joined.get_split("val"), joined.names) == {"car": 26, "bus": 6}
    assert [problem.kind for problem in joined.problems] == ["class_not_labelled"]


def test_a_bus_is_a_false_positive_only_where_buses_were_labelled(joined):
    samples = joined.get_split("val")
    false_positive = [100, 60, 130, 90]

    def compute_scores(source):
        """The scores of a model that finds every label, and is surer of one more bus in each of a dataset's frames."""
        detections = []
        for sample in samples:
            xyxy = np.float32([false_positive, *sample.xyxy])
            class_ids = np.append(BUS, sample.class_ids)
            image_detections = Detections(xyxy, np.linspace(0.9, 0.5, len(xyxy)), class_ids, [""] * len(xyxy))
            detections.append(image_detections if sample.source == source else image_detections[1:])
        return compute_average_precision(samples, detections, 2).ap50[BUS], match_detections(
            samples, detections
        ).is_true_positive.all()

    assert compute_scores(source=0) == (1, True) and compute_scores(source=1) == (0.5, False)


@pytest.mark.parametrize("source", [0, 1])
def test_only_the_old_frames_hide_the_class_in_training(joined, source):
    samples = [sample for sample in joined.samples if sample.source == source][:4]
    config = resolve_config({"data": ".", "imgsz": 128, "batch": 4, "augment": {"degrade": 0, "mosaic": 1}})
    hardware = Hardware(torch.device("cpu"), torch.float32)
    (batch,) = BatchLoader(samples, joined.names, config, Schedule(1, 1, 4, 0, 0, 4), hardware).iterate_epoch(0)
    assert batch.unlabelled[..., 4].tolist() == [[] if source else [BUS] * 4] * 4 and not batch.ignored.numel()


@pytest.mark.parametrize(("renames", "lacking"), [({"car": None}, (0,)), ({"bus": "car"}, ()), ({"bus": None}, ())])
def test_renaming_before_or_after_joining_gives_the_same(directories, joined, renames, lacking):
    for dataset in (inspect(directories, None, renames).dataset, merge_datasets([joined], renames)):
        assert {(s.source, s.unlabelled_classes) for s in dataset.samples} == {(0, lacking), (1, ())}


def test_a_resumed_run_with_kept_classes_keeps_its_unlabelled_classes(joined, tmp_path):
    frame = replace(joined.samples[0], unlabelled_classes=(BUS,))
    RunState("", [], [], {}, {}, "", Rehearsal({frame.path: frame}, [])).save(tmp_path)
    assert RunState.load(tmp_path).rehearsal.frames[frame.path].unlabelled_classes == (BUS,)
