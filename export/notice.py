"""NOTICE.txt: the licence and privacy notice of a directory that contains a model."""

from pathlib import Path

from export.reference import MAX_REFERENCE_FRAMES, REFERENCE_FILE
from serve.base.files import write_text

NOTICE_FILE = "NOTICE.txt"
LICENCE_NOTICE = """\
Licence: AGPL-3.0-only, https://www.gnu.org/licenses/agpl-3.0.html

This is a YOLOv10 model exported by Lowsight. YOLOv10, its pretrained weights and ultralytics are under the
GNU Affero General Public License v3.0. The terms of the training data may apply too.
"""
FRAMES_NOTICE = f"""
Privacy: {REFERENCE_FILE} holds up to {MAX_REFERENCE_FRAMES} of your frames, from the data used for training or export.
Anyone who has this directory can view them. `lowsight verify` and TensorRT engine builds need that file.
"""


def write_notice(output_directory: Path, has_frames: bool) -> None:
    """Write the model's licence and, if `has_frames`, a notice that the directory contains reference frames."""
    write_text(output_directory / NOTICE_FILE, LICENCE_NOTICE + (FRAMES_NOTICE if has_frames else ""))
