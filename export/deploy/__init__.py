"""TensorRT engines, and deployment files for DeepStream, Triton, Frigate and systemd."""
