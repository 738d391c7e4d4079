"""One epoch of training."""

from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from serve.base.console import show_progress
from serve.base.errors import LowsightError
from serve.model.decoding import HEADS, Head
from train.config import TrainConfig
from train.data.dataset import Sample
from train.fit.batches import BatchLoader
from train.fit.optimiser import Optimiser, list_float_tensors
from train.fit.schedule import Schedule
from train.fit.step_graphs import StepGraphs
from train.losses.ranks import sum_over_ranks
from train.model.assigner import fits_in_memory
from train.model.batch import Batch
from train.model.criterion import Criterion
from train.model.hardware import Hardware
from train.model.network import make_trainable
from train.model.training_network import TrainingNetwork
from train.model.ultralytics_api import DetectionModel

LOSS_NAMES = ("box_loss", "class_loss", "dfl_loss")
# The loss of random weights is about 30.
MAX_LOSS = 1e4


class DivergedError(LowsightError):
    """The loss or the weights have diverged."""

    def __init__(self, epoch: int) -> None:
        super().__init__(
            f"Training diverged in epoch {epoch + 1}: the loss has exploded, or the weights are no longer finite. "
            "Start a new run with a lower optimiser.lr, or with precision: fp32."
        )


class Trainer:
    """Trains a model one epoch at a time. Its state dict holds everything needed to resume."""

    def __init__(
        self,
        model: DetectionModel,
        samples: list[Sample],
        names: list[str],
        config: TrainConfig,
        schedule: Schedule,
        hardware: Hardware,
    ) -> None:
        self.schedule = schedule
        self.hardware = hardware
        self.model = model.to(hardware.device, memory_format=torch.channels_last)
        make_trainable(model, config.optimiser.frozen_layers)
        self._batch_norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
        self._norm_momentum = config.optimiser.norm_momentum
        self.batches = BatchLoader(samples, names, config, schedule, hardware)
        self.criterion = Criterion(model, config)
        self.optimiser = Optimiser(model, config, schedule, hardware)
        network = TrainingNetwork(model, 1.0 if config.head == "nms-free" else config.optimiser.nms_free_share)
        self.network = DistributedDataParallel(network) if hardware.world_size > 1 else network
        self._graphs = StepGraphs() if hardware.device.type == "cuda" and hardware.world_size == 1 else None

    @property
    def ema_model(self) -> DetectionModel:
        return self.optimiser.ema_model

    def train_epoch(self, epoch: int) -> dict[Head, dict[str, float]]:
        """Train one epoch. Return each head's mean losses, box loss standard deviation and adaptive parameters."""
        self.network.train()
        self.criterion.start_epoch(epoch)
        batch_losses = []
        with (
            show_progress(f"Epoch {epoch + 1}/{self.schedule.epochs}", self.schedule.count_batches(epoch)) as advance,
            closing(self.batches.iterate_epoch(epoch)) as batches,
        ):
            for batch_index, batch in enumerate(batches):
                self._set_norm_momentum(self.schedule.count_batches_before(epoch) + batch_index)
                batch_losses.append(self.train_step(batch))
                self.optimiser.finish_batch(epoch, batch_index)
                advance()

        losses = sum_over_ranks(torch.stack(batch_losses)) / self.hardware.world_size
        weights = list_float_tensors(self.model)
        is_finite = torch.stack(torch._foreach_norm([losses, *weights], torch.inf)).isfinite().all()
        if not is_finite or losses.sum((1, 2)).median() > MAX_LOSS:
            raise DivergedError(epoch)
        record = self.criterion.finish_epoch(epoch)
        for position, head in enumerate(HEADS):
            record[head] |= dict(zip(LOSS_NAMES, losses[:, position].mean(0).tolist(), strict=True))
            record[head]["box_loss_std"] = float(losses[:, position, 0].std(correction=0))
        return record

    def train_step(self, batch: Batch) -> Tensor:
        device = self.hardware.device
        padded = batch.pad_to_power_of_two() if self._graphs else batch
        if not (self._graphs and fits_in_memory(padded.pair_count, device)):
            return self._compute_gradients(batch.to(device))
        constants = self.criterion.graph_key, self._batch_norms[0].momentum
        return self._graphs.run_step(self._compute_gradients, padded.to(device), constants)

    def _compute_gradients(self, batch: Batch) -> Tensor:
        """Run the forward and backward pass, and return the loss components."""
        with self.hardware.autocast():
            outputs = self.network(batch.images.float().div_(255))
        loss, parts = self.criterion(outputs, batch)
        # DistributedDataParallel averages gradients, and this loss is a sum over the batch.
        self.optimiser.accumulate_gradient(loss * self.hardware.world_size)
        return parts

    def _set_norm_momentum(self, batches_seen: int) -> None:
        """Start with a high BatchNorm momentum: in a short run the initial statistics would inflate every score."""
        momentum = max(self._norm_momentum, 2 / (batches_seen + 2)) if self._norm_momentum else 0.0
        if momentum != self._batch_norms[0].momentum:
            for norm in self._batch_norms:
                norm.momentum = momentum

    def state_dict(self) -> dict[str, Any]:
        return {name: component.state_dict() for name, component in self._get_components().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, component in state.items():
            self._get_components()[name].load_state_dict(component)

    def _get_components(self) -> dict[str, Any]:
        return {"model": self.model, "criterion": self.criterion, "optimiser": self.optimiser}
