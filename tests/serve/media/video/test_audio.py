"""The audio of annotated copies."""

import subprocess

import av
import numpy as np
import pytest
from commands import read_jsonl
from media import write_video

from serve import Detector
from serve.apps.detect.job import run_detection


@pytest.fixture
def make_clip(require_executable, tmp_path):
    def run_ffmpeg(name, options="", audio="sine=r=44100:d=2"):
        inputs = f"-f lavfi -i color=s=64x64:r=10:d=2 -f lavfi -i {audio}"
        subprocess.run(
            [require_executable("ffmpeg"), *f"-v error {inputs} {options}".split(), tmp_path / name], check=True
        )
        return tmp_path / name

    return run_ffmpeg


def get_audible_times(path):
    """Return the times of the audible frames, rounded to 0.1 s."""
    with av.open(str(path)) as container:
        frames = container.decode(audio=0)
        return sorted({round(frame.time, 1) for frame in frames if np.abs(frame.to_ndarray()).max() > 0.03})


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.wmv", "-c:v wmv2 -c:a wmav2"), ("a.avi", "-c:a libmp3lame -ar 8000"), ("a.mpg", "-r 25 -c:a mp2")],
)
def test_audio_of_any_codec_is_preserved(make_clip, blob_model, tmp_path, name, options, info_log):
    clips = make_clip(name, options), write_video(tmp_path / "b.mp4")
    run_detection(Detector(blob_model), list(map(str, clips)), tmp_path / "out")
    audible_times = get_audible_times(tmp_path / "out/a.mp4")
    assert (
        audible_times[0] < 0.25
        and audible_times[-1] == pytest.approx(2, abs=0.25)
        and np.diff(audible_times).max() < 0.15
    )
    assert (tmp_path / "out/b.mp4").exists() and "WARNING" not in info_log.text


@pytest.mark.parametrize(
    ("first", "second", "silence"),
    [
        ({}, {}, 0),
        ({"audio": "sine=r=44100:d=1"}, {}, 1),
        ({}, {"options": "-ar 48000 -ac 2"}, 0),
        ({"options": "-output_ts_offset 1000"}, {}, 0),
        ({}, {"options": "-mpegts_start_pid 400"}, 0),
    ],
    ids=["identical", "audio ends early", "different format", "timestamp wraparound", "different PIDs"],
)
def test_concatenated_clips_keep_audio_in_sync(make_clip, blob_model, tmp_path, first, second, silence, info_log):
    parts = make_clip("1.ts", **first), make_clip("2.ts", **second)
    clip = tmp_path / "joined.ts"
    clip.write_bytes(b"".join(part.read_bytes() for part in parts))
    run_detection(Detector(blob_model), [str(clip)], tmp_path / "out")
    times = [line["time"] for line in read_jsonl(tmp_path / "out/detections.jsonl")]
    assert times == pytest.approx([index / 10 for index in range(40)])
    audible_times = get_audible_times(tmp_path / "out/joined.mp4")
    assert audible_times[-1] == pytest.approx(4, abs=0.25) and np.diff(audible_times).max() == pytest.approx(
        silence, abs=0.25
    )


@pytest.mark.parametrize("name", ["a.ts", "a.mpg", "a.flv"])
def test_late_audio_stream_is_preserved(require_executable, blob_model, tmp_path, name, info_log):
    inputs = "-f lavfi -i color=s=64x64:r=1:d=14 -itsoffset 12 -f lavfi -i sine=d=2 -c:v libx264 -bf 0"
    subprocess.run([require_executable("ffmpeg"), *f"-v error {inputs}".split(), tmp_path / name], check=True)
    run_detection(Detector(blob_model), [str(tmp_path / name)], tmp_path / "out")
    audible_times = get_audible_times(tmp_path / "out/a.mp4")
    assert (audible_times[0], audible_times[-1]) == pytest.approx((12, 14), abs=0.25) and "WARNING" not in info_log.text


@pytest.mark.parametrize("order", ["----s-", "s-s"])
def test_audio_stays_in_sync_across_silent_segments(make_clip, blob_model, tmp_path, order):
    parts = {"s": make_clip("audio.ts"), "-": make_clip("silent.ts", "-an")}
    clip = tmp_path / "joined.ts"
    clip.write_bytes(b"".join(parts[kind].read_bytes() for kind in order))
    run_detection(Detector(blob_model), [str(clip)], tmp_path / "out")
    audible_times = get_audible_times(tmp_path / "out/joined.mp4")
    audible_segments = {int(time // 2) for time in audible_times if 0.2 < time % 2 < 1.8}
    assert audible_segments == {index for index, kind in enumerate(order) if kind == "s"}
