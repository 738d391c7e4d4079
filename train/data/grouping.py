"""Grouping items by a key. Groups and their members are in order of first appearance."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key")


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Return the `items` for each distinct `key(item)`."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def group_indices(keys: Iterable[Hashable]) -> list[list[int]]:
    """Return the indices of each distinct value in `keys`."""
    keys = list(keys)
    return list(group_by(range(len(keys)), keys.__getitem__).values())
