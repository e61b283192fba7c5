"""Time one case on all engines, with their runs interleaved, and verify their rows."""

import argparse
import json
import math
import random
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from .engines import QueryError, QueryOutput, QueryTimeoutError, Worker, run_process
from .workloads import QUERY_DIRECTORY, ROOT, BenchmarkCase

Engine = Callable[[], QueryOutput]
Report = dict[str, Any]

# The usual tuning of stock DataFusion: broadcast joins, and top-N pruning of ranking windows.
TUNED_SETTINGS = (
    "--set=datafusion.optimizer.hash_join_single_partition_threshold=1073741824",
    "--set=datafusion.optimizer.hash_join_single_partition_threshold_rows=10000000",
    "--set=datafusion.optimizer.enable_window_topn=true",
)
# If stock's median is below this multiple of ours, stock and its control "off again" run in every round.
CLOSE_TIME_RATIO = 1.5
CRITICAL_PATH_RUN_COUNT = 5
# The multiplier for Spark's timeout, because killing its process also discards its JIT-compiled code.
SPARK_TIMEOUT_FACTOR = 6


@dataclass
class EngineRuns:
    """The measurements of all runs of one query on one engine. The field names are JSON output keys."""

    seconds: list[float] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)
    peak_mb: int | None = None
    figures: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    stopped_after: float | None = None
    same_rows: bool | None = None

    @property
    def median(self) -> float:
        """The median seconds. With no completed run: the timeout (a lower bound), or infinity on error."""
        return statistics.median(self.seconds) if self.seconds else self.stopped_after or math.inf


@dataclass
class CaseResult:
    """The runs of one case by engine name, and the `verdict` of `verify_rows`, as written to JSON."""

    query: str
    point: str | None
    engines: dict[str, EngineRuns]
    verdict: str


def are_values_equal(left: str, right: str) -> bool:
    """Return whether two values are equal as text or, for floats, within a relative tolerance of 1e-9."""
    try:
        is_float = any(character in left + right for character in ".eE")
        return left == right or (is_float and math.isclose(float(left), float(right), rel_tol=1e-9))
    except ValueError:
        return False


def are_rows_equal(left: list[list[str]], right: list[list[str]]) -> bool:
    """Return whether `left` and `right` contain the same rows, in any order."""
    row_pairs = zip(sorted(left), sorted(right), strict=False)
    return len(left) == len(right) and all(
        all(map(are_values_equal, left_row, right_row)) for left_row, right_row in row_pairs
    )


def get_applied_rewrites(report: Report) -> list[str]:
    """Return the strategies and rewrites used in `report` that a `skew.<name>` setting can disable."""
    operators = [operator for stage in report["stages"] for operator in stage["operators"]]
    names = {operator["strategy"] for operator in operators}
    names |= {rewrite["name"] for operator in operators for rewrite in operator["rewrites"]}
    return sorted(names - {"stock", "plain", "coalesce"})


