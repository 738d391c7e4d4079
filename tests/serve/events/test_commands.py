"""`detect --track`, `search` and `watch` on the same recording."""

import pytest
from media import write_video
from PIL import Image
from visits import BACKGROUND, SIZE_WH, assert_event_times, write_visits

from pipeline.search import search
from pipeline.watch import watch
from serve import Detections, Detector
from serve.apps.detect.job import run_detection
from serve.events.table import SUPPRESSED_FILE, read_events


@pytest.fixture
def run_command(blob_model, tmp_path):
    def run(command, video, suppress_stationary=True, **options):
        output_directory = tmp_path / command
        if command == "detect":
            detector = Detector(blob_model)
            run_detection(detector, [str(video)], output_directory, False, None, suppress_stationary, track=True)
        elif command == "search":
            search(blob_model, video, output_directory, suppress_stationary=suppress_stationary)
        else:
            camera = f"{{url: {video}, suppress_stationary: {suppress_stationary}}}"
            config = tmp_path / "cameras.yaml"
            config.write_text(f"{{model: {blob_model}, status_port: 0, cameras: {{gate: {camera}}}}}")
            watch(config, output_directory, **options)
        return output_directory

    return run


@pytest.mark.parametrize("command", ["detect", "search", "watch"])
@pytest.mark.parametrize("is_enabled", [True, False])
def test_an_undetected_parked_object_is_one_event_and_a_returning_one_is_another(
    run_command, tmp_path, monkeypatch, command, is_enabled
):
    def run_model(self, pixels, *arguments, original=Detector.detect, **options):
        return Detections.empty() if 4 < pixels.time < 12 else original(self, pixels, *arguments, **options)

    def render_frame(index):
        rgb = BACKGROUND.copy()
        rgb[10:14, 100:110] = 40 + 50 * (index // 2 % 3)  # So that `search` runs the model on every keyframe.
        if not 16 <= index / 2 < 23:
            rgb[30:70, 20:40] = 255
        return rgb

    monkeypatch.setattr(Detector, "detect", run_model)
    options = {"g": "2"}
    video = write_video(tmp_path / "a.mp4", size_wh=SIZE_WH, rate=2, count=54, get_frame=render_frame, options=options)
    output_directory = run_command(command, video, is_enabled)
    expected = [(0, 15.5), (23, 26.5)] if is_enabled else [(0, 4), (12, 15.5), (23, 26.5)]
    assert_event_times(read_events(output_directory), expected, tolerance=1)
    suppressed = read_events(output_directory, SUPPRESSED_FILE)
    assert [event.reason for event in suppressed] == ["stationary"] * is_enabled
    for event in suppressed:
        assert (output_directory / event.snapshot).exists()
        assert event.snapshot in (output_directory / "events.html").read_text().partition("<h2>Suppressed")[2]


def test_watch_remembers_a_stationary_object_until_it_is_reset(run_command, tmp_path):
    video = write_visits(tmp_path / "a.mp4", 4, [(0, 4)], speed=0, rate=2)
    counts = [len(read_events(run_command("watch", video, reset_stationary=reset))) for reset in (False, False, True)]
    assert counts == [1, 1, 2]


def test_watch_shows_the_best_frame_as_a_crop_with_its_position_in_the_file(run_command, tmp_path):
    def render_frame(index):
        rgb = BACKGROUND.copy()
        rgb[30:70, 20 + 8 * index : 40 + 8 * index] = 255 if index == 6 else 205
        return rgb

    video = write_video(tmp_path / "a.mp4", size_wh=SIZE_WH, rate=2, count=9, get_frame=render_frame)
    output_directory = run_command("watch", video)
    (event,) = read_events(output_directory)
    assert (event.best_time, event.first_clock) == (3, None)
    assert Image.open(output_directory / event.snapshot).getpixel((78, 50))[0] > 240
    crop = event.snapshot.replace(".jpg", ".crop.jpg")
    assert Image.open(output_directory / crop).width < SIZE_WH[0] / 2
    page = (output_directory / "events.html").read_text()
    assert f'src="{crop}"' in page
    assert f'href="./{event.snapshot}"' in page
    assert "00:00.0 to 00:04.0" in page
