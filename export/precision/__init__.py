"""FP16 conversion, INT8 quantization, and their accuracy validation."""
