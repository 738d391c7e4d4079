from dataclasses import replace

import numpy as np
import pytest
from patch_model import create_patch_detector, draw_patches, generate_frames

from serve.apps.watch.config import CameraConfig
from serve.apps.watch.rules.camera_rules import CameraRules
from serve.apps.watch.rules.roi import RegionOfInterest

SIZE_WH = (640, 360)
FULL_INPUT_WH = (640, 384)
RATE = 5
DOOR = {"zones": {"door": {"polygon": [[0.8, 0.8], [1, 0.8], [1, 1], [0.8, 1]]}}}
GATE = {"lines": {"gate": {"from": [0.8, 0.5], "to": [0.8, 1]}}}


def run_rules(blob_model, script, settings, cropped=True, size=640):
    detector = create_patch_detector(blob_model, size)
    rules = CameraRules(
        CameraConfig.model_validate({"url": "0"} | settings), replace(detector.create_chain([]), workers=1)
    )
    chain = rules.build_chain()
    if not cropped:
        chain = replace(chain, stages=[stage for stage in chain.stages if not isinstance(stage, RegionOfInterest)])
    results = chain(generate_frames((draw_patches(SIZE_WH, boxes) for boxes in script), RATE), lambda: None)
    transitions = [
        (frame.index, kind, event.tracked_object.box.tolist())
        for frame, detections in results
        for kind, event in rules.update(frame, detections, float(frame.time))
        if kind != "update"
    ]
    return transitions, detector.runtime.inputs


@pytest.mark.parametrize("settings", [DOOR, GATE])
@pytest.mark.parametrize(("height", "step"), [(60, 16), (330, 16), (60, 45)])
def test_roi_events_equal_full_frame_events(blob_model, settings, height, step):
    script = [[(x, 340 - height, x + 50, 340)] for x in range(0, 590, step)]
    transitions, inputs = run_rules(blob_model, script, settings)
    assert transitions and transitions == run_rules(blob_model, script, settings, cropped=False)[0]
    assert set(inputs) != {FULL_INPUT_WH}


def test_objects_outside_the_roi_use_smaller_model_inputs(blob_model):
    transitions, inputs = run_rules(blob_model, [[(10 * i, 20, 10 * i + 50, 60)] for i in range(20)], DOOR)
    assert not transitions and inputs.count(FULL_INPUT_WH) == 4
    assert np.prod(inputs, axis=1).mean() < 0.5 * np.prod(FULL_INPUT_WH)


@pytest.mark.parametrize(("settings", "size"), [({}, 640), (DOOR, (384, 640))])
def test_no_zones_or_a_fixed_input_size_disables_the_roi(blob_model, settings, size):
    assert run_rules(blob_model, [[]] * 4, settings, size=size)[1] == [FULL_INPUT_WH] * 4


def test_a_camera_with_tiles_alerts_on_a_far_object(blob_model):
    script = [[(560 + 3 * i, 320, 570 + 3 * i, 336)] for i in range(6)]
    assert not run_rules(blob_model, script, DOOR, size=320)[0]
    assert [kind for _, kind, _ in run_rules(blob_model, script, DOOR | {"tile": True}, size=320)[0]] == ["start"]
