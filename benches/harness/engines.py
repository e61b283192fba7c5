"""Run one query once, in a new process or in a long-running worker process."""

import csv
import io
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

Command = Sequence[str | Path]


class QueryError(Exception):
    """The engine failed or timed out."""


class QueryTimeoutError(QueryError):
    """The engine returned no result within `timeout` seconds."""

    def __init__(self, timeout: float) -> None:
        super().__init__(f"query timed out after {timeout:g} s")
        self.timeout = timeout


@dataclass
class QueryOutput:
    """The rows and measurements of one run. The field names are the keys of a worker's JSON response."""

    seconds: float
    rows: list[list[str]]
    cpu_seconds: float | None = None
    peak_mb: int | None = None
    figures: dict[str, float] = field(default_factory=dict)


@contextmanager
def kill_on_timeout(process: subprocess.Popen[str], timeout: float) -> Iterator[None]:
    """Kill `process` and raise `QueryTimeoutError` if the block runs for `timeout` seconds or more."""
    timer = threading.Timer(timeout, process.kill)
    start = time.perf_counter()
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
    if time.perf_counter() - start >= timeout:
        raise QueryTimeoutError(timeout)


def run_process(command: Command, timeout: float) -> QueryOutput:
    """Run `command`, which prints CSV with a header, and time it from start to exit.

    CPU time and peak memory include its child processes. Raises `QueryError` on a non-zero exit status or
    after `timeout` seconds.
    """
    with tempfile.TemporaryFile("w+") as stdout_file, tempfile.TemporaryFile("w+") as stderr_file:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=stdout_file, stderr=stderr_file, text=True)
        with kill_on_timeout(process, timeout):
            _, wait_status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
        stdout_file.seek(0)
        stderr_file.seek(0)
        if wait_status:
            raise QueryError((stderr_file.read().strip().splitlines() or ["killed"])[-1])
        rss_units_per_mb = 2**20 if sys.platform == "darwin" else 2**10
        rows = list(csv.reader(io.StringIO(stdout_file.read())))[1:]
        return QueryOutput(
            seconds, rows, usage.ru_utime + usage.ru_stime, usage.ru_maxrss // rss_units_per_mb
        )


class Worker:
    """A subprocess that prints one line when ready, then one line of JSON for each query path on stdin."""

    def __init__(self, command: Command) -> None:
        self.command = command
        self.process: subprocess.Popen[str] | None = None

    def run_query(self, query: Path, timeout: float) -> QueryOutput:
        """Run the SQL file `query`, starting the process if needed. Raises `QueryError` on failure."""
        if not self.process:
            pipe = subprocess.PIPE
            self.process = subprocess.Popen(
                self.command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True
            )
            self.read_line(self.process, 120)
        print(query, file=self.process.stdin, flush=True)
        response = json.loads(self.read_line(self.process, timeout))
        if "error" in response:
            raise QueryError(response["error"])
        return QueryOutput(**response)

    def read_line(self, process: subprocess.Popen[str], timeout: float) -> str:
        """Return the next line of stdout. On EOF or timeout, stop the worker and raise `QueryError`."""
        try:
            with kill_on_timeout(process, timeout):
                line = process.stdout.readline() if process.stdout else ""
            if not line:
                raise QueryError(f"worker process {process.pid} exited without a response")
        except QueryError:
            self.stop()
            raise
        return line

    def stop(self) -> None:
        """Kill the process, if it is running. The next query starts a new one."""
        if self.process:
            self.process.kill()
            self.process.communicate()
            self.process = None
