//! Running one file of DataFusion's suite.

use std::fs;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::common::config::Dialect;
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_skew::{Mode, SessionStateBuilderExt, SkewConfig};
use datafusion_skew_slt_runner::{Observations, PlanInspector, format_rows};
use datafusion_spark::SessionStateBuilderSpark;
use futures::FutureExt;
use itertools::Itertools;
use sqllogictest::{Condition, DefaultColumnType, QueryExpect, Record, SortMode, StatementExpect};

/// The partition count that the suite assumes.
const TARGET_PARTITIONS: usize = 4;

/// A statement or query of a file.
pub(super) struct TestStep {
    /// The step's position, as `FILE:LINE`.
    pub(super) location: String,
    pub(super) sql: String,
    pub(super) expectation: Expectation,
}

/// The kind of result that a step's record expects.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Expectation {
    Error,
    Success,
    /// The number of rows that a statement has changed.
    Count,
    Rows,
    RowsInAnyOrder,
}

/// The result of running a step, and the inspector's observations of its plan.
pub(super) struct Outcome {
    pub(super) result: Result<QueryResult, Failure>,
    pub(super) observed: Observations,
}

/// How a step failed.
#[derive(Debug, PartialEq)]
pub(super) enum Failure {
    /// Holds the message of the root cause.
    Error(String),
    Panic,
}

/// The columns and formatted rows of a step. Both are empty unless it expects rows or a count.
#[derive(Debug, Default, PartialEq)]
pub(super) struct QueryResult {
    pub(super) columns: Vec<(String, DataType)>,
    pub(super) rows: Vec<Vec<String>>,
}

/// Reads the steps of `file` that apply to DataFusion. Locations are relative to `source`.
pub(super) fn read_steps(file: &Path, source: &Path) -> Vec<TestStep> {
    let records = sqllogictest::parse_file::<DefaultColumnType>(file).unwrap();
    let applies = |condition: &Condition| match condition {
        Condition::OnlyIf { label } => label == "DataFusion",
        Condition::SkipIf { label } => label != "DataFusion",
    };
    let step = |record| {
        let (loc, conditions, sql, expectation) = match record {
            Record::Statement { loc, conditions, sql, expected, .. } => match expected {
                StatementExpect::Error(_) => (loc, conditions, sql, Expectation::Error),
                StatementExpect::Count(_) => (loc, conditions, sql, Expectation::Count),
                StatementExpect::Ok => (loc, conditions, sql, Expectation::Success),
            },
            Record::Query { loc, conditions, sql, expected, .. } => match expected {
                QueryExpect::Error(_) => (loc, conditions, sql, Expectation::Error),
                QueryExpect::Results { sort_mode: None | Some(SortMode::NoSort), .. } => {
                    (loc, conditions, sql, Expectation::Rows)
                }
                QueryExpect::Results { .. } => (loc, conditions, sql, Expectation::RowsInAnyOrder),
            },
            _ => return None,
        };
        let name = Path::new(loc.file()).strip_prefix(source).unwrap();
        let location = format!("{}:{}", name.display(), loc.line());
        conditions.iter().all(applies).then_some(TestStep { location, sql, expectation })
    };
    let records_before_halt =
        records.into_iter().take_while(|record| !matches!(record, Record::Halt { .. }));
    records_before_halt.filter_map(step).collect()
}

/// Runs the `steps` of the file `name` in a new session. In `off`, it has no extension at all.
pub(super) async fn run_steps(name: &Path, steps: &[TestStep], mode: Mode) -> Vec<Outcome> {
    let scratch = Path::new("test_files/scratch").join(name.file_stem().unwrap());
    if scratch.exists() {
        fs::remove_dir_all(&scratch).unwrap();
    }
    fs::create_dir_all(scratch).unwrap();

    let inspector = PlanInspector::default();
    let (session, mut outcomes) = (create_session(name, mode, &inspector), Vec::new());
    for step in steps {
        let result = match AssertUnwindSafe(run_step(&session, step)).catch_unwind().await {
            Ok(result) => result.map_err(|error| Failure::Error(format_stable_message(&error))),
            Err(_) => Err(Failure::Panic),
        };
        outcomes.push(Outcome { result, observed: inspector.take_observations() });
    }
    outcomes
}

/// Returns the root cause of `error`, without any suffix that differs between two equal failures:
/// a suggestion in hash order, a dump of the plan, or the ids of memory consumers.
fn format_stable_message(error: &datafusion::common::DataFusionError) -> String {
    let message = error.find_root().strip_backtrace();
    let markers = ["\nDid you mean", ", operator: ", " with top memory consumers"];
    let end = markers.iter().filter_map(|marker| message.find(marker)).min();
    message[..end.unwrap_or(message.len())].into()
}

fn create_session(name: &Path, mode: Mode, inspector: &PlanInspector) -> SessionContext {
    let mut config = SessionConfig::new().with_target_partitions(TARGET_PARTITIONS);
    let mut builder = SessionStateBuilder::new().with_default_features();
    if name.starts_with("spark") {
        config.options_mut().sql_parser.dialect = Dialect::Spark;
        builder = builder.with_spark_features();
    }
    builder = if mode == Mode::Off {
        builder.with_config(config)
    } else {
        let mut skew = SkewConfig::default();
        skew.mode = mode;
        builder.with_config(config.with_option_extension(skew)).with_skew()
    };
    builder.with_physical_optimizer_rule(Arc::new(inspector.clone())).build().into()
}

async fn run_step(session: &SessionContext, step: &TestStep) -> Result<QueryResult> {
    let frame = session.sql(&step.sql).await?;
    let fields = frame.schema().fields().iter();
    let columns = fields.map(|field| (field.name().clone(), field.data_type().clone())).collect();
    let batches = frame.collect().await?;
    if matches!(step.expectation, Expectation::Error | Expectation::Success) {
        return Ok(QueryResult::default());
    }
    let mut rows: Vec<_> = batches.iter().map(format_rows).flatten_ok().try_collect()?;
    if step.expectation == Expectation::RowsInAnyOrder {
        rows.sort();
    }
    Ok(QueryResult { columns, rows })
}
