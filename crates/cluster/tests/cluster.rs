//! Compares a cluster of two executor processes with stock DataFusion in the test process.

use std::process::{Command, Output};

use datafusion::arrow::csv::WriterBuilder;
use datafusion::prelude::{ParquetReadOptions, SessionContext};
use datafusion_skew::report::{Report, Stage};
use tempfile::TempDir;

/// Without broadcasts every join shuffles, and these thresholds suit the small tables.
const OPTIONS: [&str; 4] = [
    "--partitions=4",
    "--set=ballista.optimizer.broadcast_join_threshold_bytes=0",
    "--set=datafusion.optimizer.repartition_file_min_size=1",
    "--set=skew.min_rows=100",
];

/// Generated Parquet tables in a temporary directory.
struct TestTables(TempDir);

fn run_program(arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_dfskew-cluster")).args(arguments).output().unwrap()
}

fn sort_lines(csv: &[u8]) -> Vec<String> {
    let mut lines: Vec<_> = String::from_utf8_lossy(csv).lines().map(String::from).collect();
    lines.sort();
    lines
}

impl TestTables {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        datafusion_skew_datagen::generate_skewed_tables(directory.path(), 8000, 1, |_| {}).unwrap();
        Self(directory)
    }

    fn get_path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    async fn run_on_stock(&self, sql: &str) -> Vec<String> {
        let session = SessionContext::new();
        for table in ["events", "users", "orders", "clicks"] {
            let options = ParquetReadOptions::default();
            session.register_parquet(table, self.get_path(table), options).await.unwrap();
        }
        let mut csv = WriterBuilder::new().build(Vec::new());
        for batch in session.sql(sql).await.unwrap().collect().await.unwrap() {
            csv.write(&batch).unwrap();
        }
        sort_lines(&csv.into_inner())
    }

    /// Runs `sql` on a cluster, asserts that the rows equal stock DataFusion's, and returns the
    /// report.
    async fn run_and_compare(&self, sql: &str, options: &[&str]) -> Report {
        let (data, report) = (self.get_path(""), self.get_path(".report.json"));
        let arguments = ["run", "--local-executors=2", "--format=csv", "--data", &data, "-c", sql];
        let output =
            run_program(&[&arguments[..], &["--report", &report], &OPTIONS, options].concat());
        assert!(output.status.success(), "{sql}: {}", String::from_utf8_lossy(&output.stderr));
        assert_eq!(sort_lines(&output.stdout), self.run_on_stock(sql).await, "{sql}");
        Report::from_json(&std::fs::read_to_string(report).unwrap()).unwrap()
    }
}

fn find_stage<'a>(report: &'a Report, strategy: &str) -> Option<&'a Stage> {
    report.stages.iter().find(|stage| stage.strategy == strategy)
}

fn collect_reasons(report: &Report) -> String {
    let operators = report.stages.iter().flat_map(|stage| &stage.operators);
    let rewrites = operators.clone().flat_map(|operator| &operator.rewrites).map(|r| &*r.name);
    operators.map(|operator| &*operator.reason).chain(rewrites).collect::<Vec<_>>().join("\n")
}

const FILTERED_USERS: &str = "(SELECT * FROM users WHERE score % 3 > 0 OR email LIKE '%1%') u";

#[tokio::test]
async fn skewed_join_is_split_when_the_join_type_allows_it() {
    let tables = TestTables::new();
    let matches =
        format!("(SELECT 1 FROM {FILTERED_USERS} WHERE user_id = user_hot AND score < amount)");
    for sql in [
        format!("SELECT event_id, score FROM events JOIN {FILTERED_USERS} ON user_hot = user_id"),
        format!(
            "SELECT event_id, score FROM events LEFT JOIN {FILTERED_USERS} ON referrer = user_id"
        ),
        format!("SELECT event_id FROM events WHERE EXISTS {matches}"),
        format!("SELECT event_id FROM events WHERE NOT EXISTS {matches}"),
        format!("SELECT event_id FROM events WHERE amount < 50 OR EXISTS {matches}"),
    ] {
        let report = tables.run_and_compare(&sql, &[]).await;
        let join = find_stage(&report, "split_broadcast").unwrap_or_else(|| panic!("{sql}"));
        assert!(join.balance.shuffle_read.max_over_median < 2.0, "{sql}");
        assert!(join.tasks.iter().all(|task| task.attempts == Some(1)));
    }
}

