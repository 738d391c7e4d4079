import csv
import os
import time
from datetime import datetime, timedelta
from fractions import Fraction
from tempfile import mkdtemp

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from media import BOX, create_image, write_video

from serve import Detections, Detector
from serve.apps.detect.job import run_detection
from serve.events import table
from serve.events.event import Event, format_time
from serve.events.store import EventStore
from serve.events.table import read_events
from serve.media.background import blur_grid
from serve.media.sources import Source
from serve.media.video.frame import Frame
from serve.sinks import OutputConfig, open_sinks
from serve.sinks.base import OpenVideo

IMAGE = av.VideoFrame.from_ndarray(create_image(), format="rgb24")


def write_events(output_directory, rows, name="gate.mp4", recording=None, is_live=False):
    """Each row is a time, a track, a label and a score."""
    video = OpenVideo(
        Source(output_directory, name, output_directory), None, recording and output_directory / recording
    )
    with (
        open_sinks(OutputConfig(output_directory, annotate=False, stages={"track": True})) as (_, sink),
        sink.open_video(video) as write,
    ):
        for index, (seconds, track, label, score) in enumerate(rows):
            detections = Detections(np.float32([BOX]), np.float32([score]), np.array([0]), [label], np.array([track]))
            write(Frame(index, Fraction(seconds), IMAGE, time.monotonic() if is_live else None), detections)
    return read_events(output_directory)


def test_boxes_without_a_track_make_no_event_and_the_page_says_so(tmp_path):
    assert write_events(tmp_path, [(0, -1, "car", 0.9)]) == []
    assert "No object was tracked" in (tmp_path / "events.html").read_text()


def test_an_event_has_the_voted_label_and_the_best_frame(tmp_path):
    events = write_events(tmp_path, [(0, 1, "truck", 0.5), (1, 1, "car", 0.75), (2, 1, "truck", 0.5)])
    assert events == [Event("gate.mp4", 1, "truck", 0, 2, 1, 0.75, "snapshots/000001.jpg")]
    assert (tmp_path / events[0].snapshot).exists()


def test_an_object_that_is_weak_for_eight_seconds_is_one_row(blob_model, tmp_path):
    def render_frame(index):
        return create_image().clip(0, 204 if 10 <= index < 50 else 255)

    clip = write_video(tmp_path / "a.mp4", rate=5, count=60, get_frame=render_frame)
    run_detection(Detector(blob_model, conf=0.9), [str(clip)], tmp_path / "out", annotate=False, track=True)
    with (tmp_path / "out/events.csv").open(encoding="utf-8-sig") as file:
        assert [(row["first_time"], row["last_time"]) for row in csv.DictReader(file)] == [("0.0", "11.8")]


def test_a_row_follows_its_recording_to_its_final_name(tmp_path):
    stored = EventStore(tmp_path)
    stored.save({1: Event("gate", 1, "car", 0, 0, 0, 1, "s", recording="gate-00001.mp4", recording_time=0)}, {})
    assert read_events(tmp_path)[0].recording == "gate-00001.partial.mp4"
    (tmp_path / "gate-00001.mp4").touch()
    stored.save({}, {})
    assert read_events(tmp_path)[0].recording == "gate-00001.mp4"


def test_a_streams_event_has_the_local_time_of_day(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "IST-5:30")
        time.tzset()
        start_time = datetime.now().astimezone() - timedelta(milliseconds=2)
        (event,) = write_events(tmp_path, [(0, 1, "car", 0.9), (1, 1, "car", 0.9)], is_live=True)
    time.tzset()
    assert start_time <= event.first_clock <= event.last_clock <= datetime.now().astimezone()
    assert event.first_clock.utcoffset() == timedelta(hours=5.5)
    assert f"{event.first_clock:%H:%M:%S}" in (tmp_path / "events.html").read_text()


def test_names_stay_text_in_the_table_and_on_the_page(tmp_path):
    (event,) = write_events(tmp_path, [(2, 1, "=<b>car", 0.9)], name='@a,"b"\n.mp4', recording="javascript:#1.mp4")
    assert (event.source, event.label) == ('@a,"b"\n.mp4', "=<b>car")
    with (tmp_path / "events.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["label"] for row in csv.DictReader(file)] == ["'=<b>car"]
    page = (tmp_path / "events.html").read_text()
    assert "<b>" not in page and 'href="./javascript%3A%231.partial.mp4#t=2.0"' in page


def test_a_file_name_that_is_not_utf8_does_not_stop_the_events(tmp_path):
    name = os.fsdecode(b"caf\xe9.mp4")
    assert len(write_events(tmp_path, [(0, 1, "car", 0.9)], name, recording=name)) == 1
    assert "caf%E9" in (tmp_path / "events.html").read_text()


@given(st.lists(st.dictionaries(st.integers(1, 12), st.sampled_from([1, 22.5, 333.125])), min_size=1, max_size=12))
def test_a_large_table_is_right_after_every_update(tmp_path, monkeypatch, updates):
    monkeypatch.setattr(table, "MAX_BYTES_REPLACED", 250)
    directory = tmp_path / mkdtemp(dir=tmp_path)
    expected = {}
    stored = table.EventTable(directory / "events.csv")
    for update in updates:
        changed = {track: Event("a", track, "é", 0, last, 0, 1, "s") for track, last in update.items()}
        stored.update(changed)
        expected |= changed
        assert sorted(read_events(directory), key=lambda event: event.track) == [expected[n] for n in sorted(expected)]
    stored.write_sorted()
    assert [event.track for event in read_events(directory)] == sorted(expected)


def test_an_object_that_stays_does_not_make_a_large_table_be_written_again(tmp_path, monkeypatch):
    stored = table.EventTable(tmp_path / "events.csv")
    written = []
    stored.update({n: Event("a", n, "car", 0, 0, 0, 1, "s") for n in range(5000)})
    stored.update({0: Event("a", 0, "car", 0, 1, 0, 1, "s")})
    monkeypatch.setattr(stored, "_write_end", lambda offset, end: written.append(len(end)))
    stored.update({0: Event("a", 0, "car", 0, 2, 0, 1, "s")})
    assert len(written) == 1 and written[0] < 100


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0, "00:00.0"), (59.94, "00:59.9"), (59.96, "01:00.0"), (3599.96, "1:00:00.0"), (36_062.3, "10:01:02.3")],
)
def test_a_time_that_rounds_up_carries_into_the_minutes(seconds, text):
    assert format_time(seconds) == text


def test_a_track_that_is_held_back_when_the_video_ends_is_stored_as_suppressed(tmp_path):
    texture = blur_grid(np.random.default_rng(0).uniform(0, 255, (IMAGE.height, IMAGE.width)), 3, 3)
    image = av.VideoFrame.from_ndarray(texture.astype(np.uint8), format="gray")
    car = Detections(np.float32([BOX]), np.float32([0.9]), np.array([0]), ["car"], np.array([1]))
    video = OpenVideo(Source(tmp_path, "gate.mp4", tmp_path), None, None)
    config = OutputConfig(tmp_path, annotate=False, stages={"track": True})
    with open_sinks(config) as (_, sink), sink.open_video(video) as write:
        for second in range(15):
            write(Frame(second, Fraction(second), image), car if second == 12 else car[:0])
    rows = read_events(tmp_path, table.SUPPRESSED_FILE)
    assert [(row.first_time, row.reason) for row in rows] == [(12, "single_detection")]
