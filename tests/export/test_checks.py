import random
import time

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from export.checks.graph import check_graph
from export.checks.latency import check_latency
from export.checks.parity import check_parity
from export.checks.result import CheckResult, Verification, log_check_result
from export.graph.baselines import extract_baselines
from serve.model.card import ModelCard
from serve.runtimes import Graph, open_runtime


def find_node(graph, operator):
    return next(node for node in graph.node if node.op_type == operator)


def change_weights(graph):
    graph.initializer[0].CopyFrom(numpy_helper.from_array(numpy_helper.to_array(t := graph.initializer[0]) * 2, t.name))


def add_layer(graph):
    last = graph.node[-1]
    last.output[0] = "before"
    graph.node.append(helper.make_node("Relu", ["before"], ["output0"]))


def change_operator(graph):
    find_node(graph, "Sigmoid").op_type = "Tanh"


def change_attribute(graph):
    next(a for a in find_node(graph, "Resize").attribute if a.name == "mode").s = b"linear"


def rewire_input(graph):
    find_node(graph, "Add").input[1] = find_node(graph, "Add").input[0]


def widen_weight(graph):
    weight = graph.initializer[0]
    weight.CopyFrom(numpy_helper.from_array(np.repeat(numpy_helper.to_array(weight), 2, axis=0), weight.name))


@pytest.mark.parametrize(
    ("edit", "difference"),
    [
        (change_weights, None),
        (add_layer, "differs"),
        (change_operator, "operator Tanh"),
        (change_attribute, "attributes"),
        (rewire_input, "wiring"),
        (widen_weight, "differs"),
    ],
)
def test_the_graph_may_differ_only_in_its_weights(quickstart, tmp_path, edit, difference):
    directory = quickstart[0] / "model"
    model = onnx.load(directory / "model.onnx")
    edit(model.graph)
    onnx.save(model, tmp_path / "edited.onnx")
    with extract_baselines(directory, ModelCard.load(directory), ["model.onnx"]) as baselines:
        result = check_graph(tmp_path / "edited.onnx", baselines["model.onnx"], (192, 128))
    assert result.passed == (difference is None)
    assert (difference or "equals") in result.summary


class NoisyMachine:
    """A clock under drifting load, with jitter and with stalls of many times a run's length."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.now = 0.0
        self.load = 1.0

    def create_loader(self, seconds):
        def run():
            self.load = min(4, max(1, self.load * self.rng.lognormvariate(0, 0.1)))
            stall = 10 * (self.rng.random() < 0.1)
            self.now += seconds * (self.load * self.rng.lognormvariate(0, 0.25) + stall)

        return lambda: run


def check_simulated_latency(slowdown, seed):
    machine = NoisyMachine(seed)
    return check_latency(machine.create_loader(slowdown), machine.create_loader(1), lambda: machine.now)


@pytest.mark.parametrize(
    ("slowdown", "majority_status", "excluded_status"),
    [(1.0, "passed", "failed"), (1.15, "unclear", "passed"), (1.4, "failed", "passed")],
)
def test_noise_neither_fails_an_equal_model_nor_passes_a_slow_one(slowdown, majority_status, excluded_status):
    statuses = [check_simulated_latency(slowdown, seed).status for seed in range(30)]
    assert excluded_status not in statuses and statuses.count(majority_status) > 15


def test_timings_are_pooled_over_loads():
    now = [0.0]
    slowdowns = iter([1.3, 1.3, 1.0])

    def create_timed_call(seconds):
        return lambda: now.append(now[-1] + seconds)

    assert not check_latency(
        lambda: create_timed_call(next(slowdowns)), lambda: create_timed_call(1), lambda: now[-1]
    ).passed


def test_unclear_latency_neither_passes_nor_blocks_export(info_log):
    result = log_check_result("latency", check_simulated_latency(1.1, seed=0))
    report = Verification({"graph": CheckResult("passed", "equal"), "latency": result}, ["openvino"], {})
    report.require_usable("")
    assert report.to_json()["status"] == report.to_json()["latency"]["status"] == "unclear"
    assert report.to_json()["latency"]["passed"] is None
    assert "unclear" in info_log.text and "passed" not in info_log.text


def test_tripled_inference_time_fails(quickstart):
    session = open_runtime(
        Graph(quickstart[0] / "model/model.onnx", ModelCard.load(quickstart[0] / "model").head), "openvino"
    ).session((192, 128), streams=1)
    frame = np.zeros((128, 192, 3), np.uint8)
    assert check_latency(
        lambda: lambda: [session(frame, 0.5) for _ in range(3)], lambda: lambda: session(frame, 0.5), time.process_time
    ).failed


def create_rows(top_score=0.9):
    corners = np.random.default_rng(0).uniform(0, 600, (300, 2))
    return np.column_stack([corners, corners + 30, top_score * 0.9 ** np.arange(300), np.arange(300) % 3])


@pytest.mark.parametrize("top_score", [0.9, 0.002])
@pytest.mark.parametrize(
    ("change", "passes"),
    [
        pytest.param(lambda rows: np.add(rows, [0.01, 0, 0, 0, 0, 0]), True, id="rounding"),
        pytest.param(lambda rows: rows[[1, 0, *range(2, 300)]], True, id="order"),
        pytest.param(lambda rows: rows * [1, 1, 1, 1, 0.95, 1], False, id="scaled-scores"),
        pytest.param(lambda rows: np.add(rows, [2, 0, 2, 0, 0, 0]), False, id="shifted"),
        pytest.param(lambda rows: np.add(rows, [-1, 0, 1, 0, 0, 0]), False, id="resized"),
        pytest.param(
            lambda rows: np.vstack([rows[:1] + np.array([99, 0, 99, 0, 0, 0]), rows[:-1]]), False, id="spurious"
        ),
        pytest.param(lambda rows: rows * [1, 1, 1, 1, 1, 0], False, id="classes"),
        pytest.param(lambda rows: rows[1:], False, id="missing"),
        pytest.param(lambda rows: rows[[0, *range(299)]], False, id="repeated"),
        pytest.param(lambda rows: rows * np.nan, False, id="nan"),
    ],
)
def test_parity(change, passes, top_score):
    assert check_parity([change(create_rows(top_score))], [create_rows(top_score)]).passed == passes


@pytest.mark.parametrize("spurious_count", [1, 200])
def test_parity_detects_spurious_boxes_below_the_top_50(spurious_count):
    expected = create_rows()
    expected[:, 4] = np.concatenate([np.linspace(0.9, 0.5, 100), np.linspace(0.1, 0.01, 200)])
    actual = expected.copy()
    actual[100 : 100 + spurious_count, 4] = 0.39
    assert check_parity([actual], [expected], threshold=0.25).failed


def test_parity_with_nothing_to_compare_does_not_pass():
    assert not check_parity([np.ones((300, 6))], [np.ones((300, 6))]).passed
