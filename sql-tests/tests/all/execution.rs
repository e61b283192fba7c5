//! Streams that are dropped, never polled, failing or endless, and the memory pool.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::functions_aggregate::count::{count, count_distinct};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, collect, execute_stream};
use datafusion::prelude::{SessionContext, col, lit};
use datafusion_skew_slt_runner::find_difference;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};

use crate::scripted::{self, PartitionEnd};
use crate::session::{self, create_plan, create_session, run_query};
use crate::timeout::{run_with_timeout, wait_until};

crate::trials!(
    partitions_can_be_polled_sequentially,
    unpolled_or_dropped_partition_blocks_no_other,
    failure_propagates_to_every_partition,
    a_plan_can_run_twice,
    dropping_a_query_frees_its_memory,
    limit_terminates_the_input_early,
    the_data_frame_api_and_prepared_statements_are_rewritten,
    queries_complete_on_a_single_thread,
    an_unbounded_input_stays_stock_and_streams,
    a_table_without_partitions_is_empty,
);

const FORCE_SETTINGS: [&str; 3] =
    ["skew.mode = 'force'", "datafusion.execution.batch_size = 50", "skew.swap_sides = false"];
const FULL_JOIN: &str =
    "SELECT o.id, c.id FROM orders o FULL JOIN clicks c ON o.user_id = c.user_id AND o.ts < c.ts";
const SALTED_AGGREGATE: &str =
    "SELECT tenant, count(DISTINCT item_id), median(latency) FROM events GROUP BY tenant";

/// Asserts that `plan` has an adaptive operator. It does not require the plan to have run.
fn assert_rewritten(plan: &Arc<dyn ExecutionPlan>) {
    let plan = format!("{plan:?}");
    assert!(plan.contains("SkewJoinExec") || plan.contains("SkewAggregateExec"), "{plan}");
}

fn assert_split(plan: &Arc<dyn ExecutionPlan>) {
    let stages = datafusion_skew::report(plan).stages;
    assert!(
        stages.iter().flat_map(|stage| &stage.operators).any(|operator| operator.split_keys > 0)
    );
}

async fn run_on_stock(sql: &str) -> Result<Vec<RecordBatch>> {
    Ok(run_query(&create_session(&["skew.mode = 'off'"]).await?, sql).await?.1)
}

async fn partitions_can_be_polled_sequentially() -> Result<()> {
    for sql in [FULL_JOIN, SALTED_AGGREGATE] {
        let (session, mut rows) = (create_session(&FORCE_SETTINGS).await?, Vec::new());
        let plan = create_plan(&session, sql).await?;
        assert_eq!(plan.output_partitioning().partition_count(), 4);
        for partition in (0..4).rev() {
            rows.extend(
                run_with_timeout(
                    plan.execute(partition, session.task_ctx())?.try_collect::<Vec<_>>(),
                )
                .await?,
            );
        }
        assert_eq!(find_difference(&run_on_stock(sql).await?, &rows)?, None);
        assert_split(&plan);
    }
    Ok(())
}

async fn unpolled_or_dropped_partition_blocks_no_other() -> Result<()> {
    let session = create_session(&FORCE_SETTINGS).await?;
    let plan = create_plan(&session, FULL_JOIN).await?;
    let [mut idle, mut dropped, last] =
        [0, 1, 2].map(|partition| plan.execute(partition, session.task_ctx()).unwrap());
    assert!(idle.try_next().await?.is_some() && dropped.try_next().await?.is_some());
    drop(dropped);
    assert!(!run_with_timeout(last.try_collect::<Vec<_>>()).await?.is_empty());
    assert_split(&plan);
    Ok(())
}

async fn create_scripted_session(partitions: &[PartitionEnd]) -> Result<SessionContext> {
    let session = create_session(
        &[&FORCE_SETTINGS[..], &["datafusion.optimizer.join_reordering = false"]].concat(),
    )
    .await?;
    scripted::register_table(&session, 5, 40, partitions)?;
    Ok(session)
}

/// The scripted table as the build side, as the probe side, and under an aggregate.
const SCRIPTED_QUERIES: [&str; 3] = [
    "SELECT key, id FROM scripted FULL JOIN orders ON key = id",
    "SELECT key, id FROM orders FULL JOIN scripted ON key = id",
    "SELECT key, median(key) FROM scripted GROUP BY key",
];

async fn failure_propagates_to_every_partition() -> Result<()> {
    for (sql, end) in
        itertools::iproduct!(SCRIPTED_QUERIES, [PartitionEnd::Error, PartitionEnd::Panic])
    {
        let session = create_scripted_session(&[
            PartitionEnd::Finish,
            end,
            PartitionEnd::Pending,
            PartitionEnd::Finish,
        ])
        .await?;
        let plan = create_plan(&session, sql).await?;
        assert_rewritten(&plan);
        let partitions = (0..4).map(|partition| {
            tokio::spawn(
                plan.execute(partition, session.task_ctx()).unwrap().try_collect::<Vec<_>>(),
            )
        });
        for outcome in
            run_with_timeout(futures::future::join_all(partitions.collect::<Vec<_>>())).await
        {
            let error = outcome
                .map_or_else(|panic| panic.to_string(), |rows| rows.unwrap_err().to_string());
            assert!(
                error.contains(if matches!(end, PartitionEnd::Error) {
                    "injected error"
                } else {
                    "panicked"
                }),
                "{error}"
            );
        }
    }
    Ok(())
}

