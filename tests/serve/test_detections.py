import numpy as np
import pytest
from media import BOX, create_image
from PIL import Image

from serve import Detections, LowsightError

XYXY = np.array([BOX, (150, 90, 200, 150), (220, 20, 300, 80)], np.float32)
DETECTIONS = Detections(
    XYXY, np.array([0.75, 0.5, 0.25], np.float32), np.array([0, 2, 0]), ["cat", "dog", "cat"], np.array([4, -1, 7])
)


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        ([], []),
        (1, [1]),
        (np.int64(-1), [2]),
        (slice(1, None), [1, 2]),
        ([2, 0], [2, 0]),
        (DETECTIONS.scores > 0.3, [0, 1]),
        ([label == "cat" for label in DETECTIONS.labels], [0, 2]),
    ],
)
def test_indexing_applies_to_every_field(index, rows):
    part = DETECTIONS[index]
    assert part.to_json() == [DETECTIONS.to_json()[row] for row in rows]
    assert part.class_ids.tolist() == DETECTIONS.class_ids[rows].tolist() and part.xyxy.shape == (len(rows), 4)


def test_iteration_yields_rows_and_out_of_range_index_raises():
    assert [one.labels for one in DETECTIONS] == [["cat"], ["dog"], ["cat"]] and list(Detections.empty()) == []
    with pytest.raises(IndexError):
        DETECTIONS[3]


def test_scalar_boolean_index_is_rejected():
    for mask in (DETECTIONS.labels == "cat", DETECTIONS.labels != "cat"):
        with pytest.raises(LowsightError, match="for label in detections"):
            DETECTIONS[mask]


def test_missing_track_id_is_null_in_json_and_pandas():
    assert [entry["track"] for entry in DETECTIONS.to_json()] == [4, None, 7]
    table = DETECTIONS.to_pandas()
    assert table.iloc[0].tolist() == [*BOX, 0.75, 0, "cat", 4]
    assert table["track"].isna().tolist() == [False, True, False]
    assert list(Detections.empty().to_pandas()) == ["x1", "y1", "x2", "y2", "score", "class_id", "label"]


def test_to_supervision_works_with_box_annotator():
    import supervision

    converted = DETECTIONS.to_supervision()
    assert converted["class_name"].tolist() == DETECTIONS.labels and converted.tracker_id.tolist() == [4, -1, 7]
    assert converted.confidence.tolist() == [0.75, 0.5, 0.25] and not len(Detections.empty().to_supervision())
    assert supervision.BoxAnnotator().annotate(create_image(), converted)[120, 150].tolist() != [30] * 3


def test_draw_accepts_array_or_path_and_does_not_mutate(tmp_path):
    rgb = create_image()
    Image.fromarray(rgb).save(tmp_path / "a.png")
    drawn = DETECTIONS.draw(rgb)
    assert drawn[40, BOX[0]].tolist() == [0, 230, 118] and (rgb == create_image()).all()
    assert (DETECTIONS.draw(tmp_path / "a.png") == drawn).all()


def test_untracked_detection_is_captioned_with_its_score():
    untracked = Detections(XYXY[1:2], DETECTIONS.scores[1:2], DETECTIONS.class_ids[1:2], ["dog"])
    assert (DETECTIONS[1].draw(create_image()) == untracked.draw(create_image())).all()
