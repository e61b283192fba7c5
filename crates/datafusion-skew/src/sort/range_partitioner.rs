//! Range partitioning of the rows of several groups by a sort key.

use std::cmp::Ordering;
use std::ops::Range;

use datafusion::arrow::array::ArrayRef;
use datafusion::common::Result;

use super::normalized_keys::NormalizedKeys;
use super::prefix_sort::{PrefixSorter, compare_rows};

/// Assigns rows to ranges of a sort key. Each group (a hot key) has its own sorted split points,
/// and `n` split points give it `n + 1` ranges.
#[derive(Debug)]
pub(crate) struct RangePartitioner {
    sorter: PrefixSorter,
    /// The sort key columns, with one row per split point, ordered by group and then by sort key.
    split_points: Vec<ArrayRef>,
    /// The normalized key of each split point's first column.
    normalized_keys: Vec<u64>,
    /// Whether split points with equal normalized keys are equal in the first column.
    is_exact: bool,
    group_indexes: Vec<SplitPointIndex>,
    /// Whether rows that equal a split point (its peers) may go to the ranges on both sides of it.
    splits_peers: bool,
}

/// Narrows the binary search over one group's split points.
///
/// The interval between their min and max normalized key is divided into slots of equal width. Most
/// slots contain no split point, so most rows need no search.
#[derive(Debug)]
struct SplitPointIndex {
    /// The index of the group's first row in [`RangePartitioner::split_points`].
    first_split_point: usize,
    min_key: u64,
    /// The base-2 logarithm of the slot width.
    slot_shift: u32,
    /// The number of split points before each slot, followed by their total number.
    slot_offsets: Vec<u16>,
}

impl SplitPointIndex {
    /// This is high because the normalized keys of floats get denser as the values grow, which
    /// leaves most slots unused.
    const SLOTS_PER_SPLIT_POINT: usize = 128;
    /// Keeps `slot_offsets` within the L1 cache.
    const MAX_SLOT_COUNT: usize = 16_384;

    /// Indexes the split points whose normalized keys are `normalized_keys[group_range]`.
    fn new(normalized_keys: &[u64], group_range: Range<usize>) -> Self {
        let (first_split_point, keys) = (group_range.start, &normalized_keys[group_range]);
        let (min_key, max_key) = keys.first().zip(keys.last()).map_or((0, 0), |(a, b)| (*a, *b));
        let slot_count = (Self::SLOTS_PER_SPLIT_POINT * keys.len().max(1))
            .min(Self::MAX_SLOT_COUNT)
            .next_power_of_two();
        let slot_shift =
            (u64::BITS - (max_key - min_key).leading_zeros()).saturating_sub(slot_count.ilog2());
        let count_before =
            |slot| keys.partition_point(|key| (key - min_key) >> slot_shift < slot) as u16;
        Self {
            first_split_point,
            min_key,
            slot_shift,
            slot_offsets: (0..=slot_count as u64).map(count_before).collect(),
        }
    }

    /// Returns the indices, within the group, of the split points in the slot of `normalized_key`.
    #[inline]
    fn get_candidate_range(&self, normalized_key: u64) -> Range<usize> {
        let last_slot = self.slot_offsets.len() as u64 - 2;
        let slot = (normalized_key.saturating_sub(self.min_key) >> self.slot_shift).min(last_slot)
            as usize;
        self.slot_offsets[slot].into()..self.slot_offsets[slot + 1].into()
    }
}

impl RangePartitioner {
    /// Creates a partitioner in which group `g` has the rows `group_ranges[g]` of `split_points`.
    pub(crate) fn new(
        sorter: PrefixSorter,
        split_points: Vec<ArrayRef>,
        group_ranges: Vec<Range<usize>>,
        splits_peers: bool,
    ) -> Result<Self> {
        let NormalizedKeys { words, is_exact } =
            NormalizedKeys::new(&split_points[0], sorter.0[0], false)?;
        let group_indexes =
            group_ranges.into_iter().map(|range| SplitPointIndex::new(&words, range)).collect();
        Ok(Self {
            sorter,
            split_points,
            normalized_keys: words,
            is_exact,
            group_indexes,
            splits_peers,
        })
    }

