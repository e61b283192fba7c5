//! Running one statement.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use cpu_time::ProcessTime;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::{EmptyRecordBatchStream, ExecutionPlan, execute_stream};
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::Statement;
use datafusion_skew::WriteTracker;
use datafusion_skew::report::{Report, Status};
use futures::TryStreamExt;
use indicatif::{HumanCount, ProgressBar};
use tokio::time::timeout;

use crate::failure::ExitReason;
use crate::report_outputs::MetricsFile;
use crate::{interrupt, progress};

/// A statement that has been planned and started.
pub(crate) struct Query {
    plan: Arc<dyn ExecutionPlan>,
    rows: SendableRecordBatchStream,
    start_times: (Instant, ProcessTime),
    /// How `rows` has ended, if it has.
    final_status: Option<Status>,
    last_progress_time: Instant,
    spinner: ProgressBar,
    write_tracker: Arc<WriteTracker>,
    /// Updated with the progress line, and when the query ends.
    pub(crate) metrics: Option<MetricsFile>,
}

/// A statement that has run.
pub(crate) struct Finished {
    pub(crate) plan: Arc<dyn ExecutionPlan>,
    pub(crate) time: Duration,
    pub(crate) report: Report,
}

impl Query {
    /// Plans `statement` and starts it, unless `validate_plan` fails for its logical plan.
    pub(crate) async fn start(
        session: &SessionContext,
        statement: Statement,
        validate_plan: fn(&LogicalPlan) -> Result<()>,
    ) -> Result<Self> {
        interrupt::install_handlers();
        let start_times = (Instant::now(), ProcessTime::try_now()?);
        let (plan, context) = interrupt::run_until_signal(async {
            let logical_plan = session.state().statement_to_plan(statement).await?;
            validate_plan(&logical_plan)?;
            // `CREATE TABLE AS` runs its whole query in this call.
            let frame = session.execute_logical_plan(logical_plan).await?;
            Ok((frame.create_physical_plan().await?, frame.task_ctx()))
        })
        .await?;
        let write_tracker = Arc::new(WriteTracker::default());
        let config = context.session_config().clone().with_extension(Arc::clone(&write_tracker));
        let context = Arc::new(context.with_session_config(config));
        Ok(Self {
            rows: execute_stream(Arc::clone(&plan), context)?,
            plan,
            start_times,
            final_status: None,
            last_progress_time: Instant::now(),
            spinner: progress::create_spinner(),
            write_tracker,
            metrics: None,
        })
    }

    /// The result's columns. A statement such as `SET` has none.
    pub(crate) fn schema(&self) -> SchemaRef {
        self.plan.schema()
    }

    /// Returns the next batch, and shows progress while it waits. Before it returns an error, it
    /// stops the query and waits until a write has removed its files.
    pub(crate) async fn next(&mut self) -> Result<Option<RecordBatch>> {
        let result = self.wait_for_batch().await;
        if result.is_err() {
            self.rows = Box::pin(EmptyRecordBatchStream::new(self.schema()));
            self.write_tracker.wait_for_cleanup().await;
        }
        result
    }

    async fn wait_for_batch(&mut self) -> Result<Option<RecordBatch>> {
        loop {
            // A write that has started to publish runs to its end, and reports its own result.
            if interrupt::is_signalled() && self.write_tracker.try_cancel() {
                return Err(ExitReason::Interrupted.into());
            }
            if self.last_progress_time.elapsed() >= progress::TICK_INTERVAL {
                self.show_progress()?;
            }
            if let Ok(result) = timeout(interrupt::POLL_INTERVAL, self.rows.try_next()).await {
                self.final_status = match result {
                    Ok(Some(_)) => None,
                    Ok(None) => Some(Status::Succeeded),
                    Err(_) => Some(Status::Failed),
                };
                return Ok(result?);
            }
        }
    }

    fn show_progress(&mut self) -> Result<()> {
        if !self.spinner.is_hidden() {
            let report = datafusion_skew::report(&self.plan);
            let row_count = HumanCount(report.total(|task| task.input_metrics.records_read));
            let is_measured = !report.stages.is_empty();
            self.spinner.set_message(if is_measured {
                format!("{row_count} rows read")
            } else {
                "running".into()
            });
        }
        self.last_progress_time = Instant::now();
        self.metrics.iter().try_for_each(MetricsFile::update)
    }

    /// Runs `print` with the progress line hidden.
    pub(crate) fn suspend_progress<T>(&self, print: impl FnOnce() -> T) -> T {
        if self.spinner.message().is_empty() { print() } else { self.spinner.suspend(print) }
    }

    /// Ends the query, whether or not all its rows were read.
    pub(crate) fn finish(self) -> Result<Finished> {
        drop(self.rows);
        self.metrics.iter().try_for_each(MetricsFile::update)?;
        let mut report = datafusion_skew::report(&self.plan)
            .with_process_cpu_time(self.start_times.1.try_elapsed()?);
        // A plan that is not measured, as in mode `off`, does not know that it has ended.
        if report.status == Status::Running {
            report.status = self.final_status.unwrap_or(Status::Cancelled);
        }
        Ok(Finished { plan: self.plan, time: self.start_times.0.elapsed(), report })
    }

    pub(crate) async fn collect(mut self) -> Result<(Vec<RecordBatch>, Finished)> {
        let mut batches = vec![RecordBatch::new_empty(self.schema())];
        while let Some(batch) = self.next().await? {
            batches.push(batch);
        }
        Ok((batches, self.finish()?))
    }
}
