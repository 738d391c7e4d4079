"""The engine's decisions on rendered frames, through the real tracker and `watch`'s rules."""

import gc
import weakref
from fractions import Fraction

import av
import numpy as np
import pytest
from event_scenes import Scene, generate_assets
from event_simulator import score_scene

from serve.apps.watch.config import CameraConfig
from serve.apps.watch.rules.camera_rules import CameraRules
from serve.detections import Detections
from serve.events.engine import EventEngine
from serve.events.rules.geometry import FULL_FRAME, has_moved
from serve.events.sample import FrameSample, Observation
from serve.media.video.frame import Frame
from serve.stages.chain import StageChain

ASSETS = generate_assets()
NAMES = ["person", "car"]


def create_person(index, x=140, is_detected=True, score=0.8):
    return ASSETS.cutouts["person"][index].resize((32, 80)), (x, 70), "person", score * is_detected


def create_car(index=0, x=100, is_detected=True):
    return ASSETS.cutouts["car"][index], (x, 90), "car", 0.8 * is_detected


def run_script(script, fps=2, state=None, **settings):
    """Return the transitions other than updates, for a list of (seconds, objects) or (seconds, objects, gain)."""
    images = []
    results = []
    for seconds, objects, *gain in script:
        image = ASSETS.backgrounds[1].copy()
        parts = [Detections.empty()]
        for cutout, (left, top), label, score in objects:
            image.paste(cutout, (left, top), cutout)
            xyxy = np.float32([[left, top, left + cutout.width, top + cutout.height]])
            parts.append(Detections(xyxy, np.float32([score]), np.array([NAMES.index(label)]), [label]))
        images += [(np.asarray(image) * (gain or 1)).astype(np.uint8)] * round(seconds * fps)
        results += [Detections.concatenate(parts)] * round(seconds * fps)

    def generate_frames():
        for index, rgb in enumerate(images):
            image = av.VideoFrame.from_ndarray(rgb, format="rgb24")
            image.pts = index
            yield Frame(index, Fraction(index, fps), image)

    def detect(image, thresholds):
        return results[image.pts][results[image.pts].meets_thresholds(thresholds)]

    model = StageChain(detect, 1, NAMES, np.full(2, 0.3, np.float32), [])
    rules = CameraRules(CameraConfig.model_validate({"url": "0"} | settings), model)
    rules.engine.registry.load_state(state or [])
    transitions = []
    for frame, detections in rules.build_chain()(generate_frames(), lambda: None):
        transitions += rules.update(frame, detections, float(frame.time))
    if state is not None:
        state[:] = rules.engine.registry.dump_state()
    transitions += rules.engine.expire()
    return [event.reason or event.tracked_object.label for kind, event in transitions if kind in ("start", "suppress")]


PARKED = (3, [create_car()])
UNDETECTED = (7, [create_car(is_detected=False)])


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        pytest.param([(1, [])], [], id="empty"),
        pytest.param([PARKED, UNDETECTED, PARKED], ["car", "stationary"], id="undetected for a while"),
        pytest.param([PARKED, (*UNDETECTED, 0.02), (*PARKED, 0.5)], ["car", "stationary"], id="dark meanwhile"),
        pytest.param([PARKED, (7, []), PARKED], ["car", "car"], id="seen empty"),
        pytest.param([PARKED, (7, [], 0.3), PARKED], ["car", "car"], id="seen empty in other light"),
        pytest.param([PARKED, (7, [], 0.0), (3, [create_car(1)])], ["car", "car"], id="replaced in the dark"),
        pytest.param(
            [PARKED, (7, [create_car(is_detected=False), create_person(0)]), UNDETECTED, PARKED],
            ["car", "person", "stationary"],
            id="occluded by a person",
        ),
        pytest.param(
            [PARKED, UNDETECTED, PARKED, *[(0.5, [create_car(x=x)]) for x in range(110, 160, 10)]],
            ["car", "stationary", "car"],
            id="drives off",
        ),
    ],
)
def test_a_car_is_suppressed_only_while_the_pixels_show_the_same_car(script, expected):
    assert run_script(script) == expected


def test_an_object_that_has_left_is_released():
    engine = EventEngine()
    luma = np.zeros((180, 320), np.uint8)
    observation = Observation(1, "car", 0.9, np.array([0.1, 0.1, 0.5, 0.5]), b"")
    reference = weakref.ref(engine.update(FrameSample(0, [observation], lambda: luma))[0][1].tracked_object)
    engine.update(FrameSample(6, [], lambda: luma))
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(("gap_seconds", "second_index"), [(3, 1), (8, 0)], ids=["another person", "the same one"])
def test_a_detected_object_behind_a_visitor_does_not_hide_that_the_position_was_empty(gap_seconds, second_index):
    bus = (ASSETS.cutouts["car"][0].resize((200, 120)), (60, 50), "car", 0.8)
    script = [(2, [bus]), (3, [bus, create_person(0)]), (gap_seconds, [bus]), (3, [bus, create_person(second_index)])]
    assert run_script(script) == ["car", "person", "person"]


