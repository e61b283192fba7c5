//! Runs `.slt` files, with assertions on the strategies that ran.
//!
//! In addition to SQL, a file may have the statements `ASSERT STRATEGY name` and
//! `ASSERT NO STRATEGY name`. They apply to the preceding statement, and always pass in the modes
//! `off` and `observe`.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::{DataFusionError, Result, exec_datafusion_err, exec_err};
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::SessionContext;
use datafusion_skew::{Mode, SkewConfig};
use itertools::{Itertools, iproduct};
use sqllogictest::{AsyncDB, DBOutput, DefaultColumnType, Runner};

use crate::script::Script;
use crate::{PlanInspector, REWRITES};

/// The names that `ASSERT STRATEGY` accepts, in addition to the [`REWRITES`].
const STRATEGIES: [&str; 7] =
    ["stock", "plain", "split_broadcast", "salted", "range_split", "split_write", "pre_aggregated"];

/// One session configuration in which an `.slt` file runs.
#[derive(Debug, Clone, Copy)]
pub struct Variant {
    /// The value of `skew.mode`. It is also a label for `onlyif` and `skipif`.
    pub mode: Mode,
    /// The session's target partitions.
    pub partition_count: usize,
    /// If set, overrides the session's batch size and adds the label `tiny`.
    pub tiny_batch_size: Option<usize>,
}

impl Variant {
    /// The modes in which every file runs.
    pub const MODES: [Mode; 3] = [Mode::Off, Mode::Auto, Mode::Force];
    /// The partition counts at which every file runs.
    pub const PARTITION_COUNTS: [usize; 4] = [1, 2, 7, 16];
    /// The default number of rows in a tiny batch.
    pub const TINY_BATCH_SIZE: usize = 13;

    /// Returns every combination of `modes` and `partition_counts`, each with the session's batch
    /// size and with `tiny_size`.
    pub fn create_matrix(
        modes: &[Mode],
        partition_counts: &[usize],
        tiny_size: usize,
    ) -> Vec<Self> {
        let combinations = iproduct!(modes, partition_counts, [None, Some(tiny_size)]);
        combinations
            .map(|(&mode, &partition_count, tiny_batch_size)| Self {
                mode,
                partition_count,
                tiny_batch_size,
            })
            .collect()
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} partitions", self.mode, self.partition_count)?;
        self.tiny_batch_size.map_or(Ok(()), |size| write!(f, ", batches of {size}"))
    }
}

/// Runs `file` with the settings of `variant`. `session` must be unused, with the extension
/// installed and the tables registered.
pub async fn run_file(file: &Path, session: &SessionContext, variant: Variant) -> Result<()> {
    let records = Script::read(file)?.records;
    let result = create_runner(session, variant).run_multi_async(records).await;
    result.map_err(|error| exec_datafusion_err!("{}", error.display(false)))
}

/// Overwrites the expected rows in `file` with those that stock DataFusion returns.
pub async fn complete_file(file: &Path, session: &SessionContext) -> Result<()> {
    use sqllogictest::{default_column_validator, default_normalizer, default_validator};

    let script = Script::read(file)?;
    if !script.has_sql() {
        return Ok(());
    }
    script.prepare_for_update()?;
    let mut runner = create_runner(
        session,
        Variant { mode: Mode::Off, partition_count: 1, tiny_batch_size: None },
    );
    let updated = runner.update_test_file(
        file,
        " ",
        default_validator,
        default_normalizer,
        default_column_validator,
    );
    updated.await.map_err(|error| exec_datafusion_err!("{error}"))
}

fn create_runner(
    session: &SessionContext,
    variant: Variant,
) -> Runner<SessionConnection, impl sqllogictest::MakeConnection<Conn = SessionConnection>> {
    let mut state = session.state();
    let options = state.config_mut().options_mut();
    options.execution.target_partitions = variant.partition_count;
    if let Some(skew) = options.extensions.get_mut::<SkewConfig>() {
        skew.mode = variant.mode;
    }
    if let Some(batch_size) = variant.tiny_batch_size {
        *state.config_mut() = state.config().clone().with_batch_size(batch_size);
    }
    let mut runner = Runner::new(move || {
        let inspector = PlanInspector::default();
        let state = SessionStateBuilder::from(state.clone())
            .with_physical_optimizer_rule(Arc::new(inspector.clone()));
        let session = SessionContext::new_with_state(state.build());
        std::future::ready(Ok(SessionConnection {
            session,
            inspector,
            mode: variant.mode,
            strategies: Vec::new(),
        }))
    });
    runner.add_label(&variant.mode.to_string());
    if variant.tiny_batch_size.is_some() {
        runner.add_label("tiny");
    }
    runner
}

