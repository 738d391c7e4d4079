"""Small recordings in which a white box is visible during known intervals."""

import numpy as np
from media import create_scene, write_video

SIZE_WH = (160, 96)
RATE = 10
BACKGROUND = np.asarray(create_scene(0, SIZE_WH, level=60, spread=40))


def write_visits(
    path, seconds, visits, keyframes=10, speed=4, codec="libx264", rate=RATE, options=None, clock=False, **video_options
):
    """In each (start, end) of `visits`, the box moves `speed` pixels a second. `keyframes` is in seconds."""

    def render_frame(index):
        rgb = BACKGROUND.copy()
        if clock:
            rgb[2:6, 140:144] = 40 + 50 * (index // rate % 3)
        for start, end in visits:
            if start <= index / rate < end:
                left = 20 + round(speed * (index / rate - start))
                rgb[30:70, left : left + 20] = 255
        return rgb

    options = {"g": str(round(keyframes * rate)), "sc_threshold": "0"} | (options or {})
    count = seconds * rate
    return write_video(
        path, codec, size_wh=SIZE_WH, rate=rate, count=count, options=options, get_frame=render_frame, **video_options
    )


def assert_event_times(events, visits, tolerance=0.75):
    times = np.array([(event.first_time, event.last_time) for event in events])
    assert times.shape == np.shape(visits) and np.abs(times - visits).max() <= tolerance, times.tolist()


def read_result_files(directory):
    """Return the contents of every non-hidden file by relative path."""
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {path: (directory / path).read_bytes() for path in paths if not any(part[0] == "." for part in path.parts)}
