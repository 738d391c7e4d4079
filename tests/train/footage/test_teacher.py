from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from serve import LowsightError
from serve.detections import Detections, pairwise_iou
from serve.model.card import Tuning
from train.data.reading import read_dataset
from train.footage import teacher
from train.footage.candidates import Candidates
from train.footage.open_vocabulary import DEFAULT_TEACHER
from train.footage.teacher import build_teacher, infer_class_names
from train.model.checkpoint import Checkpoint, load_checkpoint

CPU = torch.device("cpu")


@pytest.mark.parametrize("width", [24, 40, 68])
def test_squeezed_frames_are_labelled_in_their_true_aspect_ratio(width, tmp_path, monkeypatch):
    def find_square(rgb):
        x, y, w, h = cv2.boundingRect((rgb[..., 0] > 127).astype(np.uint8))
        return Detections(np.array([[x, y, x + w, y + h]]), np.array([min(w / h, h / w)]), np.array([0]), ["square"])

    monkeypatch.setattr(teacher, "_build_detector", lambda *_: SimpleNamespace(detect=find_square))
    image = Image.new("RGB", (200, 200))
    image.paste("white", box := (20, 50, 20 + width, 90))
    image.save(path := tmp_path / "a.png")
    candidates = build_teacher(None, Checkpoint(None, "toy", ["square"], Tuning(imgsz=640)), ["square"], [path], CPU)(
        path
    )
    assert candidates.scores[0] > 0.95 and np.allclose(200 * candidates.xyxy, [box], atol=1)


def test_a_pretrained_model_labels_frames_and_names_their_classes(tiny_dataset, trained_weights, tmp_path):
    model = load_checkpoint(trained_weights)
    model = replace(model, tuning=Tuning(imgsz=model.tuning.imgsz))
    samples = read_dataset(tiny_dataset).samples[:4]
    images = [tmp_path / sample.path.name for sample in samples]
    for sample, path in zip(samples, images, strict=True):
        Image.open(sample.path).resize((sample.size_wh[0] // 2, sample.size_wh[1])).save(path)
    hits = []
    for sample, candidates in zip(
        samples, build_teacher(None, model, model.names, images, CPU).label_images(images), strict=True
    ):
        truth = Candidates.from_sample(sample, 3)
        hits += (pairwise_iou(truth.xyxy, candidates[candidates.scores > 0.3].xyxy) > 0.5).any(axis=1).tolist()
    assert sum(hits) >= 0.7 * len(hits) > 0
    assert set() < set(infer_class_names(model, images, CPU)) <= set(model.names)


def test_an_open_vocabulary_teacher_finds_a_name_that_the_model_lacks(real_data_directory):
    pytest.importorskip("transformers")
    from huggingface_hub import try_to_load_from_cache

    if not try_to_load_from_cache(DEFAULT_TEACHER, "model.safetensors"):
        pytest.skip(f"{DEFAULT_TEACHER} has not been downloaded")
    dataset = read_dataset(real_data_directory / "data/aquarium")
    starfish = dataset.names.index("starfish")
    sample = next(sample for sample in dataset.samples if sample.class_ids.tolist() == [starfish])
    candidates = build_teacher(None, None, ["penguin", "starfish"], [], CPU)(sample.path)
    best = candidates[candidates.scores.argmax(keepdims=True)]
    assert best.class_ids[0] == 1 and pairwise_iou(best.xyxy, Candidates.from_sample(sample, 7).xyxy)[0, 0] > 0.5


def test_a_teacher_that_cannot_label_the_classes_is_refused(trained_weights, tmp_path):
    with pytest.raises(LowsightError, match="no class 'dog'"):
        build_teacher(str(trained_weights), None, ["dog"], [], CPU)
    pytest.importorskip("transformers")
    with pytest.raises(LowsightError, match="Cannot load the teacher"):
        build_teacher(str(tmp_path), None, ["dog"], [], CPU)


def test_a_misspelt_name_is_pointed_out_before_a_teacher_is_downloaded(trained_weights, monkeypatch, info_log):
    logged = []
    monkeypatch.setattr(teacher, "_build_open_vocabulary_views", lambda *_: logged.append(info_log.text) or [])
    build_teacher(None, load_checkpoint(trained_weights), ["persn", "starfish"], [], CPU)
    assert "Did you mean 'person'?" in logged[0] and logged[0].count("Did you mean") == 1
    with pytest.raises(LowsightError, match="Did you mean 'person'"):
        build_teacher(str(trained_weights), None, ["persn"], [], CPU)


def test_a_tuned_teacher_is_named_so_and_gives_no_advice_on_tiles(trained_weights, tmp_path, info_log):
    Image.new("RGB", (1920, 1080)).save(path := tmp_path / "large.png")
    tuned = build_teacher(None, load_checkpoint(trained_weights), ["person"], [path], CPU)
    tuned(path)
    assert "tuned" in tuned.name and "--tile" not in info_log.text
