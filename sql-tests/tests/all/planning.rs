//! Modes, settings, decisions and reports.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{Int64Array, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::arrow::util::pretty::pretty_format_batches;
use datafusion::common::Result;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::physical_plan::{ExecutionPlan, displayable};
use datafusion::prelude::SessionContext;
use datafusion_skew::report::Report;
use datafusion_skew::{SessionStateBuilderExt, SkewRule};

use crate::session::{
    self, assert_same_as_stock, create_plan, create_session, format_query_result, run_query,
};

crate::trials!(
    off_mode_plan_equals_the_stock_plan,
    observe_measures_stock_operators,
    with_skew_is_idempotent,
    the_rule_works_without_its_settings,
    strategy_depends_on_the_data,
    explain_analyze_gives_reasons_and_no_keys,
    each_rewrite_can_be_disabled,
    an_order_by_on_a_windows_keys_is_sorted_again,
    invalid_setting_errors_name_the_setting,
    the_report_counts_every_row,
    a_runtime_filter_prunes_the_probe_scan,
    columns_keep_their_order_nullability_and_metadata,
    salts_are_deterministic,
    published_salting_experiment_is_reproduced,
);

const HOT_JOIN: &str =
    "SELECT e.amount, u.email FROM events e JOIN users u ON e.user_hot = u.user_id";
const LOW_MIN_ROWS: &str = "skew.min_rows = 200";

fn format_plan(plan: &Arc<dyn ExecutionPlan>) -> String {
    displayable(plan.as_ref()).indent(true).to_string()
}

async fn off_mode_plan_equals_the_stock_plan() -> Result<()> {
    let (off, stock) = (
        create_session(&["skew.mode = 'off'"]).await?,
        session::create_session_from(session::create_builder(), &[]).await?,
    );
    assert_eq!(
        format_plan(&create_plan(&off, HOT_JOIN).await?),
        format_plan(&create_plan(&stock, HOT_JOIN).await?)
    );
    Ok(())
}

async fn observe_measures_stock_operators() -> Result<()> {
    let (plan, _) = run_query(&create_session(&["skew.mode = 'observe'"]).await?, HOT_JOIN).await?;
    assert!(
        format_plan(&plan).contains("HashJoinExec")
            && format_plan(&plan).contains("skew.mode is observe")
    );
    let report = datafusion_skew::report(&plan);
    assert!(
        report.critical_path.cpu_time > 0
            && report.stages.iter().all(|stage| stage.strategy == "stock")
    );
    Ok(())
}

async fn with_skew_is_idempotent() -> Result<()> {
    let reinstalled_session =
        session::create_session_from(session::create_builder().with_skew().with_skew(), &[])
            .await?;
    assert_eq!(
        format_plan(&create_plan(&reinstalled_session, HOT_JOIN).await?),
        format_plan(&create_plan(&create_session(&[]).await?, HOT_JOIN).await?)
    );
    Ok(())
}

async fn the_rule_works_without_its_settings() -> Result<()> {
    let builder = session::create_builder().with_physical_optimizer_rule(Arc::new(SkewRule::new()));
    let (plan, _) = run_query(&session::create_session_from(builder, &[]).await?, HOT_JOIN).await?;
    assert!(format_plan(&plan).contains("SkewJoinExec"));
    Ok(())
}

async fn strategy_depends_on_the_data() -> Result<()> {
    for (column, strategy) in [("user_hot", "split_broadcast"), ("user_flat", "plain")] {
        let session = create_session(&["skew.min_rows = 1000"]).await?;
        session
            .sql(&format!("CREATE TABLE visits AS SELECT {column} AS user_id FROM events"))
            .await?;
        let observed =
            assert_same_as_stock(&session, "SELECT email FROM visits JOIN users USING (user_id)")
                .await?;
        assert_eq!(observed.strategies, ["coalesce", strategy]);
    }
    Ok(())
}

async fn explain_analyze(session: &SessionContext, sql: &str) -> Result<String> {
    format_query_result(session, &format!("EXPLAIN ANALYZE {sql}")).await
}

async fn explain_analyze_gives_reasons_and_no_keys() -> Result<()> {
    let session = create_session(&[LOW_MIN_ROWS]).await?;
    let plan = explain_analyze(
        &session,
        "SELECT tenant, count(DISTINCT ts), count(*) FROM events GROUP BY 1",
    )
    .await?;
    for part in [
        "strategy=salted",
        "1 hot key has",
        "rows=2000",
        "top_key=",
        "nulls=",
        "duplicates_per_key=",
    ] {
        assert!(plan.contains(part), "no {part} in {plan}");
    }
    assert!(!plan.contains("tenant-0"), "{plan}");

    let plan = explain_analyze(&session, "SELECT ts, count(*) FROM events GROUP BY 1").await?;
    assert!(plan.contains("strategy=plain, reason=\""), "{plan}");
    let plan =
        explain_analyze(&session, "SELECT tenant, array_agg(ts) FROM events GROUP BY 1").await?;
    assert!(
        plan.contains("strategy=stock, reason=\"array_agg depends on the order of its rows\""),
        "{plan}"
    );
    Ok(())
}

