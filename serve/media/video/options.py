"""The formats, options and timeouts that files and streams are opened with."""

from typing import Any

import av

# Without an allowlist, FFmpeg also follows playlists, which can refer to any file or URL.
CONTAINER_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,asf,flv,live_flv,ogg,mxf,nut,ivf,dv,rm,dhav,hxvs,gif,apng,yuv4mpegpipe"
)
RAW_FORMATS = "mpegvideo,h264,hevc,m4v,obu,av1,mjpeg,mpjpeg,jpeg_pipe,png_pipe"

OPEN_TIMEOUT_SECONDS = 8
READ_TIMEOUT_SECONDS = 4
# Concatenation or an encoder restart can change a transport stream's PIDs. By default FFmpeg adds new streams for them.
COMMON_OPTIONS = {"merge_pmt_versions": "1"}
# JetPack 6 has PyAV 17, which by default refuses metadata that is not UTF-8. PyAV 19 has no such parameter.
METADATA_OPTIONS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
