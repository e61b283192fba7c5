//! The partitioning and ordering that a node's ancestors require, and the removal of the exchanges
//! and sorts that only a replaced node required.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_expr::AcrossPartitions;
use datafusion::physical_expr::expressions::UnKnownColumn;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::union::InterleaveExec;
use datafusion::physical_plan::{Distribution, ExecutionPlanProperties, Partitioning};

use crate::physical_plan::Plan;
use crate::physical_plan::PlanResult;

/// The output properties of a node that its ancestors may rely on. An adaptive operator guarantees
/// neither partitioning nor ordering, so they are enforced above it.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct RequiredProperties {
    partitioning: bool,
    ordering: bool,
    /// A column index, and the maximum value that the parent filter accepts in that column.
    pub(super) rank_limit: Option<(usize, u64)>,
}

impl RequiredProperties {
    /// The requirements of a query's root. The caller can observe an order only in a single
    /// partition.
    pub(super) fn for_root(root: &Plan) -> Self {
        Self { ordering: root.output_partitioning().partition_count() == 1, ..Self::default() }
    }

    /// Given that `self` is required of the stock node `parent`, returns what is required of its
    /// child at `index`.
    pub(super) fn for_child(self, parent: &Plan, index: usize) -> Self {
        let distributions = parent.input_distribution_requirements();
        let partitioning = match distributions.child_distribution(index) {
            Some(Distribution::UnspecifiedDistribution) => {
                parent.is::<InterleaveExec>()
                    || (self.partitioning && !parent.is::<RepartitionExec>())
            }
            Some(Distribution::SinglePartition) | None => false,
            Some(_) => true,
        };
        // A merge declares its input's full ordering. If it merges on only a prefix, that is true
        // only while rows with equal prefixes are in one partition.
        let merges_on_prefix =
            parent.downcast_ref::<SortPreservingMergeExec>().is_some_and(|merge| {
                merge
                    .input()
                    .output_ordering()
                    .is_some_and(|order| order.len() > merge.expr().len())
            });
        let has_limit = parent.fetch().is_some() || parent.is::<GlobalLimitExec>();
        let maintains_order = parent.maintains_input_order()[index] && !parent.is::<SortExec>();
        let requires_order = parent.required_input_ordering()[index].is_some();
        Self {
            partitioning: partitioning || merges_on_prefix,
            ordering: requires_order || (maintains_order && (self.ordering || has_limit)),
            rank_limit: super::rewrite::window::get_upper_bound(parent),
        }
    }

    /// Whether the ordering of `node` must be preserved. If the node has a `fetch`, its ordering
    /// determines which rows it returns.
    fn requires_ordering_of(self, node: &Plan) -> bool {
        let constants = node.equivalence_properties().constants();
        let has_partition_constants = node.output_partitioning().partition_count() > 1
            && constants
                .iter()
                .any(|constant| constant.across_partitions == AcrossPartitions::Heterogeneous);
        (self.ordering || node.fetch().is_some())
            && (node.output_ordering().is_some() || has_partition_constants)
    }

    /// Returns a skip reason if the required properties of `node` cannot be enforced above its
    /// replacement. An ordering can be enforced only if `allows_sort`.
    pub(super) fn check_enforceable(self, node: &Plan, allows_sort: bool) -> PlanResult<()> {
        if self.partitioning && matches!(node.output_partitioning(), Partitioning::Range(_)) {
            return Err("an operator above relies on its range partitioning".into());
        }
        let has_single_ordering = node.equivalence_properties().oeq_class().len() == 1;
        if self.requires_ordering_of(node) && !(allows_sort && has_single_ordering) {
            return Err("the query relies on its output ordering".into());
        }
        Ok(())
    }

    /// Adds the exchange, sort and limit above `node` that give it the required properties and the
    /// `fetch` of `replaced`.
    pub(super) fn enforce_requirements(self, mut node: Plan, replaced: &Plan) -> Result<Plan> {
        if let partitioning @ Partitioning::Hash(keys, 2..) = replaced.output_partitioning()
            && self.partitioning
            && !keys.iter().any(|key| key.is::<UnKnownColumn>())
        {
            node = Arc::new(RepartitionExec::try_new(node, partitioning.clone())?);
        }
        if let Some(ordering) =
            replaced.output_ordering().filter(|_| self.requires_ordering_of(replaced))
        {
            let sort = SortExec::new(ordering.clone(), node).with_preserve_partitioning(true);
            node = Arc::new(sort.with_fetch(replaced.fetch()));
        } else if let Some(fetch) = replaced.fetch() {
            node = Arc::new(LocalLimitExec::new(node, fetch));
        }
        Ok(node)
    }
}

/// Removes the hash exchanges, merges and sorts at the top of `input`, which an adaptive operator
/// does not need. Also returns whether a sort was removed.
pub(crate) fn strip_exchanges(mut input: &Plan) -> (Plan, bool) {
    let mut removed_sort = false;
    loop {
        // DataFusion pushes sorts below projections.
        if input.is::<ProjectionExec>()
            && let (child, true) = strip_exchanges(input.children()[0])
            && let Ok(projected) = replace_children_if_necessary(Arc::clone(input), vec![child])
        {
            return (projected, true);
        }
        if input.fetch().is_some() || !is_exchange_or_sort(input) {
            return (Arc::clone(input), removed_sort);
        }
        removed_sort |= input.is::<SortExec>();
        input = input.children()[0];
    }
}

/// Whether the root of `plan` is a hash exchange, a merge of partitions, or a sort.
pub(super) fn is_exchange_or_sort(plan: &Plan) -> bool {
    let is_hash_exchange = (plan.downcast_ref::<RepartitionExec>())
        .is_some_and(|exchange| matches!(exchange.partitioning(), Partitioning::Hash(..)));
    let is_merge = plan.is::<CoalescePartitionsExec>() || plan.is::<SortPreservingMergeExec>();
    is_hash_exchange || is_merge || plan.is::<SortExec>()
}
