"""Translation of FFmpeg's open errors into messages that name the cause and the fix."""

import errno
import re
from pathlib import Path

import av

from serve.base.errors import LowsightError
from serve.media.video.address import ESCAPING_HINT, Address, Location
from serve.media.video.certificates import CERTIFICATE_HINT, ENCRYPTED_SCHEMES


class LoginRefusedError(LowsightError):
    """The server answered 401 or 403."""


def translate_open_error(location: Location, error: Exception) -> LowsightError:
    """Return the error to raise in place of `error`, whose own message contains the password of `location`."""
    reason = "it did not answer in time" if isinstance(error, av.ExitError) else getattr(error, "strerror", None)
    reason = reason or type(error).__name__
    if isinstance(location, Path):
        return LowsightError(f"Cannot read {location}: {_describe_file_error(location, error, reason)}")
    if location.is_local_camera:
        return LowsightError(f"Cannot open {location}: {reason}. Check that it is connected and not in use.")
    return _translate_stream_error(location, error, reason)


def is_unlisted_format(error: Exception) -> bool:
    """Return True if FFmpeg detected a format that `format_whitelist` excludes."""
    return getattr(error, "errno", None) == errno.EINVAL


def _describe_file_error(path: Path, error: Exception, reason: str) -> str:
    if isinstance(error, PermissionError):
        return f"{reason}. Give this user read permission."
    if path.is_file() and not path.stat().st_size:
        return "the file is empty. Copy it again from its source."
    if is_unlisted_format(error):
        return "it is not a video or an image in a supported format. Use MP4, MKV, AVI, MOV, JPEG or PNG."
    if isinstance(error, av.InvalidDataError | av.EOFError):
        return "it is not a video, or it is truncated. Check that it opens in a video player."
    return f"{reason}."


def _translate_stream_error(address: Address, error: Exception, reason: str) -> LowsightError:
    hint = f" {ESCAPING_HINT}" if re.search(r"://.*[/?#].*@", address.url) else ""
    if isinstance(error, av.HTTPUnauthorizedError | av.HTTPForbiddenError):
        return LoginRefusedError(f"Cannot open {address}: login refused ({reason}). Check the user and password.{hint}")
    if isinstance(error, PermissionError) and error.errno == errno.EPERM:
        # The RTSP demuxer returns -1, which equals -EPERM, for a request that gets no valid reply.
        reason = "the server closed the connection or rejected a request"
    if address.url.startswith(ENCRYPTED_SCHEMES):
        hint += f" {CERTIFICATE_HINT}"
    return LowsightError(f"Cannot open {address}: {reason}. Check the URL, and that the server is running.{hint}")
