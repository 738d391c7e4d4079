"""`lowsight demo`."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from pipeline import cli
from pipeline.examples import get_footage_examples, get_model_examples
from pipeline.models import find_latest_quickstart, load_model
from pipeline.sample_model import create_sample_model, list_demo_models
from serve.apps.demo.config import DemoConfig
from serve.apps.demo.server import require_password, serve_demo
from serve.base.errors import LowsightError, format_install_hint
from serve.media.images import Pixels
from serve.media.sources import find_sources
from serve.media.video.address import Address
from train.config import Condition


def demo(
    models: Annotated[list[Path] | None, typer.Argument(help="One or two models. Default: quickstart's.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Default: the first free port from 7860.")] = None,
    host: Annotated[str, typer.Option(help="A non-loopback address needs LOWSIGHT_DEMO_PASSWORD.")] = "127.0.0.1",
    stream: Annotated[list[str] | None, typer.Option(help="A stream URL or camera index to offer; repeatable.")] = None,
    any_stream: Annotated[bool, typer.Option("--any-stream", help="Let visitors enter any stream URL.")] = False,
    open_browser: Annotated[bool, typer.Option("--open", help="Open the page in a browser.")] = False,
    runtime: cli.RuntimeOption = None,
    footage: Annotated[list[Path] | None, typer.Option(help="A video or directory to show as the example.")] = None,
) -> None:
    """Try models on videos, images and streams in the browser."""
    require_password(host)
    if not find_spec("gradio"):
        raise LowsightError(f"The demo needs gradio. {format_install_hint('demo')}")
    streams = find_sources(stream or [], expand_variables=True)
    if not all(isinstance(source.location, Address) for source in streams):
        raise LowsightError("--stream takes a stream URL or a camera index. Upload files on the page.")
    user_examples = get_footage_examples(footage) if footage else []
    paths = models or list_demo_models(find_latest_quickstart() or create_sample_model(None, None))
    if len(paths) > 2:
        raise LowsightError(f"The demo shows one model, or two side by side, got {len(paths)}.")
    loaded_models = [(path, load_model(path, runtime)) for path in paths]
    from train import sample
    from train.degradations import degrade, measure_headroom

    def create_degradation(condition: Condition) -> Callable[[Pixels, float], Pixels]:
        return lambda image, severity: degrade(image, condition, severity)

    synthetic_models = [(path, model) for path, model in loaded_models if sample.is_synthetic_model(model.card)]
    path, model = (synthetic_models or loaded_models)[-1]
    config = DemoConfig(
        loaded_models,
        user_examples or get_model_examples(path, model.card),
        {condition: create_degradation(condition) for condition in sample.CONDITIONS},
        streams,
        any_stream,
        has_synthetic_model=bool(synthetic_models),
        opens_on_example=bool(user_examples),
        get_headroom=measure_headroom,
    )
    serve_demo(config, host, port, open_browser)


if __name__ == "__main__":
    cli.run_command(demo)
