//! Sessions for tests.

use std::path::Path;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::util::pretty::pretty_format_batches;
use datafusion::common::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_skew::SessionStateBuilderExt;
use datafusion_skew_slt_runner::{
    Observations, PlanInspector, collect_with_schema, find_difference,
};
use datafusion_skew_sql_tests::register_tables;

/// Returns a builder with 4 target partitions and without the extension.
pub(crate) fn create_builder() -> SessionStateBuilder {
    let config = SessionConfig::new().with_target_partitions(4).with_information_schema(true);
    SessionStateBuilder::new().with_config(config).with_default_features()
}

/// Creates a session with the extension and the tables in `data/`, and runs `SET` for each of
/// `settings`.
pub(crate) async fn create_session(settings: &[&str]) -> Result<SessionContext> {
    create_session_from(create_builder().with_skew(), settings).await
}

/// Like [`create_session`], but from `builder`, which need not have the extension.
pub(crate) async fn create_session_from(
    builder: SessionStateBuilder,
    settings: &[&str],
) -> Result<SessionContext> {
    let session = SessionContext::new_with_state(builder.build());
    register_tables(&session, &Path::new(env!("CARGO_MANIFEST_DIR")).join("../data")).await?;
    for setting in settings {
        session.sql(&format!("SET {setting}")).await?;
    }
    Ok(session)
}

pub(crate) async fn create_plan(
    session: &SessionContext,
    sql: &str,
) -> Result<Arc<dyn ExecutionPlan>> {
    session.sql(sql).await?.create_physical_plan().await
}

/// Runs `sql`, and returns the executed plan and its batches.
pub(crate) async fn run_query(
    session: &SessionContext,
    sql: &str,
) -> Result<(Arc<dyn ExecutionPlan>, Vec<RecordBatch>)> {
    let plan = create_plan(session, sql).await?;
    let rows = collect_with_schema(Arc::clone(&plan), session.task_ctx()).await?;
    Ok((plan, rows))
}

/// Runs `sql`, and formats its rows as a text table.
pub(crate) async fn format_query_result(session: &SessionContext, sql: &str) -> Result<String> {
    Ok(pretty_format_batches(&run_query(session, sql).await?.1)?.to_string())
}

/// Asserts that `sql` returns stock's rows and violates no plan property, and returns the
/// inspector's observations.
pub(crate) async fn assert_same_as_stock(
    session: &SessionContext,
    sql: &str,
) -> Result<Observations> {
    let (mut stock, inspector) = (session.state(), PlanInspector::default());
    stock.config_mut().options_mut().set("skew.mode", "off")?;
    let skew = SessionStateBuilder::from(session.state())
        .with_physical_optimizer_rule(Arc::new(inspector.clone()));
    let expected = run_query(&SessionContext::new_with_state(stock), sql).await?.1;
    let actual = run_query(&SessionContext::new_with_state(skew.build()), sql).await?.1;
    assert_eq!(find_difference(&expected, &actual)?, None, "{sql}");
    let observed = inspector.take_observations();
    assert_eq!(observed.violations, [""; 0], "{sql}");
    Ok(observed)
}
