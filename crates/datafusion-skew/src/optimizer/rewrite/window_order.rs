//! The rewrite of an `ORDER BY` that the stock plan satisfies with the sort below a window.
//!
//! Such a query relies on the window's output ordering, which the adaptive window does not
//! maintain. Sorting its output is still faster than the stock window, and a filter has often
//! removed most rows by then.

use std::ops::RangeInclusive;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;

use super::window;
use crate::physical_plan::Plan;

/// The limits that are pushed into the sort. A top-k sort cannot spill, so any other limit is
/// applied only by the merge.
const TOP_K_FETCH_RANGE: RangeInclusive<usize> = 1..=1024;

/// If `plan` is a sort-preserving merge of a window's partitions, returns that merge over a new
/// sort. `rewrite` produces the sort's input, and need not maintain any ordering.
pub(crate) fn sort_above_window(
    plan: &Plan,
    rewrite: impl FnOnce(&Plan) -> Result<Plan>,
) -> Result<Option<Plan>> {
    let Some(merge) = plan.downcast_ref::<SortPreservingMergeExec>() else { return Ok(None) };
    let Some(stock) = match_window_input(merge.input(), plan.fetch()) else { return Ok(None) };
    let input = rewrite(&stock)?;
    if input.equivalence_properties().ordering_satisfy(merge.expr().clone())? {
        return replace_children_if_necessary(Arc::clone(plan), vec![input]).map(Some);
    }
    // The stock merge also declares the rest of the window's ordering, which ancestors may rely on.
    let mut order = merge.expr().clone();
    order.extend(stock.output_ordering().into_iter().flatten().cloned());
    let sort = SortExec::new(order.clone(), input).with_preserve_partitioning(true);
    let sort = sort.with_fetch(plan.fetch().filter(|fetch| TOP_K_FETCH_RANGE.contains(fetch)));
    Ok(Some(Arc::new(SortPreservingMergeExec::new(order, Arc::new(sort)).with_fetch(plan.fetch()))))
}

/// Returns `plan` if it is a window under only projections and filters. A filter's limit relies on
/// the ordering, so it is removed, which is valid only if the merge's `fetch` is no larger.
fn match_window_input(plan: &Plan, fetch: Option<usize>) -> Option<Plan> {
    if window::is_window(plan) {
        return Some(Arc::clone(plan));
    }
    let node = match plan.fetch() {
        _ if !plan.is::<FilterExec>() && !plan.is::<ProjectionExec>() => return None,
        None => Arc::clone(plan),
        Some(node_fetch) => {
            plan.with_fetch(None).filter(|_| fetch.is_some_and(|fetch| fetch <= node_fetch))?
        }
    };
    // A limit below a filter is not implied by `fetch`, because the filter may drop rows.
    let fetch = fetch.filter(|_| plan.is::<ProjectionExec>());
    let child = match_window_input(node.children()[0], fetch)?;
    replace_children_if_necessary(node, vec![child]).ok()
}
