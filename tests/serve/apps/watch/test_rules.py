from fractions import Fraction

import av
import numpy as np
import pytest
from media import create_scene

from serve.apps.watch.config import CameraConfig
from serve.apps.watch.rules.camera_rules import CameraRules
from serve.apps.watch.rules.daylight import Daylight, is_night_image
from serve.detections import Detections
from serve.media.video.frame import Frame
from serve.stages.chain import StageChain

NAMES = ["person", "car", "truck"]
RATE = 5
DAY = np.array(create_scene(0, (100, 100)))
DARK = DAY // 6
INFRARED = DAY[..., :1].repeat(3, 2)
RIGHT_HALF = [[0.5, 0], [1, 0], [1, 1], [0.5, 1]]
MIDDLE = {"from": [0.5, 1], "to": [0.5, 0]}


def create_frame(rgb, index=0):
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), format="rgb24")
    frame.pts = index
    return frame


def create_person(x, y=80, score=0.8):
    return (x - 5, y - 30, x + 5, y, score, "person")


def create_walk(start, end, **options):
    return [[create_person(x, **options)] for x in range(start, end, 3 if end > start else -3)]


def create_empty_frames(seconds):
    return [[]] * (seconds * RATE)


def run_rules(script, rgb=DAY, list_suppressed=False, **settings):
    """Run the tracker and the rules on each frame's boxes in `script`, and return the transitions."""
    model = StageChain(None, 1, NAMES, np.full(3, 0.3, np.float32), [])
    rules = CameraRules(CameraConfig.model_validate({"url": "0"} | settings), model)

    def detect(image, thresholds, region=None):
        rows = [row for row in script[image.pts] if row[4] >= thresholds[NAMES.index(row[5])]]
        numbers = np.array([row[:5] for row in rows], np.float32).reshape(-1, 5)
        labels = [row[5] for row in rows]
        return Detections(numbers[:, :4], numbers[:, 4], np.array(list(map(NAMES.index, labels)), int), labels)

    object.__setattr__(chain := rules.build_chain(), "detect", detect)
    frames = (Frame(index, Fraction(index, RATE), create_frame(rgb, index)) for index in range(len(script)))
    transitions = [
        transition
        for frame, detections in chain(frames, lambda: None)
        for transition in rules.update(frame, detections, float(frame.time))
    ]
    transitions += rules.engine.expire()
    if list_suppressed:
        return [(event.direction, event.reason) for kind, event in transitions if kind == "suppress"]
    return [event.direction or kind for kind, event in transitions if kind != "update" and not event.reason]


ZONE_EVENT = ["start", "end"]


@pytest.mark.parametrize(
    ("script", "settings", "expected"),
    [
        (create_empty_frames(1), {}, []),
        (create_walk(10, 90), {}, ZONE_EVENT),
        (create_walk(10, 90) + create_empty_frames(6) + create_walk(10, 90), {}, ZONE_EVENT * 2),
        (create_walk(10, 40), {"zones": {"a": {"polygon": RIGHT_HALF}}}, []),
        (create_walk(10, 90, y=100), {"zones": {"a": {"polygon": RIGHT_HALF}}}, ZONE_EVENT),
        (create_walk(10, 90), {"zones": {"a": {"polygon": RIGHT_HALF, "classes": ["car"]}}}, []),
        (create_walk(10, 90), {"zones": {"a": {"polygon": RIGHT_HALF, "min_seconds": 4}}}, []),
        (create_walk(10, 90), {"zones": {"a": {"polygon": RIGHT_HALF, "min_seconds": 2}}}, ZONE_EVENT),
        (create_walk(60, 90), {"ignore": [RIGHT_HALF]}, []),
        (create_walk(10, 90) + create_walk(90, 10), {"lines": {"a": MIDDLE}}, ["right", "left"]),
        (create_walk(10, 90) + create_walk(90, 10), {"lines": {"a": MIDDLE | {"direction": "left"}}}, ["left"]),
        (create_walk(10, 90), {"lines": {"a": MIDDLE | {"from": [0.5, 0.5]}}}, []),
        (
            create_walk(10, 90),
            {"lines": {"a": MIDDLE | {"classes": ["car"]}}, "zones": {"z": {"polygon": RIGHT_HALF}}},
            ZONE_EVENT,
        ),
        (
            create_walk(10, 50) + [[create_person(51.5)], [create_person(48.5)]] * 20 + create_walk(50, 90),
            {"lines": {"a": MIDDLE}},
            ["right"],
        ),
    ],
)
def test_zones_lines_and_ignored_areas(script, settings, expected):
    assert run_rules(script, **settings) == expected


@pytest.mark.parametrize(
    ("script", "settings", "expected_counted", "expected_suppressed"),
    [
        (create_walk(10, 90), {"ignore": [RIGHT_HALF]}, [], [("right", "ignore")]),
        (
            create_walk(90, 10),
            {"ignore": [RIGHT_HALF], "lines": {"a": {"from": [0.7, 1], "to": [0.7, 0]}}},
            [],
            [("left", "ignore")],
        ),
        (create_walk(10, 90), {"ignore": [[[0.4, 0], [0.6, 0], [0.6, 1], [0.4, 1]]]}, ["right"], []),
        (
            create_walk(10, 90, score=0.4) + create_walk(90, 10, score=0.4),
            {},
            [],
            [("right", "conf"), ("left", "conf")],
        ),
        (create_walk(10, 70, score=0.4) + create_walk(70, 95), {}, ["right"], []),
    ],
    ids=["into ignore", "starts in ignore", "through ignore", "low scores", "confident later"],
)
def test_a_crossing_is_either_counted_or_reported_as_suppressed(
    script, settings, expected_counted, expected_suppressed
):
    settings = {"lines": {"a": MIDDLE}, "conf": {"day": 0.6}} | settings
    assert run_rules(script, **settings) == expected_counted
    assert run_rules(script, list_suppressed=True, **settings) == expected_suppressed


def test_occasional_high_scores_do_not_alert():
    scores = [0.35] * 12 + [0.9, 0.35, 0.35] * 5
    assert run_rules([[create_person(50, score=score)] for score in scores], conf={"day": 0.6}) == []


@pytest.mark.parametrize(("rgb", "expected"), [(DAY, []), (DARK, ZONE_EVENT), (INFRARED, ZONE_EVENT)], ids=range(3))
def test_image_selects_the_day_or_night_threshold(rgb, expected):
    assert run_rules(create_walk(10, 90, score=0.25), rgb, conf={"day": 0.6, "night": 0.2}) == expected


def test_tinted_infrared_is_night_and_headlights_are_not_day():
    assert is_night_image(create_frame((INFRARED * (1, 0.8, 1.1)).astype(np.uint8)))
    daylight = Daylight()
    states = []
    for second, rgb in enumerate([DARK] * 5 + [DAY] * 10 + [DARK] * 5 + [DAY] * 30):
        daylight.update(create_frame(rgb), second)
        states.append(daylight.is_night)
    assert all(states[:30]) and not states[-1]
