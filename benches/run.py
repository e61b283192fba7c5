#!/usr/bin/env python3
"""Time queries with the extension and without, check their rows, and write JSON, tables and charts.

With no arguments, it builds the programs, generates the suite's tables under target/ and runs the suite.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from harness import charts, cluster, tables, workloads
from harness.runner import BenchmarkRunner, CaseResult

PEERS = ("datafusion", "duckdb", "polars", "spark")
WORKLOADS = (*workloads.QUERY_SETS, *workloads.SWEEPS, "cluster")


def parse_arguments() -> argparse.Namespace:
    """Parse the command line and apply the defaults. Without `--dfskew`, also build the programs."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument("queries", nargs="*", type=Path, help="your own SQL files")
    add_argument("--data", type=Path, help="a directory of tables (default: generated)")
    add_argument(
        "--work",
        nargs="+",
        choices=WORKLOADS,
        metavar="PART",
        help=f"of {', '.join(WORKLOADS)} (default: suite)",
    )
    add_argument("--all", action="store_true", help="all workloads, engines and metrics; takes hours")
    add_argument("--peers", nargs="*", choices=PEERS, help="also these engines (default: those installed)")
    add_argument("--tuned", action="store_true", help="also stock with an expert's settings and rewrites")
    add_argument("--library", action="store_true", help="also both modes inside a running program")
    add_argument("--rewrites", action="store_true", help="also with each rewrite disabled, one at a time")
    add_argument("--balance", type=int, metavar="N", help="also model the critical path at N partitions")
    add_argument("--rows", type=int, default=16_000_000, help="the rows to generate for the suite")
    add_argument("--runs", type=int, default=9)
    add_argument("--enough", type=float, default=3, help="stop repeating a baseline after this many seconds")
    add_argument("--timeout", type=float, default=60, help="the timeout of one run, in seconds")
    add_argument("--mode", default="auto", help="the mode that is compared with off")
    add_argument("--memory-limit", help="for both modes, such as 300M")
    add_argument("--partitions", type=int, default=os.cpu_count())
    add_argument(
        "--out",
        type=Path,
        default=workloads.ROOT / "target" / "bench",
        help="the directory for results and generated data",
    )
    add_argument(
        "--dfskew",
        type=Path,
        help="the program to time, in the same directory as the others (default: built)",
    )
    args = parser.parse_args()
    if args.all:
        args.work, args.peers, args.balance = args.work or WORKLOADS, args.peers or [], args.balance or 16
        args.tuned = args.library = args.rewrites = True
    args.peers = [] if args.peers is None else args.peers or list(filter(workloads.is_installed, PEERS))
    args.work = args.work or ([] if args.queries else ["suite"])
    if not args.dfskew:
        subprocess.run(["cargo", "build", "--release", "--workspace"], cwd=workloads.ROOT, check=True)
        args.dfskew = workloads.ROOT / "target" / "release" / "dfskew"
    return args


def main() -> int:
    """Run the selected workloads and write their results. Return 1 if a verdict is a failure, else 0."""
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    has_failure = False
    with BenchmarkRunner(args) as runner:
        for workload in [*(["yours"] if args.queries else []), *args.work]:
            results: list[CaseResult] = []
            for case in workloads.generate_cases(workload, args):
                results.append(
                    cluster.measure_case(runner, case) if workload == "cluster" else runner.measure_case(case)
                )
                print(tables.format_progress(results[-1]), file=sys.stderr, flush=True)
                document = {
                    "machine": workloads.describe_machine(),
                    "results": [asdict(result) for result in results],
                }
                (args.out / f"{workload}.json").write_text(json.dumps(document, indent=1))
            markdown = (
                cluster.format_results(results) if workload == "cluster" else tables.format_results(results)
            )
            (args.out / f"{workload}.md").write_text(markdown)
            for name, svg in charts.render_charts(workload, results).items():
                (args.out / f"{name}.svg").write_text(svg)
            print(f"## {workload}\n\n{markdown}", flush=True)
            has_failure |= any(result.verdict.startswith("FAILED") for result in results)
    print(f"The results are in {args.out}.", file=sys.stderr)
    return int(has_failure)


if __name__ == "__main__":
    sys.exit(main())
