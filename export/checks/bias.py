"""Score bias: a reduced precision must not shift the scores, and so change how many boxes are displayed."""

import math

from export.checks.agreement import MIN_DETECTIONS, exceeds_count_limit
from export.checks.result import CheckResult

MAX_SCORE_SHIFT = 0.03
MAX_DISPLAYED_LOSS = 0.05


def check_score_bias(agreement: CheckResult, allow_noise: bool) -> CheckResult:
    """Fail a result of `check_agreement` if its median score shifted or too few boxes are displayed.

    That check follows only confident detections, so it misses a small shift that hides the boxes near the threshold.
    """
    if agreement.failed:
        return agreement
    figures = agreement.figures
    expected_count = figures["reported"]
    shift = figures["score_ratio"] - 1
    tolerance = 2 / math.sqrt(figures["confident"]) if allow_noise else 0
    faults = []
    is_noisy = allow_noise or expected_count < MIN_DETECTIONS
    if exceeds_count_limit(expected_count - figures["displayed"], MAX_DISPLAYED_LOSS * expected_count, is_noisy):
        faults.append(f"displays {figures['displayed']} of {expected_count} boxes")
    if figures["kept"] and abs(shift) > MAX_SCORE_SHIFT * (1 + tolerance):
        faults.append(f"shifts scores by {shift:+.1%}")
    if not faults:
        return agreement
    return CheckResult("failed", f"{', '.join(faults)}; it {agreement.summary}", figures | {"faults": faults})
