//! Sorts the window's cold buckets and splits, and runs its steps on them.

use std::sync::Arc;

use datafusion::common::Result;

use super::WindowOperator;
use super::sorted_range::{SortedRange, SortedRangeList};
use crate::execution::OperatorContext;
use crate::hash_table::KeyHashTable;
use crate::kernels::Chunk;
use crate::memory::SpillableBuffer;
use crate::shuffle::PartitionedRows;
use crate::sort::GroupedRowIndices;

/// A unit of work for an output stream.
pub(super) enum WindowMorsel {
    /// An unsorted cold bucket. One task sorts it and runs every step while it is in cache.
    Cold(SpillableBuffer),
    /// The ranges of a hot partition, and the index of the one on which to run the last step.
    Hot(Arc<SortedRangeList>, usize),
}

/// The cost of an unsorted row relative to a sorted one. Sorting dominates a window's run time.
const UNSORTED_ROW_COST: u64 = 3;

impl WindowOperator {
    /// Sorts a cold bucket or, if `is_hot`, a split, and prepares it for the first step.
    fn sort_range(
        &self,
        context: &OperatorContext,
        rows: SpillableBuffer,
        is_hot: bool,
    ) -> Result<SortedRange> {
        let (mut rows, _reservation) = rows.read_concatenated()?;
        let mut grouped_rows = if is_hot {
            GroupedRowIndices::from_single_group(rows.row_count)
        } else {
            let (partition_ids, first_rows) = KeyHashTable::default()
                .intern(&self.key_encoder.encode(&rows.columns, rows.row_count)?);
            rows = rows.skip_columns(self.partition_keys.len());
            GroupedRowIndices::new(&partition_ids, first_rows.len())
        };
        self.create_sorter(self.sort_keys.len()).sort_groups(
            &rows.columns,
            &mut grouped_rows,
            2,
        )?;
        let rows = self.restore_input_columns(&rows).take(grouped_rows.row_indices)?;
        self.steps[0].prepare_range(
            &context.memory,
            rows,
            (!is_hot).then_some(grouped_rows.offsets),
        )
    }

    /// Evaluates step `next_step - 1` on one range, and prepares the result for `next_step`.
    fn advance_step(
        &self,
        context: &OperatorContext,
        next_step: usize,
        ranges: &SortedRangeList,
        range_index: usize,
    ) -> Result<SortedRange> {
        let rows = self.steps[next_step - 1].evaluate_range(ranges, range_index)?;
        self.steps[next_step].prepare_range(
            &context.memory,
            rows,
            ranges.get_range(range_index).partition_offsets.clone(),
        )
    }

    /// Sorts the hot partitions' splits, and runs every step but the last on them. Each step is a
    /// stage, since a range reads its neighbours. Returns the remaining work with its costs.
    pub(super) async fn prepare_morsels(
        self: &Arc<Self>,
        context: &OperatorContext,
        partitioned: PartitionedRows,
    ) -> Result<Vec<(u64, WindowMorsel)>> {
        let (mut lengths, mut unsorted) = (Vec::new(), Vec::new());
        for mut group in partitioned.hot_keys {
            group.splits.retain(|rows| rows.row_count() > 0);
            lengths.push(group.splits.len());
            unsorted.extend(group.splits.into_iter().map(|rows| (rows.row_count(), rows)));
        }
        let (operator, worker_context) = (Arc::clone(self), context.clone());
        let sort = move |rows| operator.sort_range(&worker_context, rows, true);
        let mut ranges = context.stages.map_parallel("window: sort", unsorted, sort).await?;
        for next_step in 1..self.steps.len() {
            let (operator, worker_context) = (Arc::clone(self), context.clone());
            let advance = move |(list, index): (Arc<SortedRangeList>, _)| {
                operator.advance_step(&worker_context, next_step, &list, index)
            };
            ranges = context
                .stages
                .map_parallel("window: evaluate", group_ranges(ranges, &lengths), advance)
                .await?;
        }
        let cold = partitioned.cold_buckets.into_iter().filter(|rows| rows.row_count() > 0);
        let cold =
            cold.map(|rows| (UNSORTED_ROW_COST * rows.row_count(), WindowMorsel::Cold(rows)));
        let hot = group_ranges(ranges, &lengths).into_iter();
        Ok(cold
            .chain(hot.map(|(size, (list, index))| (size, WindowMorsel::Hot(list, index))))
            .collect())
    }

    /// Runs the remaining steps on `morsel`, and returns its output rows.
    pub(super) fn evaluate_morsel(
        &self,
        context: &OperatorContext,
        morsel: WindowMorsel,
    ) -> Result<Chunk> {
        let last_step = &self.steps[self.steps.len() - 1];
        match morsel {
            WindowMorsel::Hot(ranges, index) => last_step.evaluate_range(&ranges, index),
            WindowMorsel::Cold(rows) => {
                let mut ranges = SortedRangeList::new(vec![self.sort_range(context, rows, false)?]);
                for next_step in 1..self.steps.len() {
                    ranges = SortedRangeList::new(vec![
                        self.advance_step(context, next_step, &ranges, 0)?,
                    ]);
                }
                last_step.evaluate_range(&ranges, 0)
            }
        }
    }
}

/// Groups consecutive `ranges` into lists of the given `lengths`. Returns, for each range, its row
/// count, its list, and its index in that list.
fn group_ranges(
    ranges: Vec<SortedRange>,
    lengths: &[usize],
) -> Vec<(u64, (Arc<SortedRangeList>, usize))> {
    let mut ranges = ranges.into_iter();
    let entries = lengths.iter().flat_map(|&length| {
        let list = Arc::new(SortedRangeList::new(ranges.by_ref().take(length).collect()));
        (0..length)
            .map(move |index| (list.get_positions(index).len() as u64, (Arc::clone(&list), index)))
    });
    entries.collect()
}
