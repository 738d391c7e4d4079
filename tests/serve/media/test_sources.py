import os
import shutil
import subprocess
import time

import pytest
from commands import build_command, read_jsonl
from media import create_image, run_unprivileged, write_heic, write_video
from PIL import Image

from serve import Detector, LowsightError
from serve.apps.detect.job import run_detection
from serve.media.sources import find_sources


def test_every_file_in_directory_is_read_or_logged(blob_model, tmp_path, info_log):
    directory = tmp_path / "in"
    directory.mkdir()
    write_heic(directory / "phone.HEIC", create_image())
    write_video(directory / "trail.asf", codec="wmv2", count=2)
    shutil.copy(write_video(tmp_path / "a.avi", codec="mpeg4", count=2), directory / "lapse.TLV")
    shutil.copy(tmp_path / "a.avi", directory / "recorder.xyz")
    for name in ("notes.txt", "raw.NEF", ".hidden.mp4", ".DS_Store"):
        (directory / name).write_text("text")
    for name in ("pipe", "pipe.mp4", "pipe.jpg"):
        os.mkfifo(directory / name)
    run_detection(Detector(blob_model), [str(directory)], tmp_path / "out")
    source_names = {line["source"] for line in read_jsonl(tmp_path / "out/detections.jsonl") if line["detections"]}
    assert source_names == {"phone.HEIC", "trail.asf", "lapse.TLV", "recorder.xyz"}
    assert all(name in info_log.text for name in ("notes.txt", "raw.NEF", ".hidden.mp4", "pipe.mp4", "pipe.jpg"))
    assert "DS_Store" not in info_log.text


def test_sigterm_interrupts_blocking_pipe_open(blob_model, tmp_path):
    pipe = tmp_path / "pipe.mp4"
    os.mkfifo(pipe)
    with subprocess.Popen(
        build_command("detect", blob_model, pipe, "--out", tmp_path / "out"), stderr=subprocess.PIPE
    ) as job:
        assert any(b"Running on" in line for line in job.stderr)
        time.sleep(1)  # Long enough to be waiting for a writer.
        job.terminate()
        try:
            stderr = job.communicate(timeout=30)[1]
        finally:
            job.kill()
    assert job.returncode == 130 and b"Traceback" not in stderr


def test_unreadable_subdirectory_fails_job_after_other_sources(blob_model, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/locked").mkdir(mode=0)
    Image.fromarray(create_image()).save(tmp_path / "in/open.png")
    result = run_unprivileged("-m", "pipeline.detect", blob_model, tmp_path / "in", "--out", tmp_path / "out")
    assert result.returncode == 1 and "locked: Permission denied" in result.stderr
    assert [line["source"] for line in read_jsonl(tmp_path / "out/detections.jsonl")] == ["open.png"]


@pytest.mark.parametrize(
    "outputs",
    [
        {
            "north/IMG_0001.mp4": "north-IMG_0001.mp4",
            "south/IMG_0001.mp4": "south-IMG_0001.mp4",
            "north/b.mp4": "b.mp4",
        },
        {"a/day/x.mp4": "a-day-x.mp4", "b/day/X.mp4": "b-day-X.mp4"},
        {"a.avi": "a-avi.mp4", "a.mp4": "a-mp4.mp4", "a.jpg": "images/a-jpg.jpg", "a.png": "images/a-png.jpg"},
        {"n/a.mp4": "n-a-2.mp4", "s/a.mp4": "s-a.mp4", "n-a.mp4": "n-a.mp4"},
        {"a.mp4": "a.mp4", "a.partial.mp4": "a.partial-2.mp4"},
        {f"{'я' * 125}.png": f"images/{'я' * 100}.jpg"},
    ],
)
def test_output_name_collisions_are_resolved(tmp_path, outputs):
    for name in outputs:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert {source.name: source.output.as_posix() for source in find_sources([str(tmp_path)])} == outputs


def test_heic_with_video_suffix_is_rejected(blob_model, tmp_path):
    write_heic(tmp_path / "a.mov", create_image((1100, 600)))
    with pytest.raises(LowsightError, match="HEIF photo"):
        run_detection(Detector(blob_model), [str(tmp_path / "a.mov")], tmp_path / "out")
