import numpy as np
import pytest
import torch

from train.data.reading import read_dataset
from train.fit.plan import load_initial_model
from train.footage import self_training, teacher
from train.footage.preparation import prepare_student
from train.footage.self_training import SelfTraining
from train.footage.student import Student
from train.model.hardware import Hardware
from train.model.network import get_class_layers
from train.recipes import resolve_config


@pytest.fixture
def create_self_training(tiny_dataset, published_weights, tmp_path, monkeypatch):
    """Self-training with the ground truth as its teacher, and with all but four frames marked as hard."""
    monkeypatch.setattr(teacher, "TUNED_SCALES", (1.0,))
    monkeypatch.setattr(self_training, "find_reliable_frames", lambda frames, _: np.arange(len(frames)) < 4)

    def create(**settings):
        config = resolve_config({"data": tiny_dataset, "imgsz": 192, "tuned_share": 1.0}, settings)
        hardware = Hardware(torch.device("cpu"), torch.float32)
        initial_model = load_initial_model(str(published_weights))
        student = prepare_student(config, initial_model, None, read_dataset(tiny_dataset), tmp_path, hardware)
        return SelfTraining(student, config, [])

    return create


def test_a_round_that_loses_its_recall_on_hard_frames_is_rejected(create_self_training, monkeypatch):
    def lower_scores_in_second_round(student, *_):
        model = student.copy_model()
        # A uniform shift keeps the ranking of the boxes, so agreement alone does not detect it.
        for layer in get_class_layers(model):
            layer.bias.data -= 7 * len(student.progress.rounds)
        return model

    monkeypatch.setattr(Student, "train_round", lower_scores_in_second_round)
    training = create_self_training()
    training.run_rounds()
    first_round, second_round = training.student.progress.rounds
    assert first_round["accepted"] and not second_round["accepted"]
    assert second_round["agreement"] > 0.7 * first_round["agreement"]
    torch.testing.assert_close(
        training.student.copy_model().state_dict(), training.student.initial_network.state_dict()
    )


def test_hard_frames_enable_camera_effects_and_degradation_unless_they_are_explicit(create_self_training):
    derived = create_self_training().config.augment
    explicit = create_self_training(augment={"camera_effects": 0, "degrade": 0}).config.augment
    assert derived.camera_effects > 0 and derived.degrade > 0
    assert explicit.camera_effects == explicit.degrade == 0
