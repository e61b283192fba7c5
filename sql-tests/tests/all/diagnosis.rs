//! The findings that each cause of skew produces.
//!
//! The time thresholds are set to 0, so that findings depend on statistics and not on timing.

use std::sync::Arc;
use std::time::Duration;

use datafusion::common::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::collect;
use datafusion::prelude::SessionContext;
use datafusion_skew::report::{Cause, Finding, Grade, Report};
use datafusion_skew::{SessionStateBuilderExt, SkewConfig, SkewMetricsExec};
use itertools::Itertools;

use crate::scripted::{self, PartitionEnd};
use crate::session::{self, create_plan, format_query_result, run_query};

crate::trials!(
    hot_key_is_diagnosed,
    hot_group_is_diagnosed_only_if_its_state_grows,
    null_key_is_diagnosed,
    composite_key_is_diagnosed,
    fan_out_counts_the_pairs_that_a_filter_drops,
    too_few_keys_are_diagnosed,
    hash_collision_is_diagnosed,
    wide_rows_are_diagnosed,
    large_state_is_diagnosed,
    slow_input_is_diagnosed,
    file_layout_is_diagnosed,
    uniform_data_has_no_finding,
    finding_names_the_applied_strategy,
    distribute_by_is_planned_and_diagnosed,
    any_plan_can_be_wrapped,
);

pub(crate) const LOW_MIN_ROWS: &str = "skew.min_rows = 500";
const ZERO_LOST_PERCENT: &str = "skew.lost_percent = 0";
const SMALL_BATCHES: &str = "datafusion.execution.batch_size = 100";
pub(crate) const OBSERVE_SETTINGS: [&str; 7] = [
    "skew.mode = 'observe'",
    LOW_MIN_ROWS,
    ZERO_LOST_PERCENT,
    "skew.lost_millis = 0",
    SMALL_BATCHES,
    "datafusion.optimizer.hash_join_single_partition_threshold = 0",
    "datafusion.optimizer.hash_join_single_partition_threshold_rows = 0",
];
pub(crate) const HOT_WINDOW: &str =
    "SELECT lag(ts) OVER (PARTITION BY tenant ORDER BY ts) FROM events";

pub(crate) fn create_configured_builder(
    change: impl FnOnce(&mut SkewConfig),
) -> SessionStateBuilder {
    let (mut builder, mut skew) = (session::create_builder(), SkewConfig::default());
    change(&mut skew);
    builder.config().get_or_insert_default().options_mut().extensions.insert(skew);
    builder.with_skew()
}

pub(crate) fn create_builder_revealing_keys() -> SessionStateBuilder {
    create_configured_builder(|skew| skew.reveal_keys = true)
}

pub(crate) async fn create_observe_session() -> Result<SessionContext> {
    session::create_session_from(create_builder_revealing_keys(), &OBSERVE_SETTINGS).await
}

pub(crate) async fn run_and_report(session: &SessionContext, sql: &str) -> Result<Report> {
    Ok(datafusion_skew::report(&run_query(session, sql).await?.0))
}

fn get_finding(report: &Report, cause: Cause) -> Finding {
    let found = report.findings.iter().find(|finding| finding.cause == cause);
    found.unwrap_or_else(|| panic!("no {cause} in {}", report.verdict())).clone()
}

async fn run_and_get_finding(sql: &str, cause: Cause) -> Result<Finding> {
    Ok(get_finding(&run_and_report(&create_observe_session().await?, sql).await?, cause))
}

fn get_top_key(finding: &Finding) -> &str {
    finding.hot_keys[0].key.as_deref().unwrap()
}

fn has_key_finding(report: &Report) -> bool {
    report.findings.iter().any(|finding| finding.cause.is_in_the_keys())
}

async fn hot_key_is_diagnosed() -> Result<()> {
    let window = run_and_get_finding(HOT_WINDOW, Cause::HotKey).await?;
    assert_eq!(
        (get_top_key(&window), &window.columns[..]),
        ("tenant-0", &["tenant".to_string()][..])
    );
    assert_eq!((window.grade, window.salting_helps, &window.done), (Grade::Severe, false, &None));
    assert!(window.hot_keys[0].rows.abs_diff(1800) < 100, "{window:?}");

    let sql = "SELECT email FROM events JOIN users ON user_hot = user_id";
    let join = run_and_get_finding(sql, Cause::HotKey).await?;
    assert_eq!(join.columns, ["user_id", "user_hot"]);
    assert!(join.salting_helps && join.advice.contains("broadcast"), "{join:?}");
    Ok(())
}

