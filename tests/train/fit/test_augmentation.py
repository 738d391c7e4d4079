import numpy as np
import pytest
from media import BOX, create_image

from train.config import Augment
from train.fit.augmentation import Tile, compose_mosaic


@pytest.mark.parametrize("tiles", [1, 4])
def test_boxes_stay_on_their_objects(tiles):
    tile = Tile(create_image(), np.array([[*BOX, 3, 0]], float))
    boxes_seen = 0
    for seed in range(40):
        rgb, boxes = compose_mosaic([tile] * tiles, (320, 256), Augment(hsv=(0, 0, 0)), np.random.default_rng(seed))
        for left, top, right, bottom, class_id, ignored in boxes.round().astype(int).tolist():
            assert rgb[top:bottom, left:right].mean() > 235 and (class_id, ignored) == (3, 0)
        if tiles == 1 and len(boxes):
            rows, columns = np.nonzero(rgb[..., 0] > 142)
            assert boxes[0, :4] == pytest.approx(
                [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=0.75
            )
        boxes_seen += len(boxes)
    assert boxes_seen > 30
