"""An open-vocabulary detector from Hugging Face, which finds objects from their names alone."""

from typing import Any

import numpy as np
import torch

from serve.base.console import log
from serve.base.errors import LowsightError
from serve.detections import Detections
from serve.media.images import Pixels
from train.environment import disable_hugging_face_telemetry

DEFAULT_TEACHER = "google/owlvit-base-patch32"
MODEL_TYPES = ("owlvit", "owlv2")
MAX_BOXES = 300
MIN_SCORE = 0.005


class OpenVocabularyDetector:
    """Runs OWL-ViT or OWLv2. Only safetensors weights are read, and no code from the model's directory is run."""

    def __init__(self, name: str, names: list[str], device: torch.device) -> None:
        disable_hugging_face_telemetry()
        import transformers

        transformers.logging.disable_progress_bar()
        log.info("Loading the teacher %s. Its first use downloads it.", name)
        try:
            settings = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            if settings.model_type not in MODEL_TYPES:
                raise LowsightError(f"{name} is not an OWL-ViT or OWLv2 model. Try --teacher {DEFAULT_TEACHER}.")
            self._processor: Any = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
            self._model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(
                name, use_safetensors=True, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise LowsightError(
                f"Cannot load the teacher {name}: {str(error).splitlines()[0]}\n--teacher takes a model on Hugging "
                f"Face, such as {DEFAULT_TEACHER}, a directory that holds one, or a YOLOv10 name, run or checkpoint."
            ) from error
        self._model.to(device).eval()
        self._names = names
        self._device = device
        self._pads_to_square = settings.model_type == "owlv2"
        # With the prefix "a photo of a", a general class such as fish takes the boxes of more specific ones.
        prompts = [name.replace("_", " ") for name in names]
        length = settings.text_config.max_position_embeddings
        self._text = self._processor.tokenizer(
            prompts, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
        ).to(device)

    @torch.no_grad()
    def __call__(self, rgb: Pixels) -> Detections:
        """Return the highest-scoring boxes, each with its best class, without NMS."""
        image = self._processor.image_processor(torch.tensor(rgb).permute(2, 0, 1), return_tensors="pt")
        output = self._model(**self._text, pixel_values=image["pixel_values"].to(self._device))
        scores, class_ids = (values.cpu().numpy() for values in output.logits[0].sigmoid().max(dim=1))
        best = np.argsort(-scores)[: min(MAX_BOXES, int((scores >= MIN_SCORE).sum()))]
        centres, sizes = np.hsplit(output.pred_boxes[0].cpu().numpy()[best], 2)
        size_wh = np.tile(rgb.shape[1::-1], 2)
        scale = size_wh.max() if self._pads_to_square else size_wh
        xyxy = np.hstack([centres - sizes / 2, centres + sizes / 2]) * scale
        labels = [self._names[i] for i in class_ids[best]]
        return Detections(xyxy.clip(0, size_wh).astype(np.float32), scores[best], class_ids[best], labels)
