//! The rewrite of aggregates, alone or fused with the join below them.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use datafusion::physical_expr::expressions::{Column, Literal};
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::aggregates::order::GroupClusteringMode;
use datafusion::physical_plan::aggregates::{
    AggregateExec, AggregateInputMode, AggregateMode, AggregateOutputMode, PhysicalGroupBy,
};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;

use super::join;
use crate::aggregation::AggregateCall;
use crate::optimizer::required_properties::strip_exchanges;
use crate::optimizer::skew_rule::Replacement;
use crate::physical_plan::Plan;
use crate::physical_plan::aggregate::{AggregateOperator, StockAggregate};
use crate::physical_plan::join_graph::{AggregateOverJoin, EagerAggregationPlan};
use crate::physical_plan::{AdaptiveOperator, PlanResult};
use crate::{Mode, SkewConfig};

/// Whether `plan` is the final step of an aggregate or, if `is_task_plan`, its partial step.
pub(crate) fn is_aggregate(plan: &Plan, is_task_plan: bool) -> bool {
    plan.downcast_ref::<AggregateExec>().map(AggregateExec::mode).is_some_and(|mode| {
        mode.output_mode() == AggregateOutputMode::Final
            || (is_task_plan && *mode == AggregateMode::Partial)
    })
}

/// Plans the replacement of the aggregate that ends at `plan`. If `is_task_plan`, one step may be
/// replaced without the other, which runs in another task.
pub(crate) fn plan_replacement(
    plan: &Plan,
    config: &SkewConfig,
    is_task_plan: bool,
) -> PlanResult<Replacement> {
    let last_step = plan.downcast_ref::<AggregateExec>().ok_or("it is not an aggregate")?;
    let merges_states = last_step.mode().input_mode() == AggregateInputMode::Partial;
    let (child, sorts_states) = strip_exchanges(last_step.input());
    let partial = (child.downcast_ref::<AggregateExec>())
        .filter(|first_step| merges_states && *first_step.mode() == AggregateMode::Partial);
    if merges_states && partial.is_none() && !is_task_plan {
        return Err("its partial step is not directly below it".into());
    }
    let first_step = partial.unwrap_or(last_step);
    let (input, sorts_rows) = strip_exchanges(first_step.input());
    let is_forced = config.mode == Mode::Force;
    if !config.aggregates {
        return Err("skew.aggregates is off".into());
    } else if first_step.limit_options().or(last_step.limit_options()).is_some() {
        return Err("it keeps only the groups that a LIMIT needs".into());
    }

    let stock = StockAggregate::new(first_step, last_step);
    let aggregate = AggregateOperator::try_new(stock.clone(), is_forced)?;
    if aggregate.has_holistic_calls() && !stock.is_raw_to_final() {
        return Err("its steps exchange holistic states in stock DataFusion's format".into());
    }
    let removed_sort = sorts_rows || sorts_states;
    if let Some(mut fused) = plan_eager_aggregation(&aggregate, &input, config)? {
        fused.allows_sort |= removed_sort;
        return Ok(fused);
    }
    let is_presorted = *first_step.group_clustering_mode() == GroupClusteringMode::Full
        && !first_step.input().exists(|node| Ok(node.is::<SortExec>()))?;
    if aggregate.has_holistic_calls() || is_forced {
        // Holistic calls benefit from salting on any input, and `force` replaces regardless.
    } else if stock.group_by.is_true_no_grouping() {
        return Err("it has no GROUP BY, and only one small state for each partition".into());
    } else if is_presorted {
        return Err("its input is sorted by its keys, so it needs no hash table".into());
    }
    Ok(Replacement::new(aggregate, partial.map_or(plan, |_| &child), vec![input], removed_sort))
}

