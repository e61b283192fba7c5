//! 100,000 rows, of which the first 90,000 have one key, summed with 8 salts on 8 partitions.

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::physical_plan::collect;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_skew::SessionStateBuilderExt;
use datafusion_skew::report::Report;

const QUERY: &str = "
    WITH events AS (
        SELECT CASE WHEN id < 90000 THEN 'hot' ELSE 'key-' || CAST(id % 100 AS VARCHAR) END AS key,
               id % 97 AS value
        FROM range(100000) t(id))
    SELECT key, count(*) AS n, sum(value) AS total, round(avg(value), 4) AS mean
    FROM events GROUP BY key ORDER BY n DESC, key";

/// Runs [`QUERY`] with `skew.mode` set to `mode`, and returns its rows and its report.
pub(crate) async fn run_query(mode: &str) -> Result<(Vec<RecordBatch>, Report)> {
    let state =
        SessionStateBuilder::new().with_config(SessionConfig::new().with_target_partitions(8));
    let session = SessionContext::new_with_state(state.with_default_features().with_skew().build());
    session.sql(&format!("SET skew.mode = '{mode}'")).await?;
    session.sql("SET skew.salts = 8").await?;
    session.sql("SET skew.min_rows = 10000").await?;
    let plan = session.sql(QUERY).await?.create_physical_plan().await?;
    Ok((collect(plan.clone(), session.task_ctx()).await?, datafusion_skew::report(&plan)))
}

/// Returns the salted partial stage's output row count and the input row count of each of its
/// tasks, or `None` if the query has no such stage.
pub(crate) fn get_salted_stage_row_counts(report: &Report) -> Option<(u64, Vec<u64>)> {
    let stage = report.stages.iter().find(|stage| stage.name == "aggregate: salted partial")?;
    let tasks = stage.tasks.iter().map(|task| &task.metrics);
    let output_row_count = tasks.clone().map(|task| task.shuffle_write_metrics.write_records).sum();
    Some((output_row_count, tasks.map(|task| task.shuffle_read_metrics.read_records).collect()))
}
