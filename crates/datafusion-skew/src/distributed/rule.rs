//! Distributed planning of holistic aggregates, whose states grow with their groups.

use std::num::NonZeroUsize;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_expr::expressions::col;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, Partitioning};

use super::{Plan, SaltedStep, SaltedStepExec};
use crate::SkewConfig;
use crate::physical_plan::AdaptiveOperator;
use crate::physical_plan::aggregate::create_partial_template;
use crate::physical_plan::aggregate::{AggregateOperator, StockAggregate};

/// Replans the aggregates that would send a hot group's whole state to one task.
///
/// ```text
/// stock         count, sum and avg(DISTINCT)          quantiles and ordered lists
///
/// Final         Final, without DISTINCT               Single
///   by keys       by keys                               by keys
///     Partial       SkewMergeSaltsExec                    input
///       input         by salt
///                       SkewSaltExec
///                         input
/// ```
///
/// The state of a quantile or an ordered list contains every value, so partial aggregation saves
/// nothing. Shuffling the rows lets one adaptive operator do all the work.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct ClusterRule {}

impl PhysicalOptimizerRule for ClusterRule {
    fn optimize(&self, plan: Plan, options: &ConfigOptions) -> Result<Plan> {
        let config = SkewConfig::of(options);
        if !config.mode.rewrites() || !config.aggregates {
            return Ok(plan);
        }
        let salt_count =
            NonZeroUsize::new(options.execution.target_partitions).filter(|_| config.salted);
        let replanned = plan.transform_up(|node| {
            let replanned = TwoPhaseAggregate::from_plan(&node)
                .and_then(|aggregate| aggregate.replan_aggregate(salt_count).transpose());
            Ok(match replanned.transpose()?.filter(|new_node| new_node.schema() == node.schema()) {
                Some(new_node) => Transformed::yes(new_node),
                None => Transformed::no(node),
            })
        });
        Ok(replanned?.data)
    }

    fn name(&self) -> &str {
        "SkewClusterRule"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// The partial and final steps of a stock aggregate, with only an exchange between them.
struct TwoPhaseAggregate<'a> {
    partial_step: &'a AggregateExec,
    exchange: &'a Plan,
    final_step: &'a AggregateExec,
}

impl<'a> TwoPhaseAggregate<'a> {
    /// Matches the aggregate whose final step is `node`, unless it has a limit, grouping sets or an
    /// output ordering.
    fn from_plan(node: &'a Plan) -> Option<Self> {
        let final_step = node.downcast_ref::<AggregateExec>()?;
        let exchange = Some(final_step.input()).filter(|exchange| {
            exchange.is::<RepartitionExec>() || exchange.is::<CoalescePartitionsExec>()
        })?;
        let partial_step = exchange.children()[0].downcast_ref::<AggregateExec>()?;
        let is_supported = *partial_step.mode() == AggregateMode::Partial
            && matches!(final_step.mode(), AggregateMode::Final | AggregateMode::FinalPartitioned)
            && partial_step.limit_options().or(final_step.limit_options()).is_none()
            && exchange.fetch().is_none()
            && !partial_step.group_expr().has_grouping_set()
            && node.output_ordering().is_none();
        is_supported.then_some(Self { partial_step, exchange, final_step })
    }

    /// Returns the plan from the diagram of [`ClusterRule`] that applies to the calls, if either
    /// does. `salt_count` is `None` if salting is disabled.
    fn replan_aggregate(&self, salt_count: Option<NonZeroUsize>) -> Result<Option<Plan>> {
        let aggregate = AggregateOperator::try_new(
            StockAggregate::new(self.partial_step, self.final_step),
            false,
        )
        .ok();
        let Some(aggregate) =
            aggregate.filter(|operator| !operator.expressions().iter().any(is_volatile))
        else {
            return Ok(None);
        };
        if aggregate.buffers_every_row() {
            return self.plan_single_phase().map(Some);
        }
        let calls =
            aggregate.stock.get_salted_merge_calls().filter(|_| aggregate.has_holistic_calls());
        let Some((calls, salt_count)) = calls.zip(salt_count) else { return Ok(None) };

        let (stock_calls, filters) =
            (self.partial_step.aggr_expr(), self.partial_step.filter_expr());
        let partial =
            create_partial_template(self.partial_step, stock_calls.into(), filters.into())?;
        let create_step =
            |step, input| SaltedStepExec::try_new(step, partial.clone(), input).map(Arc::new);
        let salted =
            create_step(SaltedStep::Salt(salt_count), Arc::clone(self.partial_step.input()))?;
        let by_salt = Partitioning::Hash(vec![col("salt", &salted.schema())?], salt_count.get());
        let merged =
            create_step(SaltedStep::Merge, Arc::new(RepartitionExec::try_new(salted, by_salt)?))?;
        Ok(Some(Arc::new(AggregateExec::try_new(
            *self.final_step.mode(),
            self.final_step.group_expr().clone(),
            calls,
            vec![None; filters.len()],
            replace_children_if_necessary(Arc::clone(self.exchange), vec![merged])?,
            self.final_step.input_schema(),
        )?)))
    }

    /// Returns a plan that shuffles the raw rows by key, and aggregates them in one step.
    fn plan_single_phase(&self) -> Result<Plan> {
        let (partial_step, (rows, _)) =
            (self.partial_step, crate::optimizer::strip_exchanges(self.partial_step.input()));
        let (mode, mut input): (_, Plan) = match self.exchange.output_partitioning() {
            Partitioning::Hash(_, partition_count) if !partial_step.group_expr().is_empty() => {
                let by_keys =
                    Partitioning::Hash(partial_step.group_expr().input_exprs(), *partition_count);
                (
                    AggregateMode::SinglePartitioned,
                    Arc::new(RepartitionExec::try_new(rows, by_keys)?),
                )
            }
            _ => (AggregateMode::Single, Arc::new(CoalescePartitionsExec::new(rows))),
        };
        // The calls may have been planned for sorted input.
        if let Some(ordering) = partial_step.input().output_ordering() {
            input =
                Arc::new(SortExec::new(ordering.clone(), input).with_preserve_partitioning(true));
        }
        let (calls, filters, schema) =
            (partial_step.aggr_expr(), partial_step.filter_expr(), partial_step.input_schema());
        let group_by = partial_step.group_expr().clone();
        Ok(Arc::new(AggregateExec::try_new(
            mode,
            group_by,
            calls.into(),
            filters.into(),
            input,
            schema,
        )?))
    }
}
