"""Train with stock ultralytics. This module imports no Lowsight code.

python benchmarks/stock_run.py DATA_YAML WEIGHTS OUT --settings defaults|adamw --epochs 10 --imgsz 320 --seed 0
"""

import argparse
import os
from pathlib import Path

PRESETS: dict[str, dict[str, object]] = {
    "defaults": {},
    "adamw": {"optimizer": "AdamW", "lr0": 4e-4, "mosaic": 0.0, "nbs": 16, "warmup_epochs": 1, "warmup_bias_lr": 0.0},
}


def train_stock(
    data_yaml: Path,
    weights: Path,
    output_directory: Path,
    preset: str,
    thread_count: int | None = None,
    **options: object,
) -> Path:
    """Call `YOLO.train` with `PRESETS[preset]` and `options`, offline. Return the path of best.pt."""
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0")
    import torch
    from ultralytics import YOLO
    from ultralytics.engine import trainer

    trainer.check_amp = lambda model: next(model.parameters()).is_cuda  # The real check would download a model.
    model = YOLO(weights)
    if thread_count:
        model.add_callback("on_train_epoch_start", lambda _: torch.set_num_threads(thread_count))
    project = str(output_directory.resolve())
    model.train(data=str(data_yaml), project=project, name="train", plots=False, **PRESETS[preset], **options)
    return output_directory / "train/weights/best.pt"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "weights", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--settings", choices=PRESETS, default="defaults")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--imgsz", type=int, default=320)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, help="torch thread count; by default ultralytics leaves one core idle")
    parser.add_argument("--cache", default=False, choices=["ram"])
    args = parser.parse_args()
    options = {"epochs": args.epochs, "imgsz": args.imgsz, "seed": args.seed, "cache": args.cache}
    train_stock(args.data, args.weights, args.out, args.settings, args.threads, **options)


if __name__ == "__main__":
    main()
