"""Building, checking and running engines, on a simulated GPU. The tests marked `gpu` use a real one."""

import gc
import shutil
import sys
from unittest.mock import Mock

import pytest
from cuda import pathfinder
from polygraphy.backend import trt
from simulated_gpu import Cuda, create_tensorrt_mock

from export.graph.baselines import extract_baselines
from export.verification import verify_model
from pipeline.models import load_model
from serve import Detector, LowsightError
from serve.model.card import ModelCard
from serve.runtimes import nvidia
from train.sample import VIDEO_SEEDS, render_scene

CUDA_RUNTIME = nvidia.load_cuda_runtime


@pytest.fixture
def gpu(monkeypatch):
    cuda = Cuda()
    monkeypatch.setitem(sys.modules, "tensorrt", create_tensorrt_mock(cuda, 192))
    monkeypatch.setattr(nvidia, "get_gpu_info", lambda: nvidia.GpuInfo("Orin", 16, 62))
    monkeypatch.setattr(nvidia, "load_cuda_runtime", lambda: cuda)
    monkeypatch.setattr(trt, "engine_bytes_from_network", lambda network, *_, **__: network._model_bytes)
    yield cuda
    gc.collect()
    sys.modules.pop("serve.runtimes.tensorrt_runtime", None)
    assert not cuda.allocations


@pytest.fixture
def directory(model_directories, tmp_path):
    return shutil.copytree(model_directories["nms-free"], tmp_path / "model")


def test_verify_builds_an_engine_which_detect_then_prefers(gpu, directory, info_log):
    on_cpu = Detector(directory)
    assert on_cpu.runtime.name != "tensorrt" and "lowsight verify" in info_log.text
    assert verify_model(directory, ModelCard.load(directory), ["tensorrt"], top_k="outside").checks["parity"].passed
    on_gpu = Detector(directory)
    image = render_scene(VIDEO_SEEDS["fog"], 0)[0]
    assert on_gpu.runtime.name == "tensorrt" and gpu.launches
    for rgb in (image, image[:, ::-1], image[:, :300], image[:, 300:600], image):
        assert on_gpu(rgb).xyxy == pytest.approx(on_cpu(rgb).xyxy, abs=0.1)


def test_a_default_export_without_a_gpu_builds_its_engine_on_one_later(fallback_model, gpu, tmp_path):
    card = ModelCard.load(directory := shutil.copytree(fallback_model, tmp_path / "model"))
    assert card.get_precision("gpu") == "fp16"
    report = verify_model(directory, card, ["tensorrt"])
    assert report.checks["graph"].passed and report.checks["precision"].figures["runtimes"]["tensorrt"]["passed"]


def test_each_tensorrt_version_gets_a_separate_engine(gpu, directory):
    load_model(directory, "tensorrt")
    sys.modules["tensorrt"].__version__ = "11.4.1"
    assert load_model(directory, None).runtime.name == "tensorrt"
    names = sorted(path.name.rpartition("-")[0] for path in directory.glob("tensorrt/*"))
    assert names == ["orin-16sm-62gb-trt10.3.0", "orin-16sm-62gb-trt11.4.1"]


def test_jetpack_6_0_is_rejected_before_building(gpu, directory, info_log):
    sys.modules["tensorrt"].__version__ = "8.6.2"
    with pytest.raises(LowsightError, match=r"JetPack 6\.1"):
        load_model(directory, "tensorrt")
    assert load_model(directory).runtime.name == "openvino" and "JetPack 6.1" in info_log.text
    assert not (directory / "tensorrt").exists()


def test_a_missing_cuda_runtime_is_named_before_anything_is_built(gpu, directory, monkeypatch):
    monkeypatch.setattr(nvidia, "load_cuda_runtime", CUDA_RUNTIME.__wrapped__)
    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", Mock(side_effect=pathfinder.DynamicLibNotFoundError))
    with pytest.raises(LowsightError, match="pip install nvidia-cuda-runtime"):
        load_model(directory, "tensorrt")
    assert not (directory / "tensorrt").exists()


def test_engine_that_fails_verification_is_deleted(gpu, directory, monkeypatch):
    with extract_baselines(directory, ModelCard.load(directory), ["model.onnx"]) as baselines:
        baseline_bytes = baselines["model.onnx"].read_bytes()
    monkeypatch.setattr(trt, "engine_bytes_from_network", lambda *_, **__: baseline_bytes)
    with pytest.raises(LowsightError, match="engine failed verification"):
        load_model(directory, "tensorrt")
    assert not list(directory.glob("tensorrt/*"))
