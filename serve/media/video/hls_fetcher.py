"""Fetching the playlists and segments of HLS.

FFmpeg passes no TLS options to these requests. Before version 9 it verifies no certificate for them, and since then it
uses a trust store that Debian and Ubuntu lack.
"""

import io
import re
import ssl
import string
from base64 import b64encode
from http.client import HTTPException
from urllib import request
from urllib.parse import quote, unquote, urljoin, urlsplit

import av

from serve.base.console import log
from serve.media.video.address import Address
from serve.media.video.certificates import get_tls_options

MAX_SEGMENT_BYTES = 2**28
# The HLS demuxer puts this before the URL of a segment that is encrypted with AES-128.
ENCRYPTED_PREFIX = "crypto+"
# A playlist has URIs on separate lines, and in the attributes of tags.
_PLAYLIST_URI = re.compile(r'^[^#\s][^\r\n]*|(?<=URI=")[^"]+', re.MULTILINE)


class HlsFetcher:
    """Verifies every certificate, and sends the credentials in `address` to its own host and port only."""

    def __init__(self, address: Address, timeout: float) -> None:
        self._address = address
        self._timeout = timeout
        self._last_error = ""
        options = get_tls_options()
        context = ssl.create_default_context(cafile=options.get("ca_file"))
        if options["tls_verify"] == "0":
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Cameras' certificates omit extensions that it requires.
        url = urlsplit(address.url)
        host = url.netloc.rpartition("@")[2]
        self.playlist_url = url._replace(netloc=host).geturl()
        passwords = request.HTTPPasswordMgrWithDefaultRealm()
        if url.username:
            authority = f"{host}:443" if url.scheme == "https" and not url.port else host
            passwords.add_password(None, authority, unquote(url.username), unquote(url.password or ""))
        self._opener = request.build_opener(
            request.HTTPSHandler(context=context),
            request.HTTPBasicAuthHandler(passwords),
            request.HTTPDigestAuthHandler(passwords),
            request.HTTPCookieProcessor(),
        )

    def fetch_resource(self, url: str, _flags: int, options: dict[str, str]) -> io.BytesIO:
        """Download `url`, as PyAV's `io_open` callback. On failure return an empty file, so that FFmpeg skips it."""
        headers = {"User-Agent": "Lowsight"}
        if "end_offset" in options:
            headers["Range"] = f"bytes={options['offset']}-{int(options['end_offset']) - 1}"
        try:
            content = self._download_url(url.removeprefix(ENCRYPTED_PREFIX), headers)
            if url.startswith(ENCRYPTED_PREFIX):
                content = _decrypt_segment(content, options["key"], options["iv"])
            return io.BytesIO(content)
        except (OSError, ValueError, HTTPException, av.FFmpegError) as error:
            # The messages of these two types include the URL, which may contain a token.
            reason = type(error).__name__ if isinstance(error, HTTPException | av.FFmpegError) else str(error)
            if reason != self._last_error:
                log.warning("Cannot fetch a playlist or segment of %s: %s.", self._address, reason)
            self._last_error = reason
            return io.BytesIO()

    def _download_url(self, url: str, headers: dict[str, str]) -> bytes:
        if not url.startswith(("https://", "http://")):
            raise ValueError("its URL is not HTTP")
        escaped_url = quote(url, string.punctuation)  # urllib rejects spaces and non-ASCII characters.
        with self._opener.open(request.Request(escaped_url, headers=headers), timeout=self._timeout) as response:
            content: bytes = response.read(MAX_SEGMENT_BYTES)
        if response.url == escaped_url or not content.startswith(b"#EXTM3U"):
            return content
        # A playlist's URIs are relative to its URL after redirects, which FFmpeg cannot see.
        return _PLAYLIST_URI.sub(lambda uri: urljoin(response.url, uri[0]), content.decode()).encode()


def _decrypt_segment(content: bytes, key: str, iv: str) -> bytes:
    """Decrypt AES-128-CBC with FFmpeg's `crypto` protocol. `key` and `iv` are hexadecimal."""
    url = f"crypto:data:application/octet-stream;base64,{b64encode(content).decode()}"
    with av.open(url, "r", "data", options={"key": key, "iv": iv, "protocol_whitelist": "crypto,data"}) as container:
        return b"".join(map(bytes, container.demux()))
