"""Conversion of decoded frames to the images that a video player displays."""

import re
import struct
from collections.abc import Iterator
from fractions import Fraction
from itertools import chain, groupby

import av
import av.filter
from av.sidedata.sidedata import Type as SideDataType

from serve.media.high_bit_depth import read_thermal_plane
from serve.media.images import to_rgb8

# FFmpeg's enum values for the PQ and HLG transfer functions.
HDR_TRANSFERS = (16, 18)
# This intent keeps shadows and midtones at their SDR levels, and clips what is brighter than white.
SDR_SCALE_OPTIONS = "out_transfer=bt709:out_primaries=bt709:out_color_matrix=bt709:intent=relative_colorimetric"


def apply_display_transforms(
    frames: Iterator[av.VideoFrame], pixel_aspect: Fraction | None, matrix: bytes | None = None
) -> Iterator[av.VideoFrame]:
    """Deinterlace, make the pixels square, convert HDR to SDR, rotate, and normalise high bit depths.

    Every frame is scaled to the size of the first. `pixel_aspect` is the sample aspect ratio. `matrix` is the display
    matrix for frames that carry none because they were decoded without their container.
    """
    return map(normalize_frame, _filter_frames(frames, pixel_aspect, matrix))


def normalize_frame(frame: av.VideoFrame) -> av.VideoFrame:
    """Convert high-bit-depth grey, raw thermal YUV or 16-bit RGB to 8-bit RGB. Return other frames unchanged."""
    pixel_format = frame.format
    bit_depth = pixel_format.components[0].bits if pixel_format.components else 0
    if bit_depth > 8 and re.fullmatch(r"gray(9|1\d|f32)[lb]e", pixel_format.name):
        levels = frame.to_ndarray()
    elif bit_depth >= 16 and (pixel_format.is_rgb or pixel_format.name.startswith(("gray", "ya"))):
        levels = frame.to_ndarray(format="rgb48le")
    elif frame.color_trc not in HDR_TRANSFERS and (thermal_levels := read_thermal_plane(frame)) is not None:
        levels = thermal_levels
    else:
        return frame
    normalized = av.VideoFrame.from_ndarray(to_rgb8(levels, bit_depth=min(bit_depth, 16)), format="rgb24")
    normalized.pts = frame.pts
    if frame.time_base:
        normalized.time_base = frame.time_base
    return normalized


def _filter_frames(
    frames: Iterator[av.VideoFrame], pixel_aspect: Fraction | None, matrix: bytes | None
) -> Iterator[av.VideoFrame]:
    first_excess_width = size_wh = None
    for (width, height, _), group in groupby(frames, lambda frame: (frame.width, frame.height, frame.format.name)):
        first_excess_width = first_excess_width or (width - height)
        size_wh = size_wh or (round(width * (pixel_aspect or 1)), height)
        # Portrait after landscape, or the reverse. The stored shape shows this only if the pixels are square.
        orientation_changed = first_excess_width * (width - height) < 0 and (pixel_aspect or 1) == 1
        remaining = iter(group)
        first_frame = next(remaining)
        graph = _build_graph(first_frame, size_wh, orientation_changed, get_display_matrix(first_frame) or matrix)
        if graph is None:
            yield from chain([first_frame], remaining)
        else:
            for frame in chain([first_frame], remaining, [None]):
                yield from _push_frame(graph, frame)


def _push_frame(graph: av.filter.Graph, frame: av.VideoFrame | None) -> Iterator[av.VideoFrame]:
    """Push `frame` into `graph` and yield the output. None flushes the graph."""
    graph.vpush(frame)
    while True:
        try:
            yield graph.vpull()
        except (av.BlockingIOError, av.EOFError):
            return


def _build_graph(
    frame: av.VideoFrame, size_wh: tuple[int, int], orientation_changed: bool, matrix: bytes | None
) -> av.filter.Graph | None:
    """Return the filter graph for frames in the format of `frame`, or None if they need no filter."""
    filters = [("bwdif", "mode=send_frame:deint=interlaced")] if frame.interlaced_frame else []
    if orientation_changed:  # Letterbox, because stretching would distort objects too much to detect.
        filters.append(("scale", "{}:{}:force_original_aspect_ratio=decrease:force_divisible_by=2".format(*size_wh)))
        filters.append(("pad", "{}:{}:-1:-1".format(*(side + side % 2 for side in size_wh))))
    if size_wh != (frame.width, frame.height):
        filters.append(("scale", "{}:{}".format(*size_wh)))
    if frame.color_trc in HDR_TRANSFERS:
        filters += [("scale", SDR_SCALE_OPTIONS), ("format", "yuv420p")]
    filters += _get_orientation_filters(matrix)
    if not filters:
        return None
    graph = av.filter.Graph()
    source = graph.add(
        "buffer",
        video_size=f"{frame.width}x{frame.height}",
        pix_fmt=frame.format.name,
        time_base=str(frame.time_base),
        colorspace=str(frame.colorspace),
        range=str(frame.color_range),
    )
    graph.link_nodes(source, *(graph.add(name, options) for name, options in filters), graph.add("buffersink"))
    graph.configure()
    return graph


def get_display_matrix(frame: av.VideoFrame) -> bytes | None:
    """Return the frame's display matrix, which encodes rotation and mirroring, or None."""
    matrix = frame.side_data.get(SideDataType.DISPLAYMATRIX)
    return None if matrix is None else bytes(matrix)


def _get_orientation_filters(matrix: bytes | None) -> list[tuple[str, str]]:
    if matrix is None:
        return []
    # A stored point (x, y) is shown at (a·x + c·y, b·x + d·y).
    a, b, _, c, d, *_ = struct.unpack("9i", matrix)
    swaps_axes = abs(b) > abs(a)
    x_direction, y_direction = (c, b) if swaps_axes else (a, d)
    filters = [("transpose", "cclock_flip")] if swaps_axes else []
    if x_direction < 0:
        filters.append(("hflip", ""))
    if y_direction < 0:
        filters.append(("vflip", ""))
    return filters
