"""The results of a run so far, as stored in its state file and metrics.json."""

from pydantic import BaseModel

from serve.model.card import HeadResult
from serve.model.decoding import Head
from train.scoring.significance import Difference

LATE_EPOCH_FRACTION = 0.2


class EpochRecord(BaseModel):
    """One epoch's losses and, if it was scored, its validation result."""

    number: int
    seconds: float
    training: dict[Head, dict[str, float]]
    validation: dict[Head, HeadResult] = {}


class ClassResult(BaseModel):
    """The validation results of one class, before and after tuning."""

    boxes: int
    untuned_map50: float | None
    map50: float
    map50_95: float
    conf: float
    precision: float
    recall: float
    confused_with: str | None
    """The class that it is most often confused with, if that is frequent."""


class ExampleImage(BaseModel):
    """A validation frame with the labels, and with each model's boxes, as data URLs."""

    name: str
    labels: str
    untuned: str | None
    tuned: str


class ValidationResult(BaseModel):
    """The result of model selection."""

    epoch: int
    head: Head
    heads: dict[Head, HeadResult]
    untuned: dict[Head, HeadResult] | None
    """None if the run began from random weights."""
    gain: Difference | None
    """The weighted mAP50 gain over the initial weights."""
    tuned_share: float
    """The WiSE-FT alpha of the scored model: 0 is the initial weights, and 1 the fine-tuned ones."""
    got_worse: bool
    """Alpha 0 was selected, so the initial weights ship. `heads` and `tuned_share` describe the prior."""
    fixed_share_was_worse: bool = False
    """The initial weights were significantly better, but an explicit `tuned_share` ships."""
    more_was_worse: bool = False
    """Alpha is below 1, and alpha 1 was significantly worse than the initial weights."""
    by_class: dict[str, ClassResult]
    by_size: dict[str, dict[str, float | None]]
    by_contrast: dict[str, dict[str, float | None]]
    examples: list[ExampleImage]

    @property
    def is_worse(self) -> bool:
        """Whether the initial weights were significantly better, whichever weights ship."""
        return self.got_worse or self.fixed_share_was_worse

    @property
    def shipped_heads(self) -> dict[Head, HeadResult]:
        """The scores and thresholds of the weights that the run ships."""
        return self.untuned if self.untuned and self.got_worse else self.heads


class History(BaseModel):
    """The epochs so far, and the result of model selection once it has run."""

    epochs: list[EpochRecord] = []
    validation: ValidationResult | None = None

    def compute_late_box_loss_std(self, head: Head) -> float:
        """Compute the mean between-batch standard deviation of the box loss over the last fifth of the epochs."""
        late = self.epochs[-max(1, round(LATE_EPOCH_FRACTION * len(self.epochs))) :]
        return sum(epoch.training[head]["box_loss_std"] for epoch in late) / len(late)
