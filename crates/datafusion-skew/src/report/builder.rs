//! Builds a [`Report`] from the metrics that a plan has recorded.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use datafusion::physical_plan::metrics::MetricValue;
use datafusion::physical_plan::{ExecutionPlan, displayable};
use datafusion_skew_core::estimate_makespan;
use datafusion_skew_report::{self as model, Report, Status};
use itertools::Itertools;

use crate::SkewConfig;
use crate::kernels::get_or_insert_index_by;
use crate::metrics::{DataFlow, KeySampler, StageMetrics, StageRecord, TaskRecord};
use crate::physical_plan::{MetricsRole, SkewMetricsExec, get_driver};

type Plan = Arc<dyn ExecutionPlan>;

/// Returns the report of a plan that is running, or has succeeded, failed or been cancelled. A plan
/// created in [`Mode::Off`](crate::Mode) is not measured: it has no stages, and its status stays
/// `Running`.
///
/// ```
/// # use datafusion::{execution::SessionStateBuilder, physical_plan::collect, prelude::*};
/// # use datafusion_skew::SessionStateBuilderExt;
/// # #[tokio::main]
/// # async fn main() -> datafusion::error::Result<()> {
/// # let state = SessionStateBuilder::new().with_default_features().with_skew().build();
/// # let context = SessionContext::new_with_state(state);
/// # let frame = context.read_empty()?;
/// let plan = frame.create_physical_plan().await?;
/// collect(plan.clone(), context.task_ctx()).await?;
/// let report = datafusion_skew::report(&plan);
/// assert!(!report.stages.is_empty());
/// # Ok(()) }
/// ```
pub fn report(plan: &Plan) -> Report {
    let nodes = std::iter::successors(Some(plan), |node| node.children().first().copied());
    let mut wrappers = nodes.flat_map(SkewMetricsExec::iter_wrappers);
    let query = wrappers.find_map(|wrapper| match wrapper.role() {
        MetricsRole::Query(observer) => Some(observer.build_report(wrapper.input())),
        _ => None,
    });
    query.unwrap_or_else(|| build_report(plan, &SkewConfig::default(), 1, Status::Running))
}

/// Builds and diagnoses the report of `plan`, whose session has `target_partitions`.
pub(crate) fn build_report(
    plan: &Plan,
    config: &SkewConfig,
    target_partitions: usize,
    status: Status,
) -> Report {
    build_report_with_samplers(plan, config, target_partitions, status).0
}

/// Like [`build_report`], and also returns the sampler behind each of the report's key profiles.
pub(crate) fn build_report_with_samplers(
    plan: &Plan,
    config: &SkewConfig,
    target_partitions: usize,
    status: Status,
) -> (Report, Vec<Arc<KeySampler>>) {
    let mut builder = ReportBuilder { reveal_keys: config.reveal_keys, ..ReportBuilder::default() };
    builder.visit_node(plan, None, 0);
    let ReportBuilder { stages, stage_order: order, plan_text: plan, .. } = builder;
    let tasks = stages.iter().flat_map(|(_, record)| &record.tasks);
    let start = tasks.filter_map(|task| Some(task.poll_span?.0)).min().unwrap_or_else(Instant::now);
    let since_epoch = (SystemTime::now() - start.elapsed()).duration_since(UNIX_EPOCH);

    let mut samplers = Vec::new();
    let stages = order
        .iter()
        .map(|&index| build_stage(&stages[index].0.name, &stages[index].1, start, &mut samplers));
    let stages = stages.collect_vec();
    let partitions =
        stages.iter().map(|stage| stage.tasks.len()).fold(target_partitions, usize::max);
    let policy = config.policy(partitions);
    let report = Report {
        status,
        partitions,
        start_time: since_epoch.unwrap_or_default().as_millis() as u64,
        keys: samplers
            .iter()
            .map(|sampler| sampler.build_profile(&policy, config.reveal_keys))
            .collect(),
        plan,
        stages,
        ..Report::default()
    };
    (report.diagnosed(&config.thresholds()), samplers)
}

/// Collects the stages and the plan text in one traversal of a plan.
#[derive(Default)]
struct ReportBuilder {
    reveal_keys: bool,
    /// Each stage, with a snapshot of its record.
    stages: Vec<(Arc<StageMetrics>, StageRecord)>,
    /// Indices into `stages`, in topological order: inputs first.
    stage_order: Vec<usize>,
    plan_text: String,
}

impl ReportBuilder {
    /// Visits the subtree of `node`, which runs in the stage at `stage_index`.
    fn visit_node(&mut self, node: &Plan, mut stage_index: Option<usize>, depth: usize) {
        let first_stage_index = self.stages.len();
        for wrapper in SkewMetricsExec::iter_wrappers(node) {
            match wrapper.role() {
                MetricsRole::Stage(stage, _) => stage_index = Some(self.add_stage(stage)),
                MetricsRole::Keys { reader_stage, .. } => {
                    let reader = reader_stage.get().map(Weak::as_ptr);
                    let mut stages = self.stages.iter().map(|(stage, _)| Arc::as_ptr(stage));
                    stage_index = stages.position(|stage| Some(stage) == reader).or(stage_index);
                }
                _ => {}
            }
        }
        let node = SkewMetricsExec::get_measured_node(node);
        self.plan_text += &format!("{}{}\n", "  ".repeat(depth), self.format_node(node));
        let driver = get_driver(node);
        if let Some(driver) = driver {
            let operator_stages = driver.metrics.stages.lock().clone();
            operator_stages.iter().for_each(|stage| _ = self.add_stage(stage));
        }
        let child_stage_index = self.stages.len();
        for child in node.children() {
            self.visit_node(child, stage_index, depth + 1);
        }
        self.stage_order.extend(first_stage_index..child_stage_index);
        if driver.is_none() && !node.children().is_empty() {
            self.add_stock_metrics(node, stage_index, child_stage_index);
        }
    }

