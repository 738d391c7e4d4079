"""Building YOLOv10 for a set of classes, and accessing the layers of its two heads."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from serve.base.errors import LowsightError
from serve.model.class_names import match_classes
from serve.model.decoding import Head
from serve.model.letterbox import MAX_DETECTIONS
from train.model.checkpoint import Checkpoint
from train.model.ultralytics_api import DetectionModel


def build_model(source: Checkpoint | str, names: list[str]) -> DetectionModel:
    """Build a stock YOLOv10 for the classes `names`, from a checkpoint or, given an architecture's name, at random.

    A class whose name matches one of the checkpoint's is initialised with that class's weights.
    """
    architecture = source if isinstance(source, str) else source.architecture
    model = DetectionModel(f"{architecture}.yaml", nc=len(names), verbose=False)
    if isinstance(source, str):
        return model

    stock = DetectionModel(f"{architecture}.yaml", nc=len(source.names), verbose=False).state_dict()
    actual = source.model.state_dict()
    # ultralytics would silently leave mismatched layers random. The class branches (cv3) vary in width.
    if stock.keys() != actual.keys() or any(actual[k].shape != stock[k].shape for k in stock if "cv3." not in k):
        raise LowsightError(f"The initial weights are fused or modified. Use an unfused, stock {architecture}.")
    priors = [layer.bias.clone() for layer in get_class_layers(model)]
    model.load(source.model, verbose=False)
    source_ids = match_classes(names, source.names)
    source_layers = get_class_layers(source.model)
    with torch.no_grad():
        for layer, source_layer, prior in zip(get_class_layers(model), source_layers, priors, strict=True):
            # With equal class counts, `load` has copied every row by index, regardless of its name.
            layer.reset_parameters()
            layer.bias.copy_(prior)
            for class_id, source_id in enumerate(source_ids):
                if source_id is not None:
                    layer.weight[class_id] = source_layer.weight[source_id]
                    layer.bias[class_id] = source_layer.bias[source_id]
    return model


def interpolate_weights(initial_state: dict[str, Tensor], tuned: DetectionModel, ratio: float) -> DetectionModel:
    """Interpolate linearly (WiSE-FT) between `initial_state`, at `ratio` 0, and `tuned`, at `ratio` 1."""
    if ratio == 1 or not initial_state:
        return tuned
    model = deepcopy(tuned)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(initial_state[name].to(tensor).lerp(tensor, ratio))
    return model


def get_class_layers(model: DetectionModel) -> list:
    """Return the layers that output class logits: one for each of the three scales of each head."""
    head = model.model[-1]
    return [branch[-1] for branch in (*head.cv3, *head.one2one_cv3)]


def get_head_parameters(model: DetectionModel) -> list[nn.Parameter]:
    """Return the parameters of both heads."""
    return list(model.model[-1].parameters())


def get_box_parameters(model: DetectionModel) -> list[nn.Parameter]:
    """Return the parameters of both heads' box branches."""
    head = model.model[-1]
    return [*head.cv2.parameters(), *head.one2one_cv2.parameters()]


def make_trainable(model: DetectionModel, frozen_layers: int = 0) -> None:
    """Enable gradients, except in the first `frozen_layers` layers and in the constant DFL projection."""
    model.requires_grad_(True).model[-1].dfl.requires_grad_(False)
    model.model[:frozen_layers].requires_grad_(False)


class SingleHead(nn.Module):
    """A fused copy of a model with one head, whose output has the layout of the exported graph's."""

    def __init__(self, model: DetectionModel, head: Head) -> None:
        super().__init__()
        self.model = deepcopy(model).eval().requires_grad_(False)
        self.model.end2end = head == "nms-free"
        self._head = self.model.fuse(verbose=False).model[-1]
        self._head.dynamic = False
        self._head.shape = None
        self._head.max_det = MAX_DETECTIONS
        self._head.training = True  # The head then returns raw outputs, which `forward` decodes.

    def forward(self, images: Tensor) -> Tensor:
        """Run a batch of images, and return the output that the exported graph would give."""
        with torch.autocast("cuda", torch.float16, enabled=images.is_cuda, cache_enabled=False):
            outputs = self.model(images)
        raw = outputs.get("one2one", outputs)
        # Decode in float32, or box edges are off by whole pixels. ultralytics builds anchors in the dtype of `feats`.
        feats = [level.new_empty((), dtype=torch.float32).expand(level.shape) for level in raw["feats"]]
        decoded = self._head._inference(
            {"boxes": raw["boxes"].float(), "scores": raw["scores"].float(), "feats": feats}
        )
        return self._head.postprocess(decoded.permute(0, 2, 1)) if self._head.end2end else decoded

    @property
    def anchors(self) -> tuple[Tensor, Tensor]:
        """The anchors and strides that the head has cached for the last input size."""
        return self._head.anchors, self._head.strides
