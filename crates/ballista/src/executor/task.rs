//! Runs one task, and reports its metrics to the scheduler.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use ballista_core::serde::protobuf::{
    RuntimeFilterPayload, ShuffleWritePartition, TaskColumnStats,
};
use ballista_executor::execution_engine::QueryStageExecutor;
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};
use datafusion_skew::SkewConfig;
use datafusion_skew::distributed::collect_task_report;
use datafusion_skew_report::{InputMetrics, Metrics, ShuffleReadMetrics, ShuffleWriteMetrics};
use itertools::Itertools;

use super::is_shuffle_reader;
use crate::Plan;
use crate::task_report::TaskReport;

/// A Ballista task with a rewritten plan, which attaches a [`TaskReport`] to its result.
#[derive(Debug)]
pub(super) struct InstrumentedTask {
    /// Ballista's own task, which runs `rewritten_plan`.
    inner: Arc<dyn QueryStageExecutor>,
    /// The plan as the scheduler sent it.
    original_plan: Plan,
    rewritten_plan: Plan,
    config: SkewConfig,
    core_count: usize,
    created_at: Instant,
}

/// Returns all nodes of `plan` in pre-order.
fn collect_nodes(plan: &Plan) -> Vec<&Plan> {
    [plan].into_iter().chain(plan.children().into_iter().flat_map(collect_nodes)).collect()
}

impl InstrumentedTask {
    pub(super) fn new(
        inner: Arc<dyn QueryStageExecutor>,
        original_plan: Plan,
        rewritten_plan: Plan,
        config: SkewConfig,
        core_count: usize,
    ) -> Self {
        Self {
            inner,
            original_plan,
            rewritten_plan,
            config,
            core_count,
            created_at: Instant::now(),
        }
    }

    /// Combines the metrics of the rewritten plan with those of the shuffle writer and readers.
    fn build_task_report(&self) -> Option<TaskReport> {
        let (report, samples) =
            collect_task_report(self.rewritten_plan.children()[0], &self.config);
        let writer_metrics = self.inner.collect_plan_metrics().into_iter().next()?;
        let get_writer_metric =
            |name| writer_metrics.sum_by_name(name).map_or(0, |sum| sum.as_usize() as u64);
        // The writer runs outside the plan's polls, and its own metrics miss some of the work after
        // the last row.
        let plan_time = Duration::from_millis(report.duration() + 1);
        let finish_nanos = self.created_at.elapsed().saturating_sub(plan_time).as_nanos() as u64;
        let write_time = get_writer_metric("repart_time")
            + get_writer_metric("spill_time")
            + get_writer_metric("write_time").max(finish_nanos);

        let mut read = ShuffleReadMetrics {
            fetch_wait_time: report.total(|task| task.shuffle_read_metrics.fetch_wait_time),
            ..ShuffleReadMetrics::default()
        };
        for reader in
            collect_nodes(&self.original_plan).into_iter().filter(|node| is_shuffle_reader(node))
        {
            let size = StatisticsContext::new().compute(&**reader, &StatisticsArgs::new()).ok()?;
            read.read_records += size.num_rows.get_value().map_or(0, |&rows| rows as u64);
            read.read_bytes += size.total_byte_size.get_value().map_or(0, |&bytes| bytes as u64);
        }
        let peaks = report.stages.iter().map(|stage| stage.total(|t| t.peak_execution_memory));
        let spilled_bytes = get_writer_metric("spill_bytes");
        let metrics = Metrics {
            executor_run_time: report.total(|task| task.executor_run_time) + write_time / 1_000_000,
            executor_cpu_time: report.critical_path.total_cpu_time + write_time,
            peak_execution_memory: peaks.max().unwrap_or(0),
            memory_bytes_spilled: report.total(|task| task.memory_bytes_spilled) + spilled_bytes,
            disk_bytes_spilled: report.total(|task| task.disk_bytes_spilled) + spilled_bytes,
            input_metrics: InputMetrics {
                bytes_read: report.total(|task| task.input_metrics.bytes_read),
                records_read: report.total(|task| task.input_metrics.records_read),
                wait_time: report.total(|task| task.input_metrics.wait_time),
            },
            shuffle_read_metrics: read,
            shuffle_write_metrics: ShuffleWriteMetrics { write_time, ..Default::default() },
            ..Metrics::default()
        };
        let name = report.stages.last()?.name.clone();
        let operators = report.stages.into_iter().flat_map(|stage| stage.operators);
        let operators =
            operators.unique_by(|operator| (operator.name.clone(), operator.key_profile));
        Some(TaskReport {
            name,
            plan: report.plan,
            metrics,
            operators: operators.collect(),
            samples,
        })
    }
}

#[async_trait]
impl QueryStageExecutor for InstrumentedTask {
    async fn execute_query_stage(
        &self,
        task_id: usize,
        context: Arc<TaskContext>,
    ) -> Result<Vec<ShuffleWritePartition>> {
        // The operators partition their work for all of this executor's cores, so that idle cores
        // can share a long task.
        let context = TaskContext::new(
            context.task_id(),
            context.session_id(),
            context.session_config().clone().with_target_partitions(self.core_count),
            context.scalar_functions().clone(),
            context.higher_order_functions().clone(),
            context.aggregate_functions().clone(),
            context.window_functions().clone(),
            context.runtime_env(),
        );
        self.inner.execute_query_stage(task_id, Arc::new(context)).await
    }

    /// Returns metrics in the order of the original plan, because the scheduler matches them to its
    /// nodes by index. A node that was replaced gets an empty set.
    fn collect_plan_metrics(&self) -> Vec<MetricsSet> {
        let list_node_names = |plan| {
            collect_nodes(plan)
                .into_iter()
                .filter(|node| node.metrics().is_some())
                .map(|node| node.name())
        };
        let mut executed = list_node_names(&self.rewritten_plan)
            .zip(self.inner.collect_plan_metrics())
            .collect_vec();
        let take_metrics = |name| {
            let position = executed.iter().position(|(executed_name, _)| *executed_name == name);
            position.map(|index| executed.remove(index).1).unwrap_or_default()
        };
        list_node_names(&self.original_plan).map(take_metrics).collect()
    }

    fn collect_runtime_filter_reports(&self) -> Vec<RuntimeFilterPayload> {
        self.inner.collect_runtime_filter_reports()
    }

    fn collect_column_stats(&self) -> Vec<TaskColumnStats> {
        let mut columns = self.inner.collect_column_stats();
        columns.extend(self.build_task_report().and_then(|report| report.to_column_stats()));
        columns
    }
}

impl fmt::Display for InstrumentedTask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.inner, f)
    }
}
