"""A run's degradation, and its effective severity."""

from collections.abc import Callable
from dataclasses import dataclass

from serve.media.images import Pixels


@dataclass
class Degradation:
    """Applies `effect` at the requested `severity`, and records how far each image's headroom reduced it."""

    effect: Callable[[Pixels, float], Pixels]
    condition: str
    severity: float
    get_headroom: Callable[[Pixels], float]
    _effective_range: tuple[float, float] | None = None

    def __call__(self, rgb: Pixels) -> Pixels:
        effective = self.severity * self.get_headroom(rgb)
        values = (effective, *(self._effective_range or ()))
        self._effective_range = (min(values), max(values))
        return self.effect(rgb, self.severity)

    def describe_severity(self) -> str:
        """Return the requested severity and, if it was lower on any image so far, the effective one."""
        requested = f"{self.condition} at severity {self.severity:g}"
        minimum, maximum = (round(value, 2) for value in self._effective_range or (self.severity, self.severity))
        reason = "the source is already dark or low in contrast"
        if minimum == round(self.severity, 2):
            return f"Degraded with {requested}."
        if maximum == 0:
            return f"Not degraded with {requested}: {reason}. Try brighter footage."
        effective = f"{minimum:g}" if minimum == maximum else f"between {minimum:g} and {maximum:g}"
        return f"Degraded with {requested}, reduced to {effective} because {reason}."
