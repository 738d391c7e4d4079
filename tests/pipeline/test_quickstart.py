"""`quickstart` with pretrained weights from a mirror, and the examples that each kind of model gets."""

import shutil
from functools import partial
from itertools import islice

from commands import read_jsonl
from media import create_image, decode_video, write_video
from PIL import Image

from export import model_directory, verification
from export.checks.result import CheckResult
from pipeline import examples, sample_model
from pipeline.examples import get_footage_examples, get_model_examples
from pipeline.quickstart import quickstart as run_quickstart
from serve import Detector
from serve.base.files import compute_sha256
from serve.media.video.reader import VideoReader
from serve.model.card import ONNX_FILE, ModelCard
from train.environment import get_weights_url
from train.sample import NAMES, is_synthetic_model


def test_pretrained_weights_from_a_mirror_work_on_real_footage(
    real_data_directory, weights_server_directory, tmp_path, monkeypatch, info_log
):
    monkeypatch.setattr(examples, "CLIP_FRAME_COUNT", 2)
    monkeypatch.setattr(verification, "check_latency", lambda *_: CheckResult("unclear", "not timed"))
    (mirror := weights_server_directory / "mirror").mkdir()
    shutil.copy(real_data_directory / "weights/yolov10n.pt", mirror)
    monkeypatch.setenv("LOWSIGHT_WEIGHTS_URL", f"{get_weights_url()}/mirror")
    monkeypatch.setenv("LOWSIGHT_CACHE", str(tmp_path / "cache"))
    sample_model.create_sample_model(output_directory := tmp_path / "demo", None)
    assert "Downloading yolov10n.pt" in info_log.text
    detector = Detector(output_directory / "model")
    assert len(detector.names) == 80 and not is_synthetic_model(detector.card)
    lines = read_jsonl(output_directory / "detections/detections.jsonl")
    assert {line["source"] for line in lines} == {"night.mp4", "fog.mp4"}
    assert {"bus", "person"} <= {box["label"] for box in lines[0]["detections"]}
    assert {box["label"] for line in lines for box in line["detections"]} <= set(examples.STREET_CLASSES)
    with VideoReader(real_data_directory / "data/videos/dark-yard-1080p.mp4") as reader:
        assert [detector(frame.picture).labels for frame in islice(reader, 0, 61, 30)] == [["person"]] * 3


def test_only_the_sample_model_gets_synthetic_examples(quickstart):
    card = ModelCard.load(directory := quickstart[0] / "model")
    assert [example.title for example in get_model_examples(directory, card)] == ["Night", "Fog", "Underwater"]
    tuned = card.model_copy(update={"names": ["crab"]})
    assert [example.title for example in get_model_examples(directory, tuned)] == ["Frames from training"]


def test_street_examples_filter_classes_only_if_model_has_them(blob_model):
    card = ModelCard.load(blob_model)
    coco_card = card.model_copy(update={"names": [*examples.STREET_CLASSES, "tie"]})
    assert [example.classes for example in get_model_examples(blob_model, card)] == [(), ()]
    assert [example.classes for example in get_model_examples(blob_model, coco_card)] == [examples.STREET_CLASSES] * 2


def test_footage_examples_are_its_videos_and_a_slideshow(tmp_path):
    (footage := tmp_path / "camera").mkdir()
    write_video(footage / "gate.mp4")
    for name, size_wh in (("a.png", (321, 181)), ("b.png", (200, 300))):
        Image.fromarray(create_image(size_wh)).save(footage / name)
    video, slideshow = get_footage_examples([footage])
    assert video.get_source(tmp_path).location == footage / "gate.mp4"
    slideshow.generate_video(source := slideshow.get_source(tmp_path))
    assert len(decode_video(source.location)) == 2


def write_stub_model(request, output_directory):
    """Replace graph conversion and verification, which the first test covers."""
    output_directory.mkdir()
    (output_directory / ONNX_FILE).touch()
    request.card.model_copy(update={"files": {ONNX_FILE: compute_sha256(output_directory / ONNX_FILE)}}).save(
        output_directory
    )


def test_footage_gives_an_untuned_and_a_tuned_model(quickstart, published_weights, tmp_path, monkeypatch, info_log):
    (config := tmp_path / "small.yaml").write_text("imgsz: 128\nbatch: 2\nadaptation: {frames: 3, steps: 1}")
    monkeypatch.setattr(sample_model, "train", partial(sample_model.train, config=config))
    monkeypatch.setattr(model_directory, "write_model_directory", write_stub_model)
    footage = shutil.copy(quickstart[0] / "videos/night.mp4", tmp_path / "my camera.mp4")
    run_quickstart(output_directory := tmp_path / "demo", str(published_weights), [footage], ["car"])
    untuned, tuned = map(ModelCard.load, sample_model.list_demo_models(output_directory))
    assert (untuned.names, untuned.head, untuned.thresholds.conf) == (NAMES, "nms", sample_model.UNTUNED_CONF)
    assert tuned.names == ["car"] and tuned.provenance.recipe
    assert (
        f"lowsight demo {output_directory / 'untuned'} {output_directory / 'model'} --footage '{footage}'"
        in info_log.text
    )


def test_nothing_is_printed_after_the_closing_message(quickstart):
    assert quickstart[1].splitlines()[-1].startswith("Done.")
