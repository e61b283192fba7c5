"""Tests of dfskew-cluster as separate processes, including recovery from killed executors."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from conftest import PROGRAMS, fetch_text, run_dfskew, start_process, wait_until

CLUSTER_PROGRAM = PROGRAMS / "dfskew-cluster"
SHUFFLE_OPTIONS = [
    "--format=csv",
    "--set=skew.min_rows=1000",
    "--set=ballista.optimizer.broadcast_join_threshold_bytes=0",
    "--set=datafusion.optimizer.hash_join_single_partition_threshold=0",
]
# The stages are two scans, the join with a salted aggregate, the merge of the salted groups, and two more.
SQL = """SELECT country, count(*) AS n, count(DISTINCT item_id) AS items, max(md5(email || item_id)) AS top
    FROM events JOIN users ON user_hot = user_id GROUP BY country ORDER BY country"""


@pytest.fixture(scope="module")
def expected_csv(tables):
    """The result of `SQL` on stock DataFusion."""
    return run_dfskew("run", "--format=csv", "--mode=off", "--data", tables, "-c", SQL).stdout


def get_child_pids(process):
    """Return the process ids of the direct children of `process`."""
    children_files = Path(f"/proc/{process.pid}/task").glob("*/children")
    return [int(pid) for file in children_files for pid in file.read_text().split()]


@contextmanager
def run_until_stage(stage_id, tables, directory):
    """Start `SQL`, and yield the process and its executor pids once 3 tasks of `stage_id` have output."""
    command = [CLUSTER_PROGRAM, "run", "--local-executors=2", *SHUFFLE_OPTIONS, "--data", tables, "-c", SQL]
    (directory / "tmp").mkdir()
    with start_process(
        [*command, "--report", directory / "report.json"],
        env=os.environ | {"TMPDIR": str(directory / "tmp")},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        wait_until(
            lambda: len(list(directory.glob(f"tmp/*/*/*/{stage_id}/*"))) >= 3, timeout=30, poll_interval=0.001
        )
        yield process, get_child_pids(process)


@pytest.mark.parametrize("stage", [2, 3, 4])
def test_killed_executor_does_not_change_rows(stage, tables, expected_csv, tmp_path):
    with run_until_stage(stage, tables, tmp_path) as (process, executor_pids):
        os.kill(executor_pids[0], signal.SIGKILL)
        stdout, stderr = process.communicate(timeout=300)
    assert stdout == expected_csv, stderr
    stages = json.loads((tmp_path / "report.json").read_text())["stages"]
    assert max(task["attempts"] for stage in stages for task in stage["tasks"]) > 1
    assert not list((tmp_path / "tmp").iterdir()) and not Path(f"/proc/{executor_pids[1]}").exists()


def test_killing_all_executors_reports_an_error(tables, tmp_path):
    with run_until_stage(3, tables, tmp_path) as (process, executor_pids):
        for pid in executor_pids:
            os.kill(pid, signal.SIGKILL)
        stdout, stderr = process.communicate(timeout=300)
    assert process.returncode == 1 and not stdout and "all executors were lost" in stderr


def test_query_runs_on_standalone_scheduler_and_executor(tables, expected_csv):
    with start_process([CLUSTER_PROGRAM, "scheduler", "--port=0"], stderr=subprocess.PIPE) as scheduler:
        url = scheduler.stderr.readline().split()[-1]
        assert url.startswith("http://127.0.0.1:")
        command = [CLUSTER_PROGRAM, "run", "--scheduler", url, *SHUFFLE_OPTIONS, "--data", tables, "-c", SQL]
        assert (
            "has no executor" in subprocess.run(command, capture_output=True, text=True, timeout=300).stderr
        )
        with start_process([CLUSTER_PROGRAM, "executor", "--scheduler", url]):
            wait_until(lambda: fetch_text(f"{url}skew/executors") == "1")
            result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.stdout == expected_csv and "split_broadcast" in result.stderr
