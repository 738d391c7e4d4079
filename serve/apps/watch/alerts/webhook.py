"""Alert delivery by HTTP POST."""

import json
from base64 import b64encode
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote_to_bytes, urlsplit, urlunsplit

from serve.apps.watch.alerts.outbox import Alert, RejectedError
from serve.media.video.address import Address

if TYPE_CHECKING:
    from serve.apps.watch.alerts.mqtt import Broker

TIMEOUT_SECONDS = 15
# These statuses reject the alert itself. Retrying it would block all later alerts.
REJECTION_STATUSES = (400, 409, 413, 422)
HOME_ASSISTANT_PATH = "/api/webhook/"
BARRIER_TIMEOUT_SECONDS = 3
EARLY_RESPONSE_TIMEOUT_SECONDS = 0.05


class Webhook:
    """Posts each alert as JSON. urllib would follow a redirect without the alert, and report success.

    Args:
        broker: reports Home Assistant's restarts, during which alerts for its webhooks wait.
    """

    name = "webhook"

    def __init__(self, address: Address, broker: "Broker | None" = None) -> None:
        self._broker = broker
        self._address = address
        self._url = urlsplit(address.url)
        self._target = quote(urlunsplit(("", "", self._url.path or "/", self._url.query, "")), "%/?&=:@+,;!$")
        self._headers = {"Content-Type": "application/json"}
        if self._url.username:
            login = unquote_to_bytes(f"{self._url.username}:{self._url.password or ''}")
            self._headers["Authorization"] = f"Basic {b64encode(login).decode()}"

    def send(self, alert: Alert) -> None:
        """Post `alert`, and wait for the response."""
        body = json.dumps(alert).encode()
        try:
            with closing(self._create_connection(TIMEOUT_SECONDS)) as connection:
                if HOME_ASSISTANT_PATH in self._url.path:
                    self._post_to_home_assistant(connection, body)
                else:
                    connection.request("POST", self._target, body, self._headers)
                status = connection.getresponse().status
        except (HTTPException, UnicodeError) as error:
            raise OSError(f"{self._address} sent no HTTP response ({type(error).__name__})") from None
        if not 200 <= status < 300:
            error_class = RejectedError if status in REJECTION_STATUSES else OSError
            raise error_class(f"{self._address} returned HTTP {status}")

    def _create_connection(self, timeout: float) -> HTTPConnection:
        connection_class = HTTPSConnection if self._url.scheme == "https" else HTTPConnection
        return connection_class(self._url.netloc.rpartition("@")[2], timeout=timeout)

    def _post_to_home_assistant(self, connection: HTTPConnection, body: bytes) -> None:
        """Withhold the last byte of `body`, and raise `OSError` if the response comes without it.

        Home Assistant answers 200 for an unregistered webhook, as during its startup, but does not wait for the body.
        """
        if self._broker:  # Also works behind a proxy that buffers requests.
            self._broker.check_home_assistant()
        connection.request("POST", self._target, body[:-1], self._headers | {"Content-Length": str(len(body))})
        # It has one event loop, so when it answers this later request, it has started on the first.
        with suppress(OSError, HTTPException), closing(self._create_connection(BARRIER_TIMEOUT_SECONDS)) as barrier:
            barrier.request("HEAD", self._target.partition(HOME_ASSISTANT_PATH)[0] + HOME_ASSISTANT_PATH)
            barrier.getresponse()
        connection.sock.settimeout(EARLY_RESPONSE_TIMEOUT_SECONDS)
        with suppress(TimeoutError):
            connection.sock.recv(1)
            raise OSError(f"{self._address} did not read the alert; it is starting, or the webhook ID is wrong")
        connection.sock.settimeout(TIMEOUT_SECONDS)
        connection.send(body[-1:])