def test_suppression_can_be_switched_off():
    assert run_script([PARKED, UNDETECTED, PARKED], suppress_stationary=False) == ["car", "car"]


@pytest.mark.parametrize(("index", "expected"), [(0, "stationary"), (1, "person")])
def test_after_a_restart_only_the_same_pixels_are_suppressed(index, expected):
    state = []
    run_script([(4, [create_person(0)])], state=state)
    assert run_script([(2, [create_person(index)])], state=state) == [expected]


@pytest.mark.parametrize("gap_seconds", [2, 7])
def test_six_people_in_turn_at_one_frame_a_second_give_six_alerts(gap_seconds):
    script = [step for index in range(6) for step in [(gap_seconds, []), (11, [create_person(index)])]]
    assert run_script(script, fps=1) == ["person"] * 6


@pytest.mark.parametrize(
    ("fps", "positions"),
    [
        (3, [10, 130, 250]),
        (3, [60, 180]),
        (1, [140]),
        (60, range(0, 270, 5)),
    ],
)
def test_a_run_through_the_frame_gives_one_alert(fps, positions):
    run = [(1 / fps, [create_person(0, x, score=0.4)]) for x in positions]
    assert run_script([(3 / fps, []), *run, (1 / fps, [])], fps) == ["person"]


def test_a_run_whose_two_detections_differ_in_appearance_alerts():
    cutout, position, *detection = create_person(0, 200)
    shaded = cutout.point(lambda level: level // 8 if level < 255 else level)
    assert run_script([(2, []), (0.5, [create_person(0, 60)]), (0.5, [(shaded, position, *detection)])]) == ["person"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"ignore": [FULL_FRAME]}, "ignore"),
        ({"zones": {"yard": {"polygon": FULL_FRAME, "min_seconds": 5}}}, "min_seconds"),
        ({"conf": {"day": 0.9, "night": 0.3}}, "conf"),
    ],
)
def test_suppressed_track_is_reported_with_the_reason(settings, reason):
    assert run_script([PARKED], **settings) == [reason]


def create_walker(positions, **options):
    return [(1, [create_person(0, x, **options)]) for x in positions]


@pytest.mark.parametrize(
    ("gap", "expected"),
    [
        pytest.param(create_walker([75, 135, 195], is_detected=False), ["person"], id="undetected in view"),
        pytest.param([(3, [])], ["person"] * 2, id="empty"),
        pytest.param([*create_walker([90, 140], is_detected=False), (1, [])], ["person"] * 2, id="empty once"),
        pytest.param(create_walker([140, 292, 140], is_detected=False), ["person"] * 2, id="at the edge"),
    ],
)
def test_a_new_track_continues_an_event_only_if_its_object_stayed_in_view(gap, expected):
    assert run_script([(1, []), *create_walker([40, 20]), *gap, *create_walker([250, 235])], fps=1) == expected


@pytest.mark.parametrize("is_standing", [True, False], ids=["stands", "walks on"])
def test_a_second_visitor_does_not_resume_the_event_of_an_undetected_one(is_standing):
    if is_standing:
        first = create_person(0, 30, is_detected=False)
        gap = [(1, [first, create_person(1, 90, is_detected=False)]), (1, [first, create_person(1, 150)])]
    else:
        gap = [*create_walker([70], is_detected=False), (1, [create_person(0, 110, False), create_person(1, 200)])]
    assert run_script([(1, []), *create_walker([10, 30]), *gap], fps=1) == ["person"] * 2


def test_a_single_detection_alerts_if_suppression_is_off():
    assert run_script([UNDETECTED, (1, [create_car()])], fps=1, suppress_stationary=False) == ["car"]


def test_an_area_that_always_changes_does_not_join_two_visitors():
    visitors = [[], *[[create_person(0, 20)]] * 2, [], [], *[[create_person(1, 250)]] * 2]
    script = [(1, [create_person(2 + index, is_detected=False), *objects]) for index, objects in enumerate(visitors)]
    assert run_script(script, fps=1) == ["person"] * 2


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        pytest.param([UNDETECTED, (1, [create_car()])], "single_detection", id="unchanged pixels"),
        pytest.param([UNDETECTED, (2, [create_car()])], "car", id="detected twice"),
        pytest.param([(7, []), (1, [create_car()])], "car", id="just arrived"),
        pytest.param([(3, []), UNDETECTED, (1, [create_car()])], "car", id="arrived undetected"),
    ],
)
def test_a_single_detection_alerts_unless_its_pixels_are_unchanged(script, expected):
    assert run_script(script, fps=1) == [expected]


