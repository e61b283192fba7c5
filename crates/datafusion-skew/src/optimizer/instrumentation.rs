//! Instrumentation: wraps the top and the bottom node of each stage in [`SkewMetricsExec`].

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_plan::analyze::AnalyzeExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::explain::ExplainExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;

use crate::metrics::DataFlow;
use crate::physical_plan::MetricsRole;
use crate::physical_plan::Plan;
use crate::report::QueryTracker;
use crate::{SkewConfig, SkewMetricsExec};

/// Whether `node` is measured as a source, as some node of every instrumented plan is.
pub(super) fn is_instrumented(node: &Plan) -> bool {
    SkewMetricsExec::has_role(node, |role| matches!(role, MetricsRole::Source(_)))
}

/// Instruments `plan` as a whole query: its stages, and its root.
pub(super) fn instrument_query(plan: Plan, config: &Arc<SkewConfig>) -> Result<Plan> {
    if plan.is::<ExplainExec>() {
        return Ok(plan);
    }
    let plan = instrument_stages(plan, config, |_| false)?;
    Ok(if plan.is::<AnalyzeExec>() { plan } else { wrap_query(plan, config) })
}

/// Wraps `root` as the last stage of a query, and tracks that query's executions.
fn wrap_query(root: Plan, config: &Arc<SkewConfig>) -> Plan {
    let tracker = Arc::new(QueryTracker::new(Arc::clone(config)));
    let stage = SkewMetricsExec::wrap_stage(root, Some(DataFlow::Output));
    SkewMetricsExec::new_plan(stage, MetricsRole::Query(tracker))
}

/// Adds a pass-through node above each shuffle reader, to be measured instead of it. An executor
/// configures a reader by replacing it, which would discard the reader's own wrappers.
pub(super) fn isolate_shuffle_readers(
    plan: Plan,
    reads_shuffle: fn(&Plan) -> bool,
) -> Result<Plan> {
    let isolated = plan.transform_up(|node| {
        Ok(match reads_shuffle(&node) {
            true => Transformed::yes(Arc::new(CooperativeExec::new(node)) as Plan),
            false => Transformed::no(node),
        })
    });
    Ok(isolated?.data)
}

/// Instruments every stock stage below the top one. Adaptive operators record their own stages.
pub(super) fn instrument_stages(
    plan: Plan,
    config: &Arc<SkewConfig>,
    reads_shuffle: fn(&Plan) -> bool,
) -> Result<Plan> {
    Ok(plan
        .transform_up(|node| instrument_node(node, config, reads_shuffle).map(Transformed::yes))?
        .data)
}

/// Wraps each child of `node` that ends a stage, and `node` itself if it is a stage's source.
fn instrument_node(
    node: Plan,
    config: &Arc<SkewConfig>,
    reads_shuffle: fn(&Plan) -> bool,
) -> Result<Plan> {
    let is_exchange = node.is::<RepartitionExec>()
        || node.is::<CoalescePartitionsExec>()
        || node.is::<SortPreservingMergeExec>();
    let wrap_child = |(index, child): (usize, &Plan)| -> Plan {
        let child = Arc::clone(child);
        if is_exchange || (node.is::<HashJoinExec>() && index == 0) {
            SkewMetricsExec::wrap_stage(child, is_exchange.then_some(DataFlow::ShuffleWrite))
        } else if node.is::<AnalyzeExec>() {
            wrap_query(child, config)
        } else {
            child
        }
    };
    let children: Vec<_> = node.children().into_iter().enumerate().map(wrap_child).collect();
    let is_shuffle_read = node.is::<CooperativeExec>() && reads_shuffle(&children[0]);
    let flow = match is_exchange || is_shuffle_read {
        true => Some(DataFlow::ShuffleRead),
        false => (children.is_empty() && !reads_shuffle(&node)).then_some(DataFlow::Input),
    };
    let node = replace_children_if_necessary(node, children)?;
    Ok(match flow {
        Some(flow) => SkewMetricsExec::new_plan(node, MetricsRole::Source(flow)),
        None => node,
    })
}
