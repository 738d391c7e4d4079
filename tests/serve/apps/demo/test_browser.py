"""The demo in Chromium."""

import re
import subprocess
import zipfile
from contextlib import ExitStack

import httpx
import numpy as np
import pytest
from camera import PASSWORD
from commands import read_jsonl, run_lowsight, wait_until
from demo import LABEL, click_button, download_file, expect_status, run_demo_server, start_webcam, upload_and_run
from media import create_image, decode_video, write_video
from media_server import run_media_server
from PIL import Image
from playwright.sync_api import expect
from tls import run_tls_proxy, write_certificate

FAST = {"preset": "ultrafast"}
PLAYERS = "[...document.querySelectorAll('#players video')]"


def read_frame_count(page):
    status = page.locator("#status").inner_text().replace(",", "")
    return int(re.findall(r"(\d+)(?: of \d+)? frame", status + "0 frames")[0])


def test_two_model_run_has_synchronized_players_events_and_downloads(open_page, url, tmp_path):
    page = open_page(url)
    dark = np.full((180, 320, 3), 30, np.uint8)
    upload_and_run(
        page, write_video(tmp_path / "gate.mp4", count=100, get_frame=lambda i: create_image() if i >= 50 else dark)
    )
    expect_status(page, "Done")
    expect(page.locator("#players h3")).to_contain_text(["threshold 0.7", "threshold 0.42"])
    expect(page.get_by_label("number input for Threshold")).to_be_hidden()
    expect(page.locator("#events h3").first).to_have_text(re.compile(r": 1 event\s+lamp: 1$"))
    expect(page.locator("#timeline")).to_contain_text(LABEL)
    page.locator("#events button").last.click()
    times = page.wait_for_function(f"{PLAYERS}.every(v => v.played.length) && {PLAYERS}.map(v => v.played.start(0))")
    assert times.json_value() == pytest.approx([2, 2], abs=0.1)
    page.evaluate(f"{PLAYERS}[0].pause(), {PLAYERS}[0].currentTime = 1")
    page.wait_for_function(f"{PLAYERS}[1].paused && Math.abs({PLAYERS}[1].currentTime - 1) < 0.01")

    lines = read_jsonl(download_file(page, "other-detections.jsonl"))
    assert [box["track"] for line in lines for box in line["detections"]] == [1] * 50
    assert len(decode_video(download_file(page, "other-gate.mp4"))) == 100
    expected = ("gate.mp4", "detections.jsonl", "events.csv", "events.html", "snapshots/000001.jpg")
    assert {f"other/{name}" for name in expected} < set(
        zipfile.ZipFile(download_file(page, "gate-results.zip")).namelist()
    )


def test_run_replaces_previous_run_and_survives_outage_and_reload(open_page, url, demo_directory, tmp_path):
    page = open_page(url, viewport={"width": 390, "height": 700})
    page.get_by_label("number input for Severity").fill("0.2")
    page.get_by_label("Brighten the view").check()
    upload_and_run(page, write_video(tmp_path / "long.mp4", count=4000, options=FAST))
    for part in ("#status", "#stop", "#preview img"):
        expect(page.locator(part).last).to_be_in_viewport(ratio=0.95)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    earlier = set(demo_directory.glob("lowsight-demo-*/run-*"))
    click_button(page, "Stop")
    click_button(page, "Run")
    wait_until(lambda: set(demo_directory.glob("lowsight-demo-*/run-*")) - earlier)

    page.context.set_offline(True)
    expect_status(page, "Disconnected")
    page.context.set_offline(False)
    expect_status(page, "Running · long.mp4")
    click_button(page, "Stop")
    expect_status(page, "Stopped")
    frames = read_frame_count(page)
    page.reload()
    assert 0 < len(read_jsonl(download_file(page, ".jsonl"))) == frames < 4000


