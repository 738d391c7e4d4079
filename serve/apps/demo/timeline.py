"""Object counts over time, in bounded memory."""

from collections import Counter

MAX_BINS = 160


class Timeline:
    """Counts objects in time bins, whose duration doubles whenever there would be more than `MAX_BINS`."""

    def __init__(self) -> None:
        self.bin_seconds = 0.1
        self.bins: list[Counter[int]] = []
        """For each bin, the maximum count of each class id in one frame."""
        self.peak = 0
        """The maximum number of objects in one frame."""
        self._latest: Counter[int] = Counter()

    def add_frame(self, seconds: float, class_ids: list[int], follows_outage: bool = False) -> None:
        """Count the objects of the frame at `seconds`."""
        while seconds >= MAX_BINS * self.bin_seconds:
            pairs = zip(self.bins[0::2], [*self.bins[1::2], Counter()], strict=False)
            self.bins = [first | second for first, second in pairs]
            self.bin_seconds *= 2
        index = int(seconds / self.bin_seconds + 1e-6)
        # Bins between two frames repeat the earlier frame, except during an outage.
        self.bins += [Counter() if follows_outage else self._latest] * (index - len(self.bins))
        if index == len(self.bins):
            self.bins.append(Counter())
        self._latest = Counter(class_ids)
        self.peak = max(self.peak, len(class_ids))
        self.bins[index] = self.bins[index] | self._latest
