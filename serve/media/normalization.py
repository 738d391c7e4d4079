"""The mapping from high-bit-depth and thermal samples to 8 bits, shared by images, video frames and arrays."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

# The window spans the samples between these quantiles.
WINDOW_QUANTILES = (0.0001, 0.9999)
# It extends past the core of the histogram by at most this multiple of the core's width, so that a fire or the sun
# saturates instead of flattening the scene.
CORE_QUANTILES = (0.05, 0.95)
MAX_TAIL_RATIO = 3
# A gap in the histogram spans over this fraction of the window, between two neighbouring quantiles of the core.
MIN_GAP_RATIO = 1 / 4
GAP_QUANTILES = np.linspace(*CORE_QUANTILES, 181)
# A cluster beside a gap gets extra levels once a level of the linear window spans over `MAX_NOISE_PER_LEVEL` standard
# deviations of the noise. They approach `LEVELS_PER_NOISE` levels per standard deviation, up to `MAX_EXTRA_LEVELS`.
MAX_NOISE_PER_LEVEL = 4
LEVELS_PER_NOISE = 4
MAX_EXTRA_LEVELS = 192
ADEQUATE_LEVELS = 40
MAX_SAMPLED_PIXELS = 2**19
# An image is uniform if the mean of every 2x2 and 4x4 block is within this many standard errors of the image's mean.
MAX_UNIFORM_DEVIATION = 7
MIN_UNIFORM_SIDE = 16
# Raw thermal counts are a narrow band on an offset, whereas night video reaches down to black and fog has a wider
# band or a colour. Both limits are fractions of the full range.
MAX_THERMAL_SPAN = 1 / 8
MIN_THERMAL_OFFSET = 1 / 16


def normalize_levels(levels: np.ndarray, nodata: float | None = None, bit_depth: int = 16) -> NDArray[np.uint8]:
    """Stretch the range that an image's samples use over 0 to 255. It is linear unless that would flatten the scene.

    Args:
        levels: samples of any integer or float type, shaped (height, width) or (height, width, channels).
        nodata: the declared value of missing samples. They become 0, as do NaN, infinite and masked samples.
        bit_depth: the number of significant bits, if `levels` is uint16.
    """
    # float32 is faster, and exact for 16-bit samples.
    values = np.ma.filled(levels.astype(np.promote_types(levels.dtype, np.float32)), np.nan)
    with np.errstate(over="ignore", invalid="ignore"):
        values[np.isinf(values)] = np.nan
        if nodata is not None:
            values[values == values.dtype.type(nodata)] = np.nan
        if levels.dtype.kind == "u" and levels.itemsize == 2:
            integers = np.where(np.isnan(values), 0, np.asarray(levels))
            if _is_upscaled_from_8_bits(integers, bit_depth):
                return (integers >> (bit_depth - 8)).astype(np.uint8)
        step = math.ceil(math.sqrt(values.shape[0] * values.shape[1] / MAX_SAMPLED_PIXELS))
        samples = _replace_defects(values[::step, ::step])
        ordered = _sort_without_fill(samples)
        low, high = _compute_window(ordered)
        # Subsampling can omit a small target, so a uniform frame is confirmed at full resolution.
        if _is_uniform(samples) and (step == 1 or _is_uniform(_replace_defects(values))):
            scaled = (values - samples.mean(dtype=np.float64)) / samples.std(dtype=np.float64) + 128.5
        elif curve := _compute_gap_curve(samples, ordered, low, high):
            scaled = np.interp(values, *curve) + 0.5
        else:
            scaled = (values - low) * (255 / ((high - low) or 1)) + 0.5
    return np.fmin(np.fmax(scaled, 0), 255).astype(np.uint8)  # Unlike `clip`, `fmax` replaces NaN.


def is_raw_thermal(levels: np.ndarray, bit_depth: int, black_level: int = 0) -> bool:
    """Return True if grey `levels` from a format that usually holds display-ready images are sensor counts."""
    low, high = (np.quantile(levels, WINDOW_QUANTILES) - black_level) / 2**bit_depth
    if low < MIN_THERMAL_OFFSET or not 0 < high - low <= MAX_THERMAL_SPAN:
        return False
    return bit_depth == 8 or not _is_upscaled_from_8_bits(levels, bit_depth)


def _is_upscaled_from_8_bits(levels: np.ndarray, bit_depth: int) -> bool:
    """Return True if the bits below the top 8 are all zero, or all repeat the top bits."""
    extra_bits = bit_depth - 8
    low_bits = levels & (2**extra_bits - 1)
    return not low_bits.any() or np.array_equal(low_bits, levels >> 8)


def _replace_defects(samples: np.ndarray) -> np.ndarray:
    """Replace the defective pixels of `samples`. Missing samples are NaN."""
    # A median of three along the diagonal removes defective pixels, and defective rows and columns too.
    previous = np.roll(samples, (1, 1), (0, 1))
    following = np.roll(samples, (-1, -1), (0, 1))
    medians = np.fmax(np.fmin(previous, following), np.fmin(np.fmax(previous, following), samples))
    low, high = _compute_window(_sort_without_fill(medians))
    # The median also erodes fine detail, so it replaces only the samples that are far from it.
    is_defective = np.abs(samples - medians) > ((high - low) or math.inf)
    return np.where(is_defective, medians, samples)


def _is_uniform(samples: np.ndarray) -> bool:
    """Return True if nothing in `samples` stands out from the noise, as behind a closed shutter."""
    if min(samples.shape[:2]) < MIN_UNIFORM_SIDE:
        return False
    # A missing sample makes every statistic NaN, and the result False.
    noise = float(np.diff(samples, axis=1).std()) / math.sqrt(2)
    block_sums = samples - float(samples.mean(dtype=np.float64))
    for shift in (1, 2):  # Each pass doubles the side of the overlapping blocks.
        block_sums = block_sums[shift:] + block_sums[:-shift]
        block_sums = block_sums[:, shift:] + block_sums[:, :-shift]
        if not float(np.abs(block_sums).max()) < MAX_UNIFORM_DEVIATION * 2 * shift * noise < math.inf:
            return False
    return True


def _compute_gap_curve(
    samples: np.ndarray, ordered: np.ndarray, low: float, high: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the knots (value, level) of a piecewise linear curve, or None if the linear window is adequate.

    The curve is the linear window plus a ramp over each cluster of the histogram that the window would flatten, such
    as the scene beside a large fire. The ramps grow continuously from zero, so that video does not flicker.
    """
    quantiles = _get_quantiles(ordered, GAP_QUANTILES).astype(np.float64)
    intervals = np.diff(quantiles)
    gaps = np.flatnonzero(intervals > MIN_GAP_RATIO * (high - low))
    if not gaps.size:
        return None
    starts = np.append(low, quantiles[gaps + 1])
    stops = np.append(quantiles[gaps], high)
    margins = (stops - starts) / 2  # Small objects are often just outside their cluster.
    starts = np.maximum(starts - margins, low)
    stops = np.minimum(stops + margins, high)
    linear_levels = (stops - starts) / (high - low) * 255
    excess = (stops - starts) / _estimate_noise(samples) - MAX_NOISE_PER_LEVEL * linear_levels
    # Neither a cluster that has many levels already, nor one whose levels resolve its noise, gets more.
    max_levels = np.interp(linear_levels, [ADEQUATE_LEVELS / 2, ADEQUATE_LEVELS], [MAX_EXTRA_LEVELS, 0])
    extra_levels = np.clip(LEVELS_PER_NOISE * excess, 0, max_levels)
    if not extra_levels.sum() > 0:
        return None
    extra_levels *= min(MAX_EXTRA_LEVELS / extra_levels.sum(), 1)
    extra_levels *= np.interp(intervals.max() / (high - low), [MIN_GAP_RATIO, 1.5 * MIN_GAP_RATIO], [0, 1])
    knots = np.union1d(starts, stops)
    levels = np.interp(knots, [low, high], [0, 255 - extra_levels.sum()])
    for start, stop, level_count in zip(starts, stops, extra_levels, strict=True):
        levels += np.interp(knots, [start, stop], [0, level_count])
    return knots, levels


