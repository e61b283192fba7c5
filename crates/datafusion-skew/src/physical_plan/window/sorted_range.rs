//! Sorted ranges of rows, and the list through which a range reads its neighbours.

use std::ops::Range;

use datafusion::arrow::array::{ArrayRef, Int64Array};
use itertools::Either;

use crate::memory::SpillableBuffer;

/// The sorted rows of a cold bucket or of one split of a hot partition, prepared for a step.
///
/// Per-row data is in spillable buffers. The summaries that every other range reads are small, and
/// stay in memory.
#[derive(Debug)]
pub(super) struct SortedRange {
    pub(super) rows: SpillableBuffer,
    /// For a cold bucket, the start of each window partition, followed by the end of the last.
    /// `None` for a range of a hot partition.
    pub(super) partition_offsets: Option<Vec<u32>>,
    /// One entry for each call of the step.
    pub(super) call_inputs: Vec<CallInput>,
}

/// One call's input in one range. Evaluating the call on any range of the list may read it.
#[derive(Debug)]
pub(super) struct CallInput {
    /// The call's argument or, for an aggregate, each row's state.
    pub(super) values: SpillableBuffer,
    /// With `IGNORE NULLS`, `values` omits NULLs, and this has the number of non-NULL values before
    /// each row.
    pub(super) non_null_prefix_counts: SpillableBuffer,
    /// For an aggregate over a hot partition, one row with the merged state of the whole range.
    pub(super) range_state: Vec<ArrayRef>,
    /// The start of each peer group (rows with equal sort keys), followed by the end of the last.
    /// Empty unless the call reads the sort keys.
    pub(super) peer_offsets: SpillableBuffer,
    /// The sort key of each row, if the frame has a `RANGE` offset.
    pub(super) range_keys: SpillableBuffer,
    /// The last of `range_keys`, so that ranges can be binary-searched without loading them.
    pub(super) last_range_key: Int64Array,
}

/// All ranges of a hot partition in sort order, or the single range of a cold bucket. A *position*
/// is a row's index in the concatenation of the ranges.
#[derive(Debug)]
pub(super) struct SortedRangeList {
    ranges: Vec<SortedRange>,
    /// The first position of each range, followed by the total row count.
    offsets: Vec<usize>,
}

impl SortedRangeList {
    pub(super) fn new(ranges: Vec<SortedRange>) -> Self {
        let mut offsets = vec![0];
        ranges.iter().for_each(|range| {
            offsets.push(offsets[offsets.len() - 1] + range.rows.row_count() as usize)
        });
        Self { ranges, offsets }
    }

    pub(super) fn ranges(&self) -> &[SortedRange] {
        &self.ranges
    }

    pub(super) fn get_range(&self, range_index: usize) -> &SortedRange {
        &self.ranges[range_index]
    }

    /// Returns the positions of the rows in a range.
    pub(super) fn get_positions(&self, range_index: usize) -> Range<usize> {
        self.offsets[range_index]..self.offsets[range_index + 1]
    }

    /// Returns the (range index, row in that range) of `position`, checking `likely_range` first.
    /// The position after the last row gives the index after the last range.
    #[inline]
    pub(super) fn locate_position(&self, position: usize, likely_range: usize) -> (usize, usize) {
        let range_index = match self.get_positions(likely_range).contains(&position) {
            true => likely_range,
            false => self.offsets.partition_point(|&start| start <= position) - 1,
        };
        (range_index, position - self.offsets[range_index])
    }

    /// For each window partition with rows in a range, yields the positions of those rows, and the
    /// positions of the whole partition.
    pub(super) fn iter_partitions(
        &self,
        range_index: usize,
    ) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        match &self.ranges[range_index].partition_offsets {
            Some(offsets) => Either::Left(offsets.windows(2).map(|bounds| {
                let rows = bounds[0] as usize..bounds[1] as usize;
                (rows.clone(), rows)
            })),
            None => Either::Right(std::iter::once((
                self.get_positions(range_index),
                0..self.offsets[self.ranges.len()],
            ))),
        }
    }
}
