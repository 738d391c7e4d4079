"""Accuracy check: compare a new FP16 or INT8 graph with FP32 on the test frames and their augmented copies."""

from dataclasses import replace
from itertools import chain

import numpy as np

from export.checks import agreement
from export.checks.agreement import MIN_DETECTIONS, SIZE_CLASSES, check_agreement, get_confident_mask
from export.checks.bias import check_score_bias
from export.checks.result import STATUSES_WORST_FIRST, CheckResult
from export.precision.calibration import ORIGINAL, PHOTO, RESCALED, CalibrationData, GroundTruth
from export.reference import MAX_REFERENCE_FRAMES, PARITY_FRAMES
from serve.base.counts import format_count
from serve.detections import Detections
from serve.inference.detector import Detector
from serve.media.images import Pixels
from serve.model.card import Precision
from serve.runtimes.loading import LoadedModel

MAX_MAP50_LOSS = 0.01
# Besides PARITY_FRAMES originals, the reference frames include this many rescaled views and copies per degradation.
REFERENCE_VIEWS = 3
REFERENCE_COPIES = 1

DetectionsByCondition = dict[str, list[Detections]]
"""The detections in each frame of each test set."""


class AccuracyCheck:
    """Compares other models' detections with FP32's, which are computed once for all test sets."""

    def __init__(self, fp32: LoadedModel, data: CalibrationData) -> None:
        self._test_sets = data.create_test_sets(fp32)
        self._ground_truth = data.ground_truth
        self._input_size = fp32.card.input.size
        self._thresholds = Detector(fp32).thresholds
        self._expected = self.detect_test_sets(fp32)

    def describe_sample_shortfall(self, precision: Precision) -> str | None:
        """Describe the groups with too few confident FP32 detections to validate `precision`, or return None."""
        boxes = {
            name: np.concatenate([result.xyxy[get_confident_mask(result, self._thresholds)] for result in expected])
            for name, expected in self._expected.items()
        }
        sizes = agreement.classify_sizes(np.concatenate(list(boxes.values())), self._input_size)
        counts = {"in the original frames": len(boxes[ORIGINAL])}
        # FP16 has no calibrated range that could saturate at a size that was not tested.
        if precision != "fp16":
            counts |= {f"of {name} objects": int(np.count_nonzero(sizes == name)) for name in SIZE_CLASSES}
        if shortfalls := [f"{count} {group}" for group, count in counts.items() if count < MIN_DETECTIONS]:
            return f"too few confident detections ({', '.join(shortfalls)}; validation needs {MIN_DETECTIONS} each)"
        return None

    def detect_test_sets(self, model: LoadedModel) -> DetectionsByCondition:
        """Run `model` on every test set."""
        images = {name: [frame.image for frame in frames] for name, frames in self._test_sets.items()}
        return {name: agreement.detect_all(model, images[name]) for name in images}

    def compare_detections(self, actual: DetectionsByCondition, precision: Precision = "int8") -> CheckResult:
        """Compare a model's detections with FP32's, per condition and overall, and return the worst result.

        The limits are strict on the original frames and on all frames together. The augmented sets are small, so
        their limits allow for sampling error. A pass becomes unclear if there are too few detections.
        """

        def compare(results: list[Detections], expected: list[Detections], allow_noise: bool) -> CheckResult:
            result = check_agreement(results, expected, self._thresholds, self._input_size, allow_noise)
            return check_score_bias(result, allow_noise)

        results = {name: compare(actual[name], self._expected[name], allow_noise=name != ORIGINAL) for name in actual}
        overall = compare(list(chain(*actual.values())), list(chain(*self._expected.values())), allow_noise=False)
        empty_sets = [name for name, result in results.items() if name != ORIGINAL and not result.figures["confident"]]
        results = {name: result for name, result in results.items() if name not in empty_sets}
        # On a tie, min() returns the single condition, which is more specific than the overall result.
        candidates = [(name, result) for name, result in results.items() if not result.passed]
        candidates.append((", ".join(actual), overall))
        condition, result = min(candidates, key=lambda item: STATUSES_WORST_FIRST.index(item[1].status))
        summary = f"on the {condition} frames, {result.summary}"
        if empty_sets and result is overall:
            summary += f"; FP32 makes no confident detection in the {' and '.join(empty_sets)} frames"
        conditions = {name: result.to_json() for name, result in results.items()}
        result = CheckResult(result.status, summary, result.figures | {"conditions": conditions})
        if result.passed and (shortfall := self.describe_sample_shortfall(precision)):
            result = replace(result, status="unclear", summary=f"{summary}; FP32 makes {shortfall}")
        return self._check_map50(result, actual[ORIGINAL], self._ground_truth) if self._ground_truth else result

    def select_reference_frames(self) -> list[Pixels]:
        """Select the frames with the most confident detections, and views of the largest objects, for `verify`."""
        selected = []
        for name, frames in self._test_sets.items():
            if name == RESCALED:
                selected += frames[-REFERENCE_VIEWS:]
            elif name != PHOTO:
                counts = [get_confident_mask(result, self._thresholds).sum() for result in self._expected[name]]
                order = np.argsort(np.negative(counts), kind="stable")
                selected += [frames[i] for i in order[: PARITY_FRAMES if name == ORIGINAL else REFERENCE_COPIES]]
        return [frame.pixels for frame in selected[:MAX_REFERENCE_FRAMES]]

    def _check_map50(self, result: CheckResult, actual: list[Detections], ground_truth: GroundTruth) -> CheckResult:
        fp32_map50 = ground_truth.compute_map50(self._restore_coordinates(self._expected[ORIGINAL]))
        map50 = ground_truth.compute_map50(self._restore_coordinates(actual))
        summary = f"{result.summary}; mAP50 is {map50:.1%} against FP32's {fp32_map50:.1%}"
        if trained_count := ground_truth.trained_frame_count:
            total = format_count(len(actual), "test frame")
            summary += f" (the model was trained on {trained_count} of {total}, so this only compares the precisions)"
        figures = {
            "map50": map50,
            "fp32_map50": fp32_map50,
            "map50_frames": len(actual),
            "map50_frames_trained_on": trained_count,
        }
        status = result.status if fp32_map50 - map50 <= MAX_MAP50_LOSS else "failed"
        return CheckResult(status, summary, result.figures | figures)

    def _restore_coordinates(self, results: list[Detections]) -> list[Detections]:
        """Map boxes from the downscaled test frames to the original images, which the labels refer to."""
        return [
            replace(result, xyxy=frame.letterbox.restore_boxes(result.xyxy + np.tile(frame.letterbox.offset_xy, 2)))
            for result, frame in zip(results, self._test_sets[ORIGINAL], strict=True)
        ]
