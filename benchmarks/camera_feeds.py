"""Simulated RTSP cameras that loop a recording from search_footage.py, and record when each visit starts."""

import itertools
import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import av
from commands import find_free_port
from media_server import run_media_server

LOOP_SECONDS = 30


class CameraFeed(NamedTuple):
    url: str
    visit_start_times: list[float]
    """The `time.monotonic` at which a person entered the frame. One value is appended on each loop."""


@contextmanager
def serve_camera_feeds(video: Path) -> Iterator[list[CameraFeed]]:
    """Serve one feed for each visit in the visits.json beside `video`, or a single feed if there is no such file.

    Each feed loops the `LOOP_SECONDS` segment that holds its visit. Phases are staggered, so that visits and keyframes
    are spread evenly over time.
    """
    visits_path = video.with_name("visits.json")
    visit_starts = [None]
    if visits_path.exists():
        visit_starts = [start for start, _ in json.loads(visits_path.read_text())[video.name]]
    stop_event = threading.Event()
    port = find_free_port()
    with run_media_server("rtsp", port):
        feeds = [CameraFeed(f"rtsp://127.0.0.1:{port}/{index}", []) for index in range(len(visit_starts))]
        threads = [
            threading.Thread(target=_publish_loop, args=(video, feed, start, index / len(feeds), stop_event))
            for index, (feed, start) in enumerate(zip(feeds, visit_starts, strict=True))
        ]
        for thread in threads:
            thread.start()
        try:
            yield feeds
        finally:
            stop_event.set()
            for thread in threads:
                thread.join()


def _publish_loop(
    video: Path, feed: CameraFeed, visit_start: float | None, phase: float, stop_event: threading.Event
) -> None:
    """Remux one segment of `video` to `feed.url` in real time, repeatedly, until `stop_event` is set.

    `visit_start` is in seconds from the start of `video`. `phase` is the fraction of a loop that precedes the visit.
    """
    with av.open(video) as source, av.open(feed.url, "w", "rtsp", options={"rtsp_transport": "tcp"}) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        frame_rate = source.streams.video[0].average_rate
        first_index = round((visit_start or 0) // LOOP_SECONDS * LOOP_SECONDS * frame_rate)
        segment = itertools.islice(source.demux(video=0), first_index, first_index + round(LOOP_SECONDS * frame_rate))
        packets = [(bytes(packet), packet.is_keyframe) for packet in segment if packet.size]
        visit_index = None if visit_start is None else round(visit_start * frame_rate) - first_index
        offset = round((visit_index or 0) - phase * len(packets))
        start_time = time.monotonic()
        for frame_index in itertools.count():
            due_time = start_time + frame_index / frame_rate
            if stop_event.wait(due_time - time.monotonic()):
                return
            packet_index = (offset + frame_index) % len(packets)
            if packet_index == visit_index:
                feed.visit_start_times.append(due_time)
            payload, is_keyframe = packets[packet_index]
            packet = av.Packet(payload)
            packet.pts = frame_index
            packet.dts = frame_index
            packet.stream = stream
            packet.time_base = 1 / frame_rate
            packet.is_keyframe = is_keyframe
            output.mux(packet)