def test_image_invalid_file_and_truncated_portrait_video(open_page, url, tmp_path):
    page = open_page(url)
    click_button(page, "Run")
    expect_status(page, "Upload a video or an image first.")
    Image.fromarray(create_image()).save(tmp_path / "still.png")
    upload_and_run(page, tmp_path / "still.png")
    expect(page.locator("#preview")).to_contain_text(f"{LABEL}: 1")

    page.locator("#upload").get_by_label("Clear").click()
    (tmp_path / "notes.mp4").write_text("not a video")
    upload_and_run(page, tmp_path / "notes.mp4")
    expect_status(page, "Cannot read notes.mp4")

    page.locator("#upload").get_by_label("Clear").click()
    options = {"options": FAST | {"g": "1"}, "container_options": {"movflags": "faststart"}}
    clip = write_video(tmp_path / "cut.mp4", size_wh=(180, 640), count=100, **options)
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    upload_and_run(page, clip)
    expect_status(page, re.compile(r"Incomplete.*is truncated at [12]\.\d\d s of 4.00 s", re.DOTALL))
    page.wait_for_function(f"{PLAYERS}[0].videoHeight")
    assert page.locator("#players video").first.bounding_box()["height"] < page.viewport_size["height"]


def test_a_hidden_file_runs_and_a_duplicated_tab_has_its_own_run(open_page, url, require_executable, tmp_path):
    page = open_page(url)
    upload_and_run(page, write_video(tmp_path / ".hidden.mp4", count=2))
    expect_status(page, "Done · .hidden.mp4")
    page.wait_for_function(f"{PLAYERS}[0]?.videoWidth")

    page.locator("#upload").get_by_label("Clear").click()
    page.get_by_label("Only these classes").fill("lamp")
    page.get_by_label("Only these classes").press("Enter")
    page.get_by_label("number input for Severity").fill("0.2")
    # Frames before time 0 are counted but not shown, as in a clip that was trimmed without re-encoding.
    whole = write_video(tmp_path / "whole.mp4", count=10, options=FAST)
    trimmed = tmp_path / "trimmed.mp4"
    subprocess.run(
        [require_executable("ffmpeg"), "-v", "error", "-ss", "0.2", "-i", whole, "-c", "copy", trimmed], check=True
    )
    upload_and_run(page, trimmed)
    expect_status(page, "Done · trimmed.mp4 5 frames")
    page.reload()
    expect_status(page, "Only these classes: lamp. Not degraded with night at severity 0.2: the source is already dark")
    expect(page.locator("#timeline")).to_contain_text("other: nothing found")

    with page.expect_popup() as opened:
        page.evaluate("void window.open(location.href)")  # Like "Duplicate tab", this copies the tab's storage.
    upload_and_run(opened.value, whole)
    expect_status(opened.value, "Done · whole.mp4")
    assert len(read_jsonl(download_file(page, "other-detections.jsonl"))) == 5


def test_two_webcams_run_concurrently_while_a_third_run_is_queued_and_cancelled(open_page, url):
    first, second, third = (open_page(url) for _ in range(3))
    click_button(first, "Fog")
    expect_status(first, "Done · fog.mp4")
    for page in (first, second):
        start_webcam(page)
        expect_status(page, "Running · webcam")
        expect(page.locator("#preview img")).to_have_count(2)
    click_button(third, "Fog")
    expect_status(third, "Waiting · fog.mp4 Position 1 in the queue")
    click_button(third, "Cancel")
    expect_status(third, "Cancelled")
    before = [read_frame_count(page) for page in (first, second)]
    wait_until(lambda: read_frame_count(first) > before[0] and read_frame_count(second) > before[1], 20)
    for page in (first, second):
        click_button(page, "Stop")
        expect_status(page, "Stopped · webcam")
    lines = read_jsonl(download_file(second, "other-detections.jsonl"))
    assert any(box["track"] for line in lines for box in line["detections"])
    assert len(decode_video(download_file(second, "other-webcam-00001.mp4"))) == len(lines)
    expect_status(third, "Cancelled")