class BenchmarkRunner:
    """Measures cases on the engines that `args` selects. As a context manager, stops its workers on exit."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.workers: dict[tuple[str, ...], Worker] = {}

    def __enter__(self) -> "BenchmarkRunner":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.workers.values():
            worker.stop()

    def run_cli(
        self, case: BenchmarkCase, *options: str, program_suffix: str = "", query: Path | None = None
    ) -> QueryOutput:
        """Run `case` in a new `dfskew<program_suffix>` process. `query` overrides the case's SQL file."""
        args, memory_limit = self.args, self.args.memory_limit
        command = [
            f"{args.dfskew}{program_suffix}",
            "run",
            str(query or case.query),
            "--format=csv",
            *options,
        ]
        command += [f"--data={case.data_directory}"] * bool(case.data_directory)
        command += [f"--memory-limit={memory_limit}"] * bool(memory_limit)
        return run_process([*command, f"--partitions={case.partition_count}"], args.timeout)

    def run_with_report(self, case: BenchmarkCase, *options: str, program_suffix: str = "") -> Report:
        """Run `case` as `run_cli` does, and return its parsed JSON report."""
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "report.json"
            self.run_cli(case, *options, f"--report={path}", program_suffix=program_suffix)
            report: Report = json.loads(path.read_text())
            return report

    def get_worker_engine(self, case: BenchmarkCase, *program: str) -> Engine:
        """Return an engine that runs `case` in a `program` worker. Workers are cached by command line."""
        command = (*program, str(case.data_directory or ""), str(case.partition_count))
        timeout = self.args.timeout * (SPARK_TIMEOUT_FACTOR if "spark" in program else 1)
        return partial(self.workers.setdefault(command, Worker(command)).run_query, case.query, timeout)

    def get_peer_engine(self, case: BenchmarkCase, name: str) -> Engine:
        """Return an engine that runs `case` on the peer `name`, through peer.py."""
        return self.get_worker_engine(case, sys.executable, str(ROOT / "benches" / "peer.py"), name)

    def build_engines(self, case: BenchmarkCase) -> dict[str, Engine]:
        """Return the engines to time for `case`, keyed by their names in the output."""
        args = self.args
        ours = partial(self.run_cli, case, f"--mode={args.mode}")
        off = partial(self.run_cli, case, "--mode=off")
        engines: dict[str, Engine] = {"ours": ours, "off": off, "off again": off}
        engines |= {peer: self.get_peer_engine(case, peer) for peer in args.peers}
        if args.tuned:
            engines["settings"] = partial(off, *TUNED_SETTINGS)
            manual_rewrite = QUERY_DIRECTORY / "by_hand" / case.query.name
            if case.query.resolve().parent == QUERY_DIRECTORY / "suite" and manual_rewrite.exists():
                engines["by hand"] = partial(off, query=manual_rewrite)
        if args.library:
            program = str(args.dfskew.with_name("skew-time"))
            engines["library"] = self.get_worker_engine(case, program, args.mode)
            engines["library off"] = self.get_worker_engine(case, program, "off")
        if case.point:
            split_strategies = ("split_broadcast", "salted", "range_split")
            engines["never split"] = partial(ours, *(f"--set=skew.{name}=false" for name in split_strategies))
            engines["split early"] = partial(ours, "--set=skew.factor=1", "--set=skew.min_rows=1000")
        elif args.rewrites:
            applied_rewrites = get_applied_rewrites(self.run_with_report(case, f"--mode={args.mode}"))
            settings = {name: f"--set=skew.{name}=false" for name in applied_rewrites}
            if "pre_aggregated" in settings:
                # Without pre-aggregation a join runs, which would use `split_broadcast`.
                settings.setdefault("split_broadcast", "--set=skew.split_broadcast=false")
            engines |= {f"without {name}": partial(ours, settings[name]) for name in applied_rewrites}
            if len(settings) > 1:
                engines["without any"] = partial(ours, *settings.values())
        return engines

    def measure_case(self, case: BenchmarkCase) -> CaseResult:
        """Time `case` on all engines and, with `--balance`, add the critical path metrics."""
        engines = self.build_engines(case)
        result = self.run_interleaved(case, engines)
        if self.args.balance:
            for name in {"ours", "never split", "split early"} & set(engines):
                if isinstance(engine := engines[name], partial) and not result.engines[name].error:
                    result.engines[name].figures |= self.measure_critical_path(case, *engine.args[1:])
            if result.engines["off"].median < self.args.enough:
                result.engines["off"].figures |= self.measure_critical_path(
                    case, "--mode=observe", max_run_count=1
                )
        return result

    def measure_critical_path(
        self, case: BenchmarkCase, *options: str, max_run_count: int = CRITICAL_PATH_RUN_COUNT
    ) -> dict[str, float]:
        """Return the median critical path seconds and imbalance of `case` at `--balance` partitions."""
        repartitioned_case = BenchmarkCase(case.query, case.data_directory, self.args.balance)
        critical_paths = [
            self.run_with_report(repartitioned_case, *options)["criticalPath"]
            for _ in range(min(max_run_count, self.args.runs))
        ]
        return {
            "critical_seconds": statistics.median(path["cpuTime"] / 1e9 for path in critical_paths),
            "imbalance": statistics.median(
                path["cpuTime"] / path["balancedCpuTime"] for path in critical_paths
            ),
        }

    def run_interleaved(self, case: BenchmarkCase, engines: dict[str, Engine]) -> CaseResult:
        """Run `engines` for up to `--runs` rounds, in random order after the first, and verify the rows."""
        runs_by_engine = {name: EngineRuns() for name in engines}
        rows_by_engine: dict[str, list[list[str]]] = {}
        for round_index in range(self.args.runs):
            for name in random.sample(list(engines), len(engines)) if round_index else engines:
                if self.should_run(name, runs_by_engine):
                    record_run(engines[name], runs_by_engine[name], rows_by_engine.setdefault(name, []))
        # Restart workers so that peak memory is per case. Spark takes ten seconds to start, so it is
        # kept, except in a sweep, whose tables are rewritten.
        for command, worker in self.workers.items():
            if "spark" not in command or case.point:
                worker.stop()
        attempted_runs = {name: runs for name, runs in runs_by_engine.items() if runs.seconds or runs.error}
        return CaseResult(
            case.query.stem, case.point, attempted_runs, verify_rows(attempted_runs, rows_by_engine)
        )

    def should_run(self, name: str, runs_by_engine: dict[str, EngineRuns]) -> bool:
        """Return whether engine `name` runs in this round.

        A failed engine is not run again. Ours always runs, and so does stock within `CLOSE_TIME_RATIO` of it.
        Any other engine runs until its total time reaches `--enough` seconds.
        """
        runs, our_runs = runs_by_engine[name], runs_by_engine["ours"]
        is_close = (
            "off" in runs_by_engine and runs_by_engine["off"].median < CLOSE_TIME_RATIO * our_runs.median
        )
        if runs.error or (name == "off again" and not is_close):
            return False
        always_run = ("ours", "off", "off again") if is_close else ("ours",)
        return name in always_run or sum(runs.seconds) < self.args.enough


