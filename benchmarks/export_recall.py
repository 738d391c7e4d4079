"""Measure an export's recall of FP32's confident detections, on footage outside its calibration set.

    python benchmarks/export_recall.py WEIGHTS PHOTO_DIRECTORY CLIP CLIP... [--imgsz 320] [--precision auto]

Each clip calibrates one export, which is then compared with FP32 on the other clips and on the photos.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import lowsight
from export.checks.agreement import check_agreement, detect_all
from export.frames import sample_frames
from serve.runtimes import Graph, open_runtime
from serve.runtimes.loading import LoadedModel

FRAMES_PER_SOURCE = 200


def format_recall(counts: dict[str, int]) -> str:
    if not counts["confident"]:
        return "none"
    return f"{counts['confident'] - counts['lost']} of {counts['confident']}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path)
    parser.add_argument("photo_directory", type=Path)
    parser.add_argument("clips", type=Path, nargs="+")
    parser.add_argument("--imgsz", type=int, default=320)
    parser.add_argument("--precision", default="auto", choices=["auto", "fp16", "int8"])
    args = parser.parse_args()

    images = {
        source: [frame.image for frame in sample_frames(source, args.imgsz, FRAMES_PER_SOURCE)]
        for source in (*args.clips, args.photo_directory)
    }
    expected = {}
    for clip in args.clips:
        with TemporaryDirectory() as output_directory:
            start_time = time.process_time()
            result = lowsight.export(
                args.weights, output_directory, precision=args.precision, imgsz=args.imgsz, data=clip
            )
            print(f"{clip.name}: {result.card.precision}, exported in {time.process_time() - start_time:.0f} CPU s")
            if result.card.precision == "fp32":
                continue
            if not expected:
                graph = Graph(result.folder / "model.onnx", result.card.head)
                fp32_model = LoadedModel(result.card, open_runtime(graph, "openvino"))
                expected = {source: detect_all(fp32_model, images[source]) for source in images}
            detector = lowsight.Detector(result, runtime="openvino")
            for source in (source for source in images if source != clip):
                detections = detect_all(detector.model, images[source])
                agreement = check_agreement(detections, expected[source], detector.thresholds, args.imgsz)
                counts_by_size = agreement.figures.get("size_classes", {})
                recalls = [f"{name} {format_recall(counts)}" for name, counts in counts_by_size.items()]
                print(f"  {source.name}: {', '.join(recalls) or 'no confident detections'}", flush=True)


if __name__ == "__main__":
    main()
