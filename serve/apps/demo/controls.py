"""The settings controls. Their events run in the browser, so they work while the server is unreachable."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import gradio as gr

from serve.apps.demo.config import DemoConfig
from serve.model.decoding import DEFAULT_CONF


def create_controls(config: DemoConfig) -> dict[str, Any]:
    """Return a control, not yet rendered, for each field of `RunOptions`."""
    common_threshold = config.common_threshold
    has_mixed_thresholds = common_threshold is None
    conditions = list(config.degradations)
    checkbox_label = "Use each model's own thresholds" if len(config.models) > 1 else "Use the model's own thresholds"
    threshold = DEFAULT_CONF if common_threshold is None else common_threshold
    brighten_info = "Affects dark frames only, and not the model's input."
    severity_info = "0 is off. It is reduced on dark or low-contrast frames."
    class_names = config.class_names
    return {
        "use_model_thresholds": gr.Checkbox(
            has_mixed_thresholds, label=checkbox_label, visible=has_mixed_thresholds, render=False
        ),
        "conf": gr.Slider(
            0, 1, threshold, step=0.01, label="Threshold", visible=not has_mixed_thresholds, render=False
        ),
        "classes": gr.Dropdown(class_names, value=[], multiselect=True, label="Only these classes", render=False),
        "track": gr.Checkbox(True, label="Track objects", render=False),
        "tile": gr.Checkbox(False, label="Find far objects (slower)", render=False),
        "brighten": gr.Checkbox(False, label="Brighten the view", info=brighten_info, render=False),
        "condition": gr.Dropdown(conditions, value=conditions[0], label="Degrade with", render=False),
        "severity": gr.Slider(0, 1, 0, step=0.05, label="Severity", info=severity_info, render=False),
    }


def persist_controls(blocks: gr.Blocks, controls: Sequence[Any]) -> None:
    """Save the values of `controls` in the tab's sessionStorage, and restore them when the page loads."""
    # After a restart with other models, the saved threshold and classes no longer apply.
    defaults = [(control.label, control.value, getattr(control, "choices", None)) for control in controls]
    key = f"'lowsight-settings-{hashlib.sha256(json.dumps(defaults).encode()).hexdigest()[:16]}'"
    save = f"(...values) => {{ sessionStorage.setItem({key}, JSON.stringify(values)); }}"
    restore = f"(...defaults) => JSON.parse(sessionStorage.getItem({key})) ?? defaults"
    gr.on([control.change for control in controls], None, controls, js=save)
    blocks.load(None, controls, controls, js=restore)
