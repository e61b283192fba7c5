//! The rewrite of windows, with the projections around them and a filter on their rank.

use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, Literal};
use datafusion::physical_expr::{PhysicalExprRef, split_conjunction};
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::{ExecutionPlanProperties, WindowExpr};

use crate::optimizer::required_properties::strip_exchanges;
use crate::optimizer::skew_rule::Replacement;
use crate::physical_plan::Plan;
use crate::physical_plan::PlanResult;
use crate::physical_plan::window::{StockWindowStep, WindowOperator};
use crate::{Mode, SkewConfig};

/// Returns the window expressions of `plan`, if it is a stock window node.
pub(crate) fn get_window_calls(plan: &Plan) -> Option<&[Arc<dyn WindowExpr>]> {
    let bounded =
        plan.downcast_ref::<BoundedWindowAggExec>().map(BoundedWindowAggExec::window_expr);
    bounded.or_else(|| plan.downcast_ref::<WindowAggExec>().map(WindowAggExec::window_expr))
}

pub(crate) fn is_window(plan: &Plan) -> bool {
    get_window_calls(plan).is_some()
}

/// Whether `plan` is a chain of projections over a window. They determine which columns the window
/// must buffer.
pub(crate) fn is_window_projection(plan: &Plan) -> bool {
    plan.downcast_ref::<ProjectionExec>().is_some_and(|projection| {
        is_window(projection.input()) || is_window_projection(projection.input())
    })
}

/// Plans one replacement for all windows from `plan` down that share a sort. `rank_limit` is
/// [`get_upper_bound`] of the parent.
pub(crate) fn plan_replacement(
    plan: &Plan,
    rank_limit: Option<(usize, u64)>,
    config: &SkewConfig,
) -> PlanResult<Replacement> {
    if !config.windows {
        return Err("skew.windows is off".into());
    }
    let (mut steps, mut lowest_window, mut node) = (Vec::new(), plan, plan);
    while is_window(node) || is_window_projection(node) {
        let input = node.children()[0].schema();
        steps.push(match node.downcast_ref::<ProjectionExec>() {
            Some(projection) => StockWindowStep::Project(
                input,
                projection.expr().iter().map(|projected| Arc::clone(&projected.expr)).collect(),
            ),
            None => {
                StockWindowStep::Window(input, get_window_calls(node).unwrap_or_default().to_vec())
            }
        });
        (lowest_window, node) = (node, node.children()[0]);
    }
    steps.reverse();
    let (input, removed_sort) = strip_exchanges(node);
    let mut window = WindowOperator::try_new(steps, plan.schema(), rank_limit, config)?;
    if window.requires_sort() && !removed_sort {
        return Err("its input needs no sort".into());
    }
    if plan.output_partitioning().partition_count() == 1 {
        window.maintain_order_if_sorted_by(node.output_ordering());
    }
    // The adaptive window sorts too, so a sort above it would be a net loss.
    Ok(Replacement::new(
        window,
        lowest_window,
        vec![input],
        removed_sort && config.mode == Mode::Force,
    ))
}

/// If `plan` is a filter with an upper bound on a `UInt64` column, returns the column's index and
/// the maximum value accepted.
pub(crate) fn get_upper_bound(plan: &Plan) -> Option<(usize, u64)> {
    let get_bound = |condition: &PhysicalExprRef| {
        let comparison = condition.downcast_ref::<BinaryExpr>()?;
        let column = comparison.left().downcast_ref::<Column>()?.index();
        let limit = comparison.right().downcast_ref::<Literal>()?.value();
        let ScalarValue::UInt64(Some(limit)) = limit else { return None };
        match comparison.op() {
            Operator::LtEq | Operator::Eq => Some((column, *limit)),
            Operator::Lt => Some((column, limit.saturating_sub(1))),
            _ => None,
        }
    };
    split_conjunction(plan.downcast_ref::<FilterExec>()?.predicate())
        .into_iter()
        .find_map(get_bound)
}