@pytest.mark.parametrize("is_detected", [True, False], ids=["detected", "one dropout"])
def test_a_vehicle_that_stops_in_front_of_a_parked_car_does_not_delete_its_region(is_detected):
    def create_bus(is_detected=True):
        return ASSETS.cutouts["person"][0].resize((170, 100)), (75, 70), "person", 0.8 * is_detected

    car = create_car(is_detected=False)
    visit = [(3, [car, create_bus()]), (1, [car, create_bus(is_detected)]), (2, [car, create_bus()])]
    script = [PARKED, UNDETECTED, *visit, UNDETECTED, PARKED]
    assert run_script(script, fps=1) == ["car", "person", "stationary"]


def create_passing_car(x):
    return ASSETS.cutouts["car"][0], (x, 115), "car", 0.8


@pytest.mark.parametrize("dropout_seconds", [0, 1])
def test_a_passing_car_that_takes_the_id_of_a_parked_car_alerts(dropout_seconds):
    parked_car = create_car(x=10, is_detected=False)
    script = [(3, [create_car(x=10)]), (dropout_seconds, [parked_car]), (1, [parked_car, create_passing_car(135)])]
    assert run_script(script, fps=1) == ["car", "car"]


def test_a_track_that_jumps_from_rest_in_darkness_alerts():
    engine = EventEngine()
    lit = np.asarray(ASSETS.backgrounds[1].convert("L"))
    parked = Observation(1, "car", 0.9, np.array([0.1, 0.1, 0.3, 0.3]), b"")
    for time in range(3):
        engine.update(FrameSample(time, [parked], lambda: lit))
    passing = Observation(1, "car", 0.9, parked.box + 0.25, b"")
    transitions = engine.update(FrameSample(3, [passing], lambda: np.zeros_like(lit)))
    assert [kind for kind, _ in transitions] == ["start", "end"]


def test_a_parked_car_that_drives_off_keeps_its_event():
    assert run_script([(3, [create_car(x=10)]), (1, [create_passing_car(135)])], fps=1) == ["car"]


def test_a_passing_car_does_not_resume_the_event_of_an_undetected_parked_car():
    parked_car = create_car(x=0, is_detected=False)
    cutout = ASSETS.cutouts["car"][1]
    passing = [(1, [parked_car, (cutout, (150, 10), "car", 0)]), (1, [parked_car, (cutout, (195, 115), "car", 0.8)])]
    assert run_script([(3, [create_car(x=0)]), *passing], fps=1) == ["car", "car"]


@pytest.mark.parametrize(("is_in_view", "expected_count"), [(False, 2), (True, 1)], ids=["left", "stayed"])
def test_changing_light_does_not_hide_that_a_position_was_empty(is_in_view, expected_count):
    objects = [create_person(0, is_detected=False)] if is_in_view else []
    gap = [(1, objects, 0.6), (1, objects, 0.3)]
    script = [(3, [create_person(0)]), *gap, (2, [create_person(0 if is_in_view else 1)])]
    assert run_script(script, fps=1) == ["person"] * expected_count


@pytest.mark.parametrize(("index", "expected"), [(0, "stationary"), (1, "car")])
def test_a_mostly_occluded_car_is_compared_by_its_visible_part(index, expected):
    occluder = ASSETS.cutouts["person"][0].resize((88, 150)), (100, 20), "person", 0.8
    script = [PARKED, UNDETECTED, (1, [create_car(index), occluder])]
    assert sorted(run_script(script, fps=1)) == sorted(["car", "person", expected])


def test_a_stationary_object_that_has_not_alerted_yet_is_not_suppressed():
    zones = {"yard": {"polygon": FULL_FRAME, "min_seconds": 11}}
    assert run_script([PARKED, UNDETECTED, PARKED], zones=zones) == ["min_seconds", "car"]


@pytest.mark.parametrize(
    ("box", "expected"),
    [([40, 20, 60, 80], False), ([40, 20, 60, 50], False), ([50, 20, 70, 80], True), ([36, 10, 64, 94], True)],
    ids=["still", "partly occluded", "sideways", "towards the camera"],
)
def test_movement_is_measured_in_object_sizes(box, expected):
    assert has_moved(np.array([40, 20, 60, 80]), np.array(box)) == expected


@pytest.mark.parametrize(
    ("seed", "fps", "lighting", "visit_count"),
    [(0, 1, "day", 10), (1, 2, "headlights", 8), (2, 3, "infrared", 6), (5, 30, "day", 2)],
)
def test_the_simulator_misses_no_visit_and_a_parked_car_alerts_once(seed, fps, lighting, visit_count):
    counts = score_scene(Scene(ASSETS, seed, fps, lighting, visit_count, has_parked_car=True))
    assert counts["visits"] >= visit_count / 2
    assert (counts["missed"], counts["parked car alerts"]) == (0, 1)
