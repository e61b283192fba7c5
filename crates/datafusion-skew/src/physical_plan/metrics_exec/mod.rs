//! The plan node that records metrics for stages, tasks and keys.

mod role;

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{OrderingRequirements, PhysicalExprRef};
use datafusion::physical_plan::execution_plan::{CardinalityEffect, InvariantLevel, LimitBehavior};
use datafusion::physical_plan::filter_pushdown::{
    ChildPushdownResult, FilterDescription, FilterPushdownPhase, FilterPushdownPropagation,
};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    ChildStats, ChildrenPropertiesMode, DisplayAs, DisplayFormatType, ExecutionPlan,
    ExecutionPlanProperties, InputDistributionRequirements, PlanProperties, ReplaceChildrenOptions,
    StatisticsArgs,
};
use itertools::Itertools;

pub(crate) use self::role::{MetricsRole, PartitionCloser, QueryObserver};
use super::Plan;
use crate::metrics::{DataFlow, StageMetrics};

/// Measures the rows of one plan node. [`report()`](crate::report()) collects the metrics.
///
/// [`SkewRule`](crate::SkewRule) wraps nodes in it in every plan that it optimizes, and
/// [`Self::wrap`] in any other plan. It takes the position of the node that it wraps, and has that
/// node's name, children and [downcast identity](ExecutionPlan::downcast_delegate). So it adds no
/// line to `EXPLAIN`, and other rules and datafusion-proto see the node itself.
///
/// ```text
/// AggregateExec: mode=FinalPartitioned    the query's status; the final aggregate's tasks
///   RepartitionExec                       each task's input size and wait time
///     AggregateExec: mode=Partial         the tasks of the scan and the partial aggregate
///       DataSourceExec                    each task's input size; a sample of the keys
/// ```
#[derive(Debug)]
pub struct SkewMetricsExec {
    /// The measured node, or another wrapper of it.
    input: Plan,
    role: MetricsRole,
}

impl SkewMetricsExec {
    pub(crate) fn new_plan(input: Plan, role: MetricsRole) -> Plan {
        Arc::new(Self { input, role })
    }

    /// Wraps `input` as the root of a stage, whose output is counted under `flow`.
    pub(crate) fn wrap_stage(input: Plan, flow: Option<DataFlow>) -> Plan {
        let task_count = input.output_partitioning().partition_count();
        let stage = StageMetrics::new(format_stage_name(&input), task_count);
        Self::new_plan(input, MetricsRole::Stage(stage, flow))
    }

    /// Returns `plan` as a `SkewMetricsExec`, if it is one. `downcast_ref` gives the measured node.
    pub fn from_plan(plan: &Arc<dyn ExecutionPlan>) -> Option<&Self> {
        (plan.as_ref() as &dyn Any).downcast_ref()
    }

    /// The plan that is measured.
    pub fn input(&self) -> &Arc<dyn ExecutionPlan> {
        &self.input
    }

    pub(crate) fn role(&self) -> &MetricsRole {
        &self.role
    }

    /// Returns the wrappers around the root node of `plan`, outermost first.
    pub(crate) fn iter_wrappers(plan: &Plan) -> impl Iterator<Item = &Self> {
        std::iter::successors(Self::from_plan(plan), |wrapper| Self::from_plan(&wrapper.input))
    }

    /// Whether the role of any wrapper around the root node of `plan` satisfies `predicate`.
    pub(crate) fn has_role(plan: &Plan, predicate: fn(&MetricsRole) -> bool) -> bool {
        Self::iter_wrappers(plan).any(|wrapper| predicate(&wrapper.role))
    }

    /// Returns the root node of `plan` without its wrappers.
    pub(crate) fn get_measured_node(plan: &Plan) -> &Plan {
        Self::iter_wrappers(plan).last().map_or(plan, Self::input)
    }

    /// Wraps a changed copy of the measured node. It adds to the same metrics, so that all
    /// iterations of a recursive query are counted.
    fn rewrap(&self, input: Plan) -> Plan {
        Self::new_plan(input, self.role.clone())
    }
}

