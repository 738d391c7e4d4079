"""Parity check: an FP32 graph must return the same boxes as the PyTorch model."""

from collections.abc import Sequence

import numpy as np

from export.checks.result import CheckResult
from serve.base.counts import format_count
from serve.model.decoding import DEFAULT_CONF, Rows

# Relative, so that scaled scores are detected even if every score is low.
MAX_SCORE_ERROR = 0.01
MAX_BOX_ERROR_PIXELS = 0.5
MIN_BOXES_PER_FRAME = 50


def check_parity(actual: Sequence[Rows], expected: Sequence[Rows], threshold: float = DEFAULT_CONF) -> CheckResult:
    """Compare a runtime's boxes with PyTorch's: all that reach `threshold`, and at least the top 50 per frame.

    Boxes are matched one to one in both directions, so an extra box fails like a missing one.
    """
    errors = [
        error
        for candidate, reference in zip(actual, expected, strict=True)
        for first, second in ((reference, candidate), (candidate, reference))
        for error in _compute_match_errors(_select_comparable_rows(first, second, threshold), second)
    ]
    matched = np.array([error for error in errors if error is not None]).reshape(-1, 2)
    box_error, score_error = matched.max(axis=0, initial=0).tolist()
    unmatched_count = len(errors) - len(matched)
    figures = {
        "frames": len(actual),
        "comparisons": len(errors),
        "unmatched": unmatched_count,
        "max_box_error_pixels": box_error,
        "max_relative_score_error": score_error,
    }
    if not errors:
        summary = "the model detects nothing in the check frames. Pass --data with frames that show your objects"
        return CheckResult("failed", summary, figures)
    if unmatched_count:
        limits = f"{MAX_BOX_ERROR_PIXELS} px or {MAX_SCORE_ERROR:.0%} of the score"
        summary = f"boxes differ from PyTorch's by over {limits}: {unmatched_count} of {len(errors)}"
        return CheckResult("failed", summary, figures)
    agreement = f"within {box_error:.3f} px and {score_error:.3%} of the score"
    sample = f"{format_count(len(errors) // 2, 'box', 'boxes')} in {format_count(len(actual), 'frame')}"
    summary = f"matches PyTorch {agreement}, on {sample}"
    return CheckResult("passed", summary, figures)


def _select_comparable_rows(rows: Rows, other_rows: Rows, threshold: float) -> Rows:
    """Select the rows to check. Those near the top-300 cutoff are excluded, since rounding decides their rank."""
    min_score = min(rows[:, 4].min(initial=1), other_rows[:, 4].min(initial=1))
    is_near_cutoff = rows[:, 4] <= min_score * (1 + 2 * MAX_SCORE_ERROR)
    return rows[~is_near_cutoff][: max(MIN_BOXES_PER_FRAME, int((rows[:, 4] >= threshold).sum()))]


def _compute_match_errors(rows: Rows, candidates: Rows) -> list[tuple[float, float] | None]:
    """Return the (box error, score error) of each row's match among `candidates`, or None if it has no match."""
    errors: list[tuple[float, float] | None] = []
    is_unmatched = np.ones(len(candidates), bool)
    for row in rows:
        box_error = np.abs(candidates[:, :4] - row[:4]).max(axis=1)
        score_error = np.abs(candidates[:, 4] / row[4] - 1)
        cost = np.maximum(box_error / MAX_BOX_ERROR_PIXELS, score_error / MAX_SCORE_ERROR)
        indices = np.flatnonzero(is_unmatched & (candidates[:, 5] == row[5]) & (cost <= 1))
        if len(indices):
            best_index = indices[cost[indices].argmin()]
            is_unmatched[best_index] = False
            errors.append((float(box_error[best_index]), float(score_error[best_index])))
        else:
            errors.append(None)
    return errors
