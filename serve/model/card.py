"""The schemas of model.json, which describes a model directory, and of tuning.json."""

import json
from collections.abc import Iterable
from datetime import datetime, timezone
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from serve.base.errors import LowsightError, format_validation_error
from serve.base.files import compute_sha256, write_json
from serve.model.decoding import DEFAULT_CONF, DEFAULT_NMS_IOU, Head
from serve.model.letterbox import InputSize, validate_side

CARD_FILE = "model.json"
ONNX_FILE = "model.onnx"
OPENVINO_FILE = "openvino/model.xml"
TUNING_FILE = "tuning.json"
VERIFY_FILE = "verify.json"
FORMAT_VERSION = 2

Precision = Literal["fp32", "fp16", "int8"]
Device = Literal["cpu", "gpu"]
InputSide = Annotated[int, AfterValidator(validate_side)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]


class Record(BaseModel):
    """The base of stored records: immutable, and rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Thresholds(Record):
    """The confidence threshold, and the IoU above which NMS suppresses the lower-scoring box."""

    conf: UnitInterval = DEFAULT_CONF
    nms_iou: UnitInterval = DEFAULT_NMS_IOU
    by_class: dict[str, UnitInterval] = {}
    """Overrides of `conf`, by class name."""


class HeadResult(Record):
    """One head's validation mAP, and the thresholds selected on the validation split."""

    thresholds: Thresholds = Thresholds()
    map50: UnitInterval | None = None
    map50_95: UnitInterval | None = None


class Tuning(Record):
    """The settings and results that training passes to export. A third-party checkpoint gets the defaults."""

    imgsz: int
    head: Head = "nms-free"
    heads: dict[Head, HeadResult] = {}
    recipe: str | None = None
    labels: str | None = None
    renames: dict[str, str | None] = {}
    """The config's `labels` and `classes`, so that evaluation maps the dataset's labels as training did."""
    trained_on: list[str] = []
    """Hash prefixes of the training images, so that evaluation can exclude them."""
    validated_on: list[str] = []
    """Hash prefixes of the held-out validation images. A final refit may have trained on them."""
    adapted_on: list[str] = []
    """Hash prefixes of the pseudo-labelled frames used for self-training."""

    def get_head_result(self, head: Head) -> HeadResult:
        """Return the validation result of `head`, or the defaults if it was not evaluated."""
        return self.heads.get(head, HeadResult())


class InputSpec(Record):
    """The input size, layout and preprocessing that the graph expects."""

    size: InputSide | tuple[InputSide, InputSide]
    """The longer side if the graph has a dynamic shape, otherwise its fixed (height, width)."""
    layout: Literal["float32 NCHW, RGB, 0 to 1"] = "float32 NCHW, RGB, 0 to 1"
    preprocessing: Literal["letterbox: area scaling, centred on grey 114, sides a multiple of 32"] = (
        "letterbox: area scaling, centred on grey 114, sides a multiple of 32"
    )


class Provenance(Record):
    """The source checkpoint, validation mAP and library versions of an export."""

    architecture: str
    checkpoint: str
    checkpoint_sha256: str
    recipe: str | None
    map50: UnitInterval | None
    map50_95: UnitInterval | None
    exported_at: str
    versions: dict[str, str]


OUTPUT_LAYOUTS: dict[Head, str] = {
    "nms-free": "(1, 300, 6): x1, y1, x2, y2 in input pixels, score, class",
    "nms": "(1, 4 + classes, anchors): centre x, centre y, width, height in input pixels, a score for each class",
}


