"""Compare the throughput of the demo in Chromium and of `lowsight detect`, both with tracking and annotated video.

python benchmarks/demo_speed.py MODEL VIDEO URL_OF_THE_RUNNING_DEMO
"""

import re
import shutil
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from playwright.sync_api import Browser, sync_playwright

from pipeline.bench.interleaving import run_interleaved
from pipeline.bench.timing import time_command

ROUND_COUNT = 3


def measure_demo(browser: Browser, video: str, url: str) -> tuple[float, float]:
    """Return the frame rate, and the latency in seconds from clicking Run to the first preview image."""
    page = browser.new_page()  # A reused tab would restore its previous run.
    page.goto(url)
    page.locator("#upload input[type=file]").set_input_files(video)
    page.locator("#upload a[download]").wait_for()
    page.get_by_role("button", name="Run").click()
    start_time = time.perf_counter()
    page.locator("#preview img").wait_for()
    preview_latency = time.perf_counter() - start_time
    status = page.locator("#status", has_text="Done")
    status.wait_for(timeout=0)
    frame_rate = float(re.findall(r"([\d.]+) fps", status.inner_text())[0])
    return frame_rate, preview_latency


def measure_cli(model: str, video: str) -> float:
    """Return the frame rate of `lowsight detect --track`."""
    with TemporaryDirectory() as output_directory:
        command = [sys.executable, "-m", "pipeline.detect", model, video, "--track", "--out", output_directory]
        return time_command("detect", command, Path(output_directory), float("inf")).rate


def main(model: str, video: str, url: str) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        tasks = {"demo": partial(measure_demo, browser, video, url), "detect": partial(measure_cli, model, video)}
        results = run_interleaved(tasks, ROUND_COUNT)
    demo_rates, preview_latencies = zip(*results["demo"], strict=True)
    demo_rate = median(demo_rates)
    cli_rate = median(results["detect"])
    print(f"Demo: {demo_rate:.0f} frames/s, {demo_rate / cli_rate:.0%} of the command line's {cli_rate:.0f}")
    print(f"First preview after {median(preview_latencies):.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
