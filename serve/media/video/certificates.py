"""TLS certificate verification for encrypted streams."""

from pathlib import Path

from serve.base.environment import get_camera_certificates
from serve.base.errors import LowsightError

ENCRYPTED_SCHEMES = ("rtsps:", "https:", "rtmps:")
CERTIFICATE_HINT = (
    "If it signs its own certificate, set LOWSIGHT_CAMERA_CERTIFICATES to a PEM file that contains it, "
    "or to `any` to skip verification."
)


def get_tls_options() -> dict[str, str]:
    """Return FFmpeg's options for certificate verification, which is off by default before FFmpeg 9."""
    import ssl  # Slow to import, and files do not need it.

    if (ca_file := get_camera_certificates()) == "any":
        return {"tls_verify": "0"}
    if ca_file and not Path(ca_file).is_file():
        raise LowsightError(f"LOWSIGHT_CAMERA_CERTIFICATES is {ca_file}, which is not a file. Set it to a PEM file.")
    # The default CA path of PyAV's TLS library is that of its build machine.
    ca_file = ca_file or ssl.get_default_verify_paths().cafile
    return {"tls_verify": "1"} | ({"ca_file": ca_file} if ca_file else {})
