//! Tracks one execution of a plan, from the start of its first stream to the end of its last.

use std::sync::{Arc, OnceLock};

use datafusion::common::tree_node::TreeNode;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use datafusion_skew_report::{Report, Status};
use parking_lot::Mutex;

use super::QueryHistory;
#[cfg(feature = "prometheus")]
use super::collector::SkewCollector;
use crate::SkewConfig;
use crate::physical_plan::{MetricsRole, PartitionCloser, QueryObserver, SkewMetricsExec};

/// Tracks the latest execution of a plan. The plan's root [`SkewMetricsExec`] owns it.
#[derive(Debug)]
pub(crate) struct QueryTracker {
    config: Arc<SkewConfig>,
    latest_execution: Mutex<Option<Arc<QueryExecution>>>,
}

/// One execution of a plan.
#[derive(Debug)]
pub(crate) struct QueryExecution {
    plan: Arc<dyn ExecutionPlan>,
    config: Arc<SkewConfig>,
    /// The session's `target_partitions`.
    target_partitions: usize,
    progress: Mutex<QueryProgress>,
    /// Set when the query ends. It is shared with the history, which outlives the plan.
    pub(crate) final_report: Arc<OnceLock<Arc<Report>>>,
    #[cfg(feature = "prometheus")]
    collector: Option<Arc<SkewCollector>>,
}

/// Which of a query's output partitions have started, and how many are still open.
#[derive(Debug)]
struct QueryProgress {
    started_partitions: Vec<bool>,
    open_partition_count: usize,
    status: Status,
}

/// Keeps one output partition of a query open. Dropping it without [`Self::close`] marks the query
/// as cancelled.
struct PartitionGuard {
    query: Arc<QueryExecution>,
    final_status: Status,
}

impl QueryTracker {
    pub(crate) fn new(config: Arc<SkewConfig>) -> Self {
        Self { config, latest_execution: Mutex::default() }
    }
}

impl QueryObserver for QueryTracker {
    /// Marks `partition` as started. If it has been started before, a new execution begins.
    fn open_partition(
        &self,
        plan: &Arc<dyn ExecutionPlan>,
        partition: usize,
        context: &TaskContext,
    ) -> PartitionCloser {
        let mut latest = self.latest_execution.lock();
        latest.take_if(|query| {
            query.progress.lock().started_partitions.get(partition) == Some(&true)
        });
        let query =
            latest.get_or_insert_with(|| QueryExecution::start(plan, &self.config, context));
        let progress = &mut *query.progress.lock();
        progress
            .started_partitions
            .get_mut(partition)
            .into_iter()
            .for_each(|started| *started = true);
        progress.open_partition_count += 1;
        let guard = PartitionGuard { query: Arc::clone(query), final_status: Status::Cancelled };
        Box::new(move |status| guard.close(status))
    }

    /// Builds the report of the latest execution, or of the unstarted `plan` if there is none.
    fn build_report(&self, plan: &Arc<dyn ExecutionPlan>) -> Report {
        match self.latest_execution.lock().clone() {
            Some(query) => query.build_report(),
            None => crate::report::builder::build_report(plan, &self.config, 1, Status::Running),
        }
    }
}

impl QueryExecution {
    /// Begins an execution, and registers it with the session's history and collector.
    fn start(
        plan: &Arc<dyn ExecutionPlan>,
        config: &Arc<SkewConfig>,
        context: &TaskContext,
    ) -> Arc<Self> {
        let started = vec![false; plan.output_partitioning().partition_count()];
        let reads_history = |node: &Arc<dyn ExecutionPlan>| {
            Ok(SkewMetricsExec::has_role(node, |role| matches!(role, MetricsRole::HistoryScan)))
        };
        // Statements such as `SET` have no columns.
        let is_recorded =
            !plan.schema().fields().is_empty() && !plan.exists(reads_history).unwrap_or(true);
        let session = is_recorded.then(|| context.session_config());
        let query = Arc::new(Self {
            plan: Arc::clone(plan),
            config: Arc::clone(config),
            target_partitions: context.session_config().target_partitions(),
            progress: Mutex::new(QueryProgress {
                started_partitions: started,
                open_partition_count: 0,
                status: Status::Running,
            }),
            final_report: Arc::default(),
            #[cfg(feature = "prometheus")]
            collector: session.and_then(|session| session.get_extension()),
        });
        if let Some(history) = session.and_then(|session| session.get_extension::<QueryHistory>()) {
            history.add_query(context.session_id(), &query, config.history as usize);
        }
        #[cfg(feature = "prometheus")]
        query.collector.iter().for_each(|collector| collector.record_query_start(&query));
        query
    }

    /// Builds a report of the query's current state.
    pub(crate) fn build_report(&self) -> Report {
        match self.final_report.get().filter(|report| report.status == Status::Succeeded) {
            Some(report) => Report::clone(report),
            None => {
                let status = self.progress.lock().status;
                crate::report::builder::build_report(
                    &self.plan,
                    &self.config,
                    self.target_partitions,
                    status,
                )
            }
        }
    }

    /// Stores the final report and passes it to the collector. Later calls do nothing.
    fn finalize_report(&self) {
        self.final_report.get_or_init(|| {
            let report = self.build_report();
            #[cfg(feature = "prometheus")]
            self.collector.iter().for_each(|collector| collector.record_query_end(self, &report));
            Arc::new(report)
        });
    }
}

/// A plan may be dropped with some partitions never started.
impl Drop for QueryExecution {
    fn drop(&mut self) {
        let status = &mut self.progress.get_mut().status;
        if *status == Status::Running {
            *status = Status::Cancelled;
        }
        self.finalize_report();
    }
}

impl PartitionGuard {
    /// Closes the partition with `status`.
    fn close(mut self, status: Status) {
        self.final_status = status;
    }
}

impl Drop for PartitionGuard {
    fn drop(&mut self) {
        let status = if std::thread::panicking() { Status::Failed } else { self.final_status };
        let mut progress = self.query.progress.lock();
        progress.open_partition_count -= 1;
        let is_last =
            progress.open_partition_count == 0 && !progress.started_partitions.contains(&false);
        if status == Status::Failed
            || (progress.status == Status::Running && (status == Status::Cancelled || is_last))
        {
            progress.status = status;
        }
        if progress.open_partition_count == 0 && progress.status != Status::Running {
            drop(progress);
            self.query.finalize_report();
        }
    }
}
