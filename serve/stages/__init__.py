"""Optional processing stages before and after the model."""

from pkgutil import resolve_name
from typing import Any

from serve.base.errors import LowsightError
from serve.stages.base import Stage

# For each keyword, the module in this package and the class that it enables, innermost first.
# A stage is imported only when it is used.
STAGES = {
    "tile": "regions.gate:Tile",
    "skip_still": "regions.gate:SkipStill",
    "track": "tracking:Tracking",
    "brighten": "brighten:Brighten",
}


def create_stages(**options: Any) -> list[Stage]:
    """Create the stages that `options` enable, in the order of `STAGES`, each with its value as `setting`."""
    if unknown := [name for name in options if name not in STAGES]:
        raise LowsightError(f"There is no option {unknown[0]!r}. Choose from: {', '.join(STAGES)}.")
    return [resolve_name(f"{__name__}.{path}")(options[name]) for name, path in STAGES.items() if options.get(name)]
