"""Both losses in ultralytics' own training loop.

This runs in the user's script, so it imports ultralytics directly and leaves its logging and downloads as they are.
"""

from typing import Any, ClassVar

from pydantic import ValidationError
from torch import Tensor, nn
from ultralytics.models.yolo import detect
from ultralytics.utils import LOGGER
from ultralytics.utils.loss import BboxLoss, E2ELoss
from ultralytics.utils.tal import bbox2dist
from ultralytics.utils.torch_utils import unwrap_model

from serve.base.errors import LowsightError, format_validation_error
from train.config import BoxLoss, ClassLoss, ConfigSection
from train.losses import AdaptiveFocalLoss
from train.model.scheduled_box_loss import ScheduledBoxLoss

# The attribute of the saved model that holds the losses' state, as plain data that stock ultralytics ignores.
STATE_ATTRIBUTE = "lowsight_losses"


class _LossSettings(ConfigSection):
    box_loss: BoxLoss
    class_loss: ClassLoss


class _SmoothBboxLoss(BboxLoss):
    def __init__(self, reg_max: int, box_loss: ScheduledBoxLoss) -> None:
        super().__init__(reg_max)
        self.box_loss = box_loss

    def _iou_and_dist(self, predicted: Tensor, target: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        return 1 - self.box_loss(predicted, target).unsqueeze(-1), bbox2dist(anchors, target)


class DetectionTrainer(detect.DetectionTrainer):
    """ultralytics' detection trainer, with smooth CIoU and Adaptive Focal Loss on every head of the model.

    Pass it as `YOLO(...).train(trainer=DetectionTrainer)`, also to resume. To change the losses' settings, set
    `box_loss` or `class_loss` in a subclass. A resumed run keeps the settings that it began with.
    """

    box_loss: ClassVar[dict[str, Any]] = {}
    class_loss: ClassVar[dict[str, Any]] = {}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._settings = self._validate_settings()
        self._first_epoch = 0
        self._saved_buffers: dict[str, float] | None = None
        super().__init__(*args, **kwargs)

    def _validate_settings(self) -> _LossSettings:
        if "clip_norm" in self.box_loss or "gain" in self.class_loss:
            raise LowsightError(
                "DetectionTrainer takes neither box_loss.clip_norm nor class_loss.gain: ultralytics clips the "
                "gradients itself, and takes the class loss's gain as train(cls=...)."
            )
        try:
            return _LossSettings.model_validate({"box_loss": self.box_loss, "class_loss": self.class_loss})
        except ValidationError as error:
            raise LowsightError(
                f"Correct these settings of {type(self).__name__}:\n{format_validation_error(error)}"
            ) from error

    def _load_checkpoint_state(self, ckpt: dict[str, Any]) -> None:
        """Read the losses' state too. ultralytics calls this to resume, and to recover from a non-finite loss."""
        super()._load_checkpoint_state(ckpt)
        # The new EMA is a copy of the model. Validation must not update these losses, so it builds the stock one.
        self.ema.ema.criterion = None
        if state := getattr(ckpt["ema"], STATE_ATTRIBUTE, None):
            self._settings = _LossSettings.model_validate(state["settings"])
            self._first_epoch = state["first_epoch"]
            self._saved_buffers = state["buffers"]
        else:  # The run began with the stock loss, so the warm-up starts now.
            self._first_epoch = ckpt["epoch"] + 1

    def run_callbacks(self, event: str) -> None:
        """Advance the losses, then run the callbacks. A registered callback would be pickled for multi-GPU workers."""
        if event == "on_train_start":
            self._install_losses()
        elif event == "on_train_epoch_start":
            self._restore_buffers()
            for loss in self._box_losses:
                loss.start_epoch(self.epoch - self._first_epoch)
        elif event == "on_train_epoch_end":
            for loss in self._box_losses:
                loss.finish_epoch(self.epoch - self._first_epoch)
        super().run_callbacks(event)

    def _install_losses(self) -> None:
        model = unwrap_model(self.model)
        # On resume, ultralytics has already built the criterion and restored its head weights.
        criterion = getattr(model, "criterion", None) or model.init_criterion()
        model.criterion = criterion
        heads = [criterion.one2one, criterion.one2many] if isinstance(criterion, E2ELoss) else [criterion]
        settings = self._settings.class_loss
        self._box_losses = [ScheduledBoxLoss(self._settings.box_loss, self.batch_size) for _ in heads]
        for head, box_loss in zip(heads, self._box_losses, strict=True):
            head.bbox_loss = _SmoothBboxLoss(head.reg_max, box_loss)
            head.bce = AdaptiveFocalLoss(settings.form, settings.adaptive_alpha, settings.adaptive_gamma)
        self._losses = nn.ModuleList([*self._box_losses, *(head.bce for head in heads)]).to(self.device)
        LOGGER.info("Lowsight: training with smooth CIoU and Adaptive Focal Loss")

    def _restore_buffers(self) -> None:
        for name, value in (self._saved_buffers or {}).items():
            self._losses.get_buffer(name).fill_(value)
        self._saved_buffers = None

    def save_model(self) -> bool:
        """Save a stock checkpoint that also holds each head's k, α and p̂."""
        buffers = {name: buffer.item() for name, buffer in self._losses.named_buffers() if buffer.ndim == 0}
        state = {"settings": self._settings.model_dump(), "first_epoch": self._first_epoch, "buffers": buffers}
        setattr(self.ema.ema, STATE_ATTRIBUTE, state)
        return super().save_model()
