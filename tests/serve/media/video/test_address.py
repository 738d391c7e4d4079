"""Addresses are only parsed here. Nothing is contacted."""

import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import av
import pytest
from commands import run_lowsight

from serve import LowsightError
from serve.base.console import log
from serve.base.credentials import redact_credentials
from serve.media.sources import find_sources
from serve.media.video.address import parse_location
from serve.media.video.containers import open_container

PASSWORDS = ["s3cr3t", "s3#cr3t", "s3/cr3t", "s3?cr3t", "s3@cr3t", "s3 cr3t", "12#s3cr3t", "/s3:cr3t", "s3@c/r#3t"]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("RTSP://admin:s3cr3t@cam:554/live", "rtsp://cam:554/live"),
        ("rtsp://admin:s3@c/r#3t@cam/live", "rtsp://cam/live"),
        ("http://cam/video.cgi?user=a&pwd=s3cr3t", "http://cam/video.cgi"),
        ("http://cam/video.cgi?pwd=s3@cr3t", "http://stream"),
        ("rtsp://cam/user=admin_password=s3cr3t_channel=1", "rtsp://cam/user"),
        ("rtmp://cam:1935/live/s3cr3t", "rtmp://cam:1935/live/…"),
        ("RTMPS://cam/live/s3/cr3t/", "rtmps://cam/live/…"),
        ("rtmp://cam/s3cr3t", "rtmp://cam/…"),
        ("rtmp://cam/s3cr3t/", "rtmp://cam/…"),
        ("rtsps://cam:7441/s3cr3tAbCdEfGh12?enableSrtp", "rtsps://cam:7441/…"),
        ("http://nvr/s3cr3tAbCdEfGh12345/hls/gate/s.m3u8", "http://nvr/…/hls/gate/s.m3u8"),
        ("rtsp://cam/h264Preview_01_main", "rtsp://cam/h264Preview_01_main"),
        ("0", "camera 0"),
    ],
)
def test_display_name_omits_credentials(url, expected):
    assert str(parse_location(url)) == expected and "s3" not in repr(parse_location(url))


@pytest.mark.parametrize(
    "text",
    [
        "rtsp:/admin:s3cr3t@cam/live",
        "admin:s3cr3t@cam",
        "rtsp//admin:s3cr3t@cam/live",
        "rtsp;//admin:s3cr3t@cam/live",
        "rtsp: //admin:s3cr3t@cam/live",
        "//admin:s3cr3t@cam/live",
        "cam/video.cgi?user=admin&loginpwd=s3cr3t",
        "cam:554/user=admin_password=s3cr3t_channel=1",
        "rtmp:/cam/live/s3cr3t",
        "ftp://admin:s3cr3t@cam",
        "rtsp://admin:s3cr3t/live",
        "rtsp://admin:s3/x@cr3t/y@cam/live",
    ],
)
def test_malformed_url_error_omits_password(text):
    with pytest.raises(LowsightError) as caught:
        parse_location(text)
    assert "s3" not in str(caught.value)


@pytest.mark.parametrize("password", PASSWORDS)
def test_password_with_reserved_characters_is_percent_encoded(password):
    parts = urlsplit(parse_location(f"rtsp://admin:{password}@cam:554/live?channel=1").url)
    assert (unquote(parts.password), parts.hostname, parts.port) == (password, "cam", 554)
    assert (parts.path, parts.query) == ("/live", "channel=1")


@pytest.mark.parametrize(
    "url", ["rtsp://admin:s3%23@cam/live", "http://cam:80/a@2x.mp4", "http://a:b@[::1]:80/v?to=me@example.org"]
)
def test_well_formed_url_is_unchanged(url):
    assert parse_location(url).url == url


@pytest.mark.parametrize("password", [*PASSWORDS, "50%25&${HOME}"])
def test_password_is_read_from_environment(password, monkeypatch):
    monkeypatch.setenv("GATE", password)
    address = parse_location("rtsp://admin:${GATE}@cam/live?key=${GATE}")
    parts = urlsplit(address.url)
    assert (unquote(parts.password), parts.hostname, unquote(parts.query)) == (password, "cam", f"key={password}")
    assert str(address) == "rtsp://cam/live"


