import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from serve import LowsightError
from serve.media.video.reader import VideoReader
from train.footage.preparation import _find_labelled_duplicates
from train.footage.sampling import find_footage, sample_footage


@pytest.fixture(scope="module")
def long_video(require_executable, tmp_path_factory):
    """Ten minutes whose grey level tells the time, with a keyframe every ten seconds."""
    path = tmp_path_factory.mktemp("long") / "gate.mp4"
    source = "color=s=8x6:r=5:d=600,geq=lum='20+T/3':cb=128:cr=128,scale=64:48"
    options = ["-g", "50", "-preset", "ultrafast"]
    subprocess.run(
        [require_executable("ffmpeg"), "-v", "error", "-f", "lavfi", "-i", source, *options, path], check=True
    )
    return path


def test_a_long_video_is_sampled_throughout_without_being_played(long_video, tmp_path, monkeypatch):
    monkeypatch.delattr(VideoReader, "__iter__")
    frames = sample_footage([long_video], tmp_path, 30, 32)
    seconds = np.array([frame.seconds for frame in frames])
    assert len(frames) == len(list(tmp_path.iterdir())) == 30 and frames[0].size_wh == (32, 24)
    assert np.allclose(np.diff(seconds.reshape(-1, 3)), 0.2) and np.diff([0, *seconds, 600]).max() < 130
    levels = [np.asarray(Image.open(tmp_path / frame.file)).mean() for frame in frames]
    assert np.allclose(levels, (4 + seconds / 3) * 255 / 219, atol=4)


@pytest.mark.parametrize("suffix", [".mp4", ".ts"])
def test_a_video_with_few_keyframes_still_gives_every_requested_frame(long_video, tmp_path, monkeypatch, suffix):
    subprocess.run(
        ["ffmpeg", "-v", "error", "-i", long_video, "-c", "copy", video := tmp_path / f"a{suffix}"], check=True
    )
    monkeypatch.delattr(VideoReader, "__iter__")
    seconds = [frame.seconds for frame in sample_footage([video], tmp_path / "out", 80, 32, burst_frames=1)]
    assert len(set(seconds)) == 80 and seconds == sorted(seconds) and np.diff([0, *seconds, 600]).max() < 30


def test_footage_of_a_validation_timestamp_is_excluded(long_video, tmp_path):
    frames = sample_footage([long_video], tmp_path, 12, 32)
    Image.new("RGB", (32, 24), "red").save(later := tmp_path / f"00007-gate-{frames[8].seconds + 1:.0f}_0s.png")
    for index, frame in enumerate(frames):
        Image.new("RGB", (32, 24), (0, 20 * index, 0)).save(tmp_path / frame.file)
    trained = frames[0].to_sample(tmp_path)
    scored = replace(frames[4].to_sample(tmp_path), split="val")
    unnamed = replace(scored, path=shutil.copyfile(scored.path, tmp_path / "renamed.jpg"))
    assert _find_labelled_duplicates([trained, unnamed, replace(scored, path=later)], frames, tmp_path) == [
        frames[0],
        *frames[3:9],
    ]


def test_a_raw_stream_that_states_no_length_is_sampled_throughout(long_video, tmp_path):
    raw = tmp_path / "camera.h264"
    subprocess.run(["ffmpeg", "-v", "error", "-i", long_video, "-t", "100", "-c", "copy", raw], check=True)
    frames = sample_footage([raw], tmp_path / "out", 12, 64)
    levels = [np.asarray(Image.open(tmp_path / "out" / frame.file)).mean() for frame in frames]
    assert len(frames) == 12 and max(levels) - min(levels) > 20


def test_a_short_source_and_a_rare_light_are_kept_and_damaged_files_are_named(tmp_path, info_log):
    for camera, count in (("busy", 60), ("quiet", 2)):
        (tmp_path / "in" / camera).mkdir(parents=True)
        for index in range(count):
            level = 10 if 41 <= index < 47 else 200
            Image.new("RGB", (32, 32), (level, level, 100 * (camera == "quiet"))).save(
                tmp_path / "in" / camera / f"{index}.png"
            )
    (tmp_path / "in/broken.mp4").write_bytes(b"not a video")
    frames = sample_footage([tmp_path / "in"], tmp_path / "out", 8, 64, burst_frames=1)
    assert len(frames) == 8 and any("quiet" in frame.origin for frame in frames) and "broken.mp4" in info_log.text
    assert any(np.asarray(Image.open(tmp_path / "out" / frame.file)).mean() < 20 for frame in frames)
    with pytest.raises(LowsightError, match=r"broken\.mp4"):
        sample_footage([tmp_path / "in/broken.mp4"], tmp_path / "none", 8, 64)


def test_earlier_results_below_the_footage_are_not_footage(tmp_path):
    results = ["runs/a/config.yaml", "runs/a/.lock", "runs/a/footage/images/1.jpg"]
    results += ["to-label/tools/cvat-labels.json", "to-label/images/1.jpg", "found/detections.jsonl", "found/gate.mp4"]
    for name in ("gate.mp4", "camera/config.yaml", "camera/1.jpg", *results):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text('{"source": "gate.mp4"}' if name.endswith(".jsonl") else "x")
    assert find_footage([tmp_path]) == [tmp_path / "gate.mp4", [tmp_path / "camera/1.jpg"]]
    for named in ("to-label", "to-label/images", "to-label/images/1.jpg"):
        assert find_footage([tmp_path / named]) == [[tmp_path / "to-label/images/1.jpg"]]
