import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms

from serve.model.decoding import Decoder, apply_nms, candidate_rows
from serve.model.letterbox import Letterbox

LETTERBOX = Letterbox.fit((640, 360), 320)


@pytest.mark.parametrize("count", [0, 1, 40, 2000])
def test_nms_matches_torchvision(count):
    rng = np.random.default_rng(count)
    corner = rng.uniform(0, 100, (count, 2))
    scores = np.sort(rng.random(count))[::-1]
    classes = rng.integers(3, size=count)
    rows = np.column_stack([corner, corner + rng.uniform(20, 60, (count, 2)), scores, classes]).astype(np.float32)
    tensor = torch.from_numpy(rows)
    expected = batched_nms(tensor[:, :4], tensor[:, 4], tensor[:, 5].long(), 0.5)[:300].numpy()
    assert np.array_equal(apply_nms(rows, 0.5), rows[expected])


def test_nms_free_head_drops_low_scores_and_boxes_in_padding():
    rows = np.array([[10, 16, 30, 26, 0.9, 1], [10, 0, 30, 5, 0.8, 0], [10, 16, 30, 26, 0.1, 0]], np.float32)
    detections = Decoder(["car", "bus"], "nms-free")(candidate_rows(rows, "nms-free", 0.25), LETTERBOX)
    assert detections.to_json() == [{"xyxy": [20, 20, 60, 40], "score": 0.9, "label": "bus"}]


def test_nms_head_suppresses_duplicates():
    anchors = np.array([[20, 21, 20, 10, 0, 0.6], [20.5, 21, 20, 10, 0, 0.9], [99, 99, 9, 9, 0.1, 0]], np.float32)
    detections = Decoder(["car", "bus"], "nms")(candidate_rows(anchors.T, "nms", 0.25), LETTERBOX)
    assert detections.to_json() == [{"xyxy": [21, 20, 61, 40], "score": 0.9, "label": "bus"}]
