//! `dfskew run`.

use anyhow::Result;

use crate::Cluster;
use crate::output::{OutputFormat, ResultPrinter};
use crate::query::{Finished, Query};
use crate::report_outputs::ReportOutputs;
use crate::script::{self, SqlSource};
use crate::session::Options;

/// The arguments of `dfskew run`.
#[derive(Debug, clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: SqlSource,

    #[command(flatten)]
    options: Options,

    /// The output format of the rows.
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    format: OutputFormat,

    #[command(flatten)]
    outputs: ReportOutputs,
}

impl Arguments {
    /// Returns `--memory-limit` in bytes.
    pub fn memory_limit(&self) -> Option<usize> {
        self.options.memory_limit
    }
}

/// Runs the statements, on `cluster` or else in this process.
pub async fn execute(
    Arguments { source, options, format, mut outputs }: Arguments,
    cluster: Option<&dyn Cluster>,
) -> Result<()> {
    let session = options.create_session_on(cluster, None).await?;
    let metrics = outputs.open(&session)?;
    for statement in script::parse_statements(&source.read_sql()?, &session)? {
        let mut query = Query::start(&session, statement, |_| Ok(())).await?;
        query.metrics = metrics.clone();
        if query.schema().fields().is_empty() {
            query.collect().await?;
            continue;
        }
        let print_result = print_rows(&mut query, format).await;
        let Finished { plan, mut report, .. } = query.finish()?;
        let save_result = async {
            if let Some(cluster) = cluster
                && let Some(cluster_report) =
                    cluster.finish_query(&plan, options.redact_keys).await?
            {
                report = cluster_report;
                metrics.iter().try_for_each(|metrics| metrics.add_report(&report))?;
            }
            outputs.save_report(&report)
        };
        let save_result = save_result.await;
        print_result.and(save_result)?;
        outputs.print_findings(&report)?;
    }
    outputs.finish()
}

async fn print_rows(query: &mut Query, format: OutputFormat) -> Result<()> {
    let mut printer = ResultPrinter::new(format, query.schema());
    while let Some(batch) = query.next().await? {
        query.suspend_progress(|| printer.push(batch))?;
    }
    query.suspend_progress(|| printer.finish())
}
