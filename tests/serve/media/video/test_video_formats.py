"""End-to-end tests of `detect` on each video format that cameras write."""

import os
import resource
import threading
from fractions import Fraction
from functools import partial

import av
import numpy as np
import pytest
from commands import read_jsonl, run_lowsight
from media import BOX, create_image, create_scene, decode_video, write_video

from serve import Detector, LowsightError
from serve.apps.detect.job import run_detection
from serve.media.video.reader import VideoReader
from serve.model.letterbox import Letterbox

QUIET_X265 = {"x265-params": "log-level=none"}


@pytest.fixture
def detect(blob_model, tmp_path):
    def run_detect(clip):
        run_detection(Detector(blob_model), [str(clip)], tmp_path / "out")
        return read_jsonl(tmp_path / "out/detections.jsonl"), tmp_path / "out" / f"{clip.stem}.mp4"

    return run_detect


def set_full_range(stream):
    stream.codec_context.color_range = 2


@pytest.mark.parametrize(
    ("name", "video_options"),
    [
        ("a.mp4", {}),
        ("12:30 ночь.MKV", {}),
        ("a.ts", {}),
        ("a.h264", {}),
        ("a.avi", {}),
        ("mpeg4.avi", {"codec": "mpeg4"}),
        ("mjpeg.avi", {"codec": "mjpeg", "pix_fmt": "yuvj420p"}),
        ("a.webm", {"codec": "libvpx-vp9"}),
        ("hevc.mp4", {"codec": "libx265", "options": QUIET_X265}),
        ("ten-bit.mkv", {"codec": "libx265", "pix_fmt": "yuv420p10le", "options": QUIET_X265}),
        ("full-range.mp4", {"pix_fmt": "yuvj420p", "configure_stream": set_full_range}),
        ("odd.mkv", {"pix_fmt": "yuv444p", "size_wh": (321, 181)}),
        ("rgb.mov", {"codec": "png", "pix_fmt": "rgb24"}),
        ("grey.mkv", {"codec": "ffv1", "pix_fmt": "gray"}),
    ],
)
def test_format_preserves_boxes_timestamps_and_black_level(detect, tmp_path, name, video_options, info_log):
    lines, output = detect(write_video(tmp_path / name, **video_options))
    assert [(line["frame"], line["time"]) for line in lines] == [(i, pytest.approx(i / 25)) for i in range(12)]
    assert all(line["detections"][0]["xyxy"] == pytest.approx(BOX, abs=1.5) for line in lines)
    frames = decode_video(output)
    assert [time for time, _ in frames] == pytest.approx([i / 25 for i in range(12)])
    assert np.abs(frames[-1][1][120:170, 200:300].mean() - 30) < 2.5
    red, green, _ = frames[-1][1][40, BOX[0]].astype(int)
    assert green > red + 50
    with av.open(str(output)) as container:
        context = container.streams.video[0].codec_context
        assert (context.name, context.pix_fmt) == ("h264", "yuv420p")
    assert "WARNING" not in info_log.text


@pytest.mark.parametrize(
    ("degrees", "mirrored", "size_wh", "box"),
    [
        (90, False, (180, 320), (20, 220, 60, 280)),
        (-90, False, (180, 320), (120, 40, 160, 100)),
        (180, False, (320, 180), (220, 120, 280, 160)),
        (0, True, (320, 180), (220, 20, 280, 60)),
    ],
)
def test_display_matrix_is_applied(detect, tmp_path, degrees, mirrored, size_wh, box):
    clip = write_video(
        tmp_path / "a.mp4", configure_stream=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored)
    )
    lines, output = detect(clip)
    assert lines[-1]["detections"][0]["xyxy"] == pytest.approx(box, abs=1.5)
    assert decode_video(output)[0][1].shape[1::-1] == size_wh


@pytest.mark.parametrize("matrix", ["ITU709", "ITU601"])
def test_scaling_uses_the_frame_color_matrix(tmp_path, matrix):
    red = av.VideoFrame.from_ndarray(np.full((360, 640, 3), (200, 40, 60), np.uint8), format="rgb24")
    stored = red.reformat(format="yuv420p", dst_colorspace=matrix, dst_color_range="MPEG")
    assert Letterbox.fit((640, 360), 320).scale_image(stored)[90, 160] == pytest.approx((200, 40, 60), abs=3)


