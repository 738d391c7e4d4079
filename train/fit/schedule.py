"""The length of a run, and the boundary between its training and refit phases."""

import math
from dataclasses import dataclass, replace

from train.config import TrainConfig

# Without --epochs, a run takes about 2,000 steps of 8 images, within this range of epochs.
DEFAULT_IMAGES_SEEN = 2000 * 8
DEFAULT_EPOCH_RANGE = (30, 150)
# The fraction of the epochs before model selection. The rest refit with the held-out images.
TRAINING_PHASE_FRACTION = 0.6
# Held-out images get fewer epochs, so each refit epoch repeats them.
HELD_OUT_REPEATS = 2


def compute_default_epochs(image_count: int) -> int:
    """Return the default number of epochs for a dataset of `image_count` images."""
    return min(max(math.ceil(DEFAULT_IMAGES_SEEN / image_count), DEFAULT_EPOCH_RANGE[0]), DEFAULT_EPOCH_RANGE[1])


@dataclass(frozen=True)
class Schedule:
    """Epochs count from 0. Image indices cover the training split first, and then the held-out images."""

    epochs: int
    selection_epoch: int
    """The number of epochs before model selection."""
    training_count: int
    held_out_count: int
    rehearsal_count: int
    batch: int

    @classmethod
    def from_config(
        cls, config: TrainConfig, training_count: int, held_out_count: int, has_rehearsal: bool
    ) -> "Schedule":
        """Create the schedule for `config`, whose `epochs` must be resolved."""
        epochs = int(config.epochs)
        selection_epoch = round(TRAINING_PHASE_FRACTION * epochs) if held_out_count else epochs
        rehearsal_count = math.ceil(config.rehearsal_share * training_count) if has_rehearsal else 0
        schedule = cls(epochs, selection_epoch, training_count, held_out_count, rehearsal_count, config.batch)
        return schedule.postpone_validation(1)

    def postpone_validation(self, min_epochs: int) -> "Schedule":
        """Return a schedule that validates after at least `min_epochs` epochs, and still has an epoch to refit in."""
        selection_epoch = max(self.selection_epoch, min_epochs)
        epochs = max(self.epochs, selection_epoch + bool(self.held_out_count))
        return replace(self, epochs=epochs, selection_epoch=selection_epoch)

    def list_image_indices(self, epoch: int) -> list[int]:
        """List the indices of the user's images in `epoch`, with repeats."""
        held_out = list(range(self.training_count, self.training_count + self.held_out_count))
        repeat_count = HELD_OUT_REPEATS if epoch >= self.selection_epoch else 0
        return [*range(self.training_count), *held_out * repeat_count]

    def count_batches(self, epoch: int) -> int:
        """Count the batches of one epoch."""
        held_out = self.held_out_count * HELD_OUT_REPEATS if epoch >= self.selection_epoch else 0
        return math.ceil((self.training_count + held_out + self.rehearsal_count) / self.batch)

    def count_batches_before(self, epoch: int) -> int:
        """Count the batches of all earlier epochs."""
        training_epochs = min(epoch, self.selection_epoch)
        return training_epochs * self.count_batches(0) + (epoch - training_epochs) * self.count_batches(self.epochs)

    @property
    def total_batches(self) -> int:
        return self.count_batches_before(self.epochs)
