"""The stock ultralytics baseline, as a script that imports nothing from Lowsight.

python baseline.py export CHECKPOINT SETTINGS_JSON
python baseline.py predict MODEL SETTINGS_JSON
"""

import json
import sys
from pathlib import Path
from typing import Any


def run_prediction(model: Any, settings: dict[str, Any]) -> None:
    """Run `yolo predict`, and write a line of JSON for each frame as Lowsight does."""
    output_directory = Path(settings["project"])
    output_directory.mkdir(parents=True)
    with (output_directory / "detections.jsonl").open("w", encoding="utf-8", buffering=1) as lines:
        for result in model.predict(**settings, name="saved", stream=True, verbose=False):
            detections = [
                {"xyxy": row[:4], "score": row[4], "label": result.names[int(row[5])]}
                for row in result.boxes.data.tolist()
            ]
            lines.write(json.dumps({"detections": detections, "milliseconds": result.speed}) + "\n")


if __name__ == "__main__":
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    from ultralytics import YOLO

    verb, weights, settings = sys.argv[1:]
    if verb == "export":
        print(YOLO(weights).export(**json.loads(settings)))
    else:
        run_prediction(YOLO(weights, task="detect"), json.loads(settings))