def test_camera_outage_and_reconnection(open_page, url, camera):
    camera.start()
    page = open_page(url)
    page.get_by_role("tab", name="Stream").click()
    click_button(page, "Watch")
    expect_status(page, "Running")
    camera.close()
    expect_status(page, "Lost")
    assert "fps" not in page.locator("#status").inner_text()
    camera.start((640, 360))
    expect_status(page, re.compile(r"Running.*reconnected after \d+ s", re.DOTALL))
    click_button(page, "Stop")
    expect_status(page, "Stopped")
    camera.close()
    expect(page.locator("#timeline rect.outage")).to_have_count(2)
    click_button(page, "Part 2")
    page.wait_for_function(f"{PLAYERS}.every(video => video.videoWidth === 640)")
    assert PASSWORD not in page.content()


def test_changed_camera_password_is_reported_as_refused_login(open_page, url, camera):
    camera.start()
    page = open_page(url)
    page.get_by_role("tab", name="Stream").click()
    click_button(page, "Watch")
    expect_status(page, "Running")
    camera.close()
    with run_media_server("rtsp", camera.port, "new-password"):
        expect_status(page, "Login refused")
        expect_status(page, "rejected the user name or password")
        click_button(page, "Stop")
        expect_status(page, "Stopped")


def test_server_rejects_other_files_and_host_headers(url, demo_directory):
    assert httpx.get(f"{url}/gradio_api/file={demo_directory}/other/model.json").status_code == 403
    assert httpx.get(url, headers={"Host": "elsewhere.example"}).status_code == 400


def test_server_rejects_urls_and_unused_routes(url):
    # Not HTTP: if the guard broke, Gradio would ask a public resolver even about a loopback address.
    address = url.replace("http", "ftp")
    assert "does not fetch" in httpx.get(f"{url}/gradio_api/file={address}").text
    file = {"path": address, "meta": {"_type": "gradio.FileData"}}
    assert "does not fetch" in httpx.post(f"{url}/gradio_api/run/state", json={"data": [[file], ""]}).text
    for route in (f"file/{address}", "deep_link?session_hash=a"):
        assert "does not offer" in httpx.get(f"{url}/gradio_api/{route}").text


def test_non_loopback_host_requires_password(blob_model):
    assert (
        "LOWSIGHT_DEMO_PASSWORD" in run_lowsight("demo", blob_model, "--host", "127.0.0.2", expect_failure=True).stderr
    )


def test_login_logout_and_shutdown_behind_tls_proxy(open_page, blob_model, require_executable, tmp_path):
    footage = write_video(tmp_path / "yard.mp4")
    with ExitStack() as proxy:
        with run_demo_server(tmp_path, blob_model, "--footage", footage, LOWSIGHT_DEMO_PASSWORD="pässword") as url:
            assert httpx.post(f"{url}/login", data={"username": "any", "password": "wrong"}).status_code == 400
            assert httpx.post(f"{url}/gradio_api/run/state", json={"data": ["", ""]}).status_code == 401
            port = proxy.enter_context(
                run_tls_proxy(httpx.URL(url).port, *write_certificate(tmp_path, require_executable))
            )
            page = open_page(f"https://127.0.0.1:{port}", ignore_https_errors=True)
            page.locator("input[type=password]").fill("pässword")
            click_button(page, "Login")
            expect_status(page, "Done · yard.mp4")
            with httpx.Client(base_url=url) as other_client:  # Logging out must not end the page's session.
                other_client.post("/login", data={"password": "pässword"}).raise_for_status()
                cookies = dict(other_client.cookies)
                other_client.get("/logout")
            assert httpx.get(f"{url}/config", cookies=cookies).status_code == 401
            upload_and_run(page, write_video(tmp_path / "gate.mp4"))
            expect_status(page, "Done · gate.mp4")
            page.wait_for_function(f"{PLAYERS}[0].videoWidth")
            start_webcam(page)
            expect_status(page, "Running")
        expect_status(page, "The demo has stopped")
