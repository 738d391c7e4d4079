import itertools
import json
from contextlib import ExitStack
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
from commands import find_free_port, wait_until
from media import create_image, write_video
from media_server import run_media_server
from watch_rig import Receiver, start_looping_camera, start_watch

from pipeline.watch import watch as watch_function
from serve.apps.watch.frame_rate import FrameRateLimiter
from serve.apps.watch.sink import RuleSink
from serve.media.video import keyframe_gate, live_buffer
from serve.media.video.frame import Frame
from serve.media.video.keyframe_gate import KeyframeGate

RATE = 10
X264 = {"x264-params": "keyint=20:scenecut=0:bframes=0"}


def create_renderer(first, last=10**6):
    def render_frame(index):
        left = 10 + 8 * (index - first)
        return create_image(box=(left, 80, left + 40, 140) if first <= index < last else (0, 0, 0, 0))

    return render_frame


@pytest.fixture
def run_gate(tmp_path, monkeypatch):
    """Run a clip through a gate. Returns the late arrival time by frame index, and the decoded packet count."""

    def run_clip(render_frame, codec="libx264", options=X264, ignored=(), count=120, is_disconnected=False):
        path = write_video(tmp_path / "a.mp4", codec, rate=RATE, count=count, options=options, get_frame=render_frame)
        gate = KeyframeGate("gate", ignored)
        decoded = []

        def demux_packets():
            for number, packet in enumerate(camera.demux()):
                monkeypatch.setattr(keyframe_gate, "monotonic", lambda now=number / RATE: now)
                if not packet.size and is_disconnected:
                    raise av.ExitError(1, "timed out")
                yield packet

        with av.open(path) as camera:
            stream = camera.streams.video[0]
            frames = gate.decode_frames(
                stream, demux_packets(), lambda packet: decoded.append(packet) or packet.decode()
            )
            arrivals = {
                round(f.pts * stream.time_base * RATE): (gate.deferred_arrival_time, f.to_ndarray()) for f in frames
            }
        with av.open(path) as camera:
            for number, frame in enumerate(camera.decode()):
                assert number not in arrivals or np.array_equal(arrivals[number][1], frame.to_ndarray())
        assert list(arrivals) == sorted(arrivals)
        return {number: late for number, (late, _) in arrivals.items()}, len(decoded)

    return run_clip


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx264", X264),
        ("libx264", {"x264-params": "keyint=20:scenecut=0:bframes=3"}),
        ("libx265", {"x265-params": "keyint=20:min-keyint=20:scenecut=0:log-level=none", "preset": "ultrafast"}),
    ],
)
def test_static_scene_decodes_keyframes_and_backfills_on_motion(run_gate, codec, options):
    arrivals, decoded = run_gate(create_renderer(65, 90), codec, options, count=160)
    assert [number for number in arrivals if 20 <= number <= 60] == [20, 40, 60]
    late = [number for number, arrival in arrivals.items() if arrival is not None and number < 80]
    assert len(late) >= 7 and all(abs(arrivals[number] - number / RATE) < 0.8 for number in late)
    assert np.diff([number for number in arrivals if 64 < number < 112]).max() <= 3
    assert set(range(102, 112)) <= set(arrivals)
    assert decoded < 110


def test_buffered_packets_are_decoded_on_disconnection(run_gate):
    arrivals, _ = run_gate(create_renderer(45), count=58, is_disconnected=True)
    assert max(arrivals) >= 55