def test_playlist_file_is_rejected(detect, tmp_path):
    write_video(tmp_path / "private.mp4")
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile private.mp4\n")
    with pytest.raises(LowsightError, match="Cannot read"):
        detect(tmp_path / "a.mp4")


def test_full_disk_leaves_partial_output_readable(blob_model, tmp_path):
    clip = write_video(tmp_path / "a.mp4", count=300, options={"preset": "ultrafast"}, get_frame=create_noisy_frame)
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (4_000_000,) * 2)
    stderr = run_lowsight(
        "detect", blob_model, clip, "--out", tmp_path / "out", expect_failure=True, preexec_fn=limit
    ).stderr
    assert "File too large" in stderr and len(read_jsonl(tmp_path / "out/detections.partial.jsonl")) >= 50
    with VideoReader(tmp_path / "out/a.partial.mp4") as reader:
        assert len(list(reader)) >= 50


def test_non_square_pixels_are_resampled(detect, tmp_path):
    clip = write_video(
        tmp_path / "a.mp4", configure_stream=lambda s: setattr(s.codec_context, "sample_aspect_ratio", Fraction(2))
    )
    lines, output = detect(clip)
    assert lines[0]["detections"][0]["xyxy"] == pytest.approx((80, 20, 200, 60), abs=2.5)
    assert decode_video(output)[0][1].shape == (180, 640, 3)


def test_interlaced_frames_are_deinterlaced(tmp_path):
    def create_interlaced_frame(i):
        rgb = create_image(box=(16 * i, 20, 16 * i + 60, 120))
        rgb[1::2] = create_image(box=(16 * i + 8, 20, 16 * i + 68, 120))[1::2]
        return rgb

    clip = write_video(
        tmp_path / "a.ts", options={"flags": "+ildct+ilme", "x264-params": "tff=1"}, get_frame=create_interlaced_frame
    )
    with VideoReader(clip) as reader:
        frames = list(reader)
    assert [float(frame.time) for frame in frames] == pytest.approx([i / 25 for i in range(12)])

    def measure_combing(rgb):
        return np.abs(np.diff(rgb[30:110].astype(int), axis=0)).mean()

    assert measure_combing(frames[5].picture.to_ndarray(format="rgb24")) < measure_combing(decode_video(clip)[5][1]) / 5


def test_variable_frame_rate_is_preserved(detect, tmp_path):
    times = [0, 0.04, 0.05, 0.3, 0.33, 1.5, 1.54]
    lines, output = detect(write_video(tmp_path / "a.mkv", times=times))
    assert [line["time"] for line in lines] == pytest.approx(times)
    assert [time for time, _ in decode_video(output)] == pytest.approx(times)


def test_ntsc_rate_is_exact(detect, tmp_path):
    _, output = detect(write_video(tmp_path / "a.mp4", rate=Fraction(30000, 1001)))
    with av.open(str(output)) as container:
        assert container.streams.video[0].average_rate == Fraction(30000, 1001)


