//! Support for distributed engines. `datafusion-skew-ballista` is built on it; a single-process
//! service does not need it.
//!
//! The scheduler applies [`WindowFilterRule`] and [`ClusterRule`] before it splits a plan into
//! stages. An executor passes each task's plan through [`TaskRewriter::rewrite`], runs it, and
//! sends back the result of [`collect_task_report`].

mod rule;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::physical_plan::ExecutionPlan;
use datafusion_skew_report::{Report, Status, TaskSample};

pub use self::rule::ClusterRule;
use crate::SkewConfig;
pub use crate::optimizer::WindowFilterRule;
pub use crate::physical_plan::aggregate::{SaltedStep, SaltedStepExec};

type Plan = Arc<dyn ExecutionPlan>;

/// Rewrites one task's plan, given the facts about the query that the plan does not contain.
#[derive(Debug, Clone, Copy)]
pub struct TaskRewriter {
    /// Whether a later stage, or the caller, relies on the order of the task's output.
    pub requires_ordering: bool,
    /// Returns whether a leaf node reads an earlier stage's output instead of a table.
    pub reads_shuffle: fn(&Plan) -> bool,
}

impl TaskRewriter {
    /// Instruments `plan` and, if it has a single partition, replaces its supported operators.
    pub fn rewrite(&self, plan: &Plan, options: &ConfigOptions) -> Result<Plan> {
        crate::optimizer::rewrite_task_plan(
            plan,
            self.requires_ordering,
            self.reads_shuffle,
            options,
        )
    }
}

/// Returns the report of an executed `plan` from [`TaskRewriter::rewrite`], and the key sample
/// behind each of the report's key profiles.
pub fn collect_task_report(plan: &Plan, config: &SkewConfig) -> (Report, Vec<TaskSample>) {
    let (report, samplers) =
        crate::report::builder::build_report_with_samplers(plan, config, 1, Status::Succeeded);
    let samples = samplers.iter().map(|sampler| {
        let (sample, name) = sampler.build_sample(config.reveal_keys);
        TaskSample::new(sample, name)
    });
    (report, samples.collect())
}
