//! The physical optimizer rule.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNode;
use datafusion::datasource::sink::DataSinkExec;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::sanity_checker::check_plan_tree_sanity;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use datafusion_skew_core::{Decision, Strategy};

use super::required_properties::RequiredProperties;
use super::rewrite::{aggregate, join, window, window_order, write};
use super::{distribute_by, instrumentation, key_sampling};
use crate::metrics::DecisionSlot;
use crate::physical_plan::aggregate::SaltedStepExec;
use crate::physical_plan::{
    AdaptiveOperator, Driver, MetricsRole, Plan, PlanResult, SkipReason, StockPlan,
};
use crate::{Mode, SkewConfig, SkewMetricsExec};

/// Replaces joins, aggregates, windows and partitioned writes, with their exchanges, by adaptive
/// operators, and puts [`SkewMetricsExec`] around every stage.
///
/// It must come after DataFusion's own physical rules, which is where
/// [`with_skew`](crate::SessionStateBuilderExt::with_skew) puts it. It reads [`SkewConfig`] from
/// the session, or uses the defaults if the session has none.
///
/// datafusion-proto encodes a rewritten plan as the stock plan that it replaced. Apply the rule to
/// the decoded plan to rewrite it again.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct SkewRule {}

impl SkewRule {
    /// Creates the rule.
    pub fn new() -> Self {
        Self::default()
    }
}

impl PhysicalOptimizerRule for SkewRule {
    fn optimize(&self, plan: Plan, options: &ConfigOptions) -> Result<Plan> {
        let config = Arc::new(SkewConfig::of(options));
        if config.mode == Mode::Off
            || plan.exists(|node| Ok(instrumentation::is_instrumented(node)))?
        {
            return Ok(plan);
        }
        let skip_reason = (config.mode == Mode::Observe).then_some("skew.mode is observe");
        let rewriter = PlanRewriter { config, is_task_plan: false };
        let rewritten = rewriter.rewrite_or_fall_back(
            &plan,
            RequiredProperties::for_root(&plan),
            skip_reason,
            options,
        )?;
        instrumentation::instrument_query(rewritten, &rewriter.config)
    }

