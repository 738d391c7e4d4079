"""The user-facing exception, and formatting of its messages."""

import re
from typing import Any

from pydantic import ValidationError

from serve.base.credentials import redact_credentials

# For a union type, pydantic appends each member's label to the error location: "epochs.constrained-int".
_TYPE_LABEL = re.compile(r"constrained-\w+|[\w-]+\[.*\]|bool|int|float|str")


class LowsightError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(redact_credentials(message))

    def __reduce__(self) -> tuple[Any, ...]:
        # Default unpickling calls `__init__` with the message. That hangs a process pool if a subclass takes other
        # arguments.
        return Exception.__new__, (type(self), *self.args), vars(self)


def is_url_like(text: str) -> bool:
    """Return True if `text` could be a stream URL, which may contain a password and must not be echoed.

    One slash is enough, because `Path` collapses "rtsp://" to "rtsp:/". A one-letter scheme is a Windows drive.
    """
    return re.match(r"\s*[a-zA-Z][a-zA-Z0-9+]+:[/\\]|[^/\\]*:[^/\\].*@", text) is not None


def format_install_hint(extra: str) -> str:
    """Return the instruction for installing the optional dependency group `extra`."""
    return f'In Lowsight\'s directory, run: pip install ".[{extra}]"'


def format_validation_error(error: ValidationError) -> str:
    """Format a pydantic error as one indented line for each invalid key."""
    reasons: dict[str, str] = {}
    for detail in error.errors():
        parts = [str(part) for part in detail["loc"]]
        is_unknown = detail["type"] == "extra_forbidden"
        is_union_member = bool(parts and not is_unknown and _TYPE_LABEL.fullmatch(parts[-1]))
        key = ".".join(parts[:-1] if is_union_member else parts)
        reason = "unknown key" if is_unknown else detail["msg"].removeprefix("Value error, ")
        reason = reason.partition(", unable to parse")[0]
        if key in reasons:
            separator = ", or " if is_union_member else "; "
            reason = reasons[key] + separator + reason.removeprefix("Input should be ")
        reasons[key] = reason
    return "\n".join(f"  {key}: {reason}" if key else f"  {reason}" for key, reason in reasons.items())
