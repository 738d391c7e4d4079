"""Charts and annotated frames, as data URLs."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from serve.detections import Detections
from serve.media.drawing import draw_on_image
from serve.media.images import Pixels, encode_jpeg, read_image
from serve.model.letterbox import Letterbox
from train.data.dataset import Sample

FRAME_SIDE = 640
# The browser renders the text, so that class names in any script display. A "$" must not start math mode.
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
}


def plot_lines(title: str, x_label: str, lines: Mapping[str, tuple[ArrayLike, ArrayLike]]) -> dict[str, str]:
    """Plot `lines`, which maps each name to its x and y values. Return the chart's `title` and data `url`."""
    with _create_chart(title, x_label) as (axes, chart):
        handles = [axes.plot(x, y, marker="." if x_label == "Epoch" else "")[0] for x, y in lines.values()]
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=x_label == "Epoch"))
        axes.set_ylim(bottom=0)
        if len(lines) > 1:
            axes.legend(handles, list(lines))
    return chart


def plot_histogram(title: str, x_label: str, values: ArrayLike, limits: tuple[float, float]) -> dict[str, str]:
    """Plot a histogram of `values` within `limits`. Return the chart's `title` and data `url`."""
    with _create_chart(title, x_label) as (axes, chart):
        axes.hist(values, bins=32, range=limits, rwidth=0.9)
    return chart


def read_scaled_image(sample: Sample, side: int = FRAME_SIDE) -> Pixels:
    """Read a sample's image, scaled so that its longer side is `side`."""
    return Letterbox.fit(sample.size_wh, side).scale_image(read_image(sample.path))


def to_jpeg_url(rgb: Pixels) -> str:
    """Encode `rgb` as a JPEG data URL."""
    return _to_data_url("image/jpeg", encode_jpeg(rgb, quality=82))


def render_frame(sample: Sample, boxes: Detections | None = None, side: int = FRAME_SIDE, scores: bool = True) -> str:
    """Return the sample's image as a data URL, with `boxes` drawn on it. `scores` adds scores to their captions."""
    rgb = read_scaled_image(sample, side)
    if boxes:
        rgb = draw_on_image(rgb, replace(boxes, xyxy=boxes.xyxy * (rgb.shape[1] / sample.size_wh[0])), scores)
    return to_jpeg_url(rgb)


def render_labelled_frame(sample: Sample, names: list[str], side: int = FRAME_SIDE) -> str:
    """Return the sample's image as a data URL, with its labelled boxes drawn on it."""
    labels = [[*names, "DontCare"][class_id] for class_id in sample.class_ids]
    boxes = Detections(sample.xyxy, np.ones(len(labels), np.float32), sample.class_ids, labels)
    return render_frame(sample, boxes, side, scores=False)


@contextmanager
def _create_chart(title: str, x_label: str) -> Iterator[tuple[Axes, dict[str, str]]]:
    """Yield axes to draw on, and a chart that receives its `url` when the block ends."""
    chart = {"title": title}
    svg = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(figsize=(4.4, 2.8))
        figure.subplots_adjust(left=0.13, right=0.97, bottom=0.17, top=0.96)
        yield figure.add_subplot(xlabel=x_label), chart
        figure.savefig(svg, format="svg", metadata={"Date": None})
    chart["url"] = _to_data_url("image/svg+xml", svg.getvalue())


def _to_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
