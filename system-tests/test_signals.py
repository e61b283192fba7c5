"""SIGINT, SIGTERM and SIGKILL during a write or a query that spills."""

import os
import random
import resource
import signal
import subprocess
import time
from contextlib import contextmanager

import duckdb
import pytest
from conftest import PROGRAMS, run_dfskew, wait_until

EXIT_INTERRUPTED = 130
INITIAL_ROW_COUNT = 1000
ENDLESS_ROW_COUNT = 10**15
SPILLING_QUERY = f"SELECT value % 7 AS k, median(value * 0.5) AS m FROM range({ENDLESS_ROW_COUNT}) GROUP BY 1"


@contextmanager
def start_dfskew(sql, *options, **popen_options):
    command = [PROGRAMS / "dfskew", "run", "--format=csv", "--partitions=2", *options, "-c", sql]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes, **popen_options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_file(process, directory, pattern):
    def has_file():
        assert process.poll() is None, process.stderr.read()
        return any(directory.glob(pattern))

    wait_until(has_file, poll_interval=0.002)


def format_create_table(directory, file_format="PARQUET"):
    return (
        f"CREATE EXTERNAL TABLE t (v BIGINT, k BIGINT) STORED AS {file_format} PARTITIONED BY (k) "
        f"LOCATION '{directory}/';"
    )


def format_insert(directory, row_count, value_count=3, file_format="PARQUET"):
    return (
        f"SET skew.file_rows = 20000; {format_create_table(directory, file_format)}"
        f"INSERT INTO t SELECT value, value % {value_count} FROM range({row_count})"
    )


def list_paths(directory):
    return sorted(directory.rglob("*"))


def count_rows(sql, *options):
    return int(
        run_dfskew("run", "--format=csv", *options, "-c", f"{sql} SELECT count(*) FROM t").stdout.split()[1]
    )


@pytest.fixture
def table_directory(tmp_path):
    run_dfskew("run", "-c", format_insert(tmp_path / "t", INITIAL_ROW_COUNT))
    return tmp_path / "t"


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_write_signalled_at_20_random_moments_leaves_the_table_unchanged(table_directory, signal_number):
    expected_paths, rng = list_paths(table_directory), random.Random(int(signal_number))
    for _ in range(20):
        old_directories = set(table_directory.glob("_temporary-*"))
        with start_dfskew(format_insert(table_directory, ENDLESS_ROW_COUNT)) as process:
            # Only the split write creates this directory.
            wait_until(
                lambda old=old_directories: set(table_directory.glob("_temporary-*")) - old,
                poll_interval=0.002,
            )
            time.sleep(rng.uniform(0, 0.5))
            process.send_signal(signal_number)
            process.communicate(timeout=120)
        if signal_number == signal.SIGKILL:
            assert process.returncode == -signal.SIGKILL
        else:
            assert process.returncode == EXIT_INTERRUPTED
            assert list_paths(table_directory) == expected_paths

    # These readers see what all 20 processes have left.
    location = f"STORED AS PARQUET LOCATION '{table_directory}/';"
    duckdb_query = f"SELECT count(*) FROM '{table_directory}/**/*.parquet'"
    assert count_rows("", f"--table=t={table_directory}") == INITIAL_ROW_COUNT
    assert count_rows(format_create_table(table_directory), "--mode=off") == INITIAL_ROW_COUNT
    assert count_rows(f"CREATE EXTERNAL TABLE t (v BIGINT) {location}", "--mode=off") == INITIAL_ROW_COUNT
    assert count_rows(f"CREATE EXTERNAL TABLE t {location}", "--mode=off") == INITIAL_ROW_COUNT
    assert duckdb.sql(duckdb_query).fetchall() == [(INITIAL_ROW_COUNT,)]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_write_signalled_while_it_publishes_succeeds(tmp_path, signal_number):
    with start_dfskew(format_insert(tmp_path, 6000, 3000, "CSV")) as process:
        wait_until(lambda: any(tmp_path.glob("k=*")), poll_interval=0.002)
        process.send_signal(signal_number)
        stdout, stderr = process.communicate(timeout=120)
    assert (process.returncode, stdout.split()) == (0, ["count", "6000"]), stderr
    assert count_rows("", f"--table=t={tmp_path}") == 6000


def test_a_write_of_many_files_needs_few_file_descriptors(tmp_path):
    def limit_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))

    # With this buffer size every file is a multipart upload, which has a descriptor until it completes.
    option = "--set=datafusion.execution.objectstore_writer_buffer_size=16"
    sql = format_insert(tmp_path, 20000, 2000, "CSV")
    with start_dfskew(sql, option, preexec_fn=limit_descriptors) as process:
        _, stderr = process.communicate(timeout=120)
    assert process.returncode == 0, stderr
    assert count_rows("", f"--table=t={tmp_path}") == 20000


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    "sql", [SPILLING_QUERY, f"CREATE TABLE t AS {SPILLING_QUERY}"], ids=["select", "create"]
)
def test_two_consecutive_signals_remove_the_spill_files(tmp_path, sql, signal_number):
    with start_dfskew(sql, "--memory-limit=64M", env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        wait_for_file(process, tmp_path, "*/*")
        process.send_signal(signal_number)
        # Without a pause, the kernel merges the two signals.
        time.sleep(0.002)
        process.send_signal(signal_number)
        _, stderr = process.communicate(timeout=120)
    assert process.returncode == EXIT_INTERRUPTED, stderr
    assert list_paths(tmp_path) == []


def test_a_later_signal_terminates_a_process_that_cannot_cancel():
    def signal_and_poll():
        process.terminate()
        return process.poll()

    # One batch of these rows exceeds the pipe's capacity, so the process blocks in a write to it.
    with start_dfskew(f"SELECT value, repeat('x', 1000) FROM range({ENDLESS_ROW_COUNT})") as process:
        process.stdout.read(100)
        assert wait_until(signal_and_poll) == -signal.SIGTERM
