"""Tests of the event log in Spark's History Server, and of the shuffle metrics against Spark's."""

import json
import os

from conftest import HOT_JOIN_SQL, ROOT, fetch_json, find_free_port, run_dfskew, start_process, wait_until

SHUFFLE_OPTIONS = [
    "--mode=observe",
    "--partitions=4",
    "--set=datafusion.optimizer.hash_join_single_partition_threshold=0",
    "--set=datafusion.optimizer.hash_join_single_partition_threshold_rows=0",
    "--set=datafusion.optimizer.enable_dynamic_filter_pushdown=false",
]


def run_join_with_report(tables, directory, *options):
    """Run `HOT_JOIN_SQL`, write its report to `directory`, and return the parsed report."""
    run_dfskew("run", "--data", tables, "-c", HOT_JOIN_SQL, "--report", directory / "report.json", *options)
    return json.loads((directory / "report.json").read_text())


def flatten_summary(summary, path=()):
    """Yield (key path, value) for each leaf of the nested dictionary `summary`."""
    for name, value in summary.items():
        yield from (
            flatten_summary(value, (*path, name)) if isinstance(value, dict) else [((*path, name), value)]
        )


def test_the_history_server_agrees_with_the_report(tables, tmp_path):
    log_directory, port = tmp_path / "logs", find_free_port()
    report = run_join_with_report(tables, tmp_path, "--event-log", log_directory, *SHUFFLE_OPTIONS)
    api_url = f"http://127.0.0.1:{port}/api/v1/applications"
    with start_process([ROOT / "examples" / "spark-history-server.sh", log_directory, port]):
        [application] = wait_until(lambda: fetch_json(api_url))
        assert application["attempts"][0]["completed"]
        stages_url = f"{api_url}/{application['id']}/stages"
        assert len(fetch_json(stages_url)) == len(report["stages"]) >= 3
        for stage in report["stages"]:
            our_metrics = dict(flatten_summary(stage["taskSummary"]))
            del our_metrics["inputMetrics", "waitTime"]
            url = f"{stages_url}/{stage['stageId']}/0/taskSummary?quantiles=0,0.25,0.5,0.75,1"
            spark_metrics = dict(flatten_summary(fetch_json(url)))
            assert (
                len(our_metrics) == 17 and {name: spark_metrics[name] for name in our_metrics} == our_metrics
            )


def test_a_join_shuffles_as_many_records_as_in_spark(tables, tmp_path):
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    from pyspark.sql import SparkSession

    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.sql.autoBroadcastJoinThreshold": "-1",
        "spark.sql.optimizer.runtime.bloomFilter.enabled": "false",
        "spark.sql.warehouse.dir": str(tmp_path),
        "spark.ui.port": str(find_free_port()),
    }
    with SparkSession.builder.master("local[2]").config(map=settings).getOrCreate() as spark:
        for table in ("events", "users"):
            spark.read.parquet(str(tables / table)).createOrReplaceTempView(table)
        spark.sql(HOT_JOIN_SQL).write.format("noop").mode("overwrite").save()
        url = f"http://127.0.0.1:{settings['spark.ui.port']}/api/v1/applications/{spark.sparkContext.applicationId}"
        wait_until(lambda: all(job["status"] == "SUCCEEDED" for job in fetch_json(f"{url}/jobs")))
        spark_record_count = sum(stage["shuffleWriteRecords"] for stage in fetch_json(f"{url}/stages"))

    exchanges = [
        stage["exchange"] for stage in run_join_with_report(tables, tmp_path, *SHUFFLE_OPTIONS)["stages"]
    ]
    assert sum(exchange["shuffleRecordsWritten"] for exchange in exchanges) == spark_record_count == 225_000
    assert sum(exchange["recordsRead"] for exchange in exchanges) == spark_record_count
