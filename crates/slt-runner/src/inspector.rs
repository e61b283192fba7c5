//! Records the strategies, spills and property violations of a session's plans.

use std::mem::take;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::physical_expr::LexOrdering;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use datafusion_skew::PLANNING_ERROR_PREFIX;
use parking_lot::Mutex;

use crate::plan_properties::{PropertyViolations, add_property_checks};

type Plan = Arc<dyn ExecutionPlan>;

/// The rewrites that can run in addition to a strategy. Each name is also the `skew.*` setting that
/// disables the rewrite.
pub const REWRITES: [&str; 6] =
    ["key_summaries", "range_search", "swap_sides", "coalesce", "whole_partitions", "top_n"];

/// A physical optimizer rule that retains each plan and checks its nodes' declared properties. It
/// must be the last rule.
#[derive(Debug, Clone, Default)]
pub struct PlanInspector {
    plans: Arc<Mutex<Vec<Plan>>>,
    violations: PropertyViolations,
}

/// A summary of the plans that a [`PlanInspector`] has recorded.
#[derive(Debug, Default)]
pub struct Observations {
    /// One message for each violated plan property and each rewrite that failed with an error.
    pub violations: Vec<String>,
    /// Whether a plan had an adaptive operator.
    pub rewritten: bool,
    /// The strategies and other rewrites that ran, sorted.
    pub strategies: Vec<String>,
    /// The maximum number of keys that one operator split.
    pub split_keys: usize,
    /// Whether an adaptive operator spilled.
    pub spilled: bool,
    /// The output ordering that the last plan declares.
    pub ordering: Option<LexOrdering>,
}

impl PlanInspector {
    /// Summarizes the plans recorded since the last call, and clears them.
    pub fn take_observations(&self) -> Observations {
        let plans = take(&mut *self.plans.lock());
        let violations = take(&mut *self.violations.lock());
        let ordering = plans.last().and_then(|plan| plan.output_ordering().cloned());
        let mut observations = Observations { violations, ordering, ..Observations::default() };
        for stage in plans.iter().flat_map(|plan| datafusion_skew::report(plan).stages) {
            observations.spilled |=
                stage.strategy != "stock" && stage.total(|task| task.disk_bytes_spilled) > 0;
            for operator in stage.operators {
                if operator.reason.starts_with(PLANNING_ERROR_PREFIX) {
                    observations.violations.push(format!("{}: {}", operator.name, operator.reason));
                }
                observations.rewritten |= operator.strategy != "stock";
                observations.split_keys = observations.split_keys.max(operator.split_keys);
                observations.strategies.push(operator.strategy);
                observations
                    .strategies
                    .extend(operator.rewrites.into_iter().map(|rewrite| rewrite.name));
            }
        }
        observations.strategies.sort();
        observations.strategies.dedup();
        observations
    }
}

impl PhysicalOptimizerRule for PlanInspector {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let plan = add_property_checks(plan, &self.violations)?;
        self.plans.lock().push(Arc::clone(&plan));
        Ok(plan)
    }

    fn name(&self) -> &str {
        "PlanInspector"
    }

    fn schema_check(&self) -> bool {
        true
    }
}
