import av
import numpy as np
import pytest
from commands import read_jsonl, run_lowsight
from media import create_image, decode_video, write_video
from PIL import Image

from serve import Detector
from serve.apps.detect.job import run_detection
from serve.events.table import read_events
from serve.media.brightening import brighten_frame, brighten_image
from serve.media.resize import get_planes


def test_brightening_amplifies_chroma_only_above_shadows():
    dark_frame = av.VideoFrame(320, 180, "yuv420p")
    for plane, shadow, wall in zip(get_planes(dark_frame), (18, 129, 129), (50, 120, 132), strict=True):
        plane[:] = shadow
        plane[: len(plane) // 5] = wall
    before = dark_frame.to_ndarray(format="rgb24").astype(int)
    after = brighten_frame(dark_frame).to_ndarray(format="rgb24").astype(int)
    assert np.ptp(after[-1, 0]) <= 5 and after[0, 0].mean() > 3 * before[0, 0].mean()
    assert np.ptp(after[0, 0]) > 2 * np.ptp(before[0, 0]) and list(after[0, 0].argsort()) == [2, 1, 0]
    assert (dark_frame.to_ndarray(format="rgb24") == before).all()  # The decoder still needs its frame.


@pytest.mark.parametrize("size_wh", [(1, 1), (33, 17)])
def test_dark_image_of_any_size_is_brightened_and_bright_image_is_unchanged(size_wh):
    dark, bright = (np.full((*size_wh[::-1], 3), level, np.uint8) for level in (20, 150))
    assert brighten_image(dark).min() > 70 and (brighten_image(bright) == bright).all()
    assert brighten_frame(av.VideoFrame.from_ndarray(dark, format="rgb24")).to_ndarray(format="rgb24").min() > 70


def test_brighten_option_changes_annotated_copies_but_not_detections(blob_model, tmp_path):
    image_path = tmp_path / "still.png"
    Image.fromarray(create_image()).save(image_path)
    sources = [str(write_video(tmp_path / "gate.mp4")), str(image_path)]
    plain = tmp_path / "plain"
    run_detection(Detector(blob_model), sources, plain, track=True)
    bright = tmp_path / "bright"
    run_lowsight("detect", blob_model, *sources, "--track", "--brighten", "--out", bright)
    assert read_jsonl(bright / "detections.jsonl") == read_jsonl(plain / "detections.jsonl")
    assert (
        decode_video(plain / "gate.mp4")[0][1][-1, -1, 0] < 35 < 60 < decode_video(bright / "gate.mp4")[0][1][-1, -1, 0]
    )
    assert Image.open(bright / "images/still.jpg").getpixel((300, 170))[0] > 60


def test_dark_snapshot_is_brightened(blob_model, tmp_path):
    clip = write_video(tmp_path / "gate.mp4", get_frame=lambda _: create_image(box=(40, 20, 44, 120), background=15))
    out = tmp_path / "out"
    run_detection(Detector(blob_model), [str(clip)], out, track=True)
    assert Image.open(out / read_events(out)[0].snapshot).getpixel((2, 2))[0] > 22
