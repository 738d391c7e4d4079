"""The quantizer, on a stock YOLOv10 with random weights."""

import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from export.checks.tensorrt_fit import check_tensorrt_fit
from export.graph.conversion import write_onnx
from export.precision.int8 import calibrate_activations, simulate_in_float, to_int8
from export.precision.rounding import round_weight
from export.precision.statistics import measure_activations
from export.yolov10.network import build_baseline
from serve.model.letterbox import to_float_nchw

IMAGE = np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8)
# The first quantized layer's activation. Random weights amplify any rounding in the later ones.
PROBE_TENSOR = "/model.3/act/Mul_output_0"


@pytest.fixture(scope="module")
def fp32_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("stock") / "model.onnx"
    write_onnx(build_baseline("yolov10n", 3, 64), "nms-free", 128, path)
    return onnx.load(path)


@pytest.fixture(scope="module")
def quantized(fp32_model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "onnxruntime", None)  # It has no build for Python 3.15.
        ranges = calibrate_activations(fp32_model, [IMAGE], "gpu")
        return {device: to_int8(fp32_model, ranges, device, []) for device in ("cpu", "gpu")}


def list_quantized_layers(model):
    return [node.name for node in model.graph.node if node.op_type == "Conv" and "dequantized" in node.input[1]]


def test_the_graph_has_the_three_pooling_layers_of_a_stock_export(fp32_model):
    assert sum(node.op_type == "MaxPool" for node in fp32_model.graph.node) == 3


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_the_class_branches_stay_in_float(quantized, device):
    onnx.checker.check_model(quantized[device], full_check=True)
    layers = list_quantized_layers(quantized[device])
    assert len(layers) > 40
    assert not [name for name in layers if "one2one_cv3" in name]


def test_float_blocks_are_not_quantized(fp32_model, quantized):
    model = to_int8(fp32_model, calibrate_activations(fp32_model, [IMAGE], "cpu"), "cpu", ["/model.4/"])
    expected = [name for name in list_quantized_layers(quantized["cpu"]) if not name.startswith("/model.4/")]
    assert list_quantized_layers(model) == expected


def test_two_products_of_a_cpu_graph_cannot_saturate_an_int16(quantized):
    initializers = quantized["cpu"].graph.initializer
    weights = [numpy_helper.to_array(tensor) for tensor in initializers if tensor.name.endswith("weight/quantized")]
    assert 0 < 2 * 255 * max(int(abs(weight).max()) for weight in weights) <= np.iinfo(np.int16).max


def test_gpu_graph_passes_the_tensorrt_check(quantized, tmp_path):
    onnx.save(quantized["gpu"], tmp_path / "model.onnx")
    assert check_tensorrt_fit(tmp_path / "model.onnx").passed


def test_the_float_simulation_matches_the_qdq_operators(quantized):
    onnxruntime = pytest.importorskip("onnxruntime")

    def compute_probe(model):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        probe = onnx.load_from_string(model.SerializeToString())
        probe.graph.output.add(name=PROBE_TENSOR)
        session = onnxruntime.InferenceSession(probe.SerializeToString(), options)
        return session.run([PROBE_TENSOR], {"images": to_float_nchw(IMAGE[None])})[0]

    np.testing.assert_allclose(
        compute_probe(simulate_in_float(quantized["gpu"])), compute_probe(quantized["gpu"]), atol=1e-4
    )


def test_statistics_cover_every_image(fp32_model):
    images = [IMAGE, IMAGE // 40]
    bright, dark = (measure_activations(fp32_model, [PROBE_TENSOR], [image])[PROBE_TENSOR] for image in images)
    both = measure_activations(fp32_model, [PROBE_TENSOR], images)[PROBE_TENSOR]
    assert bright.maximum != dark.maximum
    assert (both.minimum, both.maximum) == (min(bright.minimum, dark.minimum), max(bright.maximum, dark.maximum))
    np.testing.assert_allclose(both.channel_means, bright.channel_means + dark.channel_means, atol=1e-5)


@pytest.mark.parametrize("kernel_side", [1, 3])
def test_rounding_keeps_the_response_to_brightness_better_than_round_to_nearest(kernel_side):
    rng = np.random.default_rng(0)
    weight = rng.uniform(-60, 60, (32, 64, kernel_side, kernel_side))
    direction = rng.normal(size=64)
    input_means = np.linspace(0, 1, 20)[:, None] * direction
    compensated_error, nearest_error = (
        abs((integers - weight).sum(axis=(2, 3)) @ direction).mean()
        for integers in (round_weight(weight, input_means, 63), np.rint(weight))
    )
    assert compensated_error < nearest_error / 3


@pytest.mark.parametrize("group_count", [1, 3])
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_weight_rounding_does_not_shift_the_output_channels(device, group_count):
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 19]>
        network (float[1, 3, 128, 128] images) => (float[1, 12, 126, 126] output) {{
            activation = Sigmoid(images)
            output = Conv<group = {group_count}>(activation, weight, bias)
        }}""")
    model.graph.node[1].name = "/model.3/conv/Conv"
    weight = np.random.default_rng(0).normal(size=(12, 3 // group_count, 3, 3)).astype(np.float32)
    bias = np.zeros(12, np.float32)
    model.graph.initializer.extend([numpy_helper.from_array(weight, "weight"), numpy_helper.from_array(bias, "bias")])
    image = (IMAGE * [1, 0.7, 0.4]).astype(np.uint8)
    quantized_model = to_int8(model, calibrate_activations(model, [image], device), device, [])
    inputs = {"images": to_float_nchw(image[None])}
    expected, actual = (ReferenceEvaluator(graph).run(None, inputs)[0] for graph in (model, quantized_model))
    assert abs((actual - expected).mean(axis=(0, 2, 3))).max() < 0.002