/// Adapts a DataFusion session to `sqllogictest`'s database interface.
struct SessionConnection {
    session: SessionContext,
    inspector: PlanInspector,
    mode: Mode,
    /// The strategies and rewrites that the last statement ran.
    strategies: Vec<String>,
}

impl SessionConnection {
    /// Fails if `strategy` is unknown, or if whether the last statement ran it differs from
    /// `expected`.
    fn assert_strategy(
        &self,
        strategy: &str,
        expected: bool,
    ) -> Result<DBOutput<DefaultColumnType>> {
        let has_run = self.strategies.iter().any(|name| name == strategy);
        let known_names = [&STRATEGIES[..], &REWRITES].concat();
        if !known_names.contains(&strategy) {
            return exec_err!(
                "there is no strategy {strategy:?}; choose from {}",
                known_names.join(", ")
            );
        } else if has_run != expected && matches!(self.mode, Mode::Auto | Mode::Force) {
            return exec_err!("the strategies that ran are [{}]", self.strategies.join(", "));
        }
        Ok(DBOutput::StatementComplete(0))
    }
}

#[async_trait]
impl AsyncDB for SessionConnection {
    type Error = DataFusionError;
    type ColumnType = DefaultColumnType;

    async fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>> {
        match sql.trim_end_matches(';').to_lowercase().split_whitespace().collect_vec()[..] {
            ["assert", "strategy", strategy] => return self.assert_strategy(strategy, true),
            ["assert", "no", "strategy", strategy] => return self.assert_strategy(strategy, false),
            _ => {}
        }
        let result = async {
            let frame = self.session.sql(sql).await?;
            let types = frame
                .schema()
                .fields()
                .iter()
                .map(|field| to_column_type(field.data_type()))
                .collect_vec();
            frame.collect().await.map(|batches| (types, batches))
        };
        let (result, observations) = (result.await, self.inspector.take_observations());
        self.strategies = observations.strategies;
        let (types, batches) = result?;
        if let Some(violation) = observations.violations.first() {
            return exec_err!("the plan is invalid: {violation}");
        } else if types.is_empty() {
            return Ok(DBOutput::StatementComplete(0));
        }
        Ok(DBOutput::Rows {
            types,
            rows: batches.iter().map(format_rows).flatten_ok().try_collect()?,
        })
    }

    async fn shutdown(&mut self) {}

    fn engine_name(&self) -> &str {
        "DataFusion"
    }

    async fn sleep(duration: std::time::Duration) {
        tokio::time::sleep(duration).await;
    }
}

fn to_column_type(data_type: &DataType) -> DefaultColumnType {
    match data_type {
        integer if integer.is_integer() => DefaultColumnType::Integer,
        number if number.is_numeric() => DefaultColumnType::FloatingPoint,
        _ => DefaultColumnType::Text,
    }
}

/// Formats each row of `batch` as the cells of an `.slt` result.
pub fn format_rows(batch: &RecordBatch) -> Result<Vec<Vec<String>>> {
    let columns: Vec<_> = batch.columns().iter().map(format_column).try_collect()?;
    Ok((0..batch.num_rows())
        .map(|row| columns.iter().map(|cells| cells[row].clone()).collect())
        .collect())
}

/// Formats each value of `column`. A `Float64` is rounded to ten significant digits, so that the
/// text does not depend on summation order.
fn format_column(column: &ArrayRef) -> Result<Vec<String>> {
    let column = match column.data_type() {
        DataType::Float64 => {
            let round = |x: f64| format!("{x:.9e}").parse().unwrap_or(x);
            Arc::new(column.as_primitive::<Float64Type>().unary::<_, Float64Type>(round))
        }
        DataType::Dictionary(_, values) => cast(column, values)?,
        _ => Arc::clone(column),
    };
    let formatter = ArrayFormatter::try_new(&column, &FormatOptions::default().with_null("NULL"))?;
    let format_cell = |row| match formatter.value(row).try_to_string()? {
        text if text.is_empty() => Ok("(empty)".into()),
        text if column.data_type().is_floating() => {
            Ok(text.strip_suffix(".0").unwrap_or(&text).into())
        }
        text => Ok(text.replace('\n', "\\n").replace('\r', "\\r")),
    };
    (0..column.len()).map(format_cell).collect()
}
