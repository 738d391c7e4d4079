"""The sample types and the no-data tag of scientific TIFFs, beyond what Pillow reads by itself."""

import struct
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import TiffImagePlugin
from PIL.TiffImagePlugin import BITSPERSAMPLE, II, MM, SAMPLEFORMAT, SAMPLESPERPIXEL, TiffImageFile

GDAL_NODATA_TAG = 42113
UNSIGNED = 1
SIGNED = 2
FLOAT = 3
SAMPLE_FORMAT_NAMES = {UNSIGNED: "unsigned integer", SIGNED: "signed integer", FLOAT: "float"}

# Pillow can unpack 64-bit floats, NumPy's default type, but its table of TIFF layouts omits them. The key is byte
# order, photometric interpretation, sample format, fill order, bits per sample and extra samples.
TiffImagePlugin.OPEN_INFO.setdefault((II, 1, (FLOAT,), 1, (64,), ()), ("F", "F;64F"))
TiffImagePlugin.OPEN_INFO.setdefault((MM, 1, (FLOAT,), 1, (64,), ()), ("F", "F;64BF"))


def get_nodata(image: TiffImageFile) -> float | None:
    """Return the value that the file declares for missing samples, if any."""
    with suppress(KeyError, TypeError, ValueError):
        return float(image.tag_v2[GDAL_NODATA_TAG])
    return None


def read_samples(image: TiffImageFile) -> np.ndarray:
    """Return the samples of a single-channel image. Pillow reads int8 as unsigned, and uint32 as signed."""
    # libtiff returns native byte order. Pillow 12, the last for Python 3.10, ignores that for signed and float types.
    if image.tile and image.tile[0].codec_name == "libtiff" and isinstance(arguments := image.tile[0].args, tuple):
        raw_mode = arguments[0].replace("BS", "NS").replace("BF", "NF")
        image.tile = [image.tile[0]._replace(args=(raw_mode, *arguments[1:]))]
    samples = np.asarray(image)
    sample_format = image.tag_v2.get(SAMPLEFORMAT, (UNSIGNED,))[0]
    if (image.mode, sample_format) == ("L", SIGNED):
        return samples.view(np.int8)
    if (image.mode, sample_format) == ("I", UNSIGNED):
        return samples.view(np.uint32)
    return samples


def describe_samples(path: Path) -> str | None:
    """Return the sample type of a TIFF, such as "3-channel 32-bit float", or None if its header is unreadable."""
    with path.open("rb") as file, suppress(SyntaxError, LookupError, TypeError, struct.error):
        header = file.read(8)
        is_big_tiff = b"+" in header[2:4]
        tags = TiffImagePlugin.ImageFileDirectory_v2(header + file.read(8 * is_big_tiff))
        file.seek(tags.next)
        tags.load(file)
        sample_format = SAMPLE_FORMAT_NAMES[tags.get(SAMPLEFORMAT, (UNSIGNED,))[0]]
        return f"{tags.get(SAMPLESPERPIXEL, 1)}-channel {tags[BITSPERSAMPLE][0]}-bit {sample_format}"
    return None
