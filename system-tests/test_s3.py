"""Tables on an S3 server, which runs on loopback with static credentials."""

import os
import random
import re
import signal
import subprocess
import sys
import time

import boto3
import pytest
from conftest import PROGRAMS, fetch_text, find_free_port, run_dfskew, start_process, wait_until

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_REGION": "us-east-1"}
SQL = """SELECT country, count(DISTINCT item_id), median(latency) FROM events JOIN users ON user_hot = user_id
    GROUP BY country ORDER BY country"""


class Bucket:
    def __init__(self, endpoint, log, client):
        others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        self.env, self.log = others | CREDENTIALS | {"AWS_ENDPOINT_URL": endpoint}, log
        self.client = client

    def run(self, *arguments, check=True):
        return run_dfskew("run", "--format=csv", "--partitions=4", *arguments, env=self.env, check=check)

    def count_reads(self):
        return self.log.read_text().count("GET /lake/tables/")

    def list_keys(self, prefix):
        response = self.client.list_objects_v2(Bucket="lake", Prefix=prefix)
        return [entry["Key"] for entry in response.get("Contents", [])]

    def list_uploads(self, prefix):
        return self.client.list_multipart_uploads(Bucket="lake", Prefix=prefix).get("Uploads", [])


@pytest.fixture(scope="module")
def bucket(tables, tmp_path_factory):
    port, log = find_free_port(), tmp_path_factory.mktemp("s3") / "requests.log"
    endpoint = f"http://127.0.0.1:{port}"
    server = [sys.executable, "-u", "-m", "moto.server", "--host=127.0.0.1", f"--port={port}"]
    with log.open("w") as requests, start_process(server, stdout=requests, stderr=requests):
        wait_until(lambda: fetch_text(endpoint))
        keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
        client = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", **keys)
        client.create_bucket(Bucket="lake")
        for file in tables.rglob("*.parquet"):
            client.put_object(Bucket="lake", Key=f"tables/{file.relative_to(tables)}", Body=file.read_bytes())
        yield Bucket(endpoint, log, client)


def test_rows_are_stocks_and_statistics_cause_no_second_read(bucket, tables):
    expected = run_dfskew("run", "--format=csv", "--mode=off", "--data", tables, "-c", SQL).stdout
    reads = {}
    for mode in ("off", "auto"):
        before = bucket.count_reads()
        done = bucket.run("--data=s3://lake/tables", f"--mode={mode}", "-c", SQL)
        reads[mode] = bucket.count_reads() - before
        assert done.stdout == expected
    assert "split_broadcast" in done.stderr
    assert 0 < reads["auto"] <= reads["off"]


def test_a_partitioned_write_reads_back(bucket):
    write = (
        "COPY (SELECT channel, amount FROM t) TO 's3://lake/out/' STORED AS PARQUET PARTITIONED BY (channel)"
    )
    bucket.run("--table=t=s3://lake/tables/orders", "-c", write)
    totals = "SELECT channel, sum(amount) AS total FROM t GROUP BY 1 ORDER BY 1"
    original, copy = (
        bucket.run(f"--table=t={url}", "-c", totals) for url in ("s3://lake/tables/orders/", "s3://lake/out")
    )
    assert copy.stdout == original.stdout and copy.stdout.count("\n") == 21


def test_a_partitioned_write_sends_only_put_object_requests(bucket):
    # The hot value's file has two parts, and the others are single puts.
    rows = "SELECT repeat('x', 1000) AS v, least(value, 3) AS k FROM range(12000)"
    log_offset = len(bucket.log.read_text())
    bucket.run("-c", f"COPY ({rows}) TO 's3://lake/put/' STORED AS CSV PARTITIONED BY (k)")
    requests = re.findall(r"([A-Z]+) /lake(\S*) HTTP", bucket.log.read_text()[log_offset:])
    assert {method for method, _ in requests} == {"PUT", "POST"}
    assert all(re.match(r"/put/k(=|%3D)\d/[0-9a-f]{16}-\d\.csv", path) for _, path in requests)
    assert len(bucket.list_keys("put/")) == 4 and bucket.list_uploads("put/") == []
    result = bucket.run("--table=t=s3://lake/put/", "-c", "SELECT count(*) AS n FROM t")
    assert result.stdout.split() == ["n", "12000"]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signalled_write_publishes_nothing(bucket, signal_number):
    rng = random.Random(int(signal_number))
    for attempt in range(7):
        prefix = f"signalled-{signal_number.name}-{attempt}/"
        rows = "SELECT value AS v, value % 2 AS k FROM range(1000000000000000)"
        sql = f"COPY ({rows}) TO 's3://lake/{prefix}' STORED AS CSV PARTITIONED BY (k)"
        # A full file exceeds the writer's buffer, and so becomes a multipart upload.
        settings = ["skew.file_rows=20000", "datafusion.execution.objectstore_writer_buffer_size=100000"]
        command = [PROGRAMS / "dfskew", "run", "-c", sql, *(f"--set={setting}" for setting in settings)]
        with start_process(command, env=bucket.env, stderr=subprocess.DEVNULL) as process:
            wait_until(lambda prefix=prefix: bucket.list_uploads(prefix))
            time.sleep(rng.uniform(0, 0.5))
            process.send_signal(signal_number)
            process.wait(timeout=120)
        assert bucket.list_keys(prefix) == []
        if signal_number != signal.SIGKILL:
            assert process.returncode == 130 and bucket.list_uploads(prefix) == []


@pytest.mark.parametrize(
    ("url", "cause"), [("s3://lake/nothing", "has no data"), ("s3://other/t/", "NoSuchBucket")]
)
def test_a_wrong_url_gets_one_line(bucket, url, cause):
    done = bucket.run(f"--table=t={url}", "-c", "SELECT * FROM t", check=False)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and cause in done.stderr
