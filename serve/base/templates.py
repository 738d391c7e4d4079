"""HTML templates. Jinja2 is imported on first use, so that plain detection neither needs nor loads it."""

import os
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING
from urllib.parse import quote

from serve.base.counts import format_class_counts, format_count
from serve.base.errors import LowsightError, format_install_hint

if TYPE_CHECKING:
    from jinja2 import Template


@cache
def load_template(package: str, name: str, **filters: Callable[..., str]) -> "Template":
    """Load the template `name` from the `templates` directory of `package`, with autoescaping and extra `filters`."""
    try:
        from jinja2 import Environment, PackageLoader, StrictUndefined
    except ModuleNotFoundError as error:
        raise LowsightError(f"Writing {name} needs jinja2. {format_install_hint('track')}") from error
    environment = Environment(
        loader=PackageLoader(package), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    # Jinja2's own `urlencode` fails on a file name that is not UTF-8.
    environment.filters["url_path"] = lambda path: quote(os.fsencode(path))
    environment.filters.update(filters, format_count=format_count, format_class_counts=format_class_counts)
    return environment.get_template(name)
