"""The request that the page sends to start a run, and the upload that it refers to."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from serve.base.errors import LowsightError
from serve.media.sources import Source, find_sources

MAX_UPLOAD_BYTES = 2**30


class UploadReference(BaseModel):
    """The last two components of the path that Gradio's upload route returns. They cannot name any other file."""

    digest: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    filename: Annotated[str, Field(pattern=r"^[^/\\:]+$")]


class RunOptions(BaseModel):
    """The values of the page's controls."""

    use_model_thresholds: bool = True
    conf: float | None = None
    classes: list[str] = []
    track: bool = True
    tile: bool = False
    brighten: bool = False
    condition: str = ""
    severity: float | None = 0


class RunRequest(BaseModel):
    """A source and the options to run it with. The page resends it, with the same `id`, until it gets a response."""

    id: str | None = None
    kind: Literal["upload", "example", "webcam", "stream"]
    name: str | None = None
    """The example's title, or the stream's name or URL."""
    upload: UploadReference | None = None
    options: RunOptions = RunOptions()


def parse_request(payload: Any) -> RunRequest:
    """Validate the JSON `payload` from the page."""
    try:
        request = RunRequest.model_validate(payload)
    except ValidationError:
        raise LowsightError("The run did not start: the request is invalid. Reload the page.") from None
    if not request.options.use_model_thresholds:
        _validate_fraction("Threshold", request.options.conf)
    _validate_fraction("Severity", request.options.severity)
    return request


def find_upload(reference: UploadReference | None, upload_directory: Path) -> Source:
    """Return the source that `reference` names in `upload_directory`."""
    if reference is None:
        raise LowsightError("Upload a video or an image first.")
    path = upload_directory / reference.digest / reference.filename
    if not path.is_file():
        raise LowsightError(
            f"{reference.filename} is no longer on the server: the demo has restarted, or the upload has expired. "
            "Upload it again."
        )
    return find_sources([str(path)])[0]


def _validate_fraction(label: str, value: float | None) -> None:
    if value is None or not 0 <= value <= 1:
        actual = "empty" if value is None else f"{value:g}"
        raise LowsightError(f"{label} is {actual}. Enter a number from 0 to 1, such as 0.25.")