class ModelCard(Record):
    """The contents of model.json: everything needed to run the graphs and decode their output."""

    format_version: int = FORMAT_VERSION
    names: Annotated[list[str], Field(min_length=1)]
    input: InputSpec
    head: Head
    output: str
    thresholds: Thresholds
    precision: Precision = "fp32"
    """The precision of the CPU graph. The GPU graph's may differ: see `get_precision`."""
    graphs: dict[Device, Annotated[str, Field(pattern=r"^model[\w.-]*\.onnx$")]] = {"cpu": ONNX_FILE, "gpu": ONNX_FILE}
    """The ONNX file name for each device type."""
    files: dict[str, str]
    """The SHA-256 of each model file, by its path relative to the model directory."""
    provenance: Provenance

    @classmethod
    def from_checkpoint(
        cls, checkpoint: Path | None, architecture: str, names: list[str], tuning: Tuning, head: Head, size: InputSize
    ) -> "ModelCard":
        """Create the card of a checkpoint, with an empty `files`."""
        result = tuning.get_head_result(head)
        provenance = Provenance(
            architecture=architecture,
            checkpoint=checkpoint.name if checkpoint else "",
            checkpoint_sha256=compute_sha256(checkpoint) if checkpoint else "",
            recipe=tuning.recipe,
            map50=result.map50,
            map50_95=result.map50_95,
            exported_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            versions={name: version(name) for name in ("lowsight", "torch", "ultralytics", "onnx")},
        )
        return cls(
            names=names,
            input=InputSpec(size=size),
            head=head,
            output=OUTPUT_LAYOUTS[head],
            thresholds=result.thresholds,
            files={},
            provenance=provenance,
        )

    def get_precision(self, device: Device) -> Precision:
        """Return the precision of the graph for `device`, which is encoded in its file name."""
        return next((name for name in get_args(Precision) if f".{name}" in self.graphs[device]), "fp32")

    def save(self, directory: Path) -> None:
        """Write model.json into `directory`."""
        write_json(directory / CARD_FILE, self.model_dump(mode="json"))

    @classmethod
    def load(cls, directory: Path) -> "ModelCard":
        """Read model.json from `directory` and verify the graphs' checksums. Raise `LowsightError` if invalid."""
        path = directory / CARD_FILE
        if not path.is_file():
            raise LowsightError(_describe_missing_card(directory))
        try:
            contents = json.loads(path.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise LowsightError(f"{path} is not valid JSON ({error}). Copy or export the model again.") from error
        format_version = contents.get("format_version") if isinstance(contents, dict) else None
        if isinstance(format_version, int) and format_version > FORMAT_VERSION:
            raise LowsightError(
                f"{path} has format version {format_version}; the maximum is {FORMAT_VERSION}. Upgrade Lowsight."
            )
        try:
            card = cls.model_validate(contents)
        except ValidationError as error:
            raise LowsightError(
                f"{path} is invalid. Export the model again.\n{format_validation_error(error)}"
            ) from error
        openvino_files = [name for name in card.files if name.startswith("openvino/")]
        card.verify_files(directory, {*card.graphs.values(), *openvino_files})
        return card

    def verify_files(self, directory: Path, names: Iterable[str]) -> None:
        """Raise `LowsightError` if a file in `names` is missing or does not match its recorded SHA-256."""
        for name in names:
            if not (directory / name).is_file():
                raise LowsightError(f"{directory / name} is missing. Copy the whole model directory again.")
            if compute_sha256(directory / name) != self.files.get(name):
                raise LowsightError(f"{directory / name} is truncated or was modified. Copy or export the model again.")


def _describe_missing_card(directory: Path) -> str:
    if not directory.exists():
        return f"There is no model directory at {directory}. Create one with `lowsight export`."
    if directory.suffix == ".pt" or (directory / "best.pt").exists():
        return (
            f"{directory} is a checkpoint or run, not a model directory. Run `lowsight export {directory} --out MODEL`."
        )
    if directory.is_file():
        return f"{directory} is a file. Pass the model directory that `lowsight export` wrote."
    if (directory / VERIFY_FILE).exists():
        return f"{directory} has no {CARD_FILE}: its export failed a check (see verify.json) or the copy is incomplete."
    return f"{directory} has no {CARD_FILE}. Pass the model directory that `lowsight export` wrote."
