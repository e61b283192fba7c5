//! The stock operators that an adaptive node has replaced.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;

use crate::physical_plan::Plan;

/// The subtree that an adaptive node replaces. It runs in place of the node if that may not fit in
/// memory, and it is what datafusion-proto encodes.
#[derive(Debug)]
pub(crate) struct StockPlan {
    /// The topmost of the replaced operators.
    pub(crate) root: Plan,
    /// The node's inputs before they were rewritten. Each is a descendant of `root`, or projections
    /// of one from between which a sort was removed.
    pub(crate) inputs: Vec<Plan>,
    /// Whether `root` may need much less memory than its replacement.
    pub(crate) is_fallback: bool,
}

/// Copies the tree at `node`, with the first node of each pair in `replacements` replaced by the
/// second.
pub(super) fn replace_descendants(node: &Plan, replacements: &[(&Plan, Plan)]) -> Result<Plan> {
    if let Some((_, new)) = replacements.iter().find(|(old, _)| Arc::ptr_eq(old, node)) {
        return Ok(Arc::clone(new));
    }
    let children =
        node.children().into_iter().map(|child| replace_descendants(child, replacements));
    replace_children_if_necessary(Arc::clone(node), children.collect::<Result<_>>()?)
}

#[cfg(feature = "proto")]
mod restore {
    use datafusion::common::config::OptimizerOptions;
    use datafusion::common::plan_err;
    use datafusion::common::tree_node::TreeNode;
    use datafusion::physical_optimizer::sanity_checker::check_plan_tree_sanity;
    use datafusion::physical_plan::projection::ProjectionExec;

    use super::*;
    use crate::physical_plan::{SkewMetricsExec, get_driver};

    impl StockPlan {
        /// Returns the stock operators over the node's current `inputs`, which a later rule may have
        /// changed. It has no adaptive node at any depth.
        pub(in crate::physical_plan) fn restore(&self, inputs: &[Plan]) -> Result<Plan> {
            let mut replacements = Vec::new();
            for (mut old, new) in self.inputs.iter().zip(inputs) {
                let mut new = restore_tree(new)?;
                // `root` has its own copy of such projections, with the sort below them.
                while !self.root.exists(|node| Ok(Arc::ptr_eq(node, old)))? {
                    let [old_projection, new_projection] = [old, &new]
                        .map(|plan| plan.downcast_ref::<ProjectionExec>().map(|node| node.expr()));
                    if old_projection.is_none() || old_projection != new_projection {
                        let (root_name, input_name) = (self.root.name(), new.name());
                        return plan_err!(
                            "cannot restore {root_name} over the changed input {input_name}"
                        );
                    }
                    (old, new) = (old.children()[0], Arc::clone(new.children()[0]));
                }
                replacements.push((old, new));
            }
            let restored = replace_descendants(&self.root, &replacements)?;
            // The stock operators may rely on an order that the changed inputs lack.
            check_plan_tree_sanity(&restored, &OptimizerOptions::default())?;
            Ok(restored)
        }
    }

    fn restore_tree(plan: &Plan) -> Result<Plan> {
        if let Some(driver) = get_driver(plan) {
            return driver.stock.restore(&driver.inputs);
        }
        let node = SkewMetricsExec::get_measured_node(plan);
        let children = node.children().into_iter().map(restore_tree).collect::<Result<_>>()?;
        replace_children_if_necessary(Arc::clone(node), children)
    }
}
