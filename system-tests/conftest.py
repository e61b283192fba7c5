"""Tests of the built programs against real peers: Spark, Chromium, promtool, an S3 server and ADBC."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = Path(os.environ.get("PROGRAMS", ROOT / "target" / "debug")).resolve()
HOT_JOIN_SQL = "SELECT e.amount, u.score FROM events e JOIN users u ON e.user_hot = u.user_id"


def run_dfskew(*arguments, check=True, env=None):
    """Run dfskew and return the completed process. With `check`, assert that its exit status is 0."""
    command = [PROGRAMS / "dfskew", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=env, timeout=300)
    assert not check or result.returncode == 0, result.stderr
    return result


def find_free_port():
    """Return a loopback TCP port that is currently unused."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def fetch_text(url):
    """Return the body of a GET request to `url`, without using a proxy."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as response:
        return response.read().decode()


def fetch_json(url):
    """Return the parsed JSON body of a GET request to `url`."""
    return json.loads(fetch_text(url))


def wait_until(condition, timeout=180, poll_interval=0.1):
    """Poll `condition` and return its first truthy result. Raise `TimeoutError` after `timeout` seconds.

    Connection and JSON errors are retried, because a starting server may be down or serve a start-up page.
    """
    deadline, last_error = time.monotonic() + timeout, None
    while time.monotonic() < deadline:
        try:
            if result := condition():
                return result
        except (OSError, json.JSONDecodeError) as error:
            last_error = error
        time.sleep(poll_interval)
    raise TimeoutError(f"condition not met within {timeout} s; last error: {last_error}")


@contextmanager
def start_process(command, **options):
    """Start `command`, yield its process, and terminate it on exit. `options` are passed to `Popen`."""
    process = subprocess.Popen(list(map(str, command)), text=True, **options)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


@pytest.fixture(scope="session")
def tables(tmp_path_factory):
    """A directory of tables from `dfskew generate`."""
    directory = tmp_path_factory.mktemp("tables")
    run_dfskew("generate", directory, "--rows=200000")
    return directory