async fn a_plan_can_run_twice() -> Result<()> {
    let session = create_scripted_session(&[PartitionEnd::Finish; 4]).await?;
    let (plan, first) = run_query(&session, SCRIPTED_QUERIES[2]).await?;
    assert_eq!(
        find_difference(&first, &collect(Arc::clone(&plan), session.task_ctx()).await?)?,
        None
    );
    assert_split(&plan);
    Ok(())
}

async fn dropping_a_query_frees_its_memory() -> Result<()> {
    for sql in SCRIPTED_QUERIES {
        let session = create_scripted_session(&[PartitionEnd::Pending; 4]).await?;
        let (plan, pool) =
            (create_plan(&session, sql).await?, Arc::clone(&session.runtime_env().memory_pool));
        assert_rewritten(&plan);
        let mut rows = stream::select_all(
            (0..4).map(|partition| plan.execute(partition, session.task_ctx()).unwrap()),
        );
        wait_until(|| (rows.next().now_or_never(), pool.reserved()).1 > 0).await;
        drop(rows);
        wait_until(|| pool.reserved() == 0).await;
    }
    Ok(())
}

async fn limit_terminates_the_input_early() -> Result<()> {
    let sql = "SELECT id FROM orders JOIN (SELECT value % 100 AS v FROM range(1000000000000)) ON id = v LIMIT 5";
    let (plan, rows) =
        run_with_timeout(run_query(&create_session(&FORCE_SETTINGS).await?, sql)).await?;
    assert_eq!(rows.iter().map(RecordBatch::num_rows).sum::<usize>(), 5);
    assert!(format!("{plan:?}").contains("SkewJoinExec"));
    Ok(())
}

async fn the_data_frame_api_and_prepared_statements_are_rewritten() -> Result<()> {
    let session = create_session(&FORCE_SETTINGS).await?;
    let calls = vec![count_distinct(col("item_id")).alias("items"), count(lit(1)).alias("n")];
    let frame = session.table("events").await?.aggregate(vec![col("tenant")], calls)?;
    let plan = frame.create_physical_plan().await?;
    let sql = "SELECT tenant, count(DISTINCT item_id) AS items, count(1) AS n FROM events WHERE ts >= $1 GROUP BY 1";
    let rows = collect(Arc::clone(&plan), session.task_ctx()).await?;
    assert_eq!(find_difference(&run_on_stock(&sql.replace("$1", "0")).await?, &rows)?, None);
    assert_split(&plan);

    session.sql(&format!("PREPARE since(BIGINT) AS {sql}")).await?;
    for lower_bound in ["0", "7000"] {
        let (plan, rows) = run_query(&session, &format!("EXECUTE since({lower_bound})")).await?;
        assert_eq!(
            find_difference(&run_on_stock(&sql.replace("$1", lower_bound)).await?, &rows)?,
            None
        );
        assert_split(&plan);
    }
    Ok(())
}

async fn queries_complete_on_a_single_thread() -> Result<()> {
    let window = "SELECT ts, lag(ts) OVER (PARTITION BY tenant ORDER BY ts) FROM events";
    let queries = async move || {
        for sql in [FULL_JOIN, SALTED_AGGREGATE, window] {
            let observed = run_with_timeout(session::assert_same_as_stock(
                &create_session(&FORCE_SETTINGS).await?,
                sql,
            ))
            .await?;
            assert!(observed.split_keys > 0, "{sql}");
        }
        Ok(())
    };
    tokio::task::block_in_place(|| crate::block_on(1, queries))
}

async fn an_unbounded_input_stays_stock_and_streams() -> Result<()> {
    let session = create_scripted_session(&[PartitionEnd::Unbounded]).await?;
    let plan = create_plan(&session, "SELECT key FROM orders JOIN scripted ON key = id").await?;
    assert!(
        run_with_timeout(execute_stream(Arc::clone(&plan), session.task_ctx())?.try_next())
            .await?
            .is_some()
    );
    assert!(
        datafusion_skew::report(&plan)
            .stages
            .iter()
            .any(|stage| stage.reason == "its input is unbounded")
    );
    Ok(())
}

async fn a_table_without_partitions_is_empty() -> Result<()> {
    let session = create_scripted_session(&[]).await?;
    for sql in SCRIPTED_QUERIES {
        let expected =
            run_on_stock(&sql.replace("scripted", "(SELECT value AS key FROM range(0))")).await?;
        let count = |rows: &[RecordBatch]| rows.iter().map(RecordBatch::num_rows).sum::<usize>();
        let (plan, rows) = run_with_timeout(run_query(&session, sql)).await?;
        assert_eq!(count(&rows), count(&expected), "{sql}");
        assert_rewritten(&plan);
    }
    Ok(())
}
