"""Search results, which are sent between machines and stored as JSON."""

from pydantic import BaseModel, ConfigDict

Box = tuple[float, float, float, float]


class JsonModel(BaseModel):
    """A model whose bytes are serialised as Base64."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class DetectedFrame(JsonModel):
    """What the tracker and the event engine need of one sampled frame."""

    time: float
    """Seconds from the file's first frame."""
    tracker_interval: float
    """The seconds by which the tracker's clock advances."""
    rows: list[list[float]]
    """For each detection: xyxy in pixels, score, class id and appearance descriptor."""
    is_scene_change: bool
    camera_motion: list[list[float]] | None
    luma: bytes | None
    """A greyscale JPEG. None to keep the previous one."""
    crop_indices: dict[int, int]
    """For each confident row, the index of its snapshot in `PartialResult.crops`."""


class StoredEvent(JsonModel):
    """A finished event. The fields are the stored format, which earlier releases share."""

    path: list[tuple[float, Box]]
    """Times and normalised xyxy boxes, of which the first and last times are used."""
    votes: dict[str, float]
    best_time: float = 0.0
    best_score: float
    snapshot: bytes
    """A JPEG file."""
    reason: str | None = None
    clip: str | None = None
    clip_time: float | None = None

    @property
    def first_time(self) -> float:
        return self.path[0][0]

    @property
    def last_time(self) -> float:
        return self.path[-1][0]

    @property
    def label(self) -> str:
        """The class with the highest total score."""
        return max(self.votes, key=self.votes.__getitem__)


class PartialResult(JsonModel):
    """The sampled frames of a segment, or the events of an image or a whole file."""

    visits: list[StoredEvent] = []
    frames: list[DetectedFrame] = []
    crops: list[bytes] = []
    size_wh: tuple[int, int] = (0, 0)
    """The displayed size of `frames`."""
    thresholds: list[tuple[str, float]] = []
    """The name and score threshold of each class id in `frames`."""
    damage: str | None = None
    """What is wrong with the file, such as "is damaged near 2.00 s"."""
