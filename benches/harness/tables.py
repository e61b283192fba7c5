"""Format results as Markdown."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence

from .runner import CaseResult, EngineRuns

STOCK_ENGINES = ("off", "datafusion")
BASELINES_BY_COLUMN = {
    "x stock": STOCK_ENGINES,
    "x tuned": (*STOCK_ENGINES, "settings", "by hand"),
    "x best peer": ("duckdb", "polars", "spark"),
    "x DuckDB or stock": (*STOCK_ENGINES, "duckdb"),
}
# A case is slower than stock if our median exceeds this multiple of the larger of stock's two medians.
SLOWDOWN_THRESHOLD = 1.05


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table, omitting columns whose cells are all empty."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    lines = [[cell.replace("|", "\\|") for cell in line] for line in zip(*columns, strict=True)]
    lines.insert(1, ["---"] * len(columns))
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + "\n" if columns else ""


def format_label(result: CaseResult) -> str:
    """Return the query name, followed by the sweep point if there is one."""
    return f"{result.query}, {result.point}" if result.point else result.query


def format_time(runs: EngineRuns | None, show_iqr: bool = False) -> str:
    """Return the median seconds, with † if the rows differ from ours, or a timeout or failure label.

    `show_iqr` appends half the interquartile range, as a percentage of the median.
    """
    if not runs or not runs.seconds:
        return "" if not runs else f"over {runs.stopped_after:g}" if runs.stopped_after else "fails"
    text = f"{runs.median:.3f}" + "†" * (runs.same_rows is False)
    if show_iqr and len(runs.seconds) > 2:
        lower_quartile, _, upper_quartile = statistics.quantiles(runs.seconds, method="inclusive")
        text += f" ±{(upper_quartile - lower_quartile) / 2 / runs.median:.0%}"
    return text


def format_number(value: float | None, decimal_places: int = 2) -> str:
    """Return `value` with `decimal_places` decimals, or an empty string for None."""
    return "" if value is None else f"{value:.{decimal_places}f}"


def compute_speedup(result: CaseResult, baselines: Sequence[str], engine: str = "ours") -> float | None:
    """Return the median time of the fastest of `baselines` divided by that of `engine`.

    The ratio is a lower bound if that baseline timed out, and None if either time is missing.
    """
    baseline_seconds = min(
        (result.engines[name].median for name in baselines if name in result.engines), default=None
    )
    runs = result.engines.get(engine)
    return (
        baseline_seconds / runs.median
        if baseline_seconds and baseline_seconds < math.inf and runs and runs.seconds
        else None
    )


def is_slower_than_stock(result: CaseResult) -> bool:
    """Return whether our median exceeds `SLOWDOWN_THRESHOLD` times the larger of stock's medians."""
    stock_medians = [result.engines[name].median for name in ("off", "off again") if name in result.engines]
    return result.engines["ours"].median > SLOWDOWN_THRESHOLD * max(stock_medians)


def format_progress(result: CaseResult) -> str:
    """Return a one-line summary of `result`: each engine's time, and the verdict."""
    engine_times = ", ".join(f"{name} {format_time(runs)}" for name, runs in result.engines.items())
    return f"{format_label(result)}: {engine_times}; rows {result.verdict}"


def get_ratio_columns(results: list[CaseResult]) -> dict[str, Callable[[CaseResult], float | None]]:
    """Return the ratio columns for the engines in `results`, as a map from header to ratio function."""
    engine_names = {name for result in results for name in result.engines}
    columns: dict[str, Callable[[CaseResult], float | None]] = {}
    for name, baselines in BASELINES_BY_COLUMN.items():
        if baselines == STOCK_ENGINES or engine_names & set(baselines) - set(STOCK_ENGINES):
            columns[name] = lambda result, baselines=baselines: compute_speedup(result, baselines)  # type: ignore[misc]
    columns["library x off"] = lambda result: compute_speedup(result, ["library off"], "library")
    columns["critical / balanced"] = lambda result: result.engines["ours"].figures.get("imbalance")
    return columns


