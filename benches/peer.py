"""Run a peer engine as a worker for run.py: peer.py ENGINE DATA PARTITIONS.

Prints one line of JSON for each query path on stdin. Python start-up and table registration are not timed.
"""

import importlib
import json
import os
import resource
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

# Some queries make a peer exhaust the machine's memory. With this limit, only the query fails.
MEMORY_LIMIT_BYTES = 12 * 2**30

Engine = Callable[[str], Iterable[Iterable[object]]]


def create_engine(name: str, table_paths: dict[str, str], partition_count: int) -> Engine:
    """Register `table_paths` in `name` (datafusion, duckdb or polars), and return a function to run SQL."""
    module = importlib.import_module(name)
    if name == "datafusion":
        context = module.SessionContext(module.SessionConfig().with_target_partitions(partition_count))
        for table, path in table_paths.items():
            context.register_parquet(table, path)
        return lambda sql: [row.values() for row in context.sql(sql).to_pylist()]
    file_patterns = {
        table: f"{path}*.parquet" if path.endswith("/") else path for table, path in table_paths.items()
    }
    if name == "duckdb":
        database = module.connect(config={"autoinstall_known_extensions": False})
        database.execute("SET enable_progress_bar = false; SET integer_division = true")
        for table, path in file_patterns.items():
            database.read_parquet(path).create_view(table)
        return lambda sql: database.execute(sql).fetchall()
    polars_context = module.SQLContext(
        {table: module.scan_parquet(path) for table, path in file_patterns.items()}
    )
    return lambda sql: polars_context.execute(sql).collect().rows()


class SparkEngine:
    """Local Spark with adaptive execution, with skew thresholds lowered for the benchmark's data size."""

    def __init__(self, table_paths: dict[str, str], partition_count: int) -> None:
        os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
        builder = importlib.import_module("pyspark.sql").SparkSession.builder.master("local[*]")
        settings = {
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.driver.memory": "6g",
            "spark.sql.shuffle.partitions": max(partition_count, 16),
            "spark.sql.adaptive.skewJoin.skewedPartitionThresholdInBytes": "8MB",
            "spark.sql.adaptive.advisoryPartitionSizeInBytes": "8MB",
            "spark.sql.adaptive.forceOptimizeSkewedJoin": "true",
        }
        self.session = builder.config(map=settings).getOrCreate()
        self.query_count = 0
        for table, path in table_paths.items():
            self.session.read.parquet(path).createOrReplaceTempView(table)

    def __call__(self, sql: str) -> Iterable[Iterable[object]]:
        """Run `sql` in a job group of its own, and return its rows."""
        self.query_count += 1
        self.session.sparkContext.setJobGroup(str(self.query_count), "benchmark")
        # Spark's VARCHAR needs a length.
        rows: list[Iterable[object]] = self.session.sql(sql.replace("VARCHAR", "STRING")).collect()
        return rows

    def get_last_query_metrics(self) -> dict[str, Any]:
        """Return the last query's CPU time, critical path and shuffle size, from its task metrics."""
        tracker, scala_context = (
            self.session.sparkContext.statusTracker(),
            self.session.sparkContext._jsc.sc(),
        )
        scala_context.listenerBus().waitUntilEmpty()
        jobs = map(tracker.getJobInfo, tracker.getJobIdsForGroup(str(self.query_count)))
        total_cpu_ns = critical_path_ns = shuffle_bytes = 0
        for stage_id in {stage_id for job in jobs for stage_id in job.stageIds}:
            tasks = scala_context.statusStore().taskList(stage_id, 0, 10**6)
            metrics = [tasks.apply(index).taskMetrics().get() for index in range(tasks.size())]
            task_cpu_ns = [task.executorCpuTime() for task in metrics]
            total_cpu_ns, critical_path_ns = (
                total_cpu_ns + sum(task_cpu_ns),
                critical_path_ns + max(task_cpu_ns, default=0),
            )
            shuffle_bytes += sum(task.shuffleWriteMetrics().bytesWritten() for task in metrics)
        figures = {"critical_seconds": critical_path_ns / 1e9, "shuffle_mb": shuffle_bytes / 2**20}
        return {"cpu_seconds": total_cpu_ns / 1e9, "peak_mb": None, "figures": figures}


def run_query(engine: Engine, sql: str) -> dict[str, Any]:
    """Run `sql` on `engine`, and return its rows and measurements as the fields of a `QueryOutput`."""
    start, cpu_start = time.perf_counter(), time.process_time()
    rows = engine(sql)
    return {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": time.process_time() - cpu_start,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        >> (20 if sys.platform == "darwin" else 10),
        "rows": [["" if value is None else str(value) for value in row] for row in rows],
        **(engine.get_last_query_metrics() if isinstance(engine, SparkEngine) else {}),
    }


def main(engine_name: str, data_directory: str, partition_count: str) -> None:
    """Register the tables in `data_directory`, then run each query path on stdin until EOF."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    paths = (
        [path for path in Path(data_directory).iterdir() if path.is_dir() or path.suffix == ".parquet"]
        if data_directory
        else []
    )
    table_paths = {path.stem: f"{path}/" if path.is_dir() else str(path) for path in paths}
    engine = (
        SparkEngine(table_paths, int(partition_count))
        if engine_name == "spark"
        else create_engine(engine_name, table_paths, int(partition_count))
    )
    print("ready", flush=True)
    for query_path in sys.stdin:
        try:
            response = run_query(engine, Path(query_path.rstrip("\n")).read_text())
        except Exception as error:
            response = {"error": str(error).strip().split("\n")[0][:200]}
        print(json.dumps(response), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