/// Fuses `aggregate` with the join at or below `input`, if eager aggregation applies to that join.
fn plan_eager_aggregation(
    aggregate: &AggregateOperator,
    mut input: &Plan,
    config: &SkewConfig,
) -> PlanResult<Option<Replacement>> {
    let mut stock = aggregate.stock.clone();
    while config.pre_aggregated && input.fetch().is_none() && !join::is_join(input) {
        if let Some(projection) = input.downcast_ref::<ProjectionExec>() {
            let Some(inlined) = inline_projection(&stock, projection)? else { return Ok(None) };
            stock = inlined;
        } else if !input.is::<RepartitionExec>() {
            return Ok(None);
        }
        input = input.children()[0];
    }
    if !config.pre_aggregated
        || input.fetch().is_some()
        || stock.input_mode == AggregateInputMode::Partial
    {
        return Ok(None);
    }
    // If the join stays stock, its own rewrite gives the reason.
    let Ok((join, inputs, removed_sort)) = join::plan_operator(input, config) else {
        return Ok(None);
    };
    if join.expressions().iter().any(is_volatile) {
        return Ok(None);
    }
    let Some(eager_plan) = EagerAggregationPlan::new(&join.spec, &stock)?.map(Arc::new) else {
        return Ok(None);
    };
    let aggregate = Arc::new(AggregateOperator::try_new(stock, config.mode == Mode::Force)?);
    let operator = AggregateOverJoin { join, aggregate, eager_plan };
    Ok(Some(Replacement::new(operator, input, inputs, removed_sort)))
}

/// Rewrites `stock` over the input of `projection`. Returns `None` if that would evaluate a
/// function call twice, move a volatile expression, or rebind a lambda's variables.
fn inline_projection(
    stock: &StockAggregate,
    projection: &ProjectionExec,
) -> Result<Option<StockAggregate>> {
    let (mut use_counts, mut can_inline) = (vec![0; projection.expr().len()], true);
    let mut inline = |expression: &PhysicalExprRef| {
        let inlined = Arc::clone(expression).transform_up(|node| {
            let Some(column) = node.downcast_ref::<Column>() else {
                can_inline &= node.is::<Literal>() || !node.children().is_empty();
                return Ok(Transformed::no(node));
            };
            use_counts[column.index()] += 1;
            Ok(Transformed::yes(Arc::clone(&projection.expr()[column.index()].expr)))
        });
        inlined.map(|inlined| inlined.data)
    };

    let (input_schema, group_by) = (projection.input().schema(), &stock.group_by);
    let keys = group_by
        .expr()
        .iter()
        .map(|(key, name)| Ok((inline(key)?, name.clone())))
        .collect::<Result<_>>()?;
    let (nulls, sets) = (group_by.null_expr().to_vec(), group_by.groups().to_vec());
    let group_by = PhysicalGroupBy::new(keys, nulls, sets, group_by.has_grouping_set());
    let mut calls = Vec::new();
    for AggregateCall { function, filter } in &stock.calls {
        if !function.order_bys().is_empty() {
            return Ok(None);
        }
        let arguments = function.expressions().iter().map(&mut inline).collect::<Result<_>>()?;
        let function = AggregateExprBuilder::new(Arc::new(function.fun().clone()), arguments)
            .schema(Arc::clone(&input_schema))
            .with_distinct(function.is_distinct())
            .with_ignore_nulls(function.ignore_nulls())
            .alias(function.name());
        calls.push(AggregateCall {
            function: Arc::new(function.build()?),
            filter: filter.as_ref().map(&mut inline).transpose()?,
        });
    }
    for (projected, use_count) in projection.expr().iter().zip(use_counts) {
        can_inline &= !is_volatile(&projected.expr)
            && (use_count <= 1 || !has_function_call(&projected.expr)?);
    }
    Ok(can_inline.then(|| StockAggregate { group_by, calls, input_schema, ..stock.clone() }))
}

/// Whether `expression` contains a scalar function call, which is assumed to be expensive.
fn has_function_call(expression: &PhysicalExprRef) -> Result<bool> {
    expression.exists(|node| Ok(node.is::<ScalarFunctionExpr>()))
}
