"""The endpoints that templates/panel.js calls."""

from collections.abc import Sequence
from pathlib import Path

from serve.apps.demo import views
from serve.apps.demo.config import DemoConfig
from serve.apps.demo.request import RunRequest, find_upload, parse_request
from serve.apps.demo.sessions import Session, SessionManager
from serve.apps.demo.webcam import WEBCAM
from serve.base.console import log
from serve.base.errors import LowsightError


class DemoApi:
    """Request handlers. `session_id` is the secret id of a browser tab, and `directory` holds uploads and examples."""

    def __init__(self, config: DemoConfig, sessions: SessionManager, directory: Path) -> None:
        self._config = config
        self.sessions = sessions
        self._directory = directory

    def get_state(self, session_id: str, last_version: str) -> dict:
        """Return the panel's content. `last_version` is the version of the previous response."""
        session = self.sessions.touch_session(session_id)
        if self._config.opens_on_example and not session:
            return self.start_run(session_id, {"kind": "example", "name": self._config.examples[0].title}, last_version)
        return views.render_panel(self._config, session or Session(), last_version)

    def start_run(self, session_id: str, payload: dict, last_version: str) -> dict:
        """Start the run that `payload`, a `RunRequest`, describes. Return the new state, which includes any error."""
        try:
            self._submit_request(session_id, parse_request(payload))
        except LowsightError as error:
            self.sessions.set_notice(session_id, str(error))
        except Exception:  # The page would resend the request indefinitely after an HTTP 500.
            log.exception("A run did not start.")
            self.sessions.set_notice(session_id, "The run did not start. The server's log has the details.")
        return views.render_panel(self._config, self.sessions.touch_session(session_id) or Session(), last_version)

    def receive_frame(self, session_id: str, jpeg_base64: str) -> None:
        """Pass the next webcam frame to the session's run."""
        run = (self.sessions.touch_session(session_id) or Session()).run
        if run and run.webcam and run.is_active:
            try:
                run.webcam.receive_frame(jpeg_base64)
            except LowsightError as error:
                self.sessions.stop_run(session_id, run.id, str(error))

    def _submit_request(self, session_id: str, request: RunRequest) -> None:
        prepare = None
        default_classes: Sequence[str] = ()
        if request.kind == "example":
            example = self._config.get_example(request.name)
            source = example.get_source(self._directory / "examples")
            prepare = example.generate_video
            default_classes = example.classes
        elif request.kind == "upload":
            source = find_upload(request.upload, self._directory)
        else:
            source = WEBCAM if request.kind == "webcam" else self._config.get_stream(request.name)
        settings = self._config.build_settings(request.options, default_classes)
        self.sessions.start_run(session_id, settings, source, prepare, request.id)