def _estimate_noise(samples: np.ndarray) -> float:
    """Estimate the noise's standard deviation from the smaller half of the second differences, which omits edges."""
    differences = np.abs(np.diff(samples, n=2, axis=1))
    differences = np.sort(differences[differences > 0])
    return float(differences[: differences.size // 2 + 1].mean()) if differences.size else math.inf


def _sort_without_fill(samples: np.ndarray) -> np.ndarray:
    """Sort the valid samples. Omit the minimum and maximum, however frequent, if they are far from every other value.

    Such a value is undeclared no-data, or saturation.
    """
    ordered = np.sort(samples[~np.isnan(samples)])
    if not ordered.size:
        return np.zeros(1)
    minimum = float(ordered[0])
    maximum = float(ordered[-1])
    start = int(np.searchsorted(ordered, ordered[0], "right"))
    stop = int(np.searchsorted(ordered, ordered[-1], "left"))
    if start >= stop:
        return ordered[[0, -1]]
    low, high = _compute_window(ordered[start:stop])
    # Of only three distinct values, two must remain.
    max_gap = (high - low) or min(low - minimum, maximum - high)
    start = start if low - minimum > max_gap else 0
    stop = stop if maximum - high > max_gap else ordered.size
    return ordered[start:stop]


def _get_quantiles(ordered: np.ndarray, quantiles: ArrayLike) -> np.ndarray:
    return ordered[np.rint(np.multiply(quantiles, ordered.size - 1)).astype(int)]


def _compute_window(ordered: np.ndarray) -> tuple[float, float]:
    """Return the values that map to 0 and 255, given the sorted samples."""
    low, high, core_low, core_high = _get_quantiles(ordered, [*WINDOW_QUANTILES, *CORE_QUANTILES]).tolist()
    max_tail = MAX_TAIL_RATIO * (core_high - core_low) or math.inf
    return max(low, core_low - max_tail), min(high, core_high + max_tail)
