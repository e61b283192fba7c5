"""Measure the suite on Ballista with two executor processes, and simulate its tasks on more cores."""

import heapq
import math
import statistics
from contextlib import suppress
from dataclasses import replace
from functools import partial

from .engines import QueryError
from .runner import BenchmarkRunner, CaseResult, Engine, EngineRuns, Report
from .tables import compute_speedup, format_markdown_table, format_number, format_time
from .workloads import BenchmarkCase

PARTITION_COUNT = 16
# Without broadcasts, every join shuffles, as it does when both sides are large.
CLUSTER_OPTIONS = ("--local-executors=2", "--set=ballista.optimizer.broadcast_join_threshold_bytes=0")
# The queries that also run on Spark, and whose reports are used for metrics and simulations.
DETAILED_QUERIES = ("join_heavy_downstream", "join_exists", "agg_multi_distinct", "window_running_sum")
# Maps a simulated core count to the partition count of the measured run. The largest table has 128 row
# groups, so more partitions would only add empty tasks and very small shuffle blocks.
PARTITIONS_BY_SIMULATED_CORES = {64: 64, 1000: 128}


def measure_case(runner: BenchmarkRunner, case: BenchmarkCase) -> CaseResult:
    """Time `case` on the cluster with and without the extension.

    For `DETAILED_QUERIES`, also time Spark if it is a peer, and add the report metrics and the simulations.
    """
    single_process_case, case = case, replace(case, partition_count=PARTITION_COUNT)
    run = partial(runner.run_cli, case, *CLUSTER_OPTIONS, program_suffix="-cluster")
    engines: dict[str, Engine] = {"ours": run, "ballista": partial(run, "--mode=off")}
    # The reference for the rows. The suite verifies it against stock, which takes minutes on some queries.
    engines["one process"] = partial(runner.run_cli, single_process_case)
    if case.query.stem not in DETAILED_QUERIES:
        return runner.run_interleaved(case, engines)
    engines |= {"spark": runner.get_peer_engine(case, "spark")} if "spark" in runner.args.peers else {}
    result = runner.run_interleaved(case, engines)
    for name, mode in (("ours", "auto"), ("ballista", "observe")):
        result.engines[name].figures |= measure_report_metrics(runner, case, f"--mode={mode}")
    for core_count, partition_count in PARTITIONS_BY_SIMULATED_CORES.items():
        with suppress(QueryError):
            report = runner.run_with_report(
                replace(case, partition_count=partition_count), *CLUSTER_OPTIONS, program_suffix="-cluster"
            )
            result.engines["ours"].figures |= simulate_schedule(report, core_count)
    return result


def measure_report_metrics(
    runner: BenchmarkRunner, case: BenchmarkCase, mode_option: str
) -> dict[str, float]:
    """Run `case` once, and return its critical path seconds and shuffle MB, or no metrics if it fails."""
    try:
        report = runner.run_with_report(case, *CLUSTER_OPTIONS, mode_option, program_suffix="-cluster")
    except QueryError:
        return {}
    return {
        "critical_seconds": report["criticalPath"]["cpuTime"] / 1e9,
        "shuffle_mb": sum(stage["exchange"]["shuffleBytesWritten"] for stage in report["stages"]) / 2**20,
    }


def simulate_schedule(report: Report, core_count: int) -> dict[str, float]:
    """Simulate list scheduling of the tasks in `report` on `core_count` cores, and return the timings.

    Each task is assigned to the core with the earliest finish time. A barrier follows each stage.
    """
    stage_seconds = []
    for stage in report["stages"]:
        core_finish_times = [0.0] * core_count
        for task in stage["tasks"]:
            heapq.heapreplace(core_finish_times, core_finish_times[0] + task["executorCpuTime"] / 1e9)
        stage_seconds.append(max(core_finish_times))
    longest_stage = report["stages"][stage_seconds.index(max(stage_seconds))]
    return {
        f"{core_count} cores, s": sum(stage_seconds),
        f"{core_count} cores, balanced s": report["criticalPath"]["totalCpuTime"] / 1e9 / core_count,
        f"{core_count} cores, longest stage s": max(stage_seconds),
        f"{core_count} cores, its tasks": len(longest_stage["tasks"]),
    }


def format_results(results: list[CaseResult]) -> str:
    """Return two Markdown tables: the cluster's measurements and the simulations."""
    engine_names = ("ours", "ballista", "spark")
    rows, speedups = [], []
    for result in results:
        engines = [result.engines.get(name) for name in engine_names]
        engine_metrics = [(runs or EngineRuns()).figures for runs in engines]
        speedups.append(compute_speedup(result, ["ballista"]))
        critical_path_cells = [format_number(metrics.get("critical_seconds")) for metrics in engine_metrics]
        shuffle_cells = [format_number(metrics.get("shuffle_mb"), 0) for metrics in engine_metrics]
        rows.append(
            [
                result.query,
                *map(format_time, engines),
                format_number(speedups[-1]),
                *critical_path_cells,
                *shuffle_cells,
                result.verdict,
            ]
        )
    time_headers, critical_path_headers, shuffle_headers = (
        [f"{unit}, {name}" for name in engine_names] for unit in ("s", "critical s", "shuffle MB")
    )
    mean_speedup = statistics.geometric_mean([speedup for speedup in speedups if speedup] or [1])

    metrics_by_query = {
        result.query: result.engines["ours"].figures for result in results if result.query in DETAILED_QUERIES
    }
    columns = [name for name in next(iter(metrics_by_query.values()), {}) if "cores" in name]
    simulation_rows = (
        [query, *(f"{metrics.get(name, math.nan):.3g}" for name in columns)]
        for query, metrics in metrics_by_query.items()
    )
    return (
        format_markdown_table(
            ["query", *time_headers, "x ballista", *critical_path_headers, *shuffle_headers, "rows"], rows
        )
        + f"Geometric mean: {mean_speedup:.2f} x ballista.\n\n"
        + format_markdown_table(["simulation", *columns], simulation_rows)
    )
