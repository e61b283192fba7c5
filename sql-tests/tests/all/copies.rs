//! Plans that are serialized, copied or executed again.

use std::path::Path;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, displayable};
use datafusion::prelude::SessionContext;
use datafusion_proto::bytes::{physical_plan_from_bytes, physical_plan_to_bytes};
use datafusion_skew::SkewRule;
use datafusion_skew_slt_runner::{collect_with_schema, find_difference};
use futures::TryStreamExt;
use itertools::{Itertools, iproduct};

use crate::session::{self, create_plan, create_session, run_query};
use crate::timeout::run_with_timeout;

crate::trials!(
    the_suite_survives_datafusion_proto,
    a_session_without_the_extension_can_run_an_encoded_plan,
    a_write_survives_datafusion_proto,
    partitions_on_separate_copies_return_each_row_once,
    retrying_one_partition_is_an_error,
);

type Plan = Arc<dyn ExecutionPlan>;

const JOIN: &str = "SELECT o.id, c.id FROM orders o FULL JOIN clicks c ON o.user_id = c.user_id";
const QUERIES: [&str; 3] = [
    JOIN,
    "SELECT ts % 50, count(DISTINCT item_id), median(latency) FROM events GROUP BY 1",
    "SELECT ts, rank() OVER (PARTITION BY tenant ORDER BY ts) FROM events",
];

/// Encodes and decodes `plan`, as `docs/embedding.md` describes.
fn round_trip(session: &SessionContext, plan: Plan) -> Result<Plan> {
    let decoded = physical_plan_from_bytes(&physical_plan_to_bytes(plan)?, &session.task_ctx())?;
    SkewRule::new().optimize(decoded, session.state().config_options())
}

/// Returns the name and the strategy of each operator of `plan`, which has run.
fn list_strategies(plan: &Plan) -> Vec<(String, String)> {
    let operators =
        datafusion_skew::report(plan).stages.into_iter().flat_map(|stage| stage.operators);
    operators.map(|operator| (operator.name, operator.strategy)).sorted().dedup().collect()
}

async fn the_suite_survives_datafusion_proto() -> Result<()> {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../benches/queries/suite");
    let files: Vec<_> = directory.read_dir()?.try_collect()?;
    assert!(files.len() >= 20);
    let stock = create_session(&["skew.mode = 'off'"]).await?;
    for (mode, file) in iproduct!(["off", "observe", "auto", "force"], &files) {
        let session = create_session(&[&format!("skew.mode = '{mode}'")]).await?;
        let sql = std::fs::read_to_string(file.path())?;
        let expected = run_query(&stock, &sql).await?.1;
        let (executed, _) = run_query(&session, &sql).await?;
        // A plan that has run has dynamic filters that refer to its join tables.
        physical_plan_to_bytes(Arc::clone(&executed))?;

        let decoded = round_trip(&session, create_plan(&session, &sql).await?)?;
        let actual = collect_with_schema(Arc::clone(&decoded), session.task_ctx()).await?;
        assert_eq!(find_difference(&expected, &actual)?, None, "{mode}: {sql}");
        let strategies = list_strategies(&decoded);
        assert_eq!(strategies, list_strategies(&executed), "{mode}: {sql}");
        let is_rewritten = strategies.iter().any(|(_, strategy)| strategy != "stock");
        assert_eq!(is_rewritten, matches!(mode, "auto" | "force"), "{mode}: {sql}");
    }
    Ok(())
}

async fn a_session_without_the_extension_can_run_an_encoded_plan() -> Result<()> {
    let session = create_session(&[]).await?;
    let stock = session::create_session_from(session::create_builder(), &[]).await?;
    let distributed = "SELECT ts, tenant FROM events DISTRIBUTE BY tenant";
    for sql in QUERIES.into_iter().chain([distributed]) {
        let bytes = physical_plan_to_bytes(create_plan(&session, sql).await?)?;
        let decoded = physical_plan_from_bytes(&bytes, &stock.task_ctx())?;
        let actual = collect_with_schema(decoded, stock.task_ctx()).await?;
        assert_eq!(find_difference(&run_query(&session, sql).await?.1, &actual)?, None, "{sql}");
    }
    Ok(())
}

async fn a_write_survives_datafusion_proto() -> Result<()> {
    let (session, directory) = (create_session(&[]).await?, tempfile::tempdir()?);
    let path = directory.path().display();
    let sql = format!("COPY events TO '{path}/' STORED AS PARQUET PARTITIONED BY (tenant)");
    let decoded = round_trip(&session, create_plan(&session, &sql).await?)?;
    assert!(displayable(decoded.as_ref()).indent(false).to_string().contains("SkewWriteExec"));
    collect_with_schema(decoded, session.task_ctx()).await?;
    let written = session.read_parquet(format!("{path}/"), Default::default()).await?;
    assert_eq!(written.count().await?, 2000);
    Ok(())
}

async fn collect_partition(
    session: &SessionContext,
    plan: &Plan,
    partition: usize,
) -> Result<Vec<RecordBatch>> {
    run_with_timeout(plan.execute(partition, session.task_ctx())?.try_collect()).await
}

async fn partitions_on_separate_copies_return_each_row_once() -> Result<()> {
    let session =
        create_session(&["skew.mode = 'force'", "datafusion.execution.batch_size = 50"]).await?;
    for sql in QUERIES {
        let (original, expected) = run_query(&session, sql).await?;
        assert_eq!(original.output_partitioning().partition_count(), 4);
        let mut actual = vec![RecordBatch::new_empty(original.schema())];
        for partition in 0..4 {
            let copy = round_trip(&session, create_plan(&session, sql).await?)?;
            actual.extend(collect_partition(&session, &copy, partition).await?);
            assert!(list_strategies(&copy).iter().any(|(_, strategy)| strategy != "stock"));
        }
        assert_eq!(find_difference(&expected, &actual)?, None, "{sql}");
    }
    Ok(())
}

async fn retrying_one_partition_is_an_error() -> Result<()> {
    let session = create_session(&["datafusion.execution.batch_size = 50"]).await?;
    let plan = create_plan(&session, JOIN).await?;
    let streams: Vec<_> =
        (0..4).map(|index| plan.execute(index, session.task_ctx())).try_collect()?;
    futures::stream::select_all(streams).try_collect::<Vec<_>>().await?;
    let error = collect_partition(&session, &plan, 1).await.unwrap_err().to_string();
    assert!(error.contains("SkewJoinExec was executed again without its partition 0"), "{error}");
    Ok(())
}
