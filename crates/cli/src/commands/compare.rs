//! `dfskew compare`.

use anyhow::{Result, bail, ensure};
use datafusion::arrow::array::RecordBatch;
use datafusion::datasource::{MemTable, source_as_provider};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::displayable;
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::Statement;
use datafusion_skew::{Mode, SkewConfig};
use datafusion_skew_slt_runner::find_difference;

use crate::output::print_to_stdout;
use crate::query::{Finished, Query};
use crate::report_outputs::{MetricsFile, ReportOutputs};
use crate::script::{self, SqlSource};
use crate::session::Options;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    source: SqlSource,

    #[command(flatten)]
    options: Options,

    #[command(flatten)]
    outputs: ReportOutputs,
}

/// The results of one statement on stock DataFusion and with the extension.
pub(crate) struct Comparison {
    pub(crate) stock: Finished,
    pub(crate) skew_aware: Finished,
    row_count: usize,
    /// How the rows differ, or `None` if they are equal.
    difference: Option<String>,
}

pub(crate) async fn execute(Arguments { source, options, mut outputs }: Arguments) -> Result<()> {
    let (stock, skew_aware) =
        (options.create_session(Some(Mode::Off)).await?, options.create_session(None).await?);
    let metrics = outputs.open(&skew_aware)?;
    for statement in script::parse_statements(&source.read_sql()?, &stock)? {
        // The script may have set the mode, which must affect only the skew-aware session.
        stock.state_ref().write().config_mut().options_mut().set("skew.mode", "off")?;
        let mode = SkewConfig::of(skew_aware.copied_config().options()).mode;
        let comparison = Comparison::run(&stock, &skew_aware, statement).await?;
        if comparison.stock.plan.schema().fields().is_empty() {
            continue;
        }
        for (mode, result) in [(Mode::Off, &comparison.stock), (mode, &comparison.skew_aware)] {
            let plan = match options.redact_keys {
                true => result.report.plan.clone(),
                false => displayable(result.plan.as_ref()).indent(false).to_string(),
            };
            print_to_stdout(format!("plan in {mode}:\n{plan}\n"))?;
        }
        metrics.iter().try_for_each(MetricsFile::update)?;
        outputs.save_report(&comparison.skew_aware.report)?;
        print_to_stdout(format!("{}\n", comparison.format_summary(mode)?))?;
        outputs.print_findings(&comparison.skew_aware.report)?;
    }
    outputs.finish()
}

impl Comparison {
    /// Runs `statement` in both sessions. The skew-aware one runs first, so that a cold cache
    /// counts against the extension.
    pub(crate) async fn run(
        stock: &SessionContext,
        skew_aware: &SessionContext,
        statement: Statement,
    ) -> Result<Self> {
        let (actual, skew_aware) =
            Query::start(skew_aware, statement.clone(), check_repeatable).await?.collect().await?;
        let (expected, stock) =
            Query::start(stock, statement, check_repeatable).await?.collect().await?;
        let row_count = expected.iter().map(RecordBatch::num_rows).sum();
        Ok(Self { stock, skew_aware, row_count, difference: find_difference(&expected, &actual)? })
    }

    /// Formats the row count and both run times. Fails if the rows differ.
    pub(crate) fn format_summary(&self, mode: Mode) -> Result<String> {
        if let Some(difference) = &self.difference {
            bail!(
                "the rows differ: {mode} returned {difference}. A LIMIT or a window over tied rows can differ between any two runs"
            );
        }
        let (stock_seconds, skew_aware_seconds) =
            (self.stock.time.as_secs_f64(), self.skew_aware.time.as_secs_f64());
        Ok(format!(
            "rows: equal ({})\ntime: {stock_seconds:.3} s stock (off), {skew_aware_seconds:.3} s skew-aware ({mode}), {:.2}x",
            self.row_count,
            stock_seconds / skew_aware_seconds
        ))
    }
}

/// Rejects a statement that `compare` cannot run twice: one that writes files, or an `EXPLAIN`.
fn check_repeatable(plan: &LogicalPlan) -> Result<()> {
    let writes_files = match plan {
        LogicalPlan::Copy(_) => true,
        LogicalPlan::Dml(dml) => !source_as_provider(&dml.target)?.is::<MemTable>(),
        LogicalPlan::Explain(_) | LogicalPlan::Analyze(_) => {
            bail!("compare prints the plans itself; leave out EXPLAIN")
        }
        _ => false,
    };
    ensure!(
        !writes_files,
        "compare runs each statement twice, so it does not run one that writes files"
    );
    Ok(())
}