@pytest.mark.parametrize(
    ("name", "audio"), [("a.mp4", "aac"), ("a.ts", "aac"), ("a.mov", "pcm_alaw"), ("a.mkv", "libopus")]
)
def test_audio_is_written_as_aac(detect, tmp_path, name, audio):
    _, output = detect(write_video(tmp_path / name, count=75, audio=audio))
    with av.open(str(output)) as container:
        assert container.streams.audio[0].codec_context.name == "aac"
        frames = list(container.decode(audio=0))
    assert sum(frame.samples / frame.sample_rate for frame in frames) == pytest.approx(3, abs=0.3)
    assert np.abs(frames[len(frames) // 2].to_ndarray()).max() == pytest.approx(8000 / 32768, abs=0.08)


def test_concatenated_recordings_get_one_size_and_timeline(detect, tmp_path):
    large = {"size_wh": (640, 360), "get_frame": lambda _: create_image((640, 360), [2 * edge for edge in BOX])}
    parts = write_video(tmp_path / "1.ts"), write_video(tmp_path / "2.ts", **large)
    clip = tmp_path / "joined.ts"
    clip.write_bytes(b"".join(part.read_bytes() for part in parts))
    lines, output = detect(clip)
    assert [line["time"] for line in lines] == pytest.approx([i / 25 for i in range(24)])
    assert lines[-1]["detections"][0]["xyxy"] == pytest.approx(BOX, abs=1.5)
    assert len(decode_video(output)) == 24


def test_orientation_change_preserves_aspect_ratio(detect, tmp_path):
    upright = {"size_wh": (180, 320), "get_frame": lambda _: create_image((180, 320), (58, 128, 122, 192))}
    parts = write_video(tmp_path / "1.ts"), write_video(tmp_path / "2.ts", **upright)
    clip = tmp_path / "joined.ts"
    clip.write_bytes(b"".join(part.read_bytes() for part in parts))
    lines, _ = detect(clip)
    assert lines[-1]["detections"][0]["xyxy"] == pytest.approx([142, 72, 178, 108], abs=2)


def create_noisy_frame(index):
    return np.maximum(create_image(), np.random.default_rng(index).integers(90, size=(180, 320, 1), dtype=np.uint8))


def test_pipe_is_read_whole(detect, tmp_path):
    data = write_video(tmp_path / "a.mkv", count=60, get_frame=create_noisy_frame).read_bytes()
    pipe = tmp_path / "pipe.mkv"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=(data,), daemon=True).start()
    lines, output = detect(pipe)
    assert len(lines) == len(decode_video(output)) == 60


def test_late_stream_does_not_end_the_video(tmp_path):
    # FFmpeg probes for streams only in a file's first 7 s and last 250 kB.
    silent = write_video(tmp_path / "1.ts", rate=5, count=50, get_frame=create_noisy_frame).read_bytes()
    with_audio = write_video(tmp_path / "2.ts", rate=5, audio="aac").read_bytes()
    clip = tmp_path / "joined.ts"
    clip.write_bytes(silent + with_audio + silent)
    with VideoReader(clip) as reader:
        assert not reader._container.streams.audio and len(list(reader)) == 112


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", None)])
def test_truncated_file_yields_its_frames_and_logs_end_time(detect, tmp_path, name, options, info_log):
    clip = write_video(tmp_path / name, count=100, container_options=options, get_frame=create_noisy_frame)
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    lines, output = detect(clip)
    assert 35 < len(lines) == len(decode_video(output)) < 65
    assert f"is truncated at {lines[-1]['time']:.2f} s of 4.00 s" in info_log.text


def test_reading_continues_past_damage(detect, tmp_path, info_log):
    clip = write_video(tmp_path / "a.ts", count=100, options={"g": "10"}, get_frame=create_noisy_frame)
    data = clip.read_bytes()
    clip.write_bytes(data[: len(data) // 2] + bytes(20_000) + data[len(data) // 2 + 20_000 :])
    lines, _ = detect(clip)
    assert lines[-1]["time"] == pytest.approx(99 / 25)
    assert "is damaged near" in info_log.text


@pytest.mark.parametrize(("name", "text"), [("a.mp4", ""), ("a.mp4", "hello"), ("notes.txt", "hello\n" * 999)])
def test_non_video_file_is_rejected(detect, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(LowsightError, match=name):
        detect(tmp_path / name)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg2video"])
def test_concatenated_transport_streams_are_damaged_only_if_data_is_missing(tmp_path, codec):
    def read_damage(content):
        (tmp_path / "joined.ts").write_bytes(content)
        with VideoReader(tmp_path / "joined.ts") as reader:
            assert len(list(reader)) > 20
            return reader.damage

    part = write_video(tmp_path / "a.ts", codec, count=13, get_frame=lambda i: np.array(create_scene(i, (320, 180))))
    content = part.read_bytes()
    assert read_damage(content * 3) is None
    middle = len(content) // 188 // 5 * 188
    assert "is damaged near" in read_damage(content + content[:middle] + content[middle + 3 * 188 :])
