"""A model directory whose graph returns the bounding box of the bright pixels, so that its output is known exactly."""

import numpy as np
import onnx
import onnx.parser
from media import BOX, create_image

from export.reference import REFERENCE_FILE, ReferenceData
from serve.base.files import compute_sha256
from serve.model.card import OUTPUT_LAYOUTS, InputSpec, ModelCard, Provenance, Thresholds

# The score is the maximum of the red channel. The box bounds the pixels whose red value exceeds 0.7.
GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
blob (float[1, 3, height, width] images) => (float[1, 300, 6] output0)
<int64[1] zero = {0}, int64[1] one = {1}, int64[3] row_shape = {1, 1, 6}, int64[6] pads = {0, 0, 0, 0, 299, 0},
 float threshold = {0.7}, float[1] class_id = {0}, int64[1] flat = {-1}>
{
    red = Slice(images, zero, one, one)
    is_bright = Greater(red, threshold)
    bright = Cast<to = 1>(is_bright)
    columns = ReduceMax<axes = [0, 1, 2], keepdims = 0>(bright)
    rows = ReduceMax<axes = [0, 1, 3], keepdims = 0>(bright)
    first_column = ArgMax(columns)
    first_row = ArgMax(rows)
    left = Cast<to = 1>(first_column)
    top = Cast<to = 1>(first_row)
    box_width = ReduceSum(columns)
    box_height = ReduceSum(rows)
    right = Add(left, box_width)
    bottom = Add(top, box_height)
    max_red = ReduceMax(red)
    score = Reshape(max_red, flat)
    values = Concat<axis = 0>(left, top, right, bottom, score, class_id)
    row = Reshape(values, row_shape)
    output0 = Pad(row, pads)
}
"""


def write_blob_model(directory, name="lamp"):
    """Write the graph, its reference output and a model card with the single class `name`. Return `directory`."""
    onnx.save(onnx.parser.parse_model(GRAPH), directory / "model.onnx")
    (directory / "reference").mkdir()
    image = create_image((320, 192))
    ReferenceData([image], [np.array([[*BOX, 1, 0], [0] * 6], np.float32)]).save(directory)
    unset_fields = dict.fromkeys(("recipe", "map50", "map50_95"))
    ModelCard(
        names=[name],
        input=InputSpec(size=320),
        head="nms-free",
        output=OUTPUT_LAYOUTS["nms-free"],
        thresholds=Thresholds(conf=0.7),
        files={file_name: compute_sha256(directory / file_name) for file_name in ("model.onnx", REFERENCE_FILE)},
        provenance=Provenance(
            architecture="blob", checkpoint="", checkpoint_sha256="", exported_at="", versions={}, **unset_fields
        ),
    ).save(directory)
    return directory
