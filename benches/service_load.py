#!/usr/bin/env python3
"""Load the example query service with many clients, in `off` and in `auto`.

Each client sends a mix of short and skewed queries, checks their rows against stock DataFusion's, and
cancels a tenth of them at a random moment. It needs `pip install adbc-driver-flightsql pyarrow`, and Linux.
"""

import argparse
import random
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from adbc_driver_flightsql import dbapi
from harness.runner import are_rows_equal
from harness.workloads import ROOT

SHORT_QUERIES = [
    "SELECT count(*), max(score) FROM users WHERE score < 10",
    "SELECT channel, sum(amount) FROM orders GROUP BY channel",
    "SELECT country, count(*) FROM orders o JOIN users u USING (user_id) WHERE id < 1000 GROUP BY country",
]
SKEWED_QUERY_NAMES = [
    "join_probe_hot",
    "join_many_to_many",
    "agg_multi_distinct",
    "agg_percentiles",
    "window_lag",
]
SHORT_QUERY_SHARE = 0.6
CANCELLED_SHARE = 0.1
# A fetch that exceeds this timeout is treated as a hang.
TIMEOUT_OPTIONS = {"adbc.flight.sql.rpc.timeout_seconds.fetch": "120"}

Rows = list[list[str]]


@dataclass
class ClientStatistics:
    """One client's query count by outcome, and the latencies of its correct short queries."""

    outcomes: Counter[str] = field(default_factory=Counter)
    short_query_seconds: list[float] = field(default_factory=list)


@contextmanager
def start_service(args: argparse.Namespace, mode: str, memory_mib: int) -> Iterator[tuple[str, int]]:
    """Start the service on loopback, yield its address and process id, and terminate it on exit."""
    command = [args.service, args.data, "--listen=127.0.0.1:0", "--metrics=127.0.0.1:0"]
    command += [f"--mode={mode}", f"--memory-mib={memory_mib}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().split()[0], process.pid
        finally:
            process.terminate()


def run_query(connection: dbapi.Connection, sql: str, cancel_after: float | None = None) -> Rows:
    """Run `sql` and return its rows as strings. If `cancel_after` is set, cancel after that many seconds."""
    with connection.cursor() as cursor:
        timer = threading.Timer(cancel_after or 0, cursor.adbc_cancel)
        if cancel_after is not None:
            timer.start()
        try:
            cursor.execute(sql)
            return [[str(value) for value in row] for row in cursor.fetchall()]
        finally:
            timer.cancel()
            if cancel_after is not None:
                timer.join()


def run_client(address: str, expected_rows: dict[str, Rows], seed: int, deadline: float) -> ClientStatistics:
    """Send random queries until the monotonic time `deadline`, and compare results with `expected_rows`."""
    rng, client_stats, skewed_queries = (
        random.Random(seed),
        ClientStatistics(),
        [sql for sql in expected_rows if sql not in SHORT_QUERIES],
    )
    with dbapi.connect(address, db_kwargs=TIMEOUT_OPTIONS, autocommit=True) as connection:
        while (start := time.monotonic()) < deadline:
            sql = rng.choice(SHORT_QUERIES if rng.random() < SHORT_QUERY_SHARE else skewed_queries)
            cancel_after = rng.uniform(0, 0.2) if rng.random() < CANCELLED_SHARE else None
            try:
                outcome = (
                    "right"
                    if are_rows_equal(run_query(connection, sql, cancel_after), expected_rows[sql])
                    else "WRONG"
                )
            except (dbapi.Error, OSError, ValueError) as error:
                outcome = "out of memory" if "ResourcesExhausted" in str(error) else f"FAILED: {error}"[:100]
                outcome = outcome if cancel_after is None else "cancelled"
            client_stats.outcomes[outcome] += 1
            if outcome == "right" and sql in SHORT_QUERIES:
                client_stats.short_query_seconds.append(time.monotonic() - start)
    return client_stats


def get_resident_mb(pid: int) -> int:
    """Return the resident set size of process `pid`, in MiB."""
    return int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) // 1024


def run_load_test(args: argparse.Namespace, mode: str, expected_rows: dict[str, Rows]) -> bool:
    """Run the clients against a service in `mode`, and print throughput, latency and memory.

    Returns False if a query returned wrong rows, or failed other than by cancellation or the memory limit.
    """
    with (
        start_service(args, mode, args.memory_mib) as (address, pid),
        ThreadPoolExecutor(args.clients) as pool,
    ):
        start, rss_samples = time.monotonic(), []
        futures = [
            pool.submit(run_client, address, expected_rows, index, start + args.seconds)
            for index in range(args.clients)
        ]
        while not all(future.done() for future in futures):
            rss_samples.append(get_resident_mb(pid))
            time.sleep(0.25)
        seconds, all_stats = time.monotonic() - start, [future.result() for future in futures]
    outcomes = sum((client_stats.outcomes for client_stats in all_stats), Counter[str]())
    p99 = statistics.quantiles(
        (latency for client_stats in all_stats for latency in client_stats.short_query_seconds), n=100
    )[-1]
    interval_length = len(rss_samples) // 5
    medians = [
        round(statistics.median(rss_samples[index * interval_length : (index + 1) * interval_length]))
        for index in range(5)
    ]
    print(f"{mode}: {outcomes['right'] / seconds:.1f} right answers a second; short queries' p99 {p99:.2f} s")
    print(
        f"  {dict(outcomes)}\n  median MB in each fifth of the run: {medians}; peak {max(rss_samples)}",
        flush=True,
    )
    return not any(outcome.startswith(("WRONG", "FAILED")) for outcome in outcomes)


def main() -> int:
    """Compute the expected rows in `off`, then test each mode. Return 1 if any mode fails, else 0."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="tables from `dfskew generate`")
    parser.add_argument("--service", type=Path, default=ROOT / "target" / "release" / "query-service")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=300, help="for each mode")
    parser.add_argument("--memory-mib", type=int, default=1024)
    parser.add_argument("--modes", nargs="+", default=["off", "auto"])
    args = parser.parse_args()
    skewed_queries = [
        (ROOT / "benches" / "queries" / "suite" / f"{name}.sql").read_text() for name in SKEWED_QUERY_NAMES
    ]
    with (
        start_service(args, "off", 1 << 20) as (address, _),
        dbapi.connect(address, autocommit=True) as stock,
    ):
        expected_rows = {sql: run_query(stock, sql) for sql in SHORT_QUERIES + skewed_queries}
    return int(not all([run_load_test(args, mode, expected_rows) for mode in args.modes]))


if __name__ == "__main__":
    sys.exit(main())
