"""A distinct colour for each class id."""

from functools import lru_cache
from itertools import product

import numpy as np

RGB = tuple[int, int, int]

# Light colours, which are visible on night footage and behind black text.
BASE_COLORS: tuple[RGB, ...] = (
    *((0, 230, 118), (255, 214, 0), (64, 196, 255), (255, 128, 171), (255, 145, 0)),
    *((179, 136, 255), (24, 255, 255), (198, 255, 0), (255, 110, 100), (215, 180, 130)),
)
PALETTE_SIZE = 256
# Black text has a WCAG contrast ratio of 4.5 on this relative luminance.
MIN_LUMINANCE = 0.175
# Linear sRGB to CIE XYZ, relative to the D65 white point.
_RGB_TO_XYZ = np.array([[0.4339, 0.3762, 0.1899], [0.2126, 0.7152, 0.0722], [0.0177, 0.1095, 0.8728]])
_XYZ_ROOTS_TO_LAB = np.array([[0, 116, 0], [500, -500, 0], [0, 200, -200]])


def get_class_color(class_id: int) -> RGB:
    """Return the colour of `class_id`, which is the same in every run. Colours repeat after `PALETTE_SIZE` ids."""
    index = class_id % PALETTE_SIZE
    return BASE_COLORS[index] if index < len(BASE_COLORS) else _build_palette()[index]


@lru_cache
def _build_palette() -> list[RGB]:
    """Extend `BASE_COLORS` by farthest-point sampling in CIELAB (Glasbey's method)."""
    grid = np.array(list(product(range(0, 256, 17), repeat=3)))
    candidates = grid[_convert_to_xyz(grid)[:, 1] >= MIN_LUMINANCE]
    colors = np.concatenate([BASE_COLORS, candidates])
    # Omits CIELAB's lightness offset, which cancels in distances, and its linear segment, which is for dark colours.
    lab = np.cbrt(_convert_to_xyz(colors)) @ _XYZ_ROOTS_TO_LAB.T
    distances = np.full(len(colors), np.inf)
    palette = []
    for class_id in range(PALETTE_SIZE):
        index = class_id if class_id < len(BASE_COLORS) else int(distances.argmax())
        palette.append(tuple(colors[index].tolist()))
        distances = np.minimum(distances, np.linalg.norm(lab - lab[index], axis=1))
    return palette


def _convert_to_xyz(rgb: np.ndarray) -> np.ndarray:
    encoded = rgb / 255
    linear = np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)
    return linear @ _RGB_TO_XYZ.T