def format_means_table(results: list[CaseResult]) -> str:
    """Return a table of each ratio's geometric mean, overall and by query name prefix."""
    results_by_group: dict[str, list[CaseResult]] = {}
    for result in results:
        prefix = result.query.split("_")[0]
        for name in ["all"] * (prefix != "flat") + [f"`{prefix}_`"]:
            results_by_group.setdefault(name, []).append(result)
    if "`flat_`" in results_by_group:
        results_by_group = {
            "all but `flat_`" if name == "all" else name: group for name, group in results_by_group.items()
        }
    columns = get_ratio_columns(results)

    def format_mean(group: list[CaseResult], ratio: Callable[[CaseResult], float | None]) -> str:
        """Return the geometric mean of `ratio` over `group`, skipping missing values."""
        values = [value for value in map(ratio, group) if value]
        return format_number(statistics.geometric_mean(values) if values else None)

    rows = (
        [f"{name} ({len(group)})", *(format_mean(group, ratio) for ratio in columns.values())]
        for name, group in results_by_group.items()
        if len(group) > 3 or name == "all"
    )
    return format_markdown_table(["geometric mean", *columns], rows)


def format_times_table(results: list[CaseResult]) -> str:
    """Return a table of each case's times, ratios and verdict."""
    engine_names = dict.fromkeys(name for result in results for name in result.engines)
    names = [name for name in engine_names if not name.startswith("without")]
    columns = get_ratio_columns(results)
    rows = (
        [
            format_label(result),
            *(format_time(result.engines.get(name), show_iqr=name in ("ours", "off")) for name in names),
            *(format_number(ratio(result)) for ratio in columns.values()),
            result.verdict,
        ]
        for result in results
    )
    return format_markdown_table(["seconds", *names, *columns, "rows"], rows)


def format_costs_table(results: list[CaseResult]) -> str:
    """Return a table of each case's CPU seconds, peak memory and critical path, by engine."""
    formatters: dict[str, Callable[[EngineRuns], str]] = {
        "CPU s": lambda runs: format_number(
            statistics.median(runs.cpu_seconds) if runs.cpu_seconds else None
        ),
        "MB": lambda runs: format_number(runs.peak_mb, 0),
        "critical s": lambda runs: format_number(runs.figures.get("critical_seconds"), 3),
    }
    names = ("ours", "never split", "split early", "off", "duckdb", "polars")
    columns = [(metric, name) for metric in formatters for name in names]
    rows = (
        [
            format_label(result),
            *(formatters[metric](result.engines.get(name, EngineRuns())) for metric, name in columns),
        ]
        for result in results
    )
    return format_markdown_table(["costs", *(f"{metric}, {name}" for metric, name in columns)], rows)


def format_rewrites_table(results: list[CaseResult]) -> str:
    """Return a table that factors the speedup over `off` into the plain operators' and the rewrites'."""
    rows = []
    for result in results:
        ablations = {name: runs for name, runs in result.engines.items() if name.startswith("without")}
        if ablations:
            plain_engine = "without any" if "without any" in ablations else next(iter(ablations))
            ablation_times = (f"`{name.split()[1]}` {format_time(runs)}" for name, runs in ablations.items())
            speedups = compute_speedup(result, ["off"], plain_engine), compute_speedup(result, [plain_engine])
            rows.append(
                [
                    format_label(result),
                    format_time(result.engines["ours"]),
                    ", ".join(ablation_times),
                    *map(format_number, speedups),
                ]
            )
    return format_markdown_table(
        ["rewrites", "with all", "without", "x from operators", "x from rewrites"], rows
    )


def format_results(results: list[CaseResult]) -> str:
    """Return all tables of one workload, and the list of cases that are slower than stock."""
    slower = ", ".join(format_label(result) for result in results if is_slower_than_stock(result)) or "none"
    summary = "" if any(result.point for result in results) else format_means_table(results)
    tables = format_times_table(results) + format_costs_table(results) + format_rewrites_table(results)
    return f"{summary}{tables}Slower than stock: {slower}.\n"
