"""The demo server, camera and browser that the browser tests share."""

from contextlib import ExitStack, closing

import pytest
from blob_model import write_blob_model
from camera import Camera
from demo import LABEL, run_demo_server
from media import write_video
from playwright.sync_api import sync_playwright

from serve.model.card import ModelCard, Thresholds

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
FAKE_WEBCAM = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]


@pytest.fixture(scope="session")
def demo_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("demo")


@pytest.fixture(scope="session")
def camera(demo_directory, require_executable):
    with closing(Camera(demo_directory, require_executable)) as camera:
        yield camera


@pytest.fixture(scope="session")
def url(demo_directory, blob_model, camera):
    (other := demo_directory / "other").mkdir()
    card = ModelCard.load(write_blob_model(other, LABEL))
    card.model_copy(update={"thresholds": Thresholds(conf=0.42)}).save(other)
    with run_demo_server(demo_directory, blob_model, other, "--stream", camera.url) as url:
        yield url


@pytest.fixture(scope="module")
def browser(require_executable, demo_directory):
    """Module scope, because Playwright's event loop must not be running during other modules' tests."""
    webcam = f"--use-file-for-fake-video-capture={write_video(demo_directory / 'webcam.mjpeg', 'mjpeg', 'yuvj420p')}"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=require_executable("chromium"), args=[*QUIET, *FAKE_WEBCAM, webcam]
        )


@pytest.fixture
def open_page(browser):
    """A function that opens a URL in a new browser context. Fails on a script error or a cross-origin request."""
    cross_origin_urls = []
    script_errors = []

    def open_page(url, **options):
        page = stack.enter_context(browser.new_context(**options)).new_page()
        page.on("requestfinished", lambda request: url in request.url or cross_origin_urls.append(request.url))
        page.on("pageerror", lambda error: script_errors.append(error.stack))
        page.goto(url)
        return page

    with ExitStack() as stack:
        yield open_page
    assert not cross_origin_urls
    assert not script_errors