async fn hot_group_is_diagnosed_only_if_its_state_grows() -> Result<()> {
    let sql = |call| format!("SELECT value > 100, {call} FROM range(20000) GROUP BY 1");
    assert_eq!(
        get_top_key(&run_and_get_finding(&sql("median(value)"), Cause::HotKey).await?),
        "true"
    );
    assert!(!has_key_finding(
        &run_and_report(&create_observe_session().await?, &sql("sum(value)")).await?
    ));
    Ok(())
}

async fn null_key_is_diagnosed() -> Result<()> {
    let sql = "SELECT email FROM events LEFT JOIN users ON referrer = user_id";
    let finding = run_and_get_finding(sql, Cause::NullKey).await?;
    assert_eq!((get_top_key(&finding), finding.hot_keys[0].pairs), ("NULL", 0));
    Ok(())
}

async fn composite_key_is_diagnosed() -> Result<()> {
    let sql = "SELECT lag(ts) OVER (PARTITION BY tenant, amount > 0 ORDER BY ts) FROM events";
    let finding = run_and_get_finding(sql, Cause::HotKey).await?;
    assert_eq!(get_top_key(&finding), "(tenant-0, true)");
    assert_eq!(finding.columns, ["tenant", "amount > 0"]);
    Ok(())
}

async fn fan_out_counts_the_pairs_that_a_filter_drops() -> Result<()> {
    // Key 0 has the most rows and no match. Key 1 has 300 rows on each side, and no pair passes the
    // filter.
    let sql = "WITH a AS (SELECT value AS v, CASE WHEN value < 300 THEN 1 ELSE 0 END AS k FROM range(1000)),
        b AS (SELECT value AS v, CASE WHEN value < 300 THEN 1 ELSE value END AS k FROM range(1000))
        SELECT a.v FROM a JOIN b ON a.k = b.k AND a.v + b.v < 0";
    let finding = run_and_get_finding(sql, Cause::FanOut).await?;
    assert_eq!((get_top_key(&finding), finding.hot_keys[0].pairs), ("1", 90_000));
    assert!(!finding.salting_helps && finding.time_lost > 0);
    Ok(())
}

fn format_window_query(key: &str, payload: &str) -> String {
    format!("SELECT lag({payload}) OVER (PARTITION BY {key} ORDER BY value % 77) FROM range(10000)")
}

async fn too_few_keys_are_diagnosed() -> Result<()> {
    assert_eq!(
        run_and_get_finding(&format_window_query("value % 2", "value"), Cause::TooFewKeys)
            .await?
            .hot_keys
            .len(),
        2
    );
    let unkeyed =
        run_and_get_finding("SELECT lag(ts) OVER (ORDER BY ts) FROM events", Cause::TooFewKeys)
            .await?;
    assert_eq!(unkeyed.columns, [""; 0]);
    Ok(())
}

async fn hash_collision_is_diagnosed() -> Result<()> {
    let many = run_and_report(
        &create_observe_session().await?,
        &format_window_query("value % 40", "value"),
    )
    .await?;
    let colliding_keys = many.keys[0].top.iter().filter(|key| key.partition == 0).take(3);
    let [a, b, c] = colliding_keys.map(|key| key.key.clone().unwrap()).collect_array().unwrap();
    let key =
        format!("CASE value % 5 WHEN 0 THEN {a} WHEN 1 THEN {b} WHEN 2 THEN {c} ELSE value END");
    assert_eq!(
        run_and_get_finding(&format_window_query(&key, "value"), Cause::Collision)
            .await?
            .hot_keys
            .len(),
        3
    );
    Ok(())
}

async fn wide_rows_are_diagnosed() -> Result<()> {
    let width = "CASE WHEN value % 500 = 7 THEN 100000 ELSE 1 END";
    let sql = format!(
        "WITH t AS (SELECT value % 500 AS k, arrow_cast(repeat('x', {width}), 'Utf8') AS wide FROM range(10000))
        SELECT wide, row_number() OVER (PARTITION BY k ORDER BY wide) FROM t"
    );
    let finding = run_and_get_finding(&sql, Cause::WideRows).await?;
    assert!(!finding.salting_helps && finding.hot_keys.is_empty() && finding.columns == ["k"]);
    Ok(())
}

async fn large_state_is_diagnosed() -> Result<()> {
    let runtime = RuntimeEnvBuilder::new().with_memory_limit(4 << 20, 1.0).build_arc()?;
    let small = [
        "datafusion.execution.target_partitions = 1",
        "datafusion.execution.sort_spill_reservation_bytes = 1000000",
    ];
    let settings = [&OBSERVE_SETTINGS[..], &small].concat();
    let session = session::create_session_from(
        create_builder_revealing_keys().with_runtime_env(runtime),
        &settings,
    )
    .await?;
    let sql = "SELECT repeat(CAST(value AS VARCHAR), 200) AS long FROM range(10000) ORDER BY long";
    let report = run_and_report(&session, sql).await?;
    assert!(get_finding(&report, Cause::LargeState).advice.contains("memory"));
    assert!(report.total(|task| task.disk_bytes_spilled) > 4 << 20);
    Ok(())
}

