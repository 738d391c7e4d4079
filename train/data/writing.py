"""Writing labels in YOLO format."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import yaml

from serve.base.files import write_text


def write_yolo_labels(path: Path, xyxy: np.ndarray, class_ids: np.ndarray, size_wh: tuple[int, int]) -> None:
    """Write the boxes `xyxy`, in pixels of an image of `size_wh`, as a YOLO label file."""
    top_left = xyxy[:, :2] / size_wh
    bottom_right = xyxy[:, 2:] / size_wh
    xywh = np.hstack([(top_left + bottom_right) / 2, bottom_right - top_left]).astype(np.float32)
    rows = zip(class_ids.tolist(), xywh.tolist(), strict=True)
    write_text(path, "".join(f"{class_id} {x:.6f} {y:.6f} {w:.6f} {h:.6f}\n" for class_id, (x, y, w, h) in rows))


def write_yolo_yaml(root: Path, names: Sequence[str], splits: Sequence[str]) -> None:
    """Write `root`/data.yaml for a dataset whose images are in `images/SPLIT`."""
    config = {**{split: f"images/{split}" for split in splits}, "names": list(names)}
    write_text(root / "data.yaml", yaml.safe_dump(config, allow_unicode=True, sort_keys=False))