def test_variables_expand_in_path_and_whole_url(monkeypatch):
    monkeypatch.setenv("KEY", "s3cr3t")
    monkeypatch.setenv("WHOLE", "rtsp://admin:s3#cr3t@cam/live")
    assert parse_location("rtmp://cam/live/${KEY}").url == "rtmp://cam/live/s3cr3t"
    assert str(parse_location("rtmp://cam/live/${KEY}")) == "rtmp://cam/live/${KEY}"
    assert parse_location("${WHOLE}").url == "rtsp://admin:s3%23cr3t@cam/live"
    assert parse_location("${WHOLE}/sub").url == "rtsp://admin:s3%23cr3t@cam/live/sub"
    monkeypatch.delenv("KEY")
    with pytest.raises(LowsightError, match="KEY is empty or not set"):
        parse_location("rtsp://admin:${KEY}@cam/live")


@pytest.mark.parametrize("scheme", ["rtmp", "rtsp", "https"])
def test_path_from_a_variable_is_not_shown(monkeypatch, scheme):
    monkeypatch.setenv("GATE_URL", f"{scheme}://cam:81/s3cr3t/s3cr3t")
    (source,) = find_sources(["${GATE_URL}"], expand_variables=True)
    assert source.name == redact_credentials(source.name) == f"{scheme}://cam:81/${{GATE_URL}}"
    assert "s3" not in repr(source)


def test_untrusted_url_does_not_expand_variables(monkeypatch):
    monkeypatch.setenv("KEY", "s3cr3t")
    assert "s3cr3t" not in find_sources(["http://a:${KEY}@cam/${KEY}?k=${KEY}"])[0].location.url


@pytest.mark.parametrize("password", PASSWORDS)
@pytest.mark.parametrize("form", [str, repr, Path, lambda url: Path(url).absolute(), lambda url: f"{url}?k=s3cr3t"])
def test_no_error_or_log_shows_a_password(password, form, info_log):
    address = form(f"rtsp://admin:{password}@cam/live")
    log.warning("Nothing at %s. Try again.", address)
    for text in (info_log.text, str(LowsightError(f"Nothing at {address}. Try again."))):
        assert "s3" not in text and "3t" not in text and "Try again." in text


@pytest.mark.parametrize(
    "text",
    [
        "Open http://127.0.0.1:7860/, or write to me@example.org.",
        r"C:\a@b\12:30@gate.mp4",
        "val: mAP@0.5",
        "Where rtsp://camera:554 ends, write @ as %40.",
        "a.txt:12: no gate@2x.png",
    ],
)
def test_text_without_credentials_is_unchanged(text):
    assert redact_credentials(text) == text


@pytest.mark.parametrize("arguments", [("URL", "MODEL"), ("MODEL", "a.mp4", "--conf", "URL")])
def test_url_as_wrong_argument_is_redacted(blob_model, tmp_path, arguments):
    values = {"URL": "rtsp://user:s3cr3t@127.0.0.1/x", "MODEL": blob_model}
    result = run_lowsight(
        "detect", *(values.get(a, a) for a in arguments), "--out", tmp_path / "out", expect_failure=True
    )
    assert "s3cr3t" not in result.stderr + result.stdout


def test_windows_cameras_are_opened_by_name(monkeypatch):
    devices = [
        SimpleNamespace(name=name, media_types=[kind])
        for name, kind in zip("abc", ("video", "audio", "video"), strict=True)
    ]
    first = parse_location(1)
    second = parse_location(2)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(av, "enumerate_input_devices", lambda _: devices)
        patch.setattr(av, "open", lambda *arguments: arguments)
        assert open_container(first) == ("video=c", "r", "dshow")
        with pytest.raises(LowsightError, match="no camera 2"):
            open_container(second)


@pytest.mark.parametrize("password", ["open sesame", "op@n sesame now", "1234 sesame"])
def test_password_with_spaces_is_redacted_without_scheme(password):
    with pytest.raises(LowsightError) as raised:
        parse_location(f"admin:{password}@camera/live")
    assert str(raised.value) == "There is no file or directory at …@camera/live."
