import subprocess

import av
import numpy as np
import pytest
from PIL import Image

from serve import Detector
from serve.apps.detect.job import run_detection

GRAY_LEVELS = [30, 118, 200, 250]


@pytest.mark.parametrize("transfer", ["arib-std-b67", "smpte2084"], ids=["HLG", "PQ"])
def test_hdr_video_is_converted_to_its_sdr_levels(transfer, blob_model, require_executable, tmp_path):
    Image.fromarray(np.array([GRAY_LEVELS], np.uint8).repeat(180, 0).repeat(80, 1)).convert("RGB").save(
        tmp_path / "a.png"
    )
    to_hdr = f"zscale=tin=bt709:pin=bt709:t={transfer}:p=bt2020:m=2020_ncl:r=tv:npl=203,format=yuv420p10le"
    tags = f"-color_trc {transfer} -color_primaries bt2020 -colorspace bt2020nc"
    arguments = f"-v error -loop 1 -i a.png -frames:v 2 -vf {to_hdr} -c:v libx264 {tags} hdr.mp4".split()
    subprocess.run([require_executable("ffmpeg"), *arguments], cwd=tmp_path, check=True)
    run_detection(Detector(blob_model, conf=0.9), [str(tmp_path / "hdr.mp4")], tmp_path / "out")
    assert '"lamp"' in (tmp_path / "out/detections.jsonl").read_text()  # Unconverted, white is a grey of 0.74 or less.
    with av.open(tmp_path / "out/hdr.mp4") as container:
        frame = next(container.decode(video=0))
    assert frame.color_trc == 1 and frame.to_ndarray(format="rgb24")[90, 40::80, 1] == pytest.approx(GRAY_LEVELS, abs=8)
