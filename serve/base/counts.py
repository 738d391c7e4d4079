"""Formatting counts for messages and pages. Both functions are also filters in every Jinja template."""

from collections.abc import Iterable, Mapping


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Return `count` and the matching form of a noun: "1 problem", "1,200 problems".

    Pass `plural` unless it is `singular` plus "s". Both may include a verb: "box is", "boxes are".
    Class names are user input with no known plural, so use `format_class_counts` for them.
    """
    noun = singular if count == 1 else plural or f"{singular}s"
    return f"{count:,} {noun}"


def format_class_counts(counts: Mapping[str, int] | Iterable[tuple[str, int]]) -> str:
    """Return "person: 22, bus: 1" for class names and their counts, in the given order."""
    return ", ".join(f"{name}: {count:,}" for name, count in dict(counts).items())
