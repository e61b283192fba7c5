//! Writes query reports to files, event logs, Prometheus metrics and standard error.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use datafusion::prelude::SessionContext;
use datafusion_skew::SkewCollector;
use datafusion_skew::report::Report;

use crate::failure::{ExitReason, print_to_stderr};

// The report flags, and the counts over all queries. Clap would use a doc comment as help text.
#[derive(Debug, clap::Args)]
pub(crate) struct ReportOutputs {
    /// Save the last query's report, even if the query fails. Repeat it for both formats.
    #[arg(long, value_name = "FILE.json|FILE.html", value_parser = parse_report_path)]
    report: Vec<PathBuf>,

    /// Write each query to DIR as a Spark event log.
    #[arg(long, value_name = "DIR")]
    event_log: Option<PathBuf>,

    /// Keep Prometheus metrics in FILE, up to date while a query runs.
    #[arg(long, value_name = "FILE", value_parser = parse_output_path)]
    metrics: Option<PathBuf>,

    /// Exit with 3 if any query has a finding.
    #[arg(long)]
    fail_on_skew: bool,

    #[arg(skip)]
    query_count: usize,

    #[arg(skip)]
    finding_count: usize,
}

fn has_extension(path: &Path, expected: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(expected))
}

fn parse_report_path(text: &str) -> Result<PathBuf> {
    let path = parse_output_path(text)?;
    ensure!(
        has_extension(&path, "json") || has_extension(&path, "html"),
        "a report's file name must end in .json or .html"
    );
    Ok(path)
}

/// Parses a path whose directory must exist. This is checked before the query runs, so that a long
/// run is not wasted.
fn parse_output_path(text: &str) -> Result<PathBuf> {
    ensure!(
        std::path::absolute(text)?.parent().is_some_and(Path::is_dir),
        "the parent directory of {text} does not exist"
    );
    Ok(text.into())
}

fn write_file(path: &Path, text: &str) -> Result<()> {
    std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}

impl ReportOutputs {
    /// Prepares the outputs for the queries of `session`, and returns the metrics file if
    /// `--metrics` is set.
    pub(crate) fn open(&self, session: &SessionContext) -> Result<Option<MetricsFile>> {
        if let Some(directory) = &self.event_log {
            std::fs::create_dir_all(directory)
                .with_context(|| format!("cannot create directory {}", directory.display()))?;
        }
        let Some(path) = self.metrics.clone() else { return Ok(None) };
        let collector = Arc::<SkewCollector>::default();
        session.state_ref().write().config_mut().set_extension(Arc::clone(&collector));
        Ok(Some(MetricsFile { path, collector }))
    }

    /// Writes `report` to the `--report` files, overwriting them, and to a new event log.
    pub(crate) fn save_report(&mut self, report: &Report) -> Result<()> {
        self.query_count += 1;
        self.finding_count += report.findings.len();
        for path in &self.report {
            let text =
                if has_extension(path, "html") { report.to_html() } else { report.to_json()? };
            write_file(path, &(text + "\n"))?;
        }
        if let Some(directory) = self.event_log.as_ref().filter(|_| !report.stages.is_empty()) {
            let app_id =
                format!("dfskew-{}-{}-{}", report.start_time, std::process::id(), self.query_count);
            write_file(&directory.join(&app_id), &report.to_event_log(&app_id, "dfskew"))?;
        }
        Ok(())
    }

    /// Prints the findings of a query that has succeeded, unless it has neither findings nor keys.
    /// Fails if `--fail-on-skew` is set and the query was not measured.
    pub(crate) fn print_findings(&self, report: &Report) -> Result<()> {
        if self.fail_on_skew && report.stages.is_empty() && report.plan.trim() != "ExplainExec" {
            bail!("--fail-on-skew needs a mode other than off");
        }
        if !report.findings.is_empty() || report.keys.iter().any(|keys| !keys.columns.is_empty()) {
            print_to_stderr(&report.verdict());
        }
        Ok(())
    }

    /// Fails with [`ExitReason::Skew`] if `--fail-on-skew` is set and any query had a finding.
    pub(crate) fn finish(self) -> Result<()> {
        if self.fail_on_skew && self.finding_count > 0 {
            Err(ExitReason::Skew.into())
        } else {
            Ok(())
        }
    }
}

/// A file for the textfile collector of Prometheus' node exporter.
#[derive(Debug, Clone)]
pub(crate) struct MetricsFile {
    path: PathBuf,
    collector: Arc<SkewCollector>,
}

impl MetricsFile {
    /// Adds the `report` of a query that ran on a cluster, and rewrites the file.
    pub(crate) fn add_report(&self, report: &Report) -> Result<()> {
        self.collector.add(report);
        self.update()
    }

    /// Replaces the file atomically, so that a scrape never reads a partial one.
    pub(crate) fn update(&self) -> Result<()> {
        let temporary_path = self.path.with_added_extension("tmp");
        write_file(&temporary_path, &self.collector.render())?;
        std::fs::rename(temporary_path, &self.path)
            .with_context(|| format!("cannot write {}", self.path.display()))
    }
}
