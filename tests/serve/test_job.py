import errno

import numpy as np
import pytest
from blob_model import write_blob_model
from commands import read_jsonl
from media import BOX, create_image, write_video
from PIL import Image

from serve import Detector, LowsightError
from serve.apps.detect.job import run_detection


@pytest.fixture(scope="module")
def detector(blob_model):
    return Detector(blob_model)


def save_image(path, rgb):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(rgb).save(path)


def test_a_directory_gives_a_line_for_every_image_even_without_detections(detector, tmp_path):
    save_image(tmp_path / "in/a [1] ночь.PNG", create_image())
    save_image(tmp_path / "in/sub/empty.png", create_image(box=(0, 0, 0, 0)))
    (tmp_path / "in/._a.png").write_bytes(b"litter")
    run_detection(detector, [str(tmp_path / "in")], tmp_path / "out")
    lamp = {"xyxy": list(BOX), "score": 1, "label": "lamp"}
    assert read_jsonl(tmp_path / "out/detections.jsonl") == [
        {"source": "a [1] ночь.PNG", "frame": 0, "time": 0, "detections": [lamp]},
        {"source": "sub/empty.png", "frame": 0, "time": 0, "detections": []},
    ]
    red, green, _ = Image.open(tmp_path / "out/images/a [1] ночь.jpg").getpixel((BOX[0], 40))
    assert green > red + 50


def test_videos_of_one_name_do_not_overwrite_each_other(detector, tmp_path):
    for directory in "abc":
        (tmp_path / directory).mkdir()
        write_video(tmp_path / directory / "gate.mp4", count=2)
    run_detection(detector, [str(tmp_path / directory / "gate.mp4") for directory in "abc"], tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").glob("*.mp4")) == [f"{x}-gate.mp4" for x in "abc"]
    assert len({line["source"] for line in read_jsonl(tmp_path / "out/detections.jsonl")}) == 3


def test_bad_files_are_named_and_the_rest_are_kept(detector, tmp_path):
    save_image(tmp_path / "in/good.png", create_image())
    (tmp_path / "in/bad.jpg").write_text("no")
    (tmp_path / "in/bad.mp4").write_text("no")
    with pytest.raises(LowsightError, match=r"(?s)2 of 3 .*bad\.jpg.*bad\.mp4"):
        run_detection(detector, [str(tmp_path / "in")], tmp_path / "out", annotate=False)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["detections.jsonl"]
    assert [line["source"] for line in read_jsonl(tmp_path / "out/detections.jsonl")] == ["good.png"]


def test_a_directory_in_use_is_never_written_to(detector, tmp_path):
    clip = write_video(tmp_path / "gate.mp4")
    before = clip.read_bytes()
    with pytest.raises(LowsightError, match="already exists"):
        run_detection(detector, [str(clip)], tmp_path)
    assert clip.read_bytes() == before


@pytest.mark.parametrize("name", ["車", "грузовик", "two\nlines", "x" * 500])
def test_any_class_name_can_be_drawn(tmp_path, name):
    save_image(tmp_path / "a.png", create_image(box=(290, 0, 320, 9)))
    run_detection(Detector(write_blob_model(tmp_path, name)), [str(tmp_path / "a.png")], tmp_path / "out")
    assert read_jsonl(tmp_path / "out/detections.jsonl")[0]["detections"][0]["label"] == name
    drawn = np.asarray(Image.open(tmp_path / "out/images/a.jpg")).astype(int)
    assert (drawn[..., 1] > drawn[..., 0] + 80).sum() > 100


@pytest.mark.parametrize("error", [KeyError("codec"), MemoryError(), OSError(errno.EINVAL, "Invalid argument")])
@pytest.mark.parametrize("suffix", [".mp4", ".png"])
def test_a_file_that_raises_anything_does_not_end_the_batch(blob_model, tmp_path, error, suffix):
    for name, width in (("a", 200), ("b", 320)):
        path = tmp_path / f"{name}{suffix}"
        save_image(path, create_image((width, 180))) if suffix == ".png" else write_video(
            path, size_wh=(width, 180), count=3
        )
    with pytest.raises(LowsightError, match=rf"(?s)1 of 2 .*a\{suffix}.*{type(error).__name__}") as caught:
        run_detection(create_failing_detector(blob_model, error), [str(tmp_path)], tmp_path / "out")
    assert {line["source"] for line in read_jsonl(caught.value.result.detections_file)} == {f"b{suffix}"}


def test_a_full_disk_ends_the_batch(blob_model, tmp_path):
    clips = [str(write_video(tmp_path / f"{width}.mp4", size_wh=(width, 180), count=3)) for width in (200, 320)]
    with pytest.raises(OSError, match="No space"):
        run_detection(create_failing_detector(blob_model, OSError(errno.ENOSPC, "No space")), clips, tmp_path / "o")
    assert not list((tmp_path / "o").iterdir())


def create_failing_detector(blob_model, error):
    detector = Detector(blob_model)
    session = detector.model.get_session

    def create_session(input_wh, streams):
        if input_wh and input_wh[1] > 192:
            raise error
        return session(input_wh, streams)

    detector.model.get_session = create_session
    return detector


def test_the_result_counts_each_source_and_lists_the_events(detector, tmp_path):
    save_image(tmp_path / "a.png", create_image(box=(0, 0, 0, 0)))
    clip = write_video(tmp_path / "b.mp4", count=9)
    result = run_detection(detector, [str(tmp_path / "a.png"), str(clip)], tmp_path / "out", track=True)
    assert [(s.name, s.frames, s.detections) for s in result.sources] == [("a.png", 1, 0), ("b.mp4", 9, 9)]
    assert [(e.source, e.label, e.recording, e.first_clock) for e in result.events] == [
        ("b.mp4", "lamp", "b.mp4", None)
    ]
    assert len(read_jsonl(result.detections_file)) == 10 and not result.failures


@pytest.mark.parametrize(("last_score", "is_truncated"), [(0.8, True), (0.6, False)])
@pytest.mark.parametrize("track", [False, True])
def test_a_frame_with_more_objects_than_the_model_reports_says_so(
    blob_model, tmp_path, info_log, last_score, is_truncated, track
):
    """The threshold is 0.7. Tracking also asks for weaker boxes, and a list filled by those hides nothing."""
    corners = np.array([(15 * (i % 20), 10 + 11 * (i // 20)) for i in range(300)])
    rows = np.column_stack([corners, corners + 8, np.linspace(0.9, last_score, 300), np.zeros(300)]).astype(np.float32)
    detector = Detector(blob_model)
    detector.model.get_session = lambda *_: lambda pixels, min_score: rows[rows[:, 4] >= min_score]
    clip = write_video(tmp_path / "a.mp4", count=2)
    result = run_detection(detector, [str(clip)], tmp_path / "out", annotate=False, track=track)
    assert [line.get("truncated", False) for line in read_jsonl(result.detections_file)] == [is_truncated] * 2
    assert ("limit of 300 objects" in info_log.text) == is_truncated == detector(create_image()).truncated