def record_run(engine: Engine, runs: EngineRuns, previous_rows: list[list[str]]) -> None:
    """Run `engine` once, and add its measurements or its error to `runs`.

    Rows that differ from `previous_rows` are an error. `previous_rows` is then replaced with the new rows.
    """
    try:
        output = engine()
    except QueryError as error:
        runs.error = str(error)
        runs.stopped_after = error.timeout if isinstance(error, QueryTimeoutError) else None
        return
    if runs.seconds and not are_rows_equal(previous_rows, output.rows):
        runs.error = f"rows of run {len(runs.seconds) + 1} differ from those of the previous run"
    previous_rows[:] = output.rows
    runs.seconds.append(output.seconds)
    runs.cpu_seconds += [] if output.cpu_seconds is None else [output.cpu_seconds]
    runs.peak_mb = max(runs.peak_mb or 0, output.peak_mb or 0) or None
    runs.figures |= output.figures


def verify_rows(runs_by_engine: dict[str, EngineRuns], rows_by_engine: dict[str, list[list[str]]]) -> str:
    """Compare each engine's rows with ours, set its `same_rows`, and return the verdict.

    The reference is `off` or, if that returned no rows, another engine that matches. A mismatch is a failure
    unless the engine is in `independent_engines`.
    """
    if runs_by_engine["ours"].error:
        return f"FAILED: {runs_by_engine['ours'].error}"
    for name, runs in runs_by_engine.items():
        runs.same_rows = (
            are_rows_equal(rows_by_engine[name], rows_by_engine["ours"]) if runs.seconds else None
        )
    independent_engines = ("datafusion", "settings", "by hand", "ballista", "duckdb", "polars", "spark")
    for name, runs in runs_by_engine.items():
        if runs.same_rows is False and name not in independent_engines:
            return f"FAILED: differ from {name}"
    reference_engine = next(
        (
            name
            for name in ("off", *independent_engines, "one process")
            if name in runs_by_engine and runs_by_engine[name].same_rows
        ),
        None,
    )
    return (
        "equal"
        if reference_engine == "off"
        else f"equal to {reference_engine}"
        if reference_engine
        else "unchecked"
    )
