"""A checkpoint or a model directory to be scored, with the head and input size that it will run with."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from serve.base.errors import LowsightError
from serve.model.card import TUNING_FILE, HeadResult, ModelCard, Thresholds, Tuning
from serve.model.decoding import Head
from serve.model.letterbox import InputSize, round_up_side
from serve.runtimes.loading import LoadedModel

if TYPE_CHECKING:
    from train.model.checkpoint import Checkpoint


@dataclass(frozen=True)
class ScoredModel:
    """A model's classes and settings. `label` names it in reports, and `checkpoint` is None if it is exported."""

    label: str
    path: Path
    names: list[str]
    tuning: Tuning
    head: Head
    size: InputSize
    checkpoint: "Checkpoint | None" = None

    def with_settings(self, head: Head | None, size: InputSize | None) -> "ScoredModel":
        """Return a copy with `head` and `size`. None keeps the current value."""
        if not self.checkpoint and (head not in (None, self.head) or size not in (None, self.size)):
            raise LowsightError(
                f"{self.path} was exported with --head {self.head} and --imgsz {self.size}, which cannot change. "
                "Export it again, or pass its run directory."
            )
        return replace(self, head=head or self.head, size=size or self.size)

    def load(self) -> LoadedModel:
        """Load the model for inference, with `head` and `size`."""
        if not self.checkpoint:
            return LoadedModel.from_directory(self.path)
        from train.model.runtime import prepare_for_detection

        return prepare_for_detection(replace(self.checkpoint, tuning=self.tuning), self.head, self.size)


def open_model(path: Path, label: str | None = None) -> ScoredModel:
    """Open a model directory or a checkpoint file. `label` defaults to `path`."""
    label = label or str(path)
    if path.is_dir():
        card = ModelCard.load(path)
        card.verify_files(path, [TUNING_FILE])
        tuning = Tuning.model_validate_json((path / TUNING_FILE).read_bytes())
        return ScoredModel(label, path, card.names, tuning, card.head, card.input.size)

    # Imported here, because importing torch takes longer than scoring a model directory.
    from train.model.checkpoint import load_checkpoint

    checkpoint = load_checkpoint(path)
    tuning = checkpoint.tuning
    return ScoredModel(label, path, checkpoint.names, tuning, tuning.head, round_up_side(tuning.imgsz), checkpoint)


def align_settings(
    model: ScoredModel, baseline: ScoredModel, head: Head | None, size: InputSize | None
) -> tuple[ScoredModel, ScoredModel]:
    """Give both models one input size where possible, and give an untuned model the other's head and NMS IoU."""
    # An exported model's settings take precedence, then a tuned model's.
    reference = max(model, baseline, key=lambda each: (each.checkpoint is None, each.tuning.recipe is not None))
    shared_head = head or reference.head

    def apply_reference(target: ScoredModel) -> ScoredModel:
        if not target.checkpoint:
            return target
        if target.tuning.recipe is None and shared_head in target.checkpoint.heads:
            thresholds = Thresholds(nms_iou=reference.tuning.get_head_result(shared_head).thresholds.nms_iou)
            tuning = target.tuning.model_copy(update={"heads": {shared_head: HeadResult(thresholds=thresholds)}})
            target = replace(target, head=shared_head, tuning=tuning)
        return target.with_settings(head, size or reference.size)

    return apply_reference(model.with_settings(head, size)), apply_reference(baseline)