    /// Adds a snapshot of `stage`, and returns its index.
    fn add_stage(&mut self, stage: &Arc<StageMetrics>) -> usize {
        self.stages.push((Arc::clone(stage), stage.record.lock().clone()));
        self.stages.len() - 1
    }

    /// Formats one line of the plan. Without `reveal_keys` it is only the node's name, because the
    /// details can contain user data: runtime filters, subquery results and file paths.
    fn format_node(&self, node: &Plan) -> String {
        match self.reveal_keys {
            true => displayable(node.as_ref()).one_line().to_string().trim().into(),
            false => node.name().into(),
        }
    }

    /// Adds a stock operator's own metrics to the tasks of the stage at `stage_index`. An
    /// exchange's repartition time goes to the stage that feeds it, at `child_stage_index`.
    fn add_stock_metrics(
        &mut self,
        node: &Plan,
        stage_index: Option<usize>,
        child_stage_index: usize,
    ) {
        for metric in node.metrics().unwrap_or_default().iter() {
            let is_shuffle_write = metric.value().name() == "repartition_time";
            let stage_index = if is_shuffle_write { Some(child_stage_index) } else { stage_index };
            let task = stage_index.zip(metric.partition()).and_then(|(stage_index, partition)| {
                self.stages.get_mut(stage_index)?.1.tasks.get_mut(partition)
            });
            match (task, metric.value()) {
                (Some(task), MetricValue::SpilledBytes(bytes)) => {
                    task.flow_sizes[DataFlow::MemorySpill as usize].byte_count +=
                        bytes.value() as u64;
                    task.flow_sizes[DataFlow::DiskSpill as usize].byte_count +=
                        bytes.value() as u64;
                }
                (Some(task), MetricValue::Time { time, .. }) if is_shuffle_write => {
                    task.flow_times[DataFlow::ShuffleWrite as usize] +=
                        Duration::from_nanos(time.value() as u64);
                }
                (Some(task), value)
                    if matches!(value.name(), "build_mem_used" | "peak_mem_used") =>
                {
                    task.peak_reserved_bytes += value.as_usize();
                }
                _ => {}
            }
        }
    }
}

/// Converts `record` to a report stage, and appends its key samplers to `samplers` unless they are
/// already there.
fn build_stage(
    name: &str,
    record: &StageRecord,
    query_start: Instant,
    samplers: &mut Vec<Arc<KeySampler>>,
) -> model::Stage {
    let mut operators = Vec::new();
    for decision_slot in &record.decision_slots {
        let Some(decision) = decision_slot.decision.lock().clone() else { continue };
        let profile_index = decision_slot
            .key_sampler
            .clone()
            .map(|keys| get_or_insert_index_by(samplers, keys, Arc::ptr_eq));
        operators.push(model::Operator::new(
            &decision_slot.operator_name,
            &decision,
            profile_index,
        ));
    }
    let tasks =
        record.tasks.iter().enumerate().map(|(i, t)| build_task(i, t, query_start)).collect();
    let slowest_task_nanos =
        estimate_makespan(&record.partition_cpu_nanos, &record.shared_time_slices);
    model::Stage::new(name.into(), operators, tasks, slowest_task_nanos)
}

/// Converts a task's record to Spark's task metrics.
fn build_task(index: usize, task: &TaskRecord, query_start: Instant) -> model::Task {
    let (first_poll, last_poll) = task.poll_span.unwrap_or((query_start, query_start));
    let [input, output, read, written] =
        [DataFlow::Input, DataFlow::Output, DataFlow::ShuffleRead, DataFlow::ShuffleWrite]
            .map(|flow| task.flow_sizes[flow as usize]);
    let get_time = |flow: DataFlow| task.flow_times[flow as usize];
    let metrics = model::Metrics {
        duration: (last_poll - first_poll).as_millis() as u64,
        executor_run_time: task.wall_time.as_millis() as u64,
        executor_cpu_time: task.cpu_nanos,
        peak_execution_memory: task.peak_reserved_bytes as u64,
        memory_bytes_spilled: task.flow_sizes[DataFlow::MemorySpill as usize].byte_count,
        disk_bytes_spilled: task.flow_sizes[DataFlow::DiskSpill as usize].byte_count,
        input_metrics: model::InputMetrics {
            bytes_read: input.byte_count,
            records_read: input.row_count,
            wait_time: get_time(DataFlow::Input).as_millis() as u64,
        },
        output_metrics: model::OutputMetrics {
            bytes_written: output.byte_count,
            records_written: output.row_count,
        },
        shuffle_read_metrics: model::ShuffleReadMetrics {
            read_bytes: read.byte_count,
            read_records: read.row_count,
            fetch_wait_time: get_time(DataFlow::ShuffleRead).as_millis() as u64,
        },
        shuffle_write_metrics: model::ShuffleWriteMetrics {
            write_bytes: written.byte_count,
            write_records: written.row_count,
            write_time: get_time(DataFlow::ShuffleWrite).as_nanos() as u64,
        },
    };
    model::Task {
        index,
        launch_offset: (first_poll - query_start).as_millis() as u64,
        attempts: None,
        metrics,
    }
}
