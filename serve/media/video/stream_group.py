"""Opening of a job's streams, with retries for those that are not yet available."""

import threading
import time

from serve.base.console import log
from serve.base.errors import LowsightError
from serve.media.video.address import Address
from serve.media.video.live import Reader, get_retry_seconds, open_video
from serve.media.video.open_errors import LoginRefusedError
from serve.media.video.options import OPEN_TIMEOUT_SECONDS


class StreamGroup:
    """The retry policy for the streams of one job. Each stream is opened on its own thread.

    An offline camera is retried for as long as the job runs. Retries end after `OPEN_TIMEOUT_SECONDS` if no camera
    keeps the job running: a single URL is probably mistyped, and an HTTP URL may be a missing file.
    """

    def __init__(self, addresses: list[Address]) -> None:
        self._is_single_stream = len(addresses) == 1
        self._cameras = set() if self._is_single_stream else {address for address in addresses if not address.is_http}
        """The streams that keep the job running: those that are live, or expected to be."""
        self._pending_first_attempt = set(addresses)

    def open(self, address: Address, stop_event: threading.Event) -> Reader:
        """Open `address`, retrying until it responds. Raise the last error if `stop_event` is set or retries end."""
        start_time = time.monotonic()
        last_message = None
        while True:
            try:
                reader = open_video(address)
            except LowsightError as error:
                is_refused = isinstance(error, LoginRefusedError)
                self._pending_first_attempt.discard(address)
                if is_refused:
                    self._cameras.discard(address)
                if not self._is_single_stream and str(error) != last_message:
                    last_message = str(error)
                    log.warning("%s Trying again while the job runs.", error)
                timeout = 0 if is_refused else start_time + OPEN_TIMEOUT_SECONDS - time.monotonic()
                if not self._wait_for_retry(get_retry_seconds(error), timeout, stop_event):
                    raise
            else:
                if reader.interrupt:
                    self._cameras.add(address)
                else:
                    self._cameras.discard(address)
                self._pending_first_attempt.discard(address)
                return reader

    def _wait_for_retry(self, seconds: float, timeout: float, stop_event: threading.Event) -> bool:
        """Wait `seconds` before a retry. Return False if stopped, or if `timeout` is over and no stream is pending."""
        start_time = time.monotonic()
        while self._cameras or self._pending_first_attempt or timeout > 0:
            if stop_event.wait(0.1):
                return False
            if time.monotonic() - start_time >= seconds:
                return True
        return False
