"""A cheap appearance descriptor, for association and re-identification."""

import numpy as np

from serve.media.images import Pixels

BAND_COUNT = 4
DESCRIPTOR_LENGTH = 3 * BAND_COUNT
SAMPLE_ROWS = 24
SAMPLE_COLUMNS = 8
# The edges of a box are mostly background.
_ROW_POSITIONS = np.linspace(0.1, 0.9, SAMPLE_ROWS)
_COLUMN_POSITIONS = np.linspace(0.3, 0.7, SAMPLE_COLUMNS)
# Luma and two colour differences. Colour has more weight, as it changes less with pose and shadow.
_CHANNELS = np.array([[1 / 3, 1 / 3, 1 / 3], [1.5, -1.5, 0], [0.75, 0.75, -1.5]], np.float32).T


def compute_appearances(rgb: Pixels, xyxy: np.ndarray) -> np.ndarray:
    """Return, for each box, the mean colour of `BAND_COUNT` horizontal bands, relative to the image's mean."""
    height, width = rgb.shape[:2]
    rows = (xyxy[:, [1]] + (xyxy[:, [3]] - xyxy[:, [1]]) * _ROW_POSITIONS).astype(int).clip(0, height - 1)
    columns = (xyxy[:, [0]] + (xyxy[:, [2]] - xyxy[:, [0]]) * _COLUMN_POSITIONS).astype(int).clip(0, width - 1)
    # The logarithm keeps a bright background from dominating dark clothes.
    samples = np.log(rgb[rows[:, :, None], columns[:, None, :]] / max(rgb[::8, ::8].mean(), 8) + 0.1)
    bands = samples.reshape(len(xyxy), BAND_COUNT, SAMPLE_ROWS // BAND_COUNT * SAMPLE_COLUMNS, 3).mean(axis=2)
    return (bands @ _CHANNELS).reshape(len(xyxy), DESCRIPTOR_LENGTH)


def compute_appearance_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the pairwise distances between descriptors: about 0.1 for one person, 0.4 for two."""
    return np.abs(first[:, None] - second[None]).mean(axis=2)
