"""Model selection: which interpolation of the initial and fine-tuned weights (WiSE-FT) ships, and with which head."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import TypeVar

from serve.model.decoding import DEFAULT_CONF, HEADS, Head
from train.config import TrainConfig
from train.fit.hyperparameters import ALPHA_GRID
from train.fit.validation import DEFAULT_HEAD, ScoredDetections, Validator, get_initial_head
from train.history import ValidationResult
from train.model.checkpoint import Checkpoint
from train.scoring.significance import BootstrapScores

Key = TypeVar("Key")


def select_candidate(candidates: Mapping[Key, BootstrapScores], prior: Key) -> Key:
    """Start from `prior`, and move to each of `candidates` in turn that beats the selection in a paired bootstrap test.

    With the candidates nearest to `prior` first, the result is only as far from it as the validation set supports.
    """
    selected = prior
    for key, scores in candidates.items():
        if scores.compute_gain_over(candidates[selected]).verdict == "better":
            selected = key
    return selected


def list_alphas(prior_alpha: float, min_alpha: float, is_validation_seen: bool) -> list[float]:
    """List the alphas to compare: the prior, those of `ALPHA_GRID` from `min_alpha` up, and 0.

    Initial weights that were trained on the validation images would win unfairly, and so discard a new class. With
    `is_validation_seen`, 0 is therefore a candidate only if `min_alpha` allows it.
    """
    alphas = {prior_alpha, *(alpha for alpha in ALPHA_GRID if alpha >= min_alpha)}
    return sorted(alphas if is_validation_seen else alphas | {0.0})


def select_model(
    validator: Validator,
    build_checkpoint: Callable[[float], Checkpoint],
    config: TrainConfig,
    alphas: list[float],
    initial_conf: float | None,
    epoch: int,
) -> ValidationResult:
    """Select an alpha and a head on the validation set, and compare the result with the initial weights.

    Args:
        build_checkpoint: returns the model for an alpha.
        config: the resolved settings. Its `tuned_share` is the prior alpha.
        alphas: the candidates, which include the prior. An explicit `tuned_share` is the only candidate.
        initial_conf: the threshold of the initial weights' NMS head. None if they are random, and so are not scored.
        epoch: the number of epochs trained so far.
    """

    @cache
    def score_model(alpha: float, head: Head) -> ScoredDetections:
        nms_conf = initial_conf if initial_conf and alpha == 0 else float(config.usual_conf)
        return validator.score_head(build_checkpoint(alpha), head, nms_conf if head == DEFAULT_HEAD else DEFAULT_CONF)

    head = get_initial_head(config)
    prior_alpha = float(config.tuned_share)
    nearest_first = sorted(alphas, key=lambda alpha: abs(alpha - prior_alpha))
    candidates = {alpha: score_model(alpha, head).resampled for alpha in nearest_first}
    alpha = select_candidate(candidates, prior_alpha)
    is_full_tuning_worse = {0, 1} <= set(alphas) and candidates[1].compute_gain_over(candidates[0]).verdict == "worse"
    # If full tuning does harm, a fraction of it ships only if it scores no lower than the initial weights.
    got_worse = alpha == 0 or (is_full_tuning_worse and candidates[alpha].compute_gain_over(candidates[0]).gain < 0)
    if got_worse:
        alpha = prior_alpha  # The report shows the fine-tuned model that the initial weights beat.
    elif config.head == "auto":
        head = select_candidate({name: score_model(alpha, name).resampled for name in HEADS}, head)

    tuned = score_model(alpha, head)
    initial = score_model(0, head) if initial_conf else None
    gain = tuned.resampled.compute_gain_over(initial.resampled) if initial else None
    return ValidationResult(
        epoch=epoch,
        head=head,
        heads={name: score_model(alpha, name).result for name in HEADS},
        untuned={name: score_model(0, name).result for name in HEADS} if initial else None,
        gain=gain,
        tuned_share=alpha,
        got_worse=got_worse,
        fixed_share_was_worse=len(alphas) == 1 and gain is not None and gain.verdict == "worse",
        more_was_worse=alpha < 1 and is_full_tuning_worse,
        **validator.break_down_results(tuned, initial),
    )
