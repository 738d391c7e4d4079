"""The ultralytics baseline of the benchmarks makes no network request."""

import sys

from pipeline.bench import candidates

# A stub of ultralytics' exporter that writes the environment variables that it inherits.
EXPORTER = """import os, pathlib, sys
pathlib.Path(sys.argv[2]).write_text(str([os.environ.get(name) for name in ("YOLO_OFFLINE", "YOLO_AUTOINSTALL")]))
print(sys.argv[2])"""


def test_baseline_runs_offline_and_installs_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(candidates, "BASELINE_COMMAND", [sys.executable, "-c", EXPORTER])
    monkeypatch.setenv("YOLO_OFFLINE", "0")
    monkeypatch.setenv("YOLO_AUTOINSTALL", "1")
    (checkpoint := tmp_path / "model.pt").write_bytes(b"")
    assert (
        candidates.export_with_ultralytics(checkpoint, {"format": "onnx"}, [], [], tmp_path / "peers").read_text()
        == "['1', '0']"
    )
