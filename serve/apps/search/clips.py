"""Clips for the events of a recording, in one sequential pass over its packets."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from serve.apps.search.recording import MAX_GROUP_BYTES, VideoFormat, read_groups
from serve.apps.search.results import StoredEvent
from serve.events.clips import DEFAULT_MAX_SECONDS, ClipPacket, ClipRecorder
from serve.media.video.reader import VideoReader


def write_clips(
    path: Path,
    video: VideoFormat,
    events: Sequence[StoredEvent],
    output_directory: Path,
    prefix: str,
    max_seconds: float = DEFAULT_MAX_SECONDS,
) -> None:
    """Write clips named `prefix-N.mp4` for `events`, which are in time order. Set their `clip` and `clip_time`."""
    recorder = ClipRecorder(output_directory, max_seconds, MAX_GROUP_BYTES)
    pending = deque(enumerate(events, 1))
    with VideoReader(path) as reader:
        recorder.set_stream(reader.stream, video.time_base)
        for group in chain(read_groups(reader), [[]]):  # The empty group flushes the recorder.
            for index, packet in enumerate(group):
                recorder.append(ClipPacket(video.get_time(packet), packet.content, packet.pts, packet.dts, index == 0))
            now = max(map(video.get_time, group), default=math.inf)
            while pending and pending[0][1].first_time <= now:
                number, event = pending.popleft()
                if clip := recorder.record(f"{prefix}-{number}.mp4", event.first_time, event.last_time):
                    event.clip = clip.name
                    event.clip_time = max(event.first_time - clip.start_time, 0.0)
            recorder.advance(now)
            if not pending and not recorder.open_clips:
                return
