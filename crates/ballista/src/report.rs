//! Builds the report of a job from the reports of its tasks.

use ballista_core::JobId;
use ballista_core::error::Result;
use ballista_core::serde::protobuf::{job_status, task_status};
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::state::execution_stage::{ExecutionStage, TaskInfo};
use datafusion::physical_plan::ExecutionPlan;
use datafusion_skew::SkewConfig;
use datafusion_skew_core::{Policy, Strategy};
use datafusion_skew_report::{
    KeyProfile, KeyUse, Operator, OutputMetrics, Report, Stage, Status, Task, TaskSample,
};
use itertools::Itertools;

use crate::scheduler::StageState;
use crate::task_report::TaskReport;

/// Returns the report of a job that has ended, or `None` if the scheduler of `cluster` does not
/// have that job. In mode `off`, the report has no stages.
///
/// Only with `reveal_keys` does it include plan details and the key values that the executors have
/// sent.
pub async fn report(
    cluster: &BallistaCluster,
    job: &JobId,
    reveal_keys: bool,
) -> Result<Option<Report>> {
    let Some(graph) = cluster.job_state().get_execution_graph(job).await? else { return Ok(None) };
    let settings = graph.session_config();
    let config = SkewConfig::of(settings.options());
    let report = Report {
        status: match &graph.status().status {
            Some(job_status::Status::Successful(_)) => Status::Succeeded,
            Some(job_status::Status::Failed(job)) if job.error == "Cancelled" => Status::Cancelled,
            Some(job_status::Status::Failed(_)) => Status::Failed,
            _ => Status::Running,
        },
        start_time: graph.start_time(),
        partitions: settings.target_partitions(),
        ..Report::default()
    };
    let mut builder =
        JobReportBuilder { policy: config.policy(report.partitions), report, reveal_keys };
    // Ballista's adaptive planner does not link its stages, but it numbers them in order too.
    let last_stage_id = graph.stages().keys().max().filter(|_| graph.is_successful());
    for (id, stage) in graph.stages().iter().sorted_by_key(|(id, _)| **id) {
        builder.add_stage(stage, Some(id) == last_stage_id);
    }
    Ok(Some(builder.report.diagnosed(&config.thresholds())))
}

/// Accumulates a job's report, one stage at a time.
struct JobReportBuilder {
    report: Report,
    policy: Policy,
    reveal_keys: bool,
}

impl JobReportBuilder {
    /// Appends `stage` to the report, unless none of its tasks has sent a report.
    fn add_stage(&mut self, stage: &ExecutionStage, is_last: bool) {
        let task_infos = stage.task_infos().unwrap_or_default();
        let settings = match stage {
            ExecutionStage::Successful(stage) => Some(&*stage.session_config),
            _ => None,
        };
        let attempts = settings.and_then(StageState::get_started_tasks).unwrap_or_else(|| {
            task_infos.iter().map(|task| task.global_input_partition_ids.clone()).collect()
        });
        let attempts = attempts.into_iter().flatten().counts();
        let (mut tasks, task_reports): (Vec<_>, Vec<_>) = (task_infos.iter())
            .filter_map(|task| self.build_task(task, is_last))
            .sorted_by_key(|(task, _)| task.index)
            .unzip();
        tasks.iter_mut().for_each(|task| task.attempts = attempts.get(&task.index).copied());
        let Some(slowest_index) =
            tasks.iter().position_max_by_key(|task| task.metrics.executor_cpu_time)
        else {
            return;
        };
        let TaskReport { name, plan, .. } = &task_reports[slowest_index];
        let plan = if self.reveal_keys { plan.clone() } else { format_node_names(stage.plan(), 0) };
        self.report.plan += &format!("stage {}\n{plan}", self.report.stages.len());

        let (name, slowest_task_nanos) =
            (name.clone(), tasks[slowest_index].metrics.executor_cpu_time);
        let mut operators = self.merge_operators(task_reports, slowest_index);
        if let Some(decision) = settings.and_then(StageState::get_decision) {
            let mut profiles = operators.iter().filter_map(|operator| operator.key_profile);
            let join_profile_index = profiles.find(|&profile_index| {
                self.report.keys[profile_index].used_for == KeyUse::Join
                    && self.report.keys[profile_index].routed
            });
            operators.push(Operator::new("ShuffleReaderExec", &decision, join_profile_index));
        }
        self.report.partitions = self.report.partitions.max(tasks.len());
        self.report.stages.push(Stage::new(name, operators, tasks, slowest_task_nanos));
    }

