"""Serving the demo: on loopback, or on any address with a password."""

import secrets
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from serve.apps.demo.api import DemoApi
from serve.apps.demo.config import DemoConfig
from serve.apps.demo.request import MAX_UPLOAD_BYTES
from serve.apps.demo.sessions import SessionManager
from serve.apps.demo.views import render_template
from serve.base.console import log
from serve.base.environment import configure_gradio_environment, get_demo_password
from serve.base.errors import LowsightError
from serve.model.letterbox import Letterbox
from serve.stages import create_stages

LOOPBACK = ("127.0.0.1", "localhost")
CLEANUP_INTERVAL_SECONDS = 5


def require_password(host: str) -> None:
    """Raise `LowsightError` if `host` is not loopback and no password is set."""
    if host not in LOOPBACK and not get_demo_password():
        raise LowsightError(f"--host {host} is reachable from other machines. Set LOWSIGHT_DEMO_PASSWORD.")


def serve_demo(config: DemoConfig, host: str, port: int | None, open_browser: bool) -> None:
    """Serve the demo until Ctrl-C, then delete its uploads and results."""
    require_password(host)
    with TemporaryDirectory(prefix="lowsight-demo-") as name:
        directory = Path(name).resolve()
        configure_gradio_environment(directory)
        import gradio as gr

        from serve.apps.demo.page import build_page
        from serve.apps.demo.security import build_app_kwargs

        _warm_up_models(config)
        sessions = SessionManager(directory)
        blocks = build_page(config, DemoApi(config, sessions, directory))
        password = get_demo_password()
        try:
            app, url, _ = blocks.launch(
                server_name=host,
                server_port=port,
                auth=(lambda _, given: secrets.compare_digest(given.encode(), password.encode())) if password else None,
                auth_message="Enter the demo's password. The user name is ignored.",
                # Checking the Host header prevents DNS rebinding, by which any website could use the demo.
                app_kwargs=build_app_kwargs(["*"] if password else list(LOOPBACK)),
                max_file_size=MAX_UPLOAD_BYTES,
                theme=gr.themes.Base(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
                css=render_template("style.css"),
                inbrowser=open_browser,
                footer_links=[],
                prevent_thread_lock=True,
                quiet=True,
                **dict.fromkeys(("share", "ssr_mode", "mcp_server", "enable_monitoring"), False),
            )
        except OSError as error:
            raise LowsightError(f"Cannot listen on {host}, port {port or 7860}. Choose another --port.") from error
        _ignore_user_name(app)
        log.info("The demo is at %s. Press Ctrl-C to stop.", url)
        with suppress(KeyboardInterrupt):
            while True:
                time.sleep(CLEANUP_INTERVAL_SECONDS)
                sessions.run_cleanup()
        sessions.close_all()
        blocks.close(verbose=False)


def _warm_up_models(config: DemoConfig) -> None:
    create_stages(track=True)  # Importing the tracker takes seconds.
    for _, model in config.models:
        model.get_session(Letterbox.fit((16, 9), model.card.input.size).input_wh, model.runtime.streams)


def _ignore_user_name(app: Any) -> None:
    """Give each login a random user name.

    Gradio rejects an empty name before it checks the password, and its /logout ends every session with the same name.
    """
    from fastapi import Form
    from fastapi.security import OAuth2PasswordRequestForm

    def parse_login_form(password: Annotated[str, Form()] = "") -> OAuth2PasswordRequestForm:
        return OAuth2PasswordRequestForm(username=secrets.token_hex(16), password=password)

    app.dependency_overrides[OAuth2PasswordRequestForm] = parse_login_form
