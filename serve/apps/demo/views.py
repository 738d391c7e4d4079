"""Rendering the page's HTML fragments."""

import base64
import json
import os
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from serve.apps.demo.captions import CHUNK_SECONDS, describe_captions, format_css_colour, get_caption_directory
from serve.apps.demo.config import DemoConfig
from serve.apps.demo.run import Run
from serve.apps.demo.sessions import Session
from serve.apps.demo.timeline import Timeline
from serve.base.templates import load_template
from serve.media.drawing import draw_on_image
from serve.media.images import encode_jpeg
from serve.media.inputs import load_rgb
from serve.media.resize import get_image_size
from serve.model.card import VERIFY_FILE

PREVIEW_SIDE = 800


def render_template(template: str, **values: Any) -> str:
    return load_template(__package__, template).render(**values)


def render_panel(config: DemoConfig, session: Session, last_version: str) -> dict[str, Any]:
    """Return the response that panel.js displays. The large fragments are omitted if `last_version` is current."""
    run = session.run
    state = run.state if run else "idle"
    has_results = bool(run and run.results) and state in ("done", "incomplete", "stopped")
    version = f"{run.id}/{run.progress.frame_count}/{has_results}" if run else "idle"
    fragments = {
        "status": render_template("status.html", run=run, state=state, session=session),
        "timeline": _render_timelines(run, config.class_names) if run else "",
    }
    if version != last_version:
        has_players = has_results and run is not None and not run.source.image_path
        fragments["preview"] = "" if has_players else _render_preview(run, config)
        values = {"run": run, "chunk_seconds": CHUNK_SECONDS}
        helpers = {"to_url": _to_url, "count_labels": _count_labels, "get_caption_directory": get_caption_directory}
        for name in ("players", "downloads", "events"):
            fragments[name] = render_template(f"{name}.html", **values, **helpers) if has_results else ""
    return {
        "runId": run and run.id,
        "state": state,
        "notice": session.notice,
        "version": version,
        "fragments": fragments,
        "hasFrame": bool(run and run.progress.frame_count),
        "needsWebcam": bool(run and run.webcam and run.is_active),
    }


def render_model_cards(config: DemoConfig) -> str:
    """Render a table of each model's classes, scores and export checks."""
    cards = [
        {"title": title, "card": model.card, "runtime": model.runtime.name, "checks": _read_export_checks(directory)}
        for title, (directory, model) in zip(config.titles, config.models, strict=True)
    ]
    return render_template("model_cards.html", models=cards, is_synthetic=config.has_synthetic_model)


def _render_preview(run: Run | None, config: DemoConfig) -> str:
    """Render each model's latest frame with its boxes, side by side."""
    figures = []
    for image, detections in run.progress.latest_results if run else ():
        rgb = load_rgb(image, PREVIEW_SIDE)
        scaled = replace(detections, xyxy=detections.xyxy * rgb.shape[1] / get_image_size(image)[0])
        figure = {
            "jpeg": base64.b64encode(encode_jpeg(draw_on_image(rgb, scaled), quality=80)).decode(),
            "size": get_image_size(rgb),
            "counts": Counter(detections.labels).most_common(),
            "captions": json.dumps(describe_captions(get_image_size(rgb), scaled)),
        }
        figures.append(figure)
    return render_template("preview.html", run=run, figures=figures, is_synthetic=config.has_synthetic_model)


def _render_timelines(run: Run, names: list[str]) -> str:
    """Render each model's object counts over time, on common axes."""
    progress = run.progress
    outage_seconds = run.outage_seconds
    current_outage = [(progress.seconds, progress.seconds + outage_seconds)] if outage_seconds else []
    charts = [_build_chart(timeline, names) for timeline in progress.timelines if timeline.bins]
    return render_template(
        "timelines.html",
        charts=charts,
        titles=run.settings.titles,
        max_count=max((bar["top"] for chart in charts for bar in chart["bars"]), default=1),
        seconds=max([progress.seconds + outage_seconds, *(chart["seconds"] for chart in charts)]),
        outages=progress.outages + current_outage,
    )


def _build_chart(timeline: Timeline, names: list[str]) -> dict[str, Any]:
    bins = timeline.bins.copy()  # The worker thread is still appending to it.
    step = timeline.bin_seconds
    bars = []
    for index, counts in enumerate(bins):
        top = 0
        for class_id, count in sorted(counts.items()):
            top += count
            bars.append({"x": index, "top": top, "height": count, "colour": format_css_colour(class_id)})
    legend = [(names[class_id], format_css_colour(class_id)) for class_id in sorted(set().union(*bins))]
    return {"step": step, "seconds": len(bins) * step, "peak": timeline.peak, "bars": bars, "legend": legend}


def _count_labels(events: list[Any]) -> list[tuple[str, int]]:
    return Counter(event.label for event in events).most_common()


def _to_url(path: Path) -> str:
    """Return a relative URL, which also works behind a reverse proxy."""
    return f"gradio_api/file={quote(os.fsencode(path.as_posix()))}"


def _read_export_checks(directory: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        report = json.loads((directory / VERIFY_FILE).read_bytes())
        return {name: check for name, check in report.items() if isinstance(check, dict) and "summary" in check}
    return {}