    /// Completes a successful task's report with the duration and output size that the scheduler
    /// recorded. Returns `None` for any other task.
    fn build_task(&self, task: &TaskInfo, is_last_stage: bool) -> Option<(Task, TaskReport)> {
        let task_status::Status::Successful(success) = &task.task_status else { return None };
        let task_report = TaskReport::from_task(success)?;
        let mut metrics = task_report.metrics.clone();
        metrics.duration = task.end_exec_time.saturating_sub(task.start_exec_time) as u64;
        let row_count = success.partitions.iter().map(|written| written.num_rows).sum();
        let byte_count = success.partitions.iter().map(|written| written.num_bytes).sum();
        if is_last_stage {
            metrics.output_metrics =
                OutputMetrics { bytes_written: byte_count, records_written: row_count };
        } else {
            metrics.shuffle_write_metrics.write_bytes = byte_count;
            metrics.shuffle_write_metrics.write_records = row_count;
        }
        let task = Task {
            index: *task.global_input_partition_ids.first()?,
            launch_offset: (task.start_exec_time as u64).saturating_sub(self.report.start_time),
            attempts: None,
            metrics,
        };
        Some((task, task_report))
    }

    /// Merges the key samples of `tasks` into the report, and returns the stage's operators. Each
    /// has its most specialised decision in any task, and on a tie that of the task at
    /// `slowest_index`.
    fn merge_operators(
        &mut self,
        mut tasks: Vec<TaskReport>,
        slowest_index: usize,
    ) -> Vec<Operator> {
        let mut operators = std::mem::take(&mut tasks[slowest_index].operators);
        let others = tasks.iter().flat_map(|task| &task.operators);
        for other in
            others.filter(|other| other.key_profile < Some(tasks[slowest_index].samples.len()))
        {
            let is_same_operator = |existing: &&mut Operator| {
                (&existing.name, existing.key_profile) == (&other.name, other.key_profile)
            };
            match operators.iter_mut().find(is_same_operator) {
                Some(existing) if existing.rank() < other.rank() => *existing = other.clone(),
                Some(_) => {}
                None => operators.push(other.clone()),
            }
        }
        let first_profile_index = self.report.keys.len();
        for (index, keys) in tasks[slowest_index].samples.iter().enumerate() {
            let samples = tasks.iter().filter_map(|task| task.samples.get(index));
            let samples = samples.filter(|other| other.columns() == keys.columns()).cloned();
            let pooled = TaskSample::pooled(samples.collect(), &self.policy, self.reveal_keys);
            self.report.keys.extend(pooled);
        }
        for operator in &mut operators {
            operator.key_profile = operator.key_profile.map(|index| first_profile_index + index);
            // Without `GROUP BY`, each task aggregates its own rows, so no key affects the
            // partitioning.
            operator.key_profile.take_if(|&mut profile_index| {
                let KeyProfile { used_for, columns, .. } = &self.report.keys[profile_index];
                *used_for == KeyUse::Aggregate && columns.is_empty()
            });
            // Only the scheduler can split a join key across the cluster.
            if operator.rank() == Some(Strategy::SplitBroadcast) {
                operator.strategy = Strategy::Plain.to_string();
                operator.reason = format!("within a task, {}", operator.reason);
                (operator.split_keys, operator.splits) = (0, 0);
            }
        }
        operators
    }
}

/// Formats the plan with node names only, because the details can contain user data.
fn format_node_names(node: &dyn ExecutionPlan, depth: usize) -> String {
    let inputs =
        node.children().into_iter().map(|input| format_node_names(input.as_ref(), depth + 1));
    format!("{}{}\n{}", "  ".repeat(depth), node.name(), inputs.format(""))
}
