"""Split a dataset into folds for cross-validation. Related images, such as one clip's frames, stay in one fold.

    python benchmarks/folds.py DATA OUT [--folds 3]

Each fold's directory holds:

    test/     the fold's images
    frames/   the other folds' images without a validation split, as a user would pass them to Lowsight
    stock/    the same images for ultralytics, in the train/val split that Lowsight would make
"""

import argparse
import shutil
from pathlib import Path

from serve.base.files import create_directory_atomically, write_json
from train.data.dataset import ANY_CLASS, Sample
from train.data.hold_out import select_holdout
from train.data.inspection import inspect
from train.data.splits import split_for_training
from train.data.writing import write_yolo_labels, write_yolo_yaml
from train.scoring.coco import to_xywh


def write_folds(data: Path, output_directory: Path, fold_count: int) -> None:
    """Write `fold_count` numbered fold directories. Of duplicate images, only the first is used."""
    inspection = inspect([data])
    samples = inspection.dataset.samples
    class_names = inspection.dataset.names
    duplicate_indices = {index for indices in inspection.copies for index in indices[1:]}
    unique_indices = set(range(len(samples))) - duplicate_indices
    unassigned_indices = set(unique_indices)
    with create_directory_atomically(output_directory) as staging_directory:
        for fold_index in range(fold_count):
            remaining_fold_count = fold_count - fold_index
            if remaining_fold_count == 1:
                test_indices = set(unassigned_indices)
            else:
                groups = ([index for index in group if index in unassigned_indices] for group in inspection.groups)
                test_indices = select_holdout(samples, [group for group in groups if group], 1 / remaining_fold_count)
            unassigned_indices -= test_indices
            fold_directory = staging_directory / str(fold_index)
            for name, indices in (("test", test_indices), ("frames", unique_indices - test_indices)):
                write_coco_dataset([samples[index] for index in sorted(indices)], class_names, fold_directory / name)
            write_stock_dataset(fold_directory / "frames", fold_directory / "stock")


def write_stock_dataset(data: Path, output_directory: Path) -> None:
    """Copy a dataset in YOLO format, in Lowsight's train/val split. ultralytics writes into the dataset it reads."""
    dataset = split_for_training(inspect([data]))
    for sample in dataset.samples:
        image_path = output_directory / "images" / str(sample.split) / sample.path.name
        image_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(sample.path, image_path)
        label_path = output_directory / "labels" / str(sample.split) / f"{image_path.stem}.txt"
        has_class = sample.class_ids != ANY_CLASS
        write_yolo_labels(label_path, sample.xyxy[has_class], sample.class_ids[has_class], sample.size_wh)
    write_yolo_yaml(output_directory, dataset.names, ("train", "val"))


def write_coco_dataset(samples: list[Sample], class_names: list[str], output_directory: Path) -> None:
    """Copy `samples` in COCO format, which, unlike YOLO format, preserves ignore regions."""
    output_directory.mkdir(parents=True)
    images = []
    annotations = []
    for image_id, sample in enumerate(samples):
        shutil.copyfile(sample.path, output_directory / sample.path.name)
        width, height = sample.size_wh
        images.append({"id": image_id, "file_name": sample.path.name, "width": width, "height": height})
        for box, class_id, ignored in zip(sample.xyxy.tolist(), sample.class_ids.tolist(), sample.ignored, strict=True):
            category_id = len(class_names) if class_id == ANY_CLASS else class_id
            fields = {"image_id": image_id, "category_id": category_id, "bbox": to_xywh(box), "iscrowd": int(ignored)}
            annotations.append({"id": len(annotations), **fields})
    categories = [{"id": category_id, "name": name} for category_id, name in enumerate([*class_names, "DontCare"])]
    document = {"images": images, "annotations": annotations, "categories": categories}
    write_json(output_directory / "labels.json", document, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--folds", type=int, default=3)
    args = parser.parse_args()
    write_folds(args.data, args.out, args.folds)


if __name__ == "__main__":
    main()
