//! The shuffles that a stage reads, and which of them may be split.
//!
//! One input of a stage may be split, and the others replicated, if every operator between it and
//! the stage's writer distributes over union: the results for the splits add up to the result for
//! the whole input.

use std::sync::Arc;

use ballista_core::execution_plans::{ShuffleReaderExec, stats_for_partitions};
use ballista_core::serde::scheduler::PartitionLocation;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{JoinType, Result};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{
    CrossJoinExec, HashJoinExec, NestedLoopJoinExec, SortMergeJoinExec,
};
use datafusion::physical_plan::limit::LocalLimitExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::unnest::UnnestExec;
use datafusion::physical_plan::{Distribution, ExecutionPlan, ExecutionPlanProperties};
use datafusion_skew::SkewConfig;
use datafusion_skew::distributed::{SaltedStep, SaltedStepExec};
use datafusion_skew_core::{DataSize, ShuffleInput, StageLayout};

use crate::Plan;

/// A stage's partitioned inputs.
#[derive(Default)]
pub(super) struct StageShuffles {
    /// The id of the stage that wrote each shuffle.
    writer_stage_ids: Vec<usize>,
    sizes: Vec<ShuffleInput>,
}

/// Returns the shuffles that `stage` reads. Returns `None` unless each output partition depends
/// only on the same partition of those shuffles, and on inputs that every task reads in full.
pub(super) fn find_shuffles(stage: &Plan, config: &SkewConfig) -> Option<StageShuffles> {
    let has_volatile_expression = stage.exists(|node| {
        let stop_if =
            |found| if found { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue };
        Ok(node.apply_expressions(&mut |e| Ok(stop_if(is_volatile(e))))? == TreeNodeRecursion::Stop)
    });
    let unsplittable_reason = match config.split_broadcast {
        true => has_volatile_expression.ok()?.then_some("the stage has a volatile expression"),
        false => Some("skew.split_broadcast is off"),
    };
    let mut shuffles = StageShuffles::default();
    shuffles.visit_node(stage.children()[0], unsplittable_reason.map(Into::into))?;
    Some(shuffles).filter(|shuffles| !shuffles.writer_stage_ids.is_empty())
}

impl StageShuffles {
    /// Collects the shuffle readers below `node`, or returns `None` if the stage is unsupported.
    /// `unsplittable` is the reason why an operator above forbids splitting, if one does.
    fn visit_node(&mut self, node: &Plan, unsplittable: Option<String>) -> Option<()> {
        if let Some(reader) = node.downcast_ref::<ShuffleReaderExec>() {
            let blocks =
                reader.partition.iter().map(|blocks| blocks.iter().map(get_block_size).collect());
            let blocks = blocks.collect::<Option<_>>().filter(|_| !reader.broadcast)?;
            self.writer_stage_ids.push(reader.stage_id);
            self.sizes
                .push(ShuffleInput { block_sizes: blocks, unsplittable_reason: unsplittable });
            return Some(());
        } else if node.children().is_empty() || node.is::<RepartitionExec>() {
            return None;
        }
        let (required, partition_count) =
            (node.input_distribution_requirements(), get_partition_count(node));
        for (child_index, child) in node.children().into_iter().enumerate() {
            if !matches!(
                required.child_distribution(child_index),
                Some(Distribution::SinglePartition)
            ) {
                (get_partition_count(child) == partition_count).then_some(())?;
                self.visit_node(
                    child,
                    get_unsplittable_reason(node, child_index).or(unsplittable.clone()),
                )?;
            }
        }
        Some(())
    }

    pub(super) fn sizes(&self) -> &[ShuffleInput] {
        &self.sizes
    }

    /// Returns `stage` with its shuffle readers rewritten so that partition `i` reads the blocks
    /// that `layout` assigns to task `i`.
    ///
    /// The partition count is unchanged, though trailing partitions may be empty and never run.
    /// Later stages expect that count, and a rollback assumes it is the number that was written.
    pub(super) fn apply_layout(&self, stage: &Plan, layout: &StageLayout) -> Result<Plan> {
        let rewritten = Arc::clone(stage).transform_up(|node| {
            let found = node.downcast_ref::<ShuffleReaderExec>().and_then(|reader| {
                Some((reader, self.writer_stage_ids.iter().position(|&id| id == reader.stage_id)?))
            });
            let Some((reader, input_index)) = found else { return Ok(Transformed::no(node)) };
            let get_block = |&(partition, block_index): &(usize, usize)| {
                reader.partition[partition][block_index].clone()
            };
            let mut blocks: Vec<_> = layout
                .tasks
                .iter()
                .map(|task| task[input_index].iter().map(get_block).collect())
                .collect();
            blocks.resize(reader.partition.len(), Vec::new());
            let (schema, partitioning) = (reader.schema(), node.output_partitioning().clone());
            let reader = ShuffleReaderExec::try_new(reader.stage_id, blocks, schema, partitioning)?;
            Ok(Transformed::yes(Arc::new(reader)))
        });
        Ok(rewritten?.data)
    }
}

fn get_partition_count(node: &Plan) -> usize {
    node.output_partitioning().partition_count()
}

/// Returns the rows and bytes of a shuffle block, if its writer recorded both.
fn get_block_size(block: &PartitionLocation) -> Option<DataSize> {
    let size = stats_for_partitions(0, std::iter::once(block.partition_stats));
    let (rows, bytes) = (size.num_rows.get_value()?, size.total_byte_size.get_value()?);
    Some(DataSize { row_count: *rows as u64, byte_count: *bytes as u64 })
}

/// Returns why the partitions of input `child_index` of `node` cannot be split, or `None` if they
/// can.
fn get_unsplittable_reason(node: &Plan, child_index: usize) -> Option<String> {
    let join_type = (node.downcast_ref::<HashJoinExec>().map(|join| *join.join_type()))
        .or(node.downcast_ref::<SortMergeJoinExec>().map(|join| join.join_type))
        .or(node.downcast_ref::<NestedLoopJoinExec>().map(|join| *join.join_type()));
    if let Some(join_type) = join_type {
        use JoinType::*;
        let is_splittable = matches!(
            (join_type, child_index),
            (Inner, _)
                | (Left | LeftSemi | LeftAnti | LeftMark, 0)
                | (Right | RightSemi | RightAnti | RightMark, 1)
        );
        let reason =
            format!("a {join_type} join must know if a row of its other side has any match");
        return (!is_splittable).then_some(reason);
    }
    let is_row_wise = node.is::<ProjectionExec>()
        || node.is::<FilterExec>()
        || node.is::<UnnestExec>()
        || node.is::<CrossJoinExec>()
        || node.is::<CooperativeExec>();
    // A later stage merges the per-partition results of these operators.
    let is_merged_later = node.is::<SortExec>()
        || node.is::<LocalLimitExec>()
        || node
            .downcast_ref::<AggregateExec>()
            .is_some_and(|a| *a.mode() == AggregateMode::Partial)
        || node.downcast_ref::<SaltedStepExec>().is_some_and(|s| s.step() != SaltedStep::Merge);
    (!is_row_wise && !is_merged_later)
        .then(|| format!("{} needs each key in one task", node.name()))
}
