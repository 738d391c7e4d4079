"""AdamW with its learning rate schedule, gradient clipping and the exponential moving average (EMA) of the weights."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from train.config import TrainConfig
from train.fit.schedule import Schedule
from train.model.hardware import Hardware
from train.model.network import get_box_parameters, get_head_parameters
from train.model.ultralytics_api import DetectionModel

MAX_GRADIENT_NORM = 10.0


def list_float_tensors(model: nn.Module) -> list[Tensor]:
    """List the floating-point parameters and buffers of `model`."""
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]


class Optimiser:
    """Updates `model` after each batch, and maintains `ema_model`, which is what is scored and saved."""

    def __init__(self, model: DetectionModel, config: TrainConfig, schedule: Schedule, hardware: Hardware) -> None:
        self.model = model
        self.config = config
        self.schedule = schedule
        settings = config.optimiser
        self.batches_per_step = max(1, round((settings.images_per_step or config.batch) / config.batch))
        self.warmup_batches = round(min(settings.warmup_epochs, schedule.epochs - 1) * schedule.count_batches(0))
        self.adamw = torch.optim.AdamW(self._build_parameter_groups(), betas=settings.betas, fused=True)
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.dtype == torch.float16)
        self.ema_model = deepcopy(model).eval().requires_grad_(False)
        self._weights = list_float_tensors(model)
        self._ema_weights = list_float_tensors(self.ema_model)
        self._parameters = list(model.parameters())
        self._box_parameters = get_box_parameters(model)
        self._pending_batches = 0

    def accumulate_gradient(self, loss: Tensor) -> None:
        """Accumulate the gradient of one batch's `loss`."""
        self.scaler.scale(loss).backward()

    def finish_batch(self, epoch: int, batch_index: int) -> None:
        """Step the optimiser and update the EMA, if enough batches have accumulated."""
        self._pending_batches += 1
        batch_count = self.schedule.count_batches_before(epoch) + batch_index + 1
        settings = self.config.optimiser
        warmup_progress = min(1.0, batch_count / max(self.warmup_batches, 1))
        # Stepping at the end of each epoch leaves no gradient for a checkpoint to lose.
        ends_epoch = batch_index + 1 == self.schedule.count_batches(epoch)
        if ends_epoch or self._pending_batches >= round(np.interp(warmup_progress, [0, 1], [1, self.batches_per_step])):
            progress = (batch_count - 1) / self.schedule.total_batches
            self._update_weights(warmup_progress * np.interp(progress, [0, 1], [1, float(settings.final_lr_share)]))
            # The EMA window is a fraction of the batches so far, so it suits a run of any length.
            window = max(float(settings.averaged_share) * batch_count, self._pending_batches)
            torch._foreach_lerp_(self._ema_weights, self._weights, self._pending_batches / window)
            self._pending_batches = 0

    def _update_weights(self, lr_factor: float) -> None:
        for group in self.adamw.param_groups:
            group["lr"] = float(group["peak_lr"] * lr_factor)
        self.scaler.unscale_(self.adamw)
        if self.config.box_loss.clip_norm:
            nn.utils.clip_grad_norm_(self._box_parameters, self.config.box_loss.clip_norm, foreach=True)
        nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM, foreach=True)
        self.scaler.step(self.adamw)
        self.scaler.update()
        self.adamw.zero_grad(set_to_none=False)  # A CUDA graph writes to the same gradient tensors.

    def _build_parameter_groups(self) -> list[dict[str, Any]]:
        settings = self.config.optimiser
        in_head = set(get_head_parameters(self.model))
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for parameter in self.model.parameters():
            if parameter.requires_grad:
                peak_lr = float(settings.lr) * (settings.head_lr_scale if parameter in in_head else 1)
                # Adam's steps have one size, but biases and normalisation gains are far larger than kernel weights.
                peak_lr *= settings.vector_lr_scale if parameter.ndim == 1 else 1
                weight_decay = settings.weight_decay if parameter.ndim > 1 else 0.0
                groups.setdefault((peak_lr, weight_decay), []).append(parameter)
        return [{"params": group, "peak_lr": lr, "weight_decay": decay} for (lr, decay), group in groups.items()]

    def state_dict(self) -> dict[str, Any]:
        return {name: component.state_dict() for name, component in self._get_components().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, component_state in state.items():
            if component_state:  # A disabled scaler saves an empty state, which an enabled one rejects.
                self._get_components()[name].load_state_dict(component_state)

    def _get_components(self) -> dict[str, Any]:
        return {"adamw": self.adamw, "scaler": self.scaler, "averaged": self.ema_model}
