from functools import partial

import pytest

from export import verification
from export.checks.result import CheckResult, merge_results
from export.precision import accuracy, calibration, quantizer, selection
from pipeline.export import export
from serve.model.card import ModelCard
from serve.model.decoding import HEADS


@pytest.fixture(scope="module", autouse=True)
def stub_latency_check():
    """Run the model and its baseline once instead of timing them, which takes up to 360 pairs under load."""

    def run_once(*loaders):
        for load in loaders:
            load()()
        return CheckResult("unclear", "not timed")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(verification, "check_latency", run_once)
        patch.setattr(quantizer, "check_latency", run_once)
        yield


@pytest.fixture(scope="session")
def limit_size_classes():
    """Return a function that limits the required size classes to those that the sample model was trained on."""
    return lambda patch: patch.setattr(accuracy, "SIZE_CLASSES", ["small", "medium"])


@pytest.fixture(scope="session")
def model_directories(quickstart, trained_weights, build_once):
    """An FP32 model directory for each head."""
    directories = {ModelCard.load(quickstart[0] / "model").head: quickstart[0] / "model"}
    (other_head,) = set(HEADS) - set(directories)
    return directories | {
        other_head: build_once(other_head, partial(export, trained_weights, precision="fp32", head=other_head))
    }


@pytest.fixture(scope="session")
def fallback_model(trained_weights, build_once, limit_size_classes):
    """A default export whose INT8 graph passed the accuracy check, and then failed verification on one runtime."""
    failure = merge_results({"onnxruntime": CheckResult("failed", "loses boxes")}, "runtimes", "on ")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantizer, "to_int8", lambda fp32_model, *_: fp32_model)
        patch.setattr(quantizer, "check_latency", lambda *_: CheckResult("passed", ""))
        limit_size_classes(patch)
        patch.setattr(calibration, "TEST_COPIES", 2)
        patch.setattr(selection, "_has_native_fp16", lambda: False)
        patch.setattr(verification, "_check_precision", lambda *_: failure)
        return build_once("stepped-back", partial(export, trained_weights))