async fn each_rewrite_can_be_disabled() -> Result<()> {
    let pairs = "FROM orders o JOIN clicks c ON o.user_id = c.user_id";
    let cases = [
        ("split_broadcast", HOT_JOIN.to_string()),
        ("coalesce", HOT_JOIN.to_string()),
        ("salted", "SELECT tenant, median(latency) FROM events GROUP BY 1".into()),
        ("pre_aggregated", format!("SELECT sum(c.amount) {pairs}")),
        ("range_search", format!("SELECT o.id {pairs} AND c.ts BETWEEN o.ts AND o.ts + 50")),
        (
            "key_summaries",
            "SELECT id FROM orders WHERE user_id IN (SELECT user_id FROM clicks)".into(),
        ),
        ("swap_sides", "SELECT ts FROM range(10000) t(ts) JOIN range(10) u(id) ON ts = id".into()),
    ];
    for (rewrite, sql) in cases {
        for on in [true, false] {
            let small = [
                "datafusion.execution.batch_size = 64",
                "datafusion.optimizer.join_reordering = false",
            ];
            let setting = format!("skew.{rewrite} = {on}");
            let settings =
                [&[LOW_MIN_ROWS, &setting], &small[..usize::from(rewrite == "swap_sides") * 2]]
                    .concat();
            let strategies =
                assert_same_as_stock(&create_session(&settings).await?, &sql).await?.strategies;
            assert_eq!(
                strategies.iter().any(|name| name == rewrite),
                on,
                "{setting} gave {strategies:?}"
            );
        }
    }
    let capped = create_session(&[LOW_MIN_ROWS, "skew.broadcast_bytes = 1"]).await?;
    assert_eq!(assert_same_as_stock(&capped, HOT_JOIN).await?.split_keys, 0);
    let lenient = create_session(&[LOW_MIN_ROWS, "skew.factor = 199"]).await?;
    assert_eq!(assert_same_as_stock(&lenient, HOT_JOIN).await?.split_keys, 0);
    Ok(())
}

async fn an_order_by_on_a_windows_keys_is_sorted_again() -> Result<()> {
    let ranked =
        "SELECT tenant, row_number() OVER (PARTITION BY tenant ORDER BY ts) AS row_index, amount
                  FROM events";
    let skew = create_session(&[
        "datafusion.execution.target_partitions = 4",
        "datafusion.execution.batch_size = 64",
    ])
    .await?;
    let stock = create_session(&["skew.mode = 'off'"]).await?;
    for limit in ["", "LIMIT 4 OFFSET 1"] {
        let sql = format!(
            "SELECT * FROM ({ranked}) WHERE row_index <= 2 ORDER BY tenant, row_index {limit}"
        );
        assert_eq!(
            format_query_result(&skew, &sql).await?,
            format_query_result(&stock, &sql).await?
        );
        assert!(explain_analyze(&skew, &sql).await?.contains("top_n"), "{sql}");
    }

    // The planner satisfies the outer `ORDER BY` with a merge on `tenant` only.
    skew.sql(&format!("SET {LOW_MIN_ROWS}")).await?;
    let sql = format!(
        "SELECT * FROM ({ranked} ORDER BY tenant LIMIT 9000) ORDER BY tenant, row_index LIMIT 5 OFFSET 700"
    );
    assert_eq!(format_query_result(&skew, &sql).await?, format_query_result(&stock, &sql).await?);
    assert!(explain_analyze(&skew, &sql).await?.contains("range_split"));
    Ok(())
}