#[tokio::test]
async fn unsplittable_stage_reports_a_reason() {
    let tables = TestTables::new();
    let matches = "(SELECT 1 FROM events WHERE user_hot = user_id AND amount < score)";
    for sql in [
        "SELECT event_id, score FROM events FULL JOIN users ON user_hot = user_id AND amount < score",
        "SELECT event_id, score FROM events RIGHT JOIN users ON user_hot = user_id AND amount < score",
        &format!("SELECT user_id FROM users WHERE EXISTS {matches}"),
        &format!("SELECT user_id FROM users WHERE NOT EXISTS {matches}"),
        "SELECT ts, rank() OVER (PARTITION BY user_hot ORDER BY ts) AS ts_rank FROM events",
    ] {
        let report = tables.run_and_compare(sql, &[]).await;
        assert!(find_stage(&report, "split_broadcast").is_none(), "{sql}");
        assert!(collect_reasons(&report).contains("is not split: "), "{sql}");
    }
}

#[tokio::test]
async fn distinct_aggregates_are_salted() {
    let tables = TestTables::new();
    let calls = "count(DISTINCT item_id) a, count(DISTINCT referrer) b, max(ts) c, count(*) d,
        avg(CAST(amount AS DECIMAL(9, 2))) FILTER (WHERE latency > 200) g,
        sum(DISTINCT amount) FILTER (WHERE latency > 40) e, count(DISTINCT tenant) f";
    for sql in [
        format!("SELECT tenant, {calls} FROM events GROUP BY tenant"),
        format!("SELECT referrer, amount % 2 AS odd, {calls} FROM events GROUP BY 1, 2"),
        format!("SELECT {calls} FROM events"),
    ] {
        let report =
            tables.run_and_compare(&sql, &["--set=datafusion.execution.batch_size=13"]).await;
        assert!(
            find_stage(&report, "salted").is_some_and(|s| s.name.ends_with("SkewSalt")),
            "{sql}"
        );
    }
    tables.run_and_compare(&format!("SELECT {calls} FROM events WHERE amount % 2 = 5"), &[]).await;
}

#[tokio::test]
async fn tasks_run_the_adaptive_operators() {
    let tables = TestTables::new();
    let by_tenant = "OVER (PARTITION BY tenant ORDER BY ts)";
    for (sql, strategy) in [
        (&*format!("SELECT event_id, sum(amount) {by_tenant} AS s FROM events"), "range_split"),
        ("SELECT tenant, median(latency), count(DISTINCT ts) FROM events GROUP BY 1", "salted"),
        (
            "SELECT o.channel, count(*), sum(c.amount) FROM orders o JOIN clicks c USING (user_id)
             GROUP BY 1",
            "pre_aggregated",
        ),
    ] {
        assert!(find_stage(&tables.run_and_compare(sql, &[]).await, strategy).is_some(), "{sql}");
    }
    let exists = "SELECT id FROM orders WHERE user_id IN (SELECT user_id FROM clicks)";
    assert!(collect_reasons(&tables.run_and_compare(exists, &[]).await).contains("key_summaries"));
}

#[tokio::test]
async fn window_options_and_unmatched_rows_are_preserved_across_tasks() {
    let tables = TestTables::new();
    let small_table = "(SELECT amount FROM orders WHERE id < 20) o";
    for sql in [
        "SELECT ts, count(*) FILTER (WHERE amount > 5000) OVER w AS n,
            last_value(referrer) IGNORE NULLS OVER w AS known
         FROM events WINDOW w AS (PARTITION BY tenant ORDER BY ts)",
        "SELECT ts, lag(amount) OVER up AS a, lag(amount) OVER down AS b,
            nth_value(amount, 2) OVER up AS c, nth_value(amount, 2) OVER down AS d,
            first_value(amount) OVER up AS e, first_value(amount) OVER down AS f
         FROM events WINDOW up AS (PARTITION BY tenant ORDER BY ts),
            down AS (PARTITION BY tenant ORDER BY ts DESC)",
        &format!(
            "SELECT o.amount, ts FROM {small_table} LEFT JOIN events e ON e.ts < o.amount - 9000"
        ),
        &format!(
            "SELECT o.amount, count(*) AS n FROM {small_table} FULL JOIN events e ON e.ts < o.amount - 9000 GROUP BY 1"
        ),
        "SELECT tenant, avg(latency) AS a FROM events WHERE amount % 2 = 5 GROUP BY ROLLUP (tenant)",
        "SELECT tenant, array_agg(amount ORDER BY ts)[1] AS first FROM events GROUP BY 1",
    ] {
        assert!(!tables.run_and_compare(sql, &[]).await.stages.is_empty());
    }
}