    fn name(&self) -> &str {
        "SkewRule"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

impl SkewMetricsExec {
    /// Instruments all stages and keys of `plan`, as in [`Mode::Observe`]. No operator is replaced,
    /// and a plan that is already instrumented is returned unchanged.
    ///
    /// ```
    /// # use datafusion::{physical_plan::collect, prelude::*};
    /// # use datafusion_skew::{SkewConfig, SkewMetricsExec};
    /// # #[tokio::main]
    /// # async fn main() -> datafusion::error::Result<()> {
    /// let context = SessionContext::new();
    /// let plan = context.sql("SELECT 1").await?.create_physical_plan().await?;
    /// let plan = SkewMetricsExec::wrap(plan, SkewConfig::default())?;
    /// collect(plan.clone(), context.task_ctx()).await?;
    /// assert_eq!(datafusion_skew::report(&plan).stages.len(), 1);
    /// # Ok(()) }
    /// ```
    pub fn wrap(plan: Plan, config: SkewConfig) -> Result<Plan> {
        if plan.exists(|node| Ok(instrumentation::is_instrumented(node)))? {
            return Ok(plan);
        }
        let rewriter = PlanRewriter { config: Arc::new(config), is_task_plan: false };
        let annotated = rewriter.rewrite(
            &plan,
            RequiredProperties::for_root(&plan),
            Some("the plan is only instrumented"),
        )?;
        instrumentation::instrument_query(annotated, &rewriter.config)
    }
}

/// Rewrites and instruments the plan of one cluster task. See [`crate::distributed::TaskRewriter`].
pub(crate) fn rewrite_task_plan(
    plan: &Plan,
    requires_ordering: bool,
    reads_shuffle: fn(&Plan) -> bool,
    options: &ConfigOptions,
) -> Result<Plan> {
    let plan = &instrumentation::isolate_shuffle_readers(Arc::clone(plan), reads_shuffle)?;
    let rewriter = PlanRewriter { config: Arc::new(SkewConfig::of(options)), is_task_plan: true };
    let skip_reason = match plan.output_partitioning().partition_count() {
        _ if rewriter.config.mode == Mode::Observe => Some("skew.mode is observe"),
        1 => None,
        _ => Some("the task has several partitions, which may share keys"),
    };
    let required = if requires_ordering {
        RequiredProperties::for_root(plan)
    } else {
        RequiredProperties::default()
    };
    let rewritten = rewriter.rewrite_or_fall_back(plan, required, skip_reason, options)?;
    let instrumented =
        instrumentation::instrument_stages(rewritten, &rewriter.config, reads_shuffle)?;
    Ok(SkewMetricsExec::wrap_stage(instrumented, None))
}

/// The kinds of stock operator that the rule acts on.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OperatorKind {
    Join,
    Aggregate,
    Window,
    /// A projection above a window. It is replaced with the window, and never gets a skip reason.
    ProjectionOfWindow,
    Write,
    DistributeBy,
}

impl OperatorKind {
    /// Classifies the root node of `plan`.
    fn from_plan(plan: &Plan, is_task_plan: bool) -> Option<Self> {
        let kinds = [
            (join::is_join(plan), Self::Join),
            (aggregate::is_aggregate(plan, is_task_plan), Self::Aggregate),
            (window::is_window(plan), Self::Window),
            (window::is_window_projection(plan), Self::ProjectionOfWindow),
            (write::is_partitioned_write(plan), Self::Write),
            (distribute_by::get_distribution_keys(plan).is_some(), Self::DistributeBy),
        ];
        kinds.into_iter().find_map(|(is_match, kind)| is_match.then_some(kind))
    }
}

/// An adaptive operator, and the inputs of the stock operators that it replaces.
pub(super) struct Replacement {
    operator: Arc<dyn AdaptiveOperator>,
    /// The lowest of those stock operators. Its key expressions are bound to `inputs`.
    keyed_node: Plan,
    inputs: Vec<Plan>,
    /// Whether a sort may be added above the operator, because one was removed below it.
    pub(super) allows_sort: bool,
}

impl Replacement {
    pub(super) fn new(
        operator: impl AdaptiveOperator + 'static,
        keyed_node: &Plan,
        inputs: Vec<Plan>,
        allows_sort: bool,
    ) -> Self {
        Self {
            operator: Arc::new(operator),
            keyed_node: Arc::clone(keyed_node),
            inputs,
            allows_sort,
        }
    }
}

/// Walks a plan from the root, and replaces each supported stock operator.
struct PlanRewriter {
    config: Arc<SkewConfig>,
    /// Whether the plan is one cluster task's part of a query.
    is_task_plan: bool,
}

impl PlanRewriter {
    /// Like [`Self::rewrite`], but keeps the stock operators if the rewritten plan is invalid.
    fn rewrite_or_fall_back(
        &self,
        plan: &Plan,
        required: RequiredProperties,
        skip_reason: Option<&str>,
        options: &ConfigOptions,
    ) -> Result<Plan> {
        let rewritten =
            (self.rewrite(plan, required, skip_reason)).and_then(|rewritten| match skip_reason {
                None => check_plan_tree_sanity(&rewritten, &options.optimizer).map(|()| rewritten),
                Some(_) => Ok(rewritten),
            });
        // A node may have an undeclared requirement, and reject its new inputs.
        rewritten.or_else(|error| {
            let SkipReason(reason) = error.into();
            self.rewrite(plan, RequiredProperties::default(), Some(&reason))
        })
    }

