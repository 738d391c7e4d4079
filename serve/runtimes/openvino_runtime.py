"""OpenVINO on the CPU."""

import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from serve.base.environment import get_cpu_count
from serve.media.images import Pixels
from serve.media.resize import get_image_size
from serve.model.decoding import Rows, candidate_rows
from serve.runtimes.base import MAX_CPU_STREAMS, Graph, Session
from serve.runtimes.compiled_cache import compile_cached
from serve.runtimes.sparse_head import split_off_box_branch

MAX_CACHED_SHAPES = 8

# OpenVINO initialises its NumPy conversions on first use, and deadlocks if two threads do so concurrently.
ov.Tensor(np.zeros(1, ov.Type.u8.to_dtype()), shared_memory=True).data.copy()


class OpenVinoRuntime:
    """Runs a graph on the CPU. With `sparse`, boxes are computed only where a class score passes the threshold."""

    name = "openvino"

    def __init__(self, graph: Graph, sparse: bool = True) -> None:
        self.streams = min(get_cpu_count(), MAX_CPU_STREAMS)
        self._graph = graph
        self._core = ov.Core()
        self._model = self._core.read_model(graph.file)
        self._sparse_head = None
        if sparse:
            self._model, self._sparse_head = split_off_box_branch(self._model, graph.head)

    def session(self, input_wh: tuple[int, int] | None, streams: int) -> Session:
        """Compile for `input_wh`, or for a dynamic shape if None, and for `streams` concurrent callers."""
        if input_wh is None and self._graph.precision == "int8" and _has_amx():
            # With AMX, OpenVINO crashes on INT8 graphs of dynamic shape (openvino#37577).
            get_session: Callable[..., Session] = lru_cache(MAX_CACHED_SHAPES)(self.session)
            return lambda image, min_score: get_session(get_image_size(image), streams)(image, min_score)
        settings: dict[str, Any] = {
            "NUM_STREAMS": streams,
            "INFERENCE_NUM_THREADS": get_cpu_count(),
            "ENABLE_CPU_PINNING": False,  # The decoder and encoder share these cores.
        }
        if self._graph.precision != "fp16":
            settings["INFERENCE_PRECISION_HINT"] = "f32"  # The default is the CPU's fastest 16-bit type.
        key = self._graph.digest and f"{self._graph.digest} {input_wh} {self._sparse_head is not None}"
        compiled = compile_cached(self._core, lambda: self._add_preprocessing(input_wh), settings, key)
        thread_local = threading.local()

        def run_inference(image: Pixels, min_score: float) -> Rows:
            if not hasattr(thread_local, "request"):
                thread_local.request = compiled.create_infer_request()
            results = thread_local.request.infer(image[None], share_inputs=True, share_outputs=True)
            outputs = [result[0] for result in results.values()]
            if self._sparse_head:
                return self._sparse_head(outputs[0::2], outputs[1::2], min_score)
            return candidate_rows(outputs[0], self._graph.head, min_score)

        return run_inference

    def _add_preprocessing(self, input_wh: tuple[int, int] | None) -> Any:
        """Return a copy of the model that takes uint8 NHWC input. With the sparse head, its outputs are NHWC too."""
        model = self._model.clone()
        if input_wh:
            model.reshape([1, 3, input_wh[1], input_wh[0]])
        processor = ov.preprocess.PrePostProcessor(model)
        processor.input().tensor().set_element_type(ov.Type.u8).set_layout(ov.Layout("NHWC"))
        processor.input().model().set_layout(ov.Layout("NCHW"))
        processor.input().preprocess().convert_element_type(ov.Type.f32).scale(255.0)
        for index in range(len(model.outputs) if self._sparse_head else 0):
            processor.output(index).model().set_layout(ov.Layout("NCHW"))
            processor.output(index).tensor().set_layout(ov.Layout("NHWC")).set_element_type(ov.Type.f32)
        return processor.build()


def _has_amx() -> bool:
    cpuinfo_path = Path("/proc/cpuinfo")
    return cpuinfo_path.exists() and "amx_int8" in cpuinfo_path.read_text()
