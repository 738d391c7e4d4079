"""Self-contained HTML pages."""

from pathlib import Path
from typing import Any

from serve.base.files import write_text
from serve.base.templates import load_template


def _format_points(score: float | None) -> str:
    return "–" if score is None else f"{100 * score:.1f}"


def write_page(path: Path, template: str, **values: Any) -> None:
    """Render the report `template` with `values`, and write it to `path`."""
    write_text(path, load_template(__package__, template, points=_format_points).render(**values))
