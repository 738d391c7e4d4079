"""Recovering the temporal order of a camera's frames, from file names or else from foreground similarity."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

# The minimum for a reliable median background.
MIN_FRAMES = 10
# The cosine similarity of foregrounds is about 0 for unrelated frames, and 0.3 to 0.8 for consecutive ones.
MIN_NEIGHBOUR_SIMILARITY = 0.3
MIN_ORDERED_SIMILARITY = 0.15
CANDIDATES_PER_FRAME = 6
ROWS_PER_BATCH = 256

_ROBOFLOW_SUFFIX = re.compile(r"(_(jpe?g|png|bmp))?\.rf\.[0-9a-z]+$", re.IGNORECASE)
_HASH_PREFIX = re.compile(r"^([0-9a-f]{6,}(?:-[0-9a-f]{4}){0,3}(?:-[0-9a-f]{12})?)[-_]+(?=[^.])", re.IGNORECASE)


def get_natural_sort_key(name: str) -> list[str | int]:
    """Return a sort key that puts frame9 before frame10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]


def strip_hash_prefixes(paths: Sequence[Path]) -> list[Path]:
    """Remove the random prefix that tools such as Label Studio put before each file's name."""
    prefixes = [_HASH_PREFIX.match(path.name) for path in paths]
    # A date or a frame number also matches, but real hashes mostly contain letters, and are unique.
    hashes = {match[1] for match in prefixes if match and not match[1].isdigit()}
    if len(hashes) <= sum(map(bool, prefixes)) / 2:
        return list(paths)
    return [path.with_name(path.name[m.end() :]) if m else path for path, m in zip(paths, prefixes, strict=True)]


def strip_roboflow_suffix(stem: str) -> str:
    """Return the stem that an image had before Roboflow exported it."""
    return _ROBOFLOW_SUFFIX.sub("", stem)


def infer_frame_order(thumbnails: Sequence[np.ndarray]) -> list[int]:
    """Return the indices of a fixed camera's `thumbnails` in temporal order. A plausible input order is kept."""
    if len(thumbnails) < MIN_FRAMES:
        return list(range(len(thumbnails)))
    vectors = _extract_foregrounds(np.stack(thumbnails))
    if (vectors[1:] * vectors[:-1]).sum(axis=1).mean() >= MIN_ORDERED_SIMILARITY:
        return list(range(len(vectors)))

    # Greedy path cover: link the most similar frames first, without branches or cycles.
    neighbours: list[list[int]] = [[] for _ in vectors]
    chains = DisjointSet(range(len(vectors)))
    for _, first, second in sorted(_find_nearest_neighbours(vectors), reverse=True):
        if len(neighbours[first]) < 2 and len(neighbours[second]) < 2 and chains.merge(first, second):
            neighbours[first].append(second)
            neighbours[second].append(first)
    order: dict[int, None] = {}
    for end in (frame for frame, linked in enumerate(neighbours) if len(linked) < 2):
        frame: int | None = end
        while frame is not None and frame not in order:
            order[frame] = None
            frame = next((other for other in neighbours[frame] if other not in order), None)
    return list(order)


def _extract_foregrounds(thumbnails: np.ndarray) -> np.ndarray:
    """Return each frame's difference from the median background, as a unit vector."""
    residual = thumbnails - np.median(thumbnails, axis=0).astype(np.float32)
    residual -= np.median(residual, axis=1, keepdims=True)  # Exposure shifts the whole frame.
    residual = np.sign(residual) * np.sqrt(np.abs(residual))  # Prevents a headlight from dominating.
    residual -= residual.mean(axis=0)
    return residual / np.maximum(np.linalg.norm(residual, axis=1, keepdims=True), 1e-6)


def _find_nearest_neighbours(vectors: np.ndarray) -> Iterator[tuple[float, int, int]]:
    """Yield (similarity, frame index, neighbour index) for the most similar frames of each frame."""
    for start in range(0, len(vectors), ROWS_PER_BATCH):
        for frame, similarity in enumerate(vectors[start : start + ROWS_PER_BATCH] @ vectors.T, start):
            for other in np.argpartition(-similarity, CANDIDATES_PER_FRAME)[: CANDIDATES_PER_FRAME + 1].tolist():
                if other != frame and similarity[other] >= MIN_NEIGHBOUR_SIMILARITY:
                    yield float(similarity[other]), frame, other
