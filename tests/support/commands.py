"""Helpers that run Lowsight's commands in subprocesses, wait for them and read their output files."""

import json
import socket
import subprocess
import sys
import time


def build_command(subcommand, *arguments):
    return [sys.executable, "-m", f"pipeline.{subcommand}", *map(str, arguments)]


def run_lowsight(subcommand, *arguments, expect_failure=False, **options):
    """Run a subcommand, and assert that it prints no traceback and exits nonzero if and only if `fails` is true."""
    command = build_command(subcommand, *arguments)
    result = subprocess.run(command, capture_output=True, text=True, timeout=800, **options)
    assert "Traceback" not in result.stderr, result.stderr
    assert (result.returncode != 0) == expect_failure, result.stderr
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, timeout=60):
    """Poll `condition` until it returns a truthy value, and return that value. Fail if the timeout expires first."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after {timeout} s"
        time.sleep(0.02)
    return result


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
