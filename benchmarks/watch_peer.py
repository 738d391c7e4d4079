"""Stock ultralytics on several cameras, with a thread and a model for each.

python benchmarks/watch_peer.py EXPORT SETTINGS_JSON URL...

It prints a camera's number for each result. watch_cameras.py runs it.
"""

import json
import os
import sys
from threading import Thread

sys.modules["openvino_telemetry"] = None
from ultralytics import YOLO  # noqa: E402


def run_camera(number: int, model: YOLO, url: str) -> None:
    for _ in model.predict(url, stream=True, verbose=False, **json.loads(sys.argv[2])):
        os.write(1, b"%d\n" % number)


for number, url in enumerate(sys.argv[3:]):
    thread = Thread(target=run_camera, args=(number, YOLO(sys.argv[1], task="detect"), url))
    thread.start()
thread.join()  # Once the main thread has ended, Python lets no library start a thread pool.
