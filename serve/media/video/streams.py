"""Connecting to RTSP, RTMP and HTTP streams."""

import errno

import av
from av.container import InputContainer

from serve.media.video.address import Address
from serve.media.video.certificates import get_tls_options
from serve.media.video.hls_fetcher import HlsFetcher
from serve.media.video.open_errors import is_unlisted_format
from serve.media.video.options import COMMON_OPTIONS, METADATA_OPTIONS, OPEN_TIMEOUT_SECONDS

STREAM_OPTIONS = COMMON_OPTIONS | {
    "analyzeduration": "500000",
    "protocol_whitelist": "rtsp,rtp,rtmp,rtmps,http,https,httpproxy,tcp,udp,tls,crypto",
}
# By default FFmpeg probes up to 1 MB, which a slow camera does not send within the timeout.
FAST_PROBE_OPTIONS = {"formatprobesize": "16384"}
# HLS sends nothing between segments, so FFmpeg detects a loss: after 8 reloads of an unchanged playlist.
HLS_OPTIONS = {"live_start_index": "-1", "m3u8_hold_counters": "8"}
# These demuxers make further requests, for which FFmpeg ignores the TLS options.
PLAYLIST_FORMATS = {"hls", "dash", "concat", "imf"}


def open_stream(address: Address, read_timeout: float) -> InputContainer:
    """Connect to `address`. Reads time out after `read_timeout` seconds. An error may contain the password."""
    if address.url.startswith("rtsp"):
        return _open_rtsp(address, read_timeout)
    if not address.is_http:
        return _open_url(address, read_timeout)
    try:
        return _open_url(address, read_timeout, options=FAST_PROBE_OPTIONS)
    except av.InvalidDataError:
        # Some cameras send the multipart boundary only after each image. This demuxer scans for JPEG markers.
        container = _open_url(address, read_timeout, "mjpeg")
        if container.streams.video[0].codec_context.width:
            return container
        container.close()
        return _open_url(address, read_timeout)
    except av.FFmpegError as error:
        if not is_unlisted_format(error):
            raise
        return _open_playlist(address)


def _open_playlist(address: Address) -> InputContainer:
    fetcher = HlsFetcher(address, OPEN_TIMEOUT_SECONDS)
    # These two features of the demuxer work only with FFmpeg's own HTTP client.
    options = STREAM_OPTIONS | HLS_OPTIONS | {"http_persistent": "0", "http_multiple": "0"}
    return av.open(
        fetcher.playlist_url, "r", "hls", options=options, io_open=fetcher.fetch_resource, **METADATA_OPTIONS
    )


def _open_rtsp(address: Address, read_timeout: float) -> InputContainer:
    """Prefer TCP, because lost UDP packets corrupt frames. Fall back to UDP if the camera rejects the transport."""
    try:
        return _open_url(address, read_timeout, options={"rtsp_transport": "tcp"})
    except av.FFmpegError as error:
        # Cameras answer 461, another error status, or a UDP transport, which FFmpeg reports as invalid data.
        rejections = av.InvalidDataError | av.HTTPBadRequestError | av.HTTPOtherClientError | av.HTTPServerError
        is_rejected = error.errno == errno.EPROTONOSUPPORT or isinstance(error, rejections)
        if not is_rejected or address.url.startswith("rtsps"):  # UDP would be unencrypted.
            raise
    return _open_url(address, read_timeout, options={"rtsp_transport": "udp"})


def _open_url(
    address: Address, read_timeout: float, format_name: str | None = None, options: dict[str, str] | None = None
) -> InputContainer:
    options = STREAM_OPTIONS | get_tls_options() | (options or {})
    timeout = (OPEN_TIMEOUT_SECONDS, read_timeout)
    if address.is_http:
        excluded = PLAYLIST_FORMATS if address.url.startswith("https") else {"hls"}  # `_open_playlist` opens HLS.
        options["format_whitelist"] = ",".join(av.formats_available - excluded)
    return av.open(address.url, "r", format_name, options=options, timeout=timeout, **METADATA_OPTIONS)