/// Names a stage after its last few operators, in the order in which rows pass through them.
fn format_stage_name(root: &Plan) -> String {
    const MAX_NAMES: usize = 3;
    let is_in_stage = |node: &&Plan| {
        !SkewMetricsExec::has_role(node, |role| matches!(role, MetricsRole::Stage(..)))
    };
    let nodes = std::iter::successors(Some(root), |node| node.children().last().copied());
    let names = (nodes.take_while(is_in_stage).map(|node| node.name().trim_end_matches("Exec")))
        .filter(|name| !matches!(*name, "Projection" | "Cooperative"));
    names.take(MAX_NAMES).collect_vec().iter().rev().join(" > ")
}

impl DisplayAs for SkewMetricsExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        self.input.fmt_as(format, f)?;
        self.role.fmt_suffix(if format == DisplayFormatType::TreeRender { "\n" } else { ", " }, f)
    }
}

/// Everything but `execute` is the measured node's.
impl ExecutionPlan for SkewMetricsExec {
    fn execute(
        &self,
        partition: usize,
        task_context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let batches = self.role.execute(&self.input, partition, task_context)?;
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }

    fn name(&self) -> &str {
        self.input.name()
    }

    fn downcast_delegate(&self) -> Option<&dyn ExecutionPlan> {
        Some(self.input.as_ref())
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn check_invariants(&self, level: InvariantLevel) -> Result<()> {
        self.input.check_invariants(level)
    }

    fn children(&self) -> Vec<&Plan> {
        self.input.children()
    }

    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        self.input.input_distribution_requirements()
    }

    fn required_input_ordering(&self) -> Vec<Option<OrderingRequirements>> {
        self.input.required_input_ordering()
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        self.input.maintains_input_order()
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        self.input.benefits_from_input_partitioning()
    }

    fn cardinality_effect(&self) -> CardinalityEffect {
        self.input.cardinality_effect()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.input.apply_expressions(visit)
    }

    fn dynamic_expressions_produced(&self) -> Vec<PhysicalExprRef> {
        self.input.dynamic_expressions_produced()
    }

    fn replace_children(
        self: Arc<Self>,
        children: Vec<Plan>,
        options: ReplaceChildrenOptions,
    ) -> Result<Plan> {
        Ok(self.rewrap(Arc::clone(&self.input).replace_children(children, options)?))
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        self.replace_children(
            children,
            ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute),
        )
    }

    fn reset_state(self: Arc<Self>) -> Result<Plan> {
        Ok(self.rewrap(Arc::clone(&self.input).reset_state()?))
    }

    fn with_new_state(&self, state: Arc<dyn Any + Send + Sync>) -> Option<Plan> {
        Some(self.rewrap(self.input.with_new_state(state)?))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.input.metrics()
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        self.input.child_stats_requests(partition)
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        arguments: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        self.input.statistics_from_inputs(inputs, arguments)
    }

    fn limit_behavior(&self) -> LimitBehavior {
        self.input.limit_behavior()
    }

    fn fetch(&self) -> Option<usize> {
        self.input.fetch()
    }

    fn with_fetch(&self, limit: Option<usize>) -> Option<Plan> {
        Some(self.rewrap(self.input.with_fetch(limit)?))
    }

    fn gather_filters_for_pushdown(
        &self,
        phase: FilterPushdownPhase,
        filters: Vec<PhysicalExprRef>,
        options: &ConfigOptions,
    ) -> Result<FilterDescription> {
        self.input.gather_filters_for_pushdown(phase, filters, options)
    }

    fn handle_child_pushdown_result(
        &self,
        phase: FilterPushdownPhase,
        child_result: ChildPushdownResult,
        options: &ConfigOptions,
    ) -> Result<FilterPushdownPropagation<Plan>> {
        let mut result = self.input.handle_child_pushdown_result(phase, child_result, options)?;
        result.updated_node = result.updated_node.map(|node| self.rewrap(node));
        Ok(result)
    }
}