/// Registers the table `scripted`, which returns one batch of 1000 rows and finishes after
/// `seconds`.
pub(crate) fn register_slow_table(session: &SessionContext, seconds: u64) -> Result<()> {
    scripted::register_table(
        session,
        1,
        1000,
        &[PartitionEnd::FinishAfter(Duration::from_secs(seconds))],
    )
}

async fn slow_input_is_diagnosed() -> Result<()> {
    let session = create_observe_session().await?;
    register_slow_table(&session, 1)?;
    let report = run_and_report(&session, "SELECT sum(key) FROM scripted").await?;
    assert!(!get_finding(&report, Cause::SlowInput).salting_helps);
    assert!(report.total(|task| task.input_metrics.wait_time) >= 900);
    Ok(())
}

async fn file_layout_is_diagnosed() -> Result<()> {
    let (session, directory) = (create_observe_session().await?, tempfile::tempdir()?);
    for (file, rows) in [50_000, 10, 10, 10].into_iter().enumerate() {
        let path = directory.path().join(format!("{file}.parquet"));
        run_query(&session, &format!("COPY (SELECT * FROM range({rows})) TO '{}'", path.display()))
            .await?;
    }
    session
        .register_parquet("uneven", directory.path().to_string_lossy(), Default::default())
        .await?;
    let report = run_and_report(&session, "SELECT sum(value) FROM uneven").await?;
    assert!(get_finding(&report, Cause::FileLayout).advice.contains("row groups"));
    Ok(())
}

async fn uniform_data_has_no_finding() -> Result<()> {
    for mode in ["observe", "auto"] {
        let session = session::create_session_from(
            create_builder_revealing_keys(),
            &[&format!("skew.mode = '{mode}'"), LOW_MIN_ROWS, ZERO_LOST_PERCENT],
        )
        .await?;
        for sql in [
            "SELECT email FROM events JOIN users ON user_flat = user_id".into(),
            format_window_query("value % 400", "value"),
        ] {
            let report = run_and_report(&session, &sql).await?;
            assert!(!has_key_finding(&report) && report.keys.len() == 1, "{}", report.verdict());
        }
    }
    Ok(())
}

async fn finding_names_the_applied_strategy() -> Result<()> {
    let session =
        session::create_session_from(create_builder_revealing_keys(), &[LOW_MIN_ROWS]).await?;
    let report = run_and_report(&session, HOT_WINDOW).await?;
    let finding = get_finding(&report, Cause::HotKey);
    assert!(finding.done.is_some_and(|done| done.starts_with("range_split")));
    let read = &report.stages[finding.stage_id].adaptive_read;
    assert!(read.num_skewed_partitions == 1 && read.num_skewed_splits >= 4, "{read:?}");
    assert!(report.total(|task| task.peak_execution_memory) > 0);
    Ok(())
}

async fn distribute_by_is_planned_and_diagnosed() -> Result<()> {
    for mode in ["observe", "auto"] {
        let session = create_observe_session().await?;
        session.sql(&format!("SET skew.mode = '{mode}'")).await?;
        let (plan, rows) =
            run_query(&session, "SELECT ts, tenant FROM events DISTRIBUTE BY tenant").await?;
        let expected = run_query(&session, "SELECT ts, tenant FROM events").await?.1;
        assert_eq!(datafusion_skew_slt_runner::find_difference(&expected, &rows)?, None);
        let guarded =
            "SELECT count(*) FROM (SELECT ts FROM events WHERE ts <> 0 DISTRIBUTE BY 10 / ts)";
        assert!(format_query_result(&session, guarded).await?.contains("1999"));
        let report = datafusion_skew::report(&plan);
        let finding = get_finding(&report, Cause::HotKey);
        assert_eq!(get_top_key(&finding), "tenant-0");
        assert!(report.stages[finding.stage_id].balance.shuffle_read.peak_over_mean > 3.0);
    }
    Ok(())
}

async fn any_plan_can_be_wrapped() -> Result<()> {
    let (stock, mut config) = (
        session::create_session_from(session::create_builder(), &[SMALL_BATCHES]).await?,
        SkewConfig::default(),
    );
    (config.min_rows, config.lost_percent) = (500, 0);
    let wrapped = SkewMetricsExec::wrap(create_plan(&stock, HOT_WINDOW).await?, config)?;
    collect(Arc::clone(&wrapped), stock.task_ctx()).await?;
    let report = datafusion_skew::report(&wrapped);
    assert_eq!(get_finding(&report, Cause::HotKey).columns, ["tenant"]);
    assert_eq!(report.stages.last().unwrap().exchange.records_read, 2000);
    Ok(())
}