async fn invalid_setting_errors_name_the_setting() -> Result<()> {
    let session = create_session(&["skew.mode = 'FORCE'"]).await?;
    assert!(format_query_result(&session, "SHOW skew.mode").await?.contains("force"));
    for (setting, message) in [
        ("skew.mode = 'fast'", "skew.mode must be off, observe, auto or force"),
        ("skew.factor = 'NaN'", "skew.factor must be a number, 1 or more"),
        ("skew.min_rows = -1", "skew.min_rows must be a whole number"),
        ("skew.salts = 5000", "skew.salts must be at most 1024"),
        ("skew.pepper = 1", "there is no setting \"skew.pepper\""),
    ] {
        let error = session.sql(&format!("SET {setting}")).await.unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
    Ok(())
}

async fn the_report_counts_every_row() -> Result<()> {
    let (plan, _) = run_query(&create_session(&[LOW_MIN_ROWS]).await?, HOT_JOIN).await?;
    let report = datafusion_skew::report(&plan);
    let tasks = || report.stages.iter().flat_map(|stage| &stage.tasks).map(|task| &task.metrics);
    assert_eq!(tasks().map(|task| task.input_metrics.records_read).sum::<u64>(), 2000 + 250);
    assert_eq!(tasks().map(|task| task.output_metrics.records_written).sum::<u64>(), 2000);
    assert_eq!(
        tasks().map(|task| task.executor_cpu_time).sum::<u64>(),
        report.critical_path.total_cpu_time
    );
    assert!(report.critical_path.cpu_time >= report.critical_path.balanced_cpu_time);
    assert_eq!(report.stages.last().unwrap().strategy, "split_broadcast");
    assert_eq!(
        Report::from_json(&report.to_json().unwrap()).unwrap().critical_path,
        report.critical_path
    );
    Ok(())
}

async fn a_runtime_filter_prunes_the_probe_scan() -> Result<()> {
    let session =
        create_session(&["datafusion.optimizer.hash_join_single_partition_threshold = 0"]).await?;
    // Of the four row groups of `events`, the first has all the matching rows.
    let sql = "SELECT e.amount FROM orders o JOIN events e ON o.id = e.event_id";
    assert!(assert_same_as_stock(&session, sql).await?.rewritten);
    for (pushdown, scanned) in [(false, 250 + 500), (true, 250 + 250)] {
        session
            .sql(&format!("SET datafusion.execution.parquet.pushdown_filters = {pushdown}"))
            .await?;
        let mut rows = 0;
        run_query(&session, sql).await?.0.apply(|node| {
            rows += node
                .metrics()
                .filter(|_| node.children().is_empty())
                .and_then(|m| m.output_rows())
                .unwrap_or(0);
            Ok(TreeNodeRecursion::Continue)
        })?;
        assert!(rows <= scanned, "{rows} rows were scanned");
    }
    Ok(())
}

async fn columns_keep_their_order_nullability_and_metadata() -> Result<()> {
    let metadata = HashMap::from([("unit".to_string(), "km".to_string())]);
    let fields = ["key", "distance"]
        .map(|name| Field::new(name, DataType::Int64, false).with_metadata(metadata.clone()));
    let columns =
        [[1, 1, 2], [5, 6, 7]].map(|values| Arc::new(Int64Array::from(values.to_vec())) as _);
    let session = create_session(&["skew.mode = 'force'"]).await?;
    let schema = Schema::new_with_metadata(fields.to_vec(), metadata);
    session.register_batch("trips", RecordBatch::try_new(Arc::new(schema), columns.to_vec())?)?;
    for sql in [
        "SELECT b.distance AS far, a.* FROM trips a LEFT JOIN trips b ON a.key = b.key",
        "SELECT key, median(distance), count(*) FROM trips GROUP BY key",
        "SELECT *, lag(distance) OVER (PARTITION BY key ORDER BY distance) FROM trips",
    ] {
        assert!(assert_same_as_stock(&session, sql).await?.split_keys > 0, "{sql}");
    }
    Ok(())
}

async fn salts_are_deterministic() -> Result<()> {
    let (session, mut runs) = (create_session(&[LOW_MIN_ROWS]).await?, Vec::new());
    for _ in 0..2 {
        let (plan, _) = run_query(
            &session,
            "SELECT tenant, count(DISTINCT item_id), count(*) FROM events GROUP BY 1",
        )
        .await?;
        runs.push(
            experiment::get_salted_stage_row_counts(&datafusion_skew::report(&plan)).unwrap(),
        );
    }
    assert_eq!(runs[0], runs[1]);
    Ok(())
}

#[path = "../../../crates/datafusion-skew/examples/salting/experiment.rs"]
mod experiment;

async fn published_salting_experiment_is_reproduced() -> Result<()> {
    let (stock, salted) =
        (experiment::run_query("off").await?, experiment::run_query("force").await?);
    assert_eq!(datafusion_skew_slt_runner::find_difference(&stock.0, &salted.0)?, None);
    let rows = pretty_format_batches(&salted.0)?.to_string();
    assert!(
        rows.lines()
            .any(|row| row.contains("hot") && row.contains("90000") && row.contains("47.9928")),
        "{rows}"
    );

    let (partial_rows, raw_rows) = experiment::get_salted_stage_row_counts(&salted.1).unwrap();
    assert_eq!((partial_rows, raw_rows.len()), (108, 8));
    assert!(raw_rows.iter().all(|rows| (11_500..13_500).contains(rows)), "{raw_rows:?}");
    assert_eq!(
        experiment::get_salted_stage_row_counts(&experiment::run_query("auto").await?.1),
        None
    );
    Ok(())
}
