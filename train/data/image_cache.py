"""An in-memory cache of images, resized as for inference."""

from concurrent.futures import ThreadPoolExecutor

from serve.base.environment import get_cpu_count
from serve.media.images import Pixels, read_image
from serve.model.letterbox import InputSize, Letterbox
from train.data.dataset import Sample

MAX_BYTES = 2 * 2**30


class ImageCache:
    """Images resized to the input `size`. The first `MAX_BYTES` are preloaded, and the rest are read on demand."""

    def __init__(self, samples: list[Sample], size: InputSize) -> None:
        self.samples = samples
        self.size = size
        max_image_bytes = 3 * (size**2 if isinstance(size, int) else size[0] * size[1])
        with ThreadPoolExecutor(get_cpu_count()) as pool:
            self._images = list(pool.map(self._load_image, samples[: MAX_BYTES // max_image_bytes]))

    def __getitem__(self, index: int) -> Pixels:
        return self._images[index] if index < len(self._images) else self._load_image(self.samples[index])

    def _load_image(self, sample: Sample) -> Pixels:
        letterbox = Letterbox.fit(sample.size_wh, self.size)
        return letterbox.scale_image(read_image(sample.path, max(letterbox.scaled_wh))).copy()
