"""Weight rounding that preserves each output channel's mean response, across the calibration images.

Activations have non-zero means, so round-to-nearest shifts each output channel by an offset that depends on the
lighting. Accumulated over the layers, these offsets lower the scores, most of all in dark, low-contrast frames.
"""

import numpy as np

# Added to the covariance's diagonal, relative to its mean, because there are fewer images than channels.
DAMPING = 0.1


def round_weight(weight: np.ndarray, input_means: np.ndarray, limit: int) -> np.ndarray:
    """Round a convolution's `weight`, given in quantization steps, to integers within ±`limit`.

    Each rounding error is carried to the kernel's remaining taps. The remainder is spread over the input channels
    that are not yet rounded, as in GPTQ, by the covariance of `input_means`, whose shape is (images, channels).
    """
    taps = weight.reshape(*weight.shape[:2], -1)
    _, channel_count, tap_count = taps.shape
    is_grouped = channel_count != input_means.shape[1]
    feedback = np.eye(channel_count) if is_grouped else _compute_error_feedback(input_means)
    integers = np.zeros_like(taps)
    errors = np.zeros(taps.shape[:2])
    for channel in range(channel_count):
        error = errors[:, channel]
        for tap in range(tap_count):
            target = taps[:, channel, tap] + error / (tap_count - tap)
            integers[:, channel, tap] = np.rint(target).clip(-limit, limit)
            error = error + taps[:, channel, tap] - integers[:, channel, tap]
        errors[:, channel + 1 :] -= np.outer(error, feedback[channel, channel + 1 :])
    return integers.reshape(weight.shape)


def compute_output_shift(weight_error: np.ndarray, input_means: np.ndarray) -> np.ndarray:
    """Return the mean change of each output channel that `weight_error` causes. Subtract it from the bias."""
    means_by_group = input_means.mean(axis=0).reshape(-1, weight_error.shape[1])
    means_by_output = means_by_group.repeat(len(weight_error) // len(means_by_group), axis=0)
    return (weight_error.sum(axis=(2, 3)) * means_by_output).sum(axis=1)


def _compute_error_feedback(input_means: np.ndarray) -> np.ndarray:
    """Return the upper Cholesky factor of the inverse covariance, scaled to a unit diagonal."""
    covariance = np.cov(input_means.T, bias=True)
    covariance += np.eye(len(covariance)) * (DAMPING * covariance.diagonal().mean() + 1e-12)
    factor = np.linalg.cholesky(np.linalg.inv(covariance), upper=True)
    return factor / factor.diagonal()[:, None]
