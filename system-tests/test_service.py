"""Tests of the example query service, through the ADBC Flight SQL driver."""

import subprocess

import pytest
from adbc_driver_flightsql import dbapi
from conftest import PROGRAMS, fetch_text, run_dfskew, start_process, wait_until

SQL = "SELECT tenant, count(DISTINCT item_id), count(*) FROM events WHERE amount > $1 GROUP BY 1 ORDER BY 1"


@pytest.fixture(scope="module")
def service(tables):
    """A connection to a running service, and a function that returns a metric's value by name."""
    command = [PROGRAMS / "query-service", tables, "--listen=127.0.0.1:0", "--metrics=127.0.0.1:0"]
    with start_process([*command, "--memory-mib=64"], stdout=subprocess.PIPE) as process:
        flight_url, metrics_url = process.stdout.readline().split()
        with dbapi.connect(flight_url, autocommit=True) as connection:
            yield (
                connection,
                lambda name: float(fetch_text(metrics_url).split(f"\ndatafusion_skew_{name} ")[1].split()[0]),
            )


def test_prepared_statement_matches_stock_and_updates_metrics(service, tables):
    connection, get_metric = service
    expected = run_dfskew(
        "run", "--mode=off", "--format=csv", "--data", tables, "-c", SQL.replace("$1", "100")
    )
    with connection.cursor() as cursor:
        cursor.execute(SQL, (100,))
        assert [",".join(map(str, row)) for row in cursor.fetchall()] == expected.stdout.splitlines()[1:]
    assert get_metric('findings_total{cause="hot_key",handled="true"}') == 1


def test_closing_a_cursor_cancels_its_query(service):
    connection, get_metric = service
    with connection.cursor() as cursor:
        cursor.execute("SELECT a.ts, b.ts AS other FROM events a JOIN events b USING (tenant)")
        assert cursor.fetchone() and get_metric("running_queries") == 1
    wait_until(lambda: get_metric("running_queries") == 0)
    assert get_metric('queries_total{status="cancelled"}') == 1


@pytest.mark.parametrize("statement", ["SET skew.mode = 'off'", "DROP TABLE events", "COPY users TO 'x.csv'"])
def test_service_is_read_only(service, statement):
    with service[0].cursor() as cursor, pytest.raises(dbapi.Error, match="not supported"):
        cursor.execute(statement)
        cursor.fetchall()
