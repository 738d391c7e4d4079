"""Starting the demo server, and operating its page in Chromium."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress

from commands import build_command, find_free_port, is_listening, wait_until
from playwright.sync_api import expect

LABEL = "<img src=x onerror=alert(1)>"

expect.set_options(timeout=45_000)


@contextmanager
def run_demo_server(directory, *arguments, port=None, **environment):
    port = port or find_free_port()
    command = build_command("demo", *arguments, "--port", port)
    with subprocess.Popen(
        command, cwd=directory, env=os.environ | {"TMPDIR": str(directory), "PYTHONFAULTHANDLER": "1", **environment}
    ) as server:
        try:
            wait_until(lambda: is_listening(port) or server.poll() is not None, 120)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(30)
            server.send_signal(signal.SIGABRT)  # If it hangs, this prints where.
    assert not list(directory.glob("lowsight-demo-*"))


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def upload_and_run(page, path):
    page.locator("#upload input[type=file]").set_input_files(path)
    expect(page.locator("#upload a[download]")).to_be_visible()
    click_button(page, "Run")


def start_webcam(page):
    page.get_by_role("tab", name="Webcam").click()
    click_button(page, "Start the webcam")


def expect_status(page, text):
    expect(page.locator("#status")).to_contain_text(text)


def download_file(page, name):
    with page.expect_download() as started:
        page.locator(f"#downloads a[download$='{name}']").first.click()
    assert started.value.suggested_filename.endswith(name)
    return started.value.path()
