"""The PyTorch model: checkpoints, pretrained weights, the training loss, and all uses of ultralytics."""