#[tokio::test]
async fn small_partitions_are_merged() {
    let sql = "SELECT channel, count(*) FROM orders GROUP BY 1";
    let report = TestTables::new().run_and_compare(sql, &["--set=skew.min_rows=100000"]).await;
    assert_eq!(report.stages.last().unwrap().tasks.len(), 1);
    assert!(collect_reasons(&report).contains("coalesce"));
}

#[tokio::test]
async fn pipelined_job_runs_in_stages() {
    let sql = "SELECT tenant, count(DISTINCT ts), count(DISTINCT item_id) FROM events GROUP BY 1";
    let report =
        TestTables::new().run_and_compare(sql, &["--set=ballista.execution.mode=pipelined"]).await;
    assert!(find_stage(&report, "salted").is_some());
}

#[tokio::test]
async fn observe_reports_the_hot_key_value_unless_redacted() {
    let (tables, sql) =
        (TestTables::new(), "SELECT ts FROM events JOIN users ON user_hot = user_id");
    let report =
        tables.run_and_compare(sql, &["--mode=observe", "--set=skew.lost_percent=0"]).await;
    assert!(report.stages.iter().all(|stage| stage.strategy == "stock"));
    assert_eq!(report.total(|task| task.output_metrics.records_written), 8000);
    assert!(report.total(|task| task.shuffle_write_metrics.write_records) >= 9000);
    let key = report.keys[0].top[0].key.clone().unwrap();
    let report = tables.run_and_compare(sql, &["--redact-keys"]).await;
    assert!(report.keys[0].top[0].hot && !report.to_json().unwrap().contains(&key));
}

#[test]
fn user_errors_print_one_line() {
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let absent = format!("--scheduler={closed}");
    for (arguments, expected_message) in [
        (&["run", "-c", "SELECT 1"][..], "--local-executors"),
        (&["run", "--scheduler=nowhere", "-c", "SELECT 1"], "http://HOST:PORT"),
        (&["run", &absent, "-c", "SELECT 1"], "cannot reach the scheduler"),
        (&["executor", &absent], "cannot run an executor for the scheduler"),
        (&["scheduler", "--bind=0.0.0.0"], "needs --host"),
        (&["run", "--local-executors=1", "-c", "SELECT 1 / 0"], "ivide"),
    ] {
        let Output { status, stderr, .. } = run_program(arguments);
        let line = String::from_utf8_lossy(&stderr);
        assert!(
            !status.success() && line.contains(expected_message) && line.lines().count() == 1,
            "{line}"
        );
    }
}

#[test]
fn mixed_files_and_escaped_partitions_are_read_and_written() {
    let directory = tempfile::tempdir().unwrap();
    for (name, contents) in [
        ("escaped/month=9/k=10%3A00/a.jsonl", "{\"v\": 1}\n"),
        ("escaped/month=12/k=11%3A00/a.jsonl", "{\"v\": 2}\n"),
        ("mixed/a.csv", "price,qty\n100,1\n"),
        ("mixed/b 1%.csv", "qty;price\n2;200\n"),
        ("mixed/2026/c.tsv", "price\tqty\n400\t3\n"),
        ("mixed/_hidden.csv", "price,qty\n800,4\n"),
    ] {
        let path = directory.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents).unwrap();
    }
    let sql = "SELECT v FROM escaped WHERE month = 9 AND k = '10:00';
        INSERT INTO escaped VALUES (4, 10, 'x');
        SELECT sum(v) AS v, max(month) AS month FROM escaped;
        SELECT sum(price) AS price FROM mixed";
    let data = directory.path().to_str().unwrap();
    let output =
        run_program(&["run", "--local-executors=2", "--format=csv", "--data", data, "-c", sql]);
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        "v\n1\ncount\n1\nv,month\n7,12\nprice\n700\n",
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
