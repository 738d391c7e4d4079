"""Conversion to ONNX and OpenVINO, quantization, and verification of the exported model."""

from serve.base.environment import disable_runtime_telemetry

disable_runtime_telemetry()  # Before any module of this package imports OpenVINO.
