//! What the readers of a stage require of its output, which limits how the stage may be rewritten.

use ballista_core::execution_plans::{
    ShuffleReaderExec, SortShuffleWriterExec, UnresolvedShuffleExec,
};
use ballista_scheduler::state::execution_graph::ExecutionGraph;
use ballista_scheduler::state::execution_stage::RunningStage;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;

/// The output properties that a reader requires. Each variant includes those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ReaderRequirement {
    /// Only the multiset of rows.
    Rows,
    /// Also the order of rows within each partition.
    Ordering,
    /// Also the assignment of rows to partitions.
    Partitioning,
}

impl ReaderRequirement {
    /// Returns the strictest requirement of any reader of `stage`.
    pub(super) fn for_stage(graph: &dyn ExecutionGraph, stage: &RunningStage) -> Self {
        if stage.plan.is::<SortShuffleWriterExec>() {
            return Self::Rows;
        }
        let readers = stage.output_links.iter().filter_map(|id| graph.stages().get(id));
        let minimum = if stage.partitions == 1 { Self::Ordering } else { Self::Rows };
        readers
            .filter_map(|reader| find_requirement(reader.plan(), stage.stage_id))
            .fold(minimum, Ord::max)
    }
}

/// Returns what the subtree of `node` requires of stage `stage_id`, or `None` if it does not read
/// it.
fn find_requirement(node: &dyn ExecutionPlan, stage_id: usize) -> Option<ReaderRequirement> {
    node.children().into_iter().find_map(|child| {
        let source = (child.downcast_ref::<UnresolvedShuffleExec>())
            .map(|reader| (reader.stage_id, reader.broadcast))
            .or(child.downcast_ref::<ShuffleReaderExec>().map(|r| (r.stage_id, r.broadcast)));
        match source.filter(|(stage, _)| *stage == stage_id) {
            None => find_requirement(child.as_ref(), stage_id),
            Some((_, true)) => Some(ReaderRequirement::Rows),
            Some(_) if node.is::<CoalescePartitionsExec>() => Some(ReaderRequirement::Rows),
            Some(_) if node.is::<SortPreservingMergeExec>() => Some(ReaderRequirement::Ordering),
            Some(_) => Some(ReaderRequirement::Partitioning),
        }
    })
}
