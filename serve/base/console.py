"""Logging and progress bars, on standard error."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from serve.base.credentials import redact_credentials

PROGRESS_LOG_INTERVAL_SECONDS = 15

log = logging.getLogger("lowsight")
# Markup is off because file and class names may contain brackets. Without `force_jupyter=False`, a notebook would show
# each line as a separate output.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False)


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg = redact_credentials(record.getMessage())
    record.args = None
    return True


log.addFilter(_redact_record)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # File and class names may contain terminal escape sequences.
        text = "".join(
            char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in record.getMessage()
        )
        try:
            if record.levelno < logging.WARNING:
                console.print(text)
            else:
                color = "red" if record.levelno >= logging.ERROR else "yellow"
                console.print(f"{record.levelname.capitalize()}: {text}", style=color)
        except OSError:
            # A log file on a full disk must not stop the caller. Capturing discards the text that rich still buffers.
            with suppress(OSError), console.capture():
                pass


@cache
def warn_once(message: str) -> None:
    """Log `message` as a warning, unless this process has already done so."""
    log.warning("%s", message)


def enable_console_logging() -> None:
    """Send the log and progress bars to the console for the rest of the process."""
    log.handlers = [_ConsoleHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False


@contextmanager
def log_to_console() -> Iterator[None]:
    """Send the log and progress bars to the console within the block, unless the program has configured logging."""
    if log.hasHandlers() or log.level:
        yield
        return
    handler = _ConsoleHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)


@contextmanager
def show_progress(description: str, total: int | None, enabled: bool = True) -> Iterator[Callable[[], None]]:
    """Yield a callback that advances by one step. Draw a bar on a terminal; otherwise log the count periodically."""
    if not enabled:
        yield lambda: None
        return
    # A Jupyter kernel reports a terminal, but cannot erase a progress bar.
    if console.is_terminal and "ipykernel" not in sys.modules and log.isEnabledFor(logging.INFO):
        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
        with Progress(*columns, TimeRemainingColumn(), console=console, transient=True, refresh_per_second=4) as bar:
            task = bar.add_task(description, total=total)
            yield lambda: bar.advance(task)
        return

    completed_count = 0
    last_log_time = time.monotonic()

    def advance_progress() -> None:
        nonlocal completed_count, last_log_time
        completed_count += 1
        if time.monotonic() - last_log_time > PROGRESS_LOG_INTERVAL_SECONDS:
            log.info("%s: %d/%s", description, completed_count, total or "?")
            last_log_time = time.monotonic()

    yield advance_progress
