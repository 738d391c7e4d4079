"""Parsing of a source argument into a file path, a local camera index or a stream URL."""

import os
import re
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from urllib.parse import quote

from serve.base.credentials import redact_url
from serve.base.errors import LowsightError

SCHEMES = ("rtsp", "rtsps", "http", "https", "rtmp", "rtmps")
ESCAPING_HINT = "In a password, write # as %23, / as %2F, ? as %3F and @ as %40, or give it as ${NAME}."
_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
# A host and an optional port, up to the path or query.
_HOST = r"(?:[\w.${}-]+|\[[^]]+\])(?::(?:\d+|\$\{\w+\}))?(?=[/?]|$)"


@dataclass(frozen=True)
class Address:
    """A stream URL or a local camera index. `str` and `repr` omit the credentials."""

    url: str = field(repr=False)
    """Includes the credentials. Use it only to connect."""
    display_name: str

    def __str__(self) -> str:
        return self.display_name

    @property
    def is_local_camera(self) -> bool:
        return self.url.isdigit()

    @property
    def is_http(self) -> bool:
        return self.url.startswith("http")


Location = Path | Address


def parse_location(source: str | int | PathLike, expand_variables: bool = True) -> Location:
    """Parse `source` into an existing path or an `Address`. `expand_variables` substitutes `${NAME}` in a URL."""
    text = "" if isinstance(source, PathLike) else str(source).strip()
    variable = _VARIABLE.match(text) if expand_variables and "://" not in text else None
    if variable:
        text = _get_variable(variable[1]).strip() + text[variable.end() :]
    if "://" in text:
        display_name = redact_url(re.sub(r"^\w+", lambda scheme: scheme[0].lower(), text))
        if variable:  # Any path segment of the variable's value may be a secret.
            display_name = "/".join([*display_name.split("/")[:3], variable[0]])
        return _parse_stream_url(text, display_name, expand_variables)
    if text.isascii() and text.isdigit() and not Path(text).exists():
        return Address(text, f"camera {text}")
    path = Path(source if isinstance(source, PathLike) else str(source)).expanduser()
    if not path.exists():
        raise LowsightError(f"There is no file or directory at {path}.")
    return path


def _parse_stream_url(text: str, display_name: str, expand_variables: bool) -> Address:
    scheme, _, rest = text.partition("://")
    scheme = scheme.lower()
    if scheme not in SCHEMES:
        raise LowsightError(f"A stream URL must use one of these protocols: {', '.join(SCHEMES)}.")
    userinfo, rest = _split_userinfo(rest, display_name)
    # Literal text may already be percent-encoded. A variable's value is always encoded.
    userinfo = quote(userinfo, safe="%:${}", errors="surrogateescape")
    if expand_variables:
        userinfo = _VARIABLE.sub(lambda match: quote(_get_variable(match[1]), safe=":"), userinfo)
        host_and_path, separator, query = rest.partition("?")
        host_and_path = _VARIABLE.sub(lambda match: _get_variable(match[1]), host_and_path)
        rest = host_and_path + separator + _VARIABLE.sub(lambda match: quote(_get_variable(match[1]), safe=""), query)
    return Address(f"{scheme}://{userinfo}@{rest}" if userinfo else f"{scheme}://{rest}", display_name)


def _split_userinfo(rest: str, display_name: str) -> tuple[str, str]:
    """Split the text after the scheme into `user:password` and the remainder. The password may contain # / ? and @."""
    standard_match = re.match(rf"(?:([^/?#]*)@)?(?={_HOST})", rest)
    # A fragment is never sent to a server, so a "#" before an "@" is part of the password.
    if standard_match and not re.search("#.*@", rest):
        return standard_match[1] or "", rest[standard_match.end() :]
    separator_indices = [match.start() for match in re.finditer(rf"@(?={_HOST}[^#]*$)", rest)]
    if len(separator_indices) > 1:
        raise LowsightError(f"It is unclear where the password of {display_name} ends. {ESCAPING_HINT}")
    if not separator_indices and "@" not in rest and re.match(r"[^/]*:(?!\d+(?:[/?#]|$))", rest):
        raise LowsightError("The stream URL has a non-numeric port, or no @ after its password.")
    return (rest[: separator_indices[0]], rest[separator_indices[0] + 1 :]) if separator_indices else ("", rest)


def _get_variable(name: str) -> str:
    if not os.environ.get(name):
        raise LowsightError(f"A stream URL uses ${{{name}}}, but the environment variable {name} is empty or not set.")
    return os.environ[name]
