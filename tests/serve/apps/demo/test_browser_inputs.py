"""The demo's uploads, settings and captions in Chromium."""

import base64

import pytest
from commands import find_free_port, wait_until
from demo import LABEL, click_button, expect_status, run_demo_server, start_webcam, upload_and_run
from media import create_image, write_video
from PIL import Image
from playwright.sync_api import expect

DROP_FILES = """(target, files) => {
  const dataTransfer = new DataTransfer();
  for (const [name, data] of files) dataTransfer.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name));
  target.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""  # noqa: E501
GET_MIN_FONT_SIZE = """Math.min(...[...document.querySelectorAll("body *")]
  .filter((element) => element.checkVisibility())
  .filter((element) => [...element.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim()))
  .map((element) => parseFloat(getComputedStyle(element).fontSize)))"""


@pytest.fixture
def images(tmp_path):
    paths = [tmp_path / name for name in ("first.png", "second.png")]
    for path in paths:
        Image.fromarray(create_image()).save(path)
    return paths


def drop_files(locator, *paths):
    locator.evaluate(DROP_FILES, [(path.name, base64.b64encode(path.read_bytes()).decode()) for path in paths])


def test_dropped_file_replaces_previous_upload(open_page, url, images):
    page = open_page(url)
    upload_and_run(page, images[0])
    expect_status(page, "Done · first.png")
    drop_files(page.locator("#upload"), images[1])
    click_button(page, "Run")
    expect_status(page, "Done · second.png")
    drop_files(page.locator("#panel"), images[0])
    click_button(page, "Run")
    expect_status(page, "Done · first.png")


def test_failed_upload_does_not_fall_back_to_previous_file(open_page, url, images, tmp_path):
    page = open_page(url)
    upload_and_run(page, images[0])
    expect_status(page, "Done · first.png")
    drop_files(page.locator("#upload"), *images)
    expect(page.locator("#upload")).to_contain_text("one file at a time")
    click_button(page, "Run")
    expect_status(page, "Upload a video or an image first. Previous run: Done · first.png")

    with (tmp_path / "large.mp4").open("wb") as sparse_file:
        sparse_file.truncate(2**30 + 1)
    page.locator("#upload input").set_input_files(tmp_path / "large.mp4")
    expect(page.locator("#upload")).to_contain_text("over the limit of 1 GB")


def test_run_waits_for_upload_in_progress(open_page, url, images):
    page = open_page(url)
    upload_and_run(page, images[0])
    expect_status(page, "Done · first.png")
    page.route("**/gradio_api/upload", lambda route: route.abort())
    drop_files(page.locator("#upload"), images[1])
    click_button(page, "Run")
    expect_status(page, "The run starts when the upload is complete")
    page.unroute("**/gradio_api/upload")
    expect_status(page, "Done · second.png")


def test_upload_and_settings_persist_across_reload_and_network_outage(open_page, url, images):
    page = open_page(url)
    page.get_by_label("Use each model's own thresholds").uncheck()
    page.get_by_label("number input for Threshold").fill("0.33")
    page.get_by_label("Track objects").uncheck()
    page.get_by_label("Only these classes").fill("lamp")
    page.get_by_label("Only these classes").press("Enter")
    upload_and_run(page, images[0])
    expect_status(page, "Done · first.png")

    page.reload()
    expect(page.locator("#upload")).to_contain_text("first.png")
    expect(page.get_by_label("number input for Threshold")).to_have_value("0.33")
    expect(page.get_by_label("Track objects")).not_to_be_checked()
    page.get_by_label("number input for Threshold").fill("0.55")
    page.context.set_offline(True)
    click_button(page, "Run")
    expect_status(page, "The run starts when the connection is back")
    expect(page.locator("#preview")).to_be_hidden()
    page.context.set_offline(False)
    expect(page.locator("#preview h3").first).to_contain_text("threshold 0.55")
    expect_status(page, "Done · first.png Only these classes: lamp.")


def test_stop_is_resent_after_network_error(open_page, url):
    page = open_page(url)
    start_webcam(page)
    expect_status(page, "Running · webcam")
    page.route("**/run/stop", lambda route: route.abort(), times=1)
    click_button(page, "Stop")
    expect_status(page, "Stopped · webcam")


def test_run_after_server_restart_asks_for_new_upload(open_page, blob_model, images, tmp_path):
    port = find_free_port()
    with run_demo_server(tmp_path, blob_model, port=port) as url:
        page = open_page(url)
        upload_and_run(page, images[0])
        expect_status(page, "Done · first.png")
    with run_demo_server(tmp_path, blob_model, port=port):
        click_button(page, "Run")
        expect_status(page, "the demo has restarted, or the upload has expired. Upload it again.")
        upload_and_run(page, images[0])
        expect_status(page, "Done · first.png")


def test_invalid_numbers_are_reported_and_not_clamped(open_page, url, images):
    page = open_page(url)
    page.get_by_label("Use each model's own thresholds").uncheck()
    page.locator("#upload input").set_input_files(images[0])
    for label, text, expected in [("Severity", "", "empty"), ("Threshold", "25", "25"), ("Threshold", "", "empty")]:
        page.get_by_label(f"number input for {label}").fill(text)
        click_button(page, "Run")
        expect_status(page, f"{label} is {expected}. Enter a number from 0 to 1")


def test_text_file_is_reported_as_not_a_video(open_page, url, tmp_path):
    page = open_page(url)
    for name in ("notes.txt", "notes.mp4"):
        (tmp_path / name).write_text("Camera 3 needs cleaning.\n" * 100)
        upload_and_run(page, tmp_path / name)
        expect_status(page, f"Cannot read {name}")
        expect_status(page, "not a video")


def test_labels_are_legible_at_390_px(open_page, url, tmp_path):
    size_wh = (1280, 720)
    boxes = [(320, 360, 480, 500), (1200, 0, 1280, 100)]
    # At 1 fps, the two positions are in different caption chunks.
    video = write_video(
        tmp_path / "gate.mp4",
        size_wh=size_wh,
        rate=1,
        get_frame=lambda index: create_image(size_wh, boxes[index >= 10]),
    )
    page = open_page(url, viewport={"width": 390, "height": 700})
    upload_and_run(page, video)
    expect_status(page, "Done · gate.mp4")
    expect(page.locator("#players .captions span")).to_contain_text(["lamp", LABEL])
    assert page.evaluate(GET_MIN_FONT_SIZE) >= 11
    assert page.evaluate("document.documentElement.scrollWidth") <= 390

    player = page.locator("#players video").first
    caption = page.locator("#players .captions span").first

    def has_caption_at(x_fraction, y_fraction):
        """Return True if the caption covers the point at these fractions of the player's size."""
        outer = player.bounding_box()
        inner = caption.bounding_box()
        x = outer["x"] + x_fraction * outer["width"]
        y = outer["y"] + y_fraction * outer["height"]
        return inner and 0 <= x - inner["x"] <= inner["width"] and 0 <= y - inner["y"] <= inner["height"]

    wait_until(lambda: has_caption_at(0.27, 0.48))
    player.evaluate("player => { player.currentTime = 11 }")
    wait_until(lambda: has_caption_at(0.92, 0.02))

    Image.fromarray(create_image(size_wh, boxes[0])).save(tmp_path / "gate.png")
    upload_and_run(page, tmp_path / "gate.png")
    expect(page.locator("#preview .captions span")).to_contain_text(["lamp 1.00", LABEL])
    assert page.evaluate(GET_MIN_FONT_SIZE) >= 11