    /// Rewrites `plan` so that it still has the `required` properties. With a `skip_reason`, no
    /// stock operator is replaced, and each is annotated with that reason.
    fn rewrite(
        &self,
        plan: &Plan,
        required: RequiredProperties,
        skip_reason: Option<&str>,
    ) -> Result<Plan> {
        if let Some(step) = plan.downcast_ref::<SaltedStepExec>() {
            let (operator, sampler) =
                (step.operator(), step.keyed_node().and_then(key_sampling::create_sampler));
            let input =
                self.rewrite(plan.children()[0], RequiredProperties::default(), skip_reason)?;
            let inputs = key_sampling::sample_inputs(vec![input], sampler.as_ref());
            let stock_inputs = vec![Arc::clone(plan.children()[0])];
            let stock =
                StockPlan { root: Arc::clone(plan), inputs: stock_inputs, is_fallback: false };
            return Driver::create_node(operator, inputs, stock, Arc::clone(&self.config), sampler);
        }
        let rewrite_unordered =
            |input: &Plan| self.rewrite(input, RequiredProperties::default(), None);
        if skip_reason.is_none()
            && let Some(merge) = window_order::sort_above_window(plan, rewrite_unordered)?
        {
            return Ok(merge);
        }
        let Some(kind) = OperatorKind::from_plan(plan, self.is_task_plan) else {
            return self.rewrite_children(plan, required, skip_reason);
        };
        let planned = skip_reason
            .map_or_else(|| self.plan_replacement(kind, plan, required), |text| Err(text.into()));
        let SkipReason(reason) = match planned {
            Ok(replacement) => return self.apply_replacement(plan, required, replacement),
            Err(unsupported) => unsupported,
        };
        let mut stock = self.rewrite_children(plan, required, skip_reason)?;
        if kind == OperatorKind::ProjectionOfWindow {
            return Ok(stock);
        }
        let can_repartition =
            kind == OperatorKind::DistributeBy && required.check_enforceable(plan, false).is_ok();
        if kind == OperatorKind::DistributeBy {
            stock = distribute_by::plan_distribution(stock, can_repartition)?;
        }
        let (stock, sampler) = key_sampling::sample_stock_operator(stock)?;
        let stock = distribute_by::remove_marker(stock)?;
        let decision_slot =
            DecisionSlot::new(plan.name(), Some(Decision::new(Strategy::Stock, reason)), sampler);
        let annotated = SkewMetricsExec::new_plan(stock, MetricsRole::SkipReason(decision_slot));
        if can_repartition { required.enforce_requirements(annotated, plan) } else { Ok(annotated) }
    }

    /// Keeps the root node of `plan`, and rewrites each of its children.
    fn rewrite_children(
        &self,
        plan: &Plan,
        required: RequiredProperties,
        skip_reason: Option<&str>,
    ) -> Result<Plan> {
        let mut children = Vec::new();
        for (index, child) in plan.children().into_iter().enumerate() {
            let is_recursive_term = plan.is::<RecursiveQueryExec>() && index == 1;
            let skip_reason =
                skip_reason.or(is_recursive_term.then_some("it is in a recursive term"));
            children.push(self.rewrite(child, required.for_child(plan, index), skip_reason)?);
        }
        replace_children_if_necessary(Arc::clone(plan), children)
    }

    /// Plans the adaptive operator for `plan`, or returns why it stays stock.
    fn plan_replacement(
        &self,
        kind: OperatorKind,
        plan: &Plan,
        required: RequiredProperties,
    ) -> PlanResult<Replacement> {
        if plan.exists(|node| Ok(node.boundedness().is_unbounded()))? {
            return Err("its input is unbounded".into());
        }
        let replacement = match kind {
            OperatorKind::Join => join::plan_replacement(plan, &self.config)?,
            OperatorKind::Aggregate => {
                aggregate::plan_replacement(plan, &self.config, self.is_task_plan)?
            }
            OperatorKind::Window | OperatorKind::ProjectionOfWindow => {
                window::plan_replacement(plan, required.rank_limit, &self.config)?
            }
            OperatorKind::Write => write::plan_replacement(plan, &self.config)?,
            OperatorKind::DistributeBy => {
                return Err("the query specifies this partitioning".into());
            }
        };
        if replacement.operator.expressions().iter().any(is_volatile) {
            return Err("it has a volatile expression".into());
        }
        if !replacement.operator.maintains_order() {
            required.check_enforceable(plan, replacement.allows_sort)?;
        }
        Ok(replacement)
    }

    /// Builds the node of `replacement` over its rewritten inputs, and enforces `required` above
    /// it.
    fn apply_replacement(
        &self,
        plan: &Plan,
        required: RequiredProperties,
        replacement: Replacement,
    ) -> Result<Plan> {
        let Replacement { operator, keyed_node, inputs, .. } = replacement;
        let sampler = key_sampling::create_sampler(&keyed_node);
        // A hash join or a write needs about as much memory as its replacement.
        let is_fallback = !plan.is::<HashJoinExec>() && !plan.is::<DataSinkExec>();
        let stock = StockPlan { root: Arc::clone(plan), inputs: inputs.clone(), is_fallback };
        let required =
            if operator.maintains_order() { RequiredProperties::default() } else { required };
        let inputs =
            inputs.iter().map(|input| self.rewrite(input, RequiredProperties::default(), None));
        let inputs = key_sampling::sample_inputs(inputs.collect::<Result<_>>()?, sampler.as_ref());
        let node = Driver::create_node(operator, inputs, stock, Arc::clone(&self.config), sampler)?;
        required.enforce_requirements(node, plan)
    }
}
