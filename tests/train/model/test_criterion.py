from types import SimpleNamespace

import pytest
import torch

from train.model import assigner
from train.model.batch import Batch
from train.model.criterion import Criterion
from train.model.ultralytics_api import DetectionModel
from train.recipes import PLAIN_BCE, PLAIN_CIOU, resolve_config

BOXES = [[0.5, 0.5, 0.4, 0.3], [0.2, 0.3, 0.1, 0.4], [0.7, 0.6, 0.5, 0.5], [0.55, 0.45, 0.05, 0.07]]
BRANCHES = ("cv2", "cv3", "one2one_cv2", "one2one_cv3")


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return DetectionModel("yolov10n.yaml", nc=2, verbose=False).train()


def build_batch(boxes, ignored=(), unlabelled=()):
    """`boxes` are centres and sizes as fractions of the image. The first two are in image 0."""
    centres, sizes = (128 * torch.tensor(boxes).reshape(-1, 4)).chunk(2, 1)
    numbers = torch.arange(len(boxes))[:, None]
    objects = torch.cat([numbers // 2, centres - sizes / 2, centres + sizes / 2, numbers % 2], 1)
    images = torch.rand(2, 3, 128, 128, generator=torch.Generator().manual_seed(0))
    regions = (torch.tensor(rows, dtype=torch.float32).reshape(-1, 6) for rows in (ignored, unlabelled))
    return Batch.collate(images, *([rows[rows[:, 0] == i, 1:] for i in (0, 1)] for rows in (objects, *regions)))


def to_ultralytics_batch(batch):
    image, slot = batch.objects.any(2).nonzero(as_tuple=True)
    low, high = (batch.objects[image, slot, :4] / 128).chunk(2, 1)
    return {
        "batch_idx": image,
        "cls": batch.objects[image, slot, 4],
        "bboxes": torch.cat([(low + high) / 2, high - low], 1),
    }


def compute_loss_and_gradients(model, loss_function, boxes=BOXES, dtype=torch.float32):
    model.zero_grad()
    batch = build_batch(boxes)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        outputs = model(batch.images)
    loss = loss_function(outputs, batch)[0].sum()
    loss.backward()
    return loss.item(), {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def build_criterion(model, *settings, epoch=1):
    criterion = Criterion(model, resolve_config({"data": ".", "epochs": 5}, *settings))
    criterion.start_epoch(epoch)
    return criterion


def build_stock_criterion(model, epoch=0):
    model.args = SimpleNamespace(box=7.5, cls=0.5, dfl=1.5, epochs=5)
    criterion = model.init_criterion()
    for _ in range(epoch):
        criterion.update()
    return lambda outputs, batch: criterion(outputs, to_ultralytics_batch(batch))


def find_changed_branches(first, second):
    return {
        branch
        for branch in BRANCHES
        for name in first
        if f"23.{branch}." in name and (first[name] - second[name]).norm() > 1e-3 * first[name].norm() + 1e-6
    }


@pytest.mark.parametrize("epoch", [0, 3])
def test_neutral_settings_give_the_stock_loss_and_gradients(model, epoch):
    loss, gradients = compute_loss_and_gradients(model, build_criterion(model, {"recipe": "stock"}, epoch=epoch))
    stock_loss, stock_gradients = compute_loss_and_gradients(model, build_stock_criterion(model, epoch))
    assert loss == pytest.approx(stock_loss, rel=1e-6)
    torch.testing.assert_close(gradients, stock_gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "epoch", "branches"),
    [
        pytest.param({}, 1, set(BRANCHES), id="default"),
        pytest.param({}, 0, {"cv3", "one2one_cv3"}, id="warm-up"),
        pytest.param(PLAIN_BCE, 1, {"cv2", "one2one_cv2"}, id="box-only"),
        pytest.param(PLAIN_CIOU, 1, {"cv3", "one2one_cv3"}, id="class-only"),
    ],
)
def test_each_loss_changes_its_branch_of_both_heads(model, settings, epoch, branches):
    _, neutral = compute_loss_and_gradients(model, build_criterion(model, PLAIN_BCE, PLAIN_CIOU))
    _, gradients = compute_loss_and_gradients(model, build_criterion(model, settings, epoch=epoch))
    assert find_changed_branches(neutral, gradients) == branches


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("boxes", [[], [[0.5, 0.5, 1 / 128, 1 / 128]], [BOXES[0], BOXES[0]]])
def test_loss_and_gradients_are_finite(model, boxes, recipe, dtype):
    loss, gradients = compute_loss_and_gradients(model, build_criterion(model, {"recipe": recipe}), boxes, dtype)
    assert loss > 0 and all(gradient.isfinite().all() for gradient in gradients.values())


@pytest.mark.parametrize(("recipe", "is_fitted"), [("default", True), ("paper", False)])
def test_the_knee_comes_from_the_warm_up_unless_it_is_fixed(model, recipe, is_fitted):
    criterion = build_criterion(model, {"recipe": recipe}, epoch=0)
    compute_loss_and_gradients(model, criterion)
    for head in criterion.finish_epoch(0).values():
        assert (head["k"] < 0.25) == is_fitted


@pytest.mark.parametrize(("class_id", "silenced"), [(1, [False, True]), (-1, [True, True])], ids=["crowd", "DontCare"])
def test_an_ignored_box_is_neither_object_nor_background(model, class_id, silenced):
    batch = build_batch([], ignored=[[1, 0, 0, 128, 64, class_id]])
    outputs = model(batch.images)
    scores = outputs["one2many"]["scores"]
    (gradient,) = torch.autograd.grad(build_criterion(model)(outputs, batch)[0], scores)
    finest = gradient[..., :256].view(2, 2, 16, 16)
    assert [bool((finest[1, c, :8] == 0).all()) for c in (0, 1)] == silenced
    assert (finest[1, :, 8:] > 0).all() and (finest[0] > 0).all()


def test_only_labelled_objects_are_negatives_for_an_unlabelled_class(model):
    batch = build_batch(BOXES[:1], unlabelled=[[0, 0, 0, 128, 128, 1]])
    outputs = model(batch.images)
    heads = [outputs[head]["scores"] for head in ("one2one", "one2many")]
    gradients = torch.autograd.grad(build_criterion(model)(outputs, batch)[0], heads)
    assert [int((gradient[0, 1] > 0).sum()) for gradient in gradients] == [1, 5], "the positive anchors of each head"
    assert all((gradient[0, 0] != 0).all() and (gradient[1] > 0).all() for gradient in gradients)


def test_anchors_are_exact_when_the_network_runs_in_bfloat16(model):
    # At 2560 px a row has 320 cells, and bfloat16 cannot represent their centres exactly.
    batch = Batch(torch.zeros(1, 3, 32, 2560), torch.tensor([[[2401.0, 4, 2431, 28, 0]]]), *torch.zeros(2, 1, 0, 5))
    torch.manual_seed(0)
    raw = {"boxes": torch.randn(1, 64, 1680).bfloat16(), "scores": torch.randn(1, 2, 1680).bfloat16()}

    def loss(dtype):
        feats = [torch.zeros(1, 1, 32 // stride, 2560 // stride, dtype=dtype) for stride in (8, 16, 32)]
        return build_criterion(model)(dict.fromkeys(("one2one", "one2many"), raw | {"feats": feats}), batch)[0]

    assert loss(torch.bfloat16) == loss(torch.float32)


@pytest.mark.parametrize("boxes", [BOXES, BOXES[:1], []])
def test_dense_assignment_equals_sparse_assignment(model, monkeypatch, boxes):
    settings = {"box_loss": {"average_alpha": True}}
    sparse = build_criterion(model, settings)
    dense = build_criterion(model, settings)
    loss, gradients = compute_loss_and_gradients(model, sparse, boxes)
    monkeypatch.setattr(assigner, "is_dense", lambda *_: True)
    dense_loss, dense_gradients = compute_loss_and_gradients(
        model, lambda out, batch: dense(out, batch.pad_to_power_of_two()), boxes
    )
    assert dense_loss == pytest.approx(loss, rel=1e-5)
    torch.testing.assert_close(dense_gradients, gradients, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(dense.state_dict(), sparse.state_dict())


def test_state_saved_by_an_earlier_release_loads(model):
    criterion = build_criterion(model)
    criterion.load_state_dict({"stateful.0.knee": torch.tensor(0.125), "stateful.2.p_hat": torch.tensor(0.25)}, False)
    assert criterion.box_losses[0].knee == 0.125 and criterion.class_losses[0].p_hat == 0.25
