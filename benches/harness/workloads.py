"""Define the benchmark workloads, and generate the tables that their queries read."""

import argparse
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
QUERY_DIRECTORY = ROOT / "benches" / "queries"
QUERY_SETS = ("suite", "analyst", "other", "real", "cases", "tpch")

# The sweep queries read `facts`, whose key ids are in [0, key_count), and `dims`, with one row per key id.
SWEEP_ROW_COUNT = 4_000_000
HOT_KEY_SQL = "CASE WHEN random() < {share} THEN 0 ELSE CAST(random() * {{key_count}} AS BIGINT) END"
ZIPF_KEY_SQL = "CAST(power(1 + random() * (power({{key_count}}, 1 - {s}) - 1), 1 / (1 - {s})) AS BIGINT) - 1"
KEY_SQL_BY_TYPE = {
    "int32": "CAST(n AS INT)",
    "int64": "n * 1000003",
    "float": "n / 8.0",
    "decimal": "CAST(n * 1000003 AS DECIMAL(28, 4))",
    "timestamp": "CAST(to_timestamp_millis(n * 1000003) AS TIMESTAMP(6))",
    "short string": "'k' || n",
    "long string": "'https://example.org/customers/' || md5(CAST(n AS VARCHAR))",
}


@dataclass(frozen=True)
class SweepPoint:
    """The parameters of one point of a sweep.

    `key_id_sql` draws an integer `n` for each row of `facts`, and `key_sql` converts `n` to the key.
    """

    key_id_sql: str = HOT_KEY_SQL.format(share=0.5)
    key_sql: str = KEY_SQL_BY_TYPE["int64"]
    row_count: int = SWEEP_ROW_COUNT
    partition_count: int | None = None


SWEEPS = {
    "share": {
        f"{n}%": SweepPoint(HOT_KEY_SQL.format(share=n / 100)) for n in (0, 1, 2, 5, 10, 25, 50, 80, 99)
    },
    "zipf": {str(s): SweepPoint(ZIPF_KEY_SQL.format(s=s)) for s in (0.5, 0.8, 1.1, 1.5, 2.0)},
    "type": {name: SweepPoint(key_sql=sql) for name, sql in KEY_SQL_BY_TYPE.items()},
    "rows": {f"{n:,}": SweepPoint(row_count=n) for n in (10**4, 10**5, 10**6, 16 * 10**6, 160 * 10**6)},
    "partitions": {str(n): SweepPoint(partition_count=n) for n in (2, 16, 64)},
}


@dataclass(frozen=True)
class BenchmarkCase:
    """One query over one set of tables. `point` is the label of the sweep point, if any."""

    query: Path
    data_directory: Path | None
    partition_count: int
    point: str | None = None


def is_installed(peer: str) -> bool:
    """Return whether the Python package of the engine `peer` is installed."""
    return importlib.util.find_spec("pyspark" if peer == "spark" else peer) is not None


def describe_machine() -> str:
    """Return the platform name and the core count."""
    return f"{platform.platform()}, {os.cpu_count()} cores"


def generate_cases(workload: str, args: argparse.Namespace) -> Iterator[BenchmarkCase]:
    """Yield the cases of `workload`. A sweep point's tables are deleted after its last case."""
    if workload in SWEEPS:
        for name, point in SWEEPS[workload].items():
            data_directory = write_sweep_tables(point, args)
            for query in sorted((QUERY_DIRECTORY / "sweep").glob("*.sql")):
                yield BenchmarkCase(query, data_directory, point.partition_count or args.partitions, name)
            shutil.rmtree(data_directory)
        return
    query_directory = QUERY_DIRECTORY / ("suite" if workload == "cluster" else workload)
    for query in args.queries if workload == "yours" else sorted(query_directory.glob("*.sql")):
        yield BenchmarkCase(query, prepare_data_directory(query, args), args.partitions)


def prepare_data_directory(query: Path, args: argparse.Namespace) -> Path | None:
    """Return the directory of tables that `query` reads, or None if it has none.

    `--data` takes precedence. The tables of a bundled query are generated if they are missing.
    """
    query_directory = query.resolve().parent
    user_directory: Path | None = args.data
    if user_directory or query_directory.parent != QUERY_DIRECTORY or query_directory.name == "cases":
        return user_directory
    name, command = {
        "real": ("real", [sys.executable, ROOT / "benches" / "real_data.py"]),
        "tpch": ("tpch", [args.dfskew, "generate", "--tpch=1"]),
    }.get(query_directory.name, (f"suite-{args.rows}", [args.dfskew, "generate", f"--rows={args.rows}"]))
    data_directory: Path = args.out / "data" / name
    if not data_directory.exists():
        temporary_directory = data_directory.with_suffix(".tmp")
        subprocess.run([*command, temporary_directory], check=True, stdout=sys.stderr)
        temporary_directory.rename(data_directory)
    return data_directory


def write_sweep_tables(point: SweepPoint, args: argparse.Namespace) -> Path:
    """Write the `facts` and `dims` tables of `point` as Parquet, and return their parent directory."""
    data_directory: Path = args.out / "data" / "sweep"
    shutil.rmtree(data_directory, ignore_errors=True)
    key_count, escaped_directory = point.row_count // 8, str(data_directory).replace("'", "''")
    format_clause = "STORED AS PARQUET OPTIONS (compression snappy, max_row_group_size 131072)"
    sql = f"""
        COPY (SELECT {point.key_sql} AS k, i * 2654435761 % 4294967311 AS t,
                     CAST(random() * {key_count} AS BIGINT) v
              FROM (SELECT i, {point.key_id_sql.format(key_count=key_count)} AS n
                    FROM range({point.row_count}) r(i)))
        TO '{escaped_directory}/facts/' {format_clause};
        COPY (SELECT {point.key_sql} AS k, n % 100 AS w FROM range({key_count}) r(n))
        TO '{escaped_directory}/dims/' {format_clause}"""
    subprocess.run([args.dfskew, "run", "--mode=off", "-c", sql], check=True, stdout=subprocess.DEVNULL)
    return data_directory
