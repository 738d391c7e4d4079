"""The page layout: Gradio's controls, beside a panel that displays the session's run."""

import json
from typing import Any

import gradio as gr

from serve.apps.demo.api import DemoApi
from serve.apps.demo.config import DemoConfig
from serve.apps.demo.controls import create_controls, persist_controls
from serve.apps.demo.request import MAX_UPLOAD_BYTES
from serve.apps.demo.views import render_model_cards, render_template


def build_page(config: DemoConfig, api: DemoApi) -> gr.Blocks:
    """Lay out the page, and register the endpoints of `api`."""
    with gr.Blocks(title="Lowsight", analytics_enabled=False) as blocks:
        gr.Markdown("# Lowsight\nObject detection in night, fog and underwater footage.")
        controls = create_controls(config)
        persisted_controls = list(controls.values())
        with gr.Row():
            with gr.Column(scale=1, min_width=300):
                stream_dropdown = _add_source_tabs(config, controls)
                if stream_dropdown and not config.any_stream:  # A typed URL may contain a password.
                    persisted_controls.append(stream_dropdown)
                for control in controls.values():
                    control.render()
            with gr.Column(scale=3, min_width=300):
                gr.HTML(render_template("panel.html"), js_on_load=render_template("panel.js"), apply_default_css=False)
                with gr.Accordion("About the models" if len(config.models) > 1 else "About the model", open=False):
                    gr.HTML(render_model_cards(config), apply_default_css=False)
        checkbox = controls["use_model_thresholds"]
        checkbox.change(None, checkbox, controls["conf"], js="(on) => ({ __type__: 'update', visible: !on })")
        persist_controls(blocks, persisted_controls)
        endpoints = {
            "state": api.get_state,
            "start": api.start_run,
            "stop": api.sessions.stop_run,
            "close": api.sessions.mark_closed,
            "webcam": api.receive_frame,
        }
        for name, handler in endpoints.items():
            # Requests are short, so they bypass Gradio's queue, whose connection would not survive a network outage.
            gr.api(handler, api_name=name, queue=False, api_visibility="undocumented")
    return blocks


def _add_source_tabs(config: DemoConfig, controls: dict[str, Any]) -> gr.Dropdown | None:
    """Add a tab for each kind of source. Return the stream dropdown, if there is one."""

    def bind_button(button: gr.Button, kind: str, name_input: Any = None) -> None:
        """Make `button` pass a `RunRequest` to panel.js. Its `name` is the value of `name_input`, or of `button`."""
        script = f"""(name, ...values) => {{
          const options = Object.fromEntries({json.dumps(list(controls))}.map((key, i) => [key, values[i]]));
          window.lowsightRequest = {{ kind: {json.dumps(kind)}, name, options }};
          dispatchEvent(new Event("lowsight-request"));
        }}"""
        button.click(None, [name_input or button, *controls.values()], js=script)

    is_synthetic = config.has_synthetic_model
    with gr.Tab("Examples" if is_synthetic else "File"):
        if not is_synthetic:
            script = render_template("upload.js", max_bytes=MAX_UPLOAD_BYTES)
            gr.HTML(render_template("upload.html"), js_on_load=script, apply_default_css=False)
            bind_button(gr.Button("Run", variant="primary"), "upload")
        with gr.Row(elem_id="examples"):
            for example in config.examples:
                bind_button(gr.Button(example.title, size="sm", min_width=70), "example")
        if is_synthetic:
            gr.HTML(render_template("synthetic_model.html"), apply_default_css=False)
    if not is_synthetic:
        with gr.Tab("Webcam"):
            gr.Markdown("Your browser sends webcam frames to the demo until you press Stop.")
            bind_button(gr.Button("Start the webcam", variant="primary"), "webcam")
    if not (config.streams or config.any_stream):
        return None
    with gr.Tab("Stream"):
        names = [source.name for source in config.streams]
        dropdown = gr.Dropdown(names, label="Stream", allow_custom_value=config.any_stream)
        bind_button(gr.Button("Watch", variant="primary"), "stream", dropdown)
    return dropdown