def test_clock_overlay_in_an_ignore_polygon_is_not_motion(run_gate):
    def render_clock(index):
        return create_image(box=(10 + index // 10 * 4, 4, 14 + index // 10 * 4, 14))

    assert len(run_gate(render_clock)[0]) == 120
    arrivals, _ = run_gate(render_clock, ignored=[[(0, 0), (0.5, 0), (0.5, 0.1), (0, 0.1)]])
    assert [number for number in arrivals if 20 <= number <= 100] == [20, 40, 60, 80, 100]


def test_long_keyframe_interval_disables_the_gate(run_gate, info_log):
    arrivals, _ = run_gate(create_renderer(999), options={"x264-params": "keyint=50:scenecut=0:bframes=0"})
    assert len(arrivals) == 120 and info_log.text.count("keyframe interval") == 1


def test_intra_refresh_disables_the_gate(run_gate):
    arrivals, _ = run_gate(create_renderer(65, 90), options={"x264-params": "keyint=20:intra-refresh=1:bframes=0"})
    assert len(arrivals) == 120


def test_late_frames_precede_the_newest_unless_stale(monkeypatch):
    monkeypatch.setattr(live_buffer, "time", SimpleNamespace(monotonic=lambda: 100))
    frames = live_buffer.LiveFrameBuffer("camera", Fraction(RATE))
    for width, deferred_arrival_time in (10, 90.0), (2, 98.0), (4, 98.2), (6, None), (8, None):
        frames.put_frame(av.VideoFrame(width, 2), deferred_arrival_time)
    taken = list(itertools.islice(frames, 3))
    assert [(frame.picture.width, frame.dropped) for frame in taken] == [(2, 1), (4, 0), (8, 1)]
    assert taken[1].time == Fraction(1, 5)


def test_rate_limit_tolerates_jitter_and_counts_only_missing_frames_as_dropped():
    times = np.arange(250) / 25 + np.random.default_rng(0).uniform(0, 0.039, 250)
    frames = [Frame(index, time, None, dropped=2) for index, time in enumerate(times)]
    kept = list(FrameRateLimiter(5).before(frames, None))
    assert len(kept) in (50, 51) and not any(frame.dropped for frame in kept)
    slow = [Frame(index, index * 0.6, None, dropped=14) for index in range(5)]
    assert [frame.dropped for frame in FrameRateLimiter(5).before(slow, None)] == [0, 2, 2, 2, 2]


def test_fps_subsamples_a_video_file(tmp_path, blob_model, monkeypatch):
    times = []
    monkeypatch.setattr(RuleSink, "_write_frame", lambda _, frame, detections: times.append(frame.time))
    camera = {"url": str(write_video(tmp_path / "a.mp4", count=50)), "fps": 5}
    file = tmp_path / "c.yaml"
    file.write_text(json.dumps({"model": str(blob_model), "cameras": {"a": camera}, "status_port": 0}))
    watch_function(file, tmp_path / "out")
    assert len(times) == 11


def test_a_crossing_while_only_keyframes_are_decoded_is_counted_and_its_clip_is_whole(
    tmp_path, blob_model, require_executable
):
    for name in ("mediamtx", "ffmpeg"):
        require_executable(name)
    # The lamp is past the line by the first keyframe that shows it.
    clip = write_video(tmp_path / "a.mp4", rate=RATE, count=100, options=X264, get_frame=create_renderer(62, 84))
    with ExitStack() as stack:
        port = find_free_port()
        stack.enter_context(run_media_server("rtsp", port))
        camera = {"url": f"rtsp://127.0.0.1:{port}/a", "fps": 5, "keyframes_when_still": True, "skip_still": True}
        camera["lines"] = {"kerb": {"from": [0.35, 1], "to": [0.35, 0]}}
        receiver = stack.enter_context(Receiver())
        config = {"model": str(blob_model), "cameras": {"a": camera}, "notify": {"webhook": receiver.url}}
        service = stack.enter_context(start_watch(config | {"status_port": 0}, tmp_path, tmp_path / "out"))
        stack.enter_context(start_looping_camera(clip, camera["url"]))
        wait_until(lambda: receiver.list_alerts("cross"))
        service.stop()
    with av.open(tmp_path / "out" / receiver.list_alerts("cross")[0]["clip"]) as saved:
        steps = np.diff([frame.time for frame in saved.decode()])
    assert len(steps) > 20 and np.median(steps) == pytest.approx(1 / RATE) and steps.max() < 3 / RATE
