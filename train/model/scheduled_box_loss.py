"""Smooth CIoU's schedule: a warm-up of plain CIoU, from which the knee is fitted."""

from train.config import BoxLoss
from train.losses import SmoothCIoULoss

ARTICLE_KNEE = 0.3
# The article finds α steady at 16 images a batch and noisy at 4.
SMALL_BATCH = 8


class ScheduledBoxLoss(SmoothCIoULoss):
    """Smooth CIoU for one head, configured by a run's `box_loss` settings. Epochs count from 0."""

    def __init__(self, settings: BoxLoss, batch_size: int) -> None:
        knee = ARTICLE_KNEE if settings.knee == "auto" else settings.knee
        average_alpha = batch_size < SMALL_BATCH if settings.average_alpha == "auto" else settings.average_alpha
        super().__init__(settings.distance, settings.aspect, knee, settings.detach_alpha, average_alpha)
        self.settings = settings

    def start_epoch(self, epoch: int) -> None:
        """Enable the smoothed terms once the warm-up has ended."""
        is_warmed_up = epoch >= self.settings.warmup_epochs
        self.distance = self.settings.distance and is_warmed_up
        self.aspect = self.settings.aspect and is_warmed_up
        self.reset_counts()

    def finish_epoch(self, epoch: int) -> None:
        """Fit the knee after the warm-up's last epoch, or after the first epoch if there is no warm-up."""
        if self.settings.knee == "auto" and epoch + 1 == max(self.settings.warmup_epochs, 1):
            self.fit_knee(self.settings.knee_quantile)