    /// Returns a function from `(group, row)` to the index of the range that contains that row of
    /// `columns`, which is the number of the group's split points that sort before the row.
    pub(crate) fn create_range_lookup(
        &self,
        columns: &[ArrayRef],
    ) -> Result<impl Fn(usize, usize) -> usize> {
        let NormalizedKeys { words, is_exact } =
            NormalizedKeys::new(&columns[0], self.sorter.0[0], false)?;
        let null_count =
            self.split_points[0].logical_null_count() + columns[0].logical_null_count();
        let skips_comparators =
            is_exact && self.is_exact && null_count == 0 && self.sorter.column_count() == 1;
        let comparators = self.sorter.create_comparators(&self.split_points, columns)?;
        Ok(move |group: usize, row: usize| {
            let (index, key) = (&self.group_indexes[group], words[row]);
            let Range { start: mut low, end: mut high } = index.get_candidate_range(key);
            // Each tie consumes one bit of the row index as the direction of the search.
            let mut tie_bits = if self.splits_peers { row } else { 0 };
            while low < high {
                let middle = low.midpoint(high);
                let split_point = index.first_split_point + middle;
                let ordering = match self.normalized_keys[split_point].cmp(&key) {
                    Ordering::Equal if !skips_comparators => {
                        compare_rows(&comparators, split_point, row)
                    }
                    ordering => ordering,
                };
                let is_after = ordering.is_lt() || (ordering.is_eq() && tie_bits & 1 == 1);
                tie_bits >>= u32::from(ordering.is_eq());
                (low, high) = if is_after { (middle + 1, high) } else { (low, middle) };
            }
            low
        })
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::UInt32Array;
    use datafusion::arrow::compute::{sort, take};

    use super::*;
    use crate::kernels::test_arrays::{SORT_OPTIONS, generate_arrays};

    #[test]
    fn ranges_match_a_linear_search_for_every_type() {
        // Three groups, of which the second has no split point and the third has a duplicate.
        let ranks = UInt32Array::from(vec![10, 40, 80, 120, 190, 60, 60, 150]);
        let group_ranges = vec![0..5, 5..5, 5..8];
        for (column, options) in itertools::iproduct!(generate_arrays(200), SORT_OPTIONS) {
            let sorter = PrefixSorter(vec![options]);
            let sorted = sort(&column, Some(options)).unwrap();
            let split_points = vec![take(&sorted, &ranks, None).unwrap()];
            let columns = [column];
            let comparators = sorter.create_comparators(&split_points, &columns).unwrap();
            for splits_peers in [false, true] {
                let (points, ranges) = (split_points.clone(), group_ranges.clone());
                let partitioner =
                    RangePartitioner::new(sorter.clone(), points, ranges, splits_peers).unwrap();
                let get_range = partitioner.create_range_lookup(&columns).unwrap();
                for (group, row) in itertools::iproduct!(0..3, 0..200) {
                    let count_points = |accept: fn(Ordering) -> bool| {
                        let points = group_ranges[group].clone();
                        points
                            .filter(|&point| accept(compare_rows(&comparators, point, row)))
                            .count()
                    };
                    let min = count_points(Ordering::is_lt);
                    let max = if splits_peers { count_points(Ordering::is_le) } else { min };
                    let (actual, data_type) = (get_range(group, row), columns[0].data_type());
                    assert!((min..=max).contains(&actual), "{data_type} {options}, row {row}");
                }
            }
        }
    }

    #[test]
    fn peers_spread_over_the_ranges_between_equal_split_points() {
        let create_column =
            |len| -> ArrayRef { std::sync::Arc::new(UInt32Array::from_value(7, len)) };
        let (sorter, group_ranges) =
            (PrefixSorter(vec![SORT_OPTIONS[0]]), std::iter::once(0..3).collect());
        let partitioner =
            RangePartitioner::new(sorter, vec![create_column(3)], group_ranges, true).unwrap();
        let columns = [create_column(100)];
        let get_range = partitioner.create_range_lookup(&columns).unwrap();
        let mut row_counts = [0; 4];
        (0..100).for_each(|row| row_counts[get_range(0, row)] += 1);
        assert_eq!(row_counts, [25; 4]);
    }
}
