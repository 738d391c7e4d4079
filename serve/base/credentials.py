"""Redaction of the credentials in stream URLs from messages, logs and file names."""

import re

_URL = re.compile(
    r"""
    # One slash after the scheme is enough, because `Path` collapses "rtsp://" to "rtsp:/".
    \b(?P<scheme>[a-z][a-z0-9+]{1,15}):[/\\]+
    (?P<rest>
        (?:[^\s:/@]+:(?!\d+[\s/:.,])[^\n@]{0,200}@)?  # A password may contain spaces.
        [^\s\x1b]*[^\s\x1b.,:'")]
    )
    """,
    re.IGNORECASE | re.VERBOSE,
)
# `user:password@` in a URL with a mistyped or missing scheme. Excludes ports and line numbers, as in "a.txt:12:".
_USERINFO = re.compile(r"(?<![^\s'\"(/])[a-z][\w.-]+:(?!//)(?:(?!\d+[:,./])\S[^\n]{0,200}@(?=\S)|\S+@)", re.IGNORECASE)
_PASSWORD_PARAMETER = re.compile(r"(?<=[?&;_])(\w{0,9}(?:pwd|pass|password|passwd|token)=)\S+", re.IGNORECASE)
# A path segment that is a generated key, as in UniFi Protect's and Shinobi's addresses.
_KEY_SEGMENT = re.compile(r"/[A-Za-z0-9]{16,}(?=/|$)")
# An RTMP path is an application name and a stream key, or the key alone. A `${NAME}` placeholder is not secret.
_RTMP_PATH = re.compile(r"(?!(?:/[^/]+)?/\$\{\w+\}$)(/[^/]+)?/.+")


def redact_url(url: str) -> str:
    """Return `url` without its user, password, query and stream key."""
    scheme, _, rest = url.partition("://")
    # Cameras also accept passwords as `key=value` in the query or path. If an "@" follows, the host is ambiguous.
    userinfo, _, remainder = rest.rpartition("@")
    if re.search(r"/.*=|\?.*=", userinfo):
        return f"{scheme}://stream"
    host, separator, path = re.split(r"[?;=&#]", remainder)[0].partition("/")
    path = _KEY_SEGMENT.sub("/…", separator + path)
    if scheme.lower().startswith("rtmp") and (match := _RTMP_PATH.fullmatch(path)):
        path = f"{match[1] or ''}/…"
    return f"{scheme}://{host}{path}"


def redact_credentials(text: str) -> str:
    """Redact every URL and password in `text`. Applied to every `LowsightError` and log record."""

    def redact_match(match: re.Match[str]) -> str:
        url = f"{match['scheme']}://{match['rest']}"
        return match[0] if redact_url(url) == url else redact_url(url)

    return _PASSWORD_PARAMETER.sub(r"\1…", _USERINFO.sub("…@", _URL.sub(redact_match, text)))
