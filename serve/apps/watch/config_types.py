"""The annotated types of the values in cameras.yaml, with their validators."""

import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from serve.base.errors import LowsightError, is_url_like
from serve.events.rules.geometry import Point, encloses_area
from serve.media.video.address import Address, Location, parse_location
from serve.model.class_names import select_classes

# Zero-width non-joiner and joiner, which are part of the spelling of Persian and Sinhala words.
JOIN_CONTROLS = "\u200c\u200d"


@contextmanager
def _convert_errors() -> Iterator[None]:
    """Convert `LowsightError` to `ValueError`, which pydantic collects."""
    try:
        yield
    except LowsightError as error:
        raise ValueError(str(error)) from None


def _mask_combining_marks(text: str) -> str:
    """Replace combining marks and join controls with "_". Unicode counts them as word characters; `re` does not."""
    return text[:1] + "".join(
        "_" if unicodedata.category(character).startswith("M") or character in JOIN_CONTROLS else character
        for character in text[1:]
    )


def _validate_name(name: str) -> str:
    # Names become parts of file names and MQTT topics.
    if not re.fullmatch(r"\w([\w .-]{0,48}\w)?", _mask_combining_marks(name)):
        raise ValueError("a name has up to 50 letters and digits, with spaces, dots or hyphens between them")
    return name


def _validate_point(value: Any, parse: ValidatorFunctionWrapHandler) -> Point:
    with suppress(ValidationError):
        point: Point = parse(value)
        if all(0 <= fraction <= 1 for fraction in point):
            return point
    raise ValueError("a point is two fractions of the frame's width and height, from 0 to 1, such as [0.5, 0.9]")


def _require_point_list(value: Any) -> Any:
    if not isinstance(value, list | tuple) or not any(isinstance(point, list | tuple) for point in value):
        raise ValueError("a polygon is a list of points, such as [[0, 0.5], [1, 0.5], [1, 1]]")
    return value


def _wrap_single_polygon(value: Any) -> Any:
    """Wrap a single polygon in a list."""
    with suppress(TypeError, LookupError):
        if isinstance(value[0][0], int | float):
            return [value]
    return value


def _validate_polygon(points: list[Point]) -> list[Point]:
    if not encloses_area(points):
        raise ValueError("a polygon needs at least three points that are not on one line")
    return points


def _resolve_classes(requested: list[str], info: ValidationInfo) -> list[str]:
    """Return the model's spelling of the `requested` classes, if the context has its names."""
    if not (names := (info.context or {}).get("names")):
        return requested
    with _convert_errors():
        return [name for name, is_chosen in zip(names, select_classes(requested, names), strict=True) if is_chosen]


def _parse_camera_location(value: Any, info: ValidationInfo) -> Location:
    if not isinstance(value, str | int):
        raise ValueError("give a stream's address, a camera's number or a video file")
    text = str(value).strip()
    is_file = not (is_url_like(text) or text.isdigit() or text.startswith("${"))
    directory = (info.context or {}).get("folder", "")
    with _convert_errors():
        return parse_location(Path(directory, Path(text).expanduser()) if is_file else text)


def _create_address_validator(*schemes: str) -> PlainValidator:
    def parse_address(value: Any) -> Address:
        text = str(value).strip()
        if variable := re.fullmatch(r"\$\{(\w+)\}", text):
            text = os.environ.get(variable[1], "").strip()
            if not text:
                raise ValueError(f"the environment variable {variable[1]} is empty or not set")
        scheme, _, rest = text.partition("://")
        if (scheme := scheme.lower()) not in schemes:
            raise ValueError(f"the address must use one of these protocols: {', '.join(schemes)}")
        with _convert_errors():
            address = parse_location(f"http://{rest}")  # Fills in variables, and escapes the password, as for a camera.
        assert isinstance(address, Address)
        parts = urlsplit(scheme + address.url.removeprefix("http"))
        if not parts.hostname or parts.port == 0:
            raise ValueError("the address needs a host, and a port from 1 to 65535 if any")
        if scheme.startswith("mqtt") and not re.fullmatch(r"[\w/-]*", _mask_combining_marks(parts.path)):
            raise ValueError("the topic after the host may hold letters, digits, hyphens and slashes")
        # The display form omits the path, which is a webhook's secret.
        return Address(parts.geturl(), f"{scheme}://{parts.netloc.rpartition('@')[2]}")

    return PlainValidator(parse_address)


Name = Annotated[str, AfterValidator(_validate_name)]
NormalizedPoint = Annotated[Point, WrapValidator(_validate_point)]
Polygon = Annotated[
    list[NormalizedPoint],
    Field(max_length=1000),
    BeforeValidator(_require_point_list),
    AfterValidator(_validate_polygon),
]
Polygons = Annotated[list[Polygon], BeforeValidator(_wrap_single_polygon)]
Classes = Annotated[
    list[str],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    Field(min_length=1),
    AfterValidator(_resolve_classes),
]
Score = Annotated[float, Field(gt=0, le=1)]
CameraLocation = Annotated[Location, PlainValidator(_parse_camera_location)]
WebhookAddress = Annotated[Address, _create_address_validator("http", "https")]
BrokerAddress = Annotated[Address, _create_address_validator("mqtt", "mqtts")]
