"""Reading text, JSON, XML and numbers from label files, with errors that name the file and line."""

import codecs
import json
import math
import mmap
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from serve.base.errors import LowsightError

MAX_LABEL_BYTES = 16 * 2**20
"""The size limit for a file that labels one image."""
MAX_DATASET_BYTES = 2**30
"""The size limit for a file that lists many images, or embeds one."""
_BYTE_ORDER_MARKS = codecs.BOM_UTF8 + codecs.BOM_UTF16


class LabelFileError(LowsightError):
    """A label file that cannot be read at all."""

    def __init__(self, path: Path, reason: str, line: int | None = None) -> None:
        super().__init__(f"{path}:{line} {reason}." if line else f"{path} {reason}.")
        self.path = path
        self.reason = reason
        self.line = line


def read_text(path: Path, max_bytes: int = MAX_LABEL_BYTES) -> str:
    """Read a UTF-8 file, with or without a byte-order mark."""
    try:
        return _read_bytes(path, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise LabelFileError(path, "is not UTF-8 text. Save it as UTF-8") from error


def read_image_list(path: Path) -> list[tuple[int, str]]:
    """Return the line number and stripped text of each non-blank line of a list of image paths."""
    rows = map(str.strip, read_text(path, MAX_DATASET_BYTES).splitlines())
    return [(line, row) for line, row in enumerate(rows, 1) if row]


def read_json(path: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Parse a JSON file. `object_hook` is passed to `json.loads`."""
    try:
        return json.loads(_read_bytes(path, MAX_DATASET_BYTES), object_hook=object_hook)
    except UnicodeDecodeError as error:
        raise LabelFileError(path, "is not UTF-8 text. Save it as UTF-8") from error
    except json.JSONDecodeError as error:
        raise LabelFileError(path, f"is not valid JSON: {error.msg}", error.lineno) from error
    except (RecursionError, ValueError) as error:
        raise LabelFileError(path, "is not valid JSON: it is nested too deeply, or a number is too long") from error


def read_xml(path: Path, max_bytes: int = MAX_LABEL_BYTES) -> ElementTree.Element:
    """Parse an XML file and return its root element, with namespaces removed from the tags."""
    try:
        root = ElementTree.fromstring(_read_bytes(path, max_bytes).lstrip())
    except ElementTree.ParseError as error:
        raise LabelFileError(path, f"is not valid XML ({error})", error.position[0]) from error
    except (ValueError, LookupError) as error:
        raise LabelFileError(path, f"cannot be decoded ({error}). Save it as UTF-8") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


def find_syntax_error(path: Path) -> LabelFileError | None:
    """Return the error from parsing `path`, if it is a JSON or XML file."""
    try:
        if path.suffix.lower() == ".json":
            read_json(path)
        elif path.suffix.lower() == ".xml":
            read_xml(path, MAX_DATASET_BYTES)
    except LabelFileError as error:
        return error
    return None


def read_prefix(path: Path, size: int = 4096) -> bytes:
    """Return up to `size` leading bytes, for format detection. UTF-16 is reduced to ASCII."""
    try:
        with path.open("rb") as file:
            return file.read(size).replace(b"\0", b"").lstrip(_BYTE_ORDER_MARKS).lstrip()
    except OSError:
        return b""


def has_markers(path: Path, *markers: bytes) -> bool:
    """Return True if all `markers` occur in the file, for format detection without parsing."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            if b"\0" in contents[:4]:  # UTF-16, in either byte order.
                markers = tuple(marker.decode().encode("utf-16-le")[:-1] for marker in markers)
            return all(contents.find(marker, 0, MAX_DATASET_BYTES) >= 0 for marker in markers)
    except (OSError, ValueError):  # An empty file cannot be mapped.
        return False


def parse_number(text: object) -> float:
    """Parse a finite number with a decimal point or comma. Raises ValueError otherwise."""
    try:
        number = float(str(text).replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{str(text)[:40]!r} is not a number")
    return number


def parse_size(width: object, height: object) -> tuple[float, float] | None:
    """Parse the image size in a label file. Returns None unless both values are positive numbers."""
    try:
        size_wh = parse_number(width), parse_number(height)
    except ValueError:
        return None
    return size_wh if min(size_wh) > 0 else None


def parse_points(points: object) -> list[tuple[float, float]]:
    """Parse a list of [x, y] pairs. Raises ValueError for any other value."""
    if not isinstance(points, list) or not points or not all(isinstance(p, list) and len(p) == 2 for p in points):
        raise ValueError("its points must be pairs of x and y")
    return [(parse_number(x), parse_number(y)) for x, y in points]


def get_object(entry: dict[str, Any], key: str) -> dict[str, Any]:
    """Return the JSON object under `key`, or an empty one if the value is missing or of another type."""
    value = entry.get(key)
    return value if isinstance(value, dict) else {}


def is_true(flag: object) -> bool:
    """Return True for the spellings of a set flag that labelling tools use."""
    return str(flag).strip().lower() in ("1", "1.0", "true")


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        if path.stat().st_size > max_bytes:
            raise LabelFileError(path, f"is over the limit of {max_bytes // 2**20} MB")
        return path.read_bytes()
    except OSError as error:
        raise LabelFileError(path, f"cannot be opened: {error.strerror}") from error
