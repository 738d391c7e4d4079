"""The label formats that Lowsight reads.

Each format is a module in this package with the interface `FormatReader` (see `train.data.reading`). This file imports
none of them, so that the command line can list the formats without loading them.
"""

from typing import Literal

# A format's name is its module's name. The order breaks ties between equally complete label sets.
LabelFormat = Literal["coco", "voc", "exdark", "yolo", "labelme", "cvat", "labelstudio"]
