//! Sorts rows within groups by their normalized keys. Arrow's comparators only break ties.

use std::cmp::Ordering;

use datafusion::arrow::array::{ArrayRef, DynComparator};
use datafusion::arrow::compute::SortOptions;
use datafusion::common::Result;

use super::counting_sort::GroupedRowIndices;
use super::normalized_keys::NormalizedKeys;
use crate::kernels::make_comparator;

/// Sorts row indices by a multi-column sort key. It has the [`SortOptions`] of each column.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct PrefixSorter(pub(crate) Vec<SortOptions>);

impl PrefixSorter {
    /// Returns the number of columns in the sort key.
    pub(crate) fn column_count(&self) -> usize {
        self.0.len()
    }

    /// Returns the normalized key of each row of `columns[0]`. A row with a smaller normalized key
    /// sorts earlier, also across batches.
    pub(crate) fn normalize_first_column(&self, columns: &[ArrayRef]) -> Result<Vec<u64>> {
        Ok(NormalizedKeys::new(&columns[0], self.0[0], false)?.words)
    }

    /// Sorts each of `groups` that has at least `min_row_count` rows. The sort key is the leading
    /// `columns`.
    pub(crate) fn sort_groups(
        &self,
        columns: &[ArrayRef],
        groups: &mut GroupedRowIndices,
        min_row_count: usize,
    ) -> Result<()> {
        if groups.group_ranges().all(|range| range.len() < min_row_count) {
            return Ok(());
        }
        let keys = (columns.iter().zip(&self.0))
            .map(|(column, &options)| NormalizedKeys::new(column, options, true))
            .collect::<Result<Vec<_>>>()?;
        let (comparators, mut scratch) = (self.create_comparators(columns, columns)?, Vec::new());
        for bounds in groups.offsets.windows(2) {
            let rows = &mut groups.row_indices[bounds[0] as usize..bounds[1] as usize];
            if rows.len() >= min_row_count {
                sort_group(rows, &keys, &comparators, &mut scratch);
            }
        }
        Ok(())
    }

    /// Returns, for each sort key column, a comparator of a row of `left` with a row of `right`.
    pub(super) fn create_comparators(
        &self,
        left: &[ArrayRef],
        right: &[ArrayRef],
    ) -> Result<Vec<DynComparator>> {
        let columns = left.iter().zip(right).zip(&self.0);
        columns.map(|((left, right), &options)| make_comparator(left, right, options)).collect()
    }
}

/// Compares the rows `left` and `right` lexicographically.
pub(super) fn compare_rows(comparators: &[DynComparator], left: usize, right: usize) -> Ordering {
    let mut orderings = comparators.iter().map(|comparator| comparator(left, right));
    orderings.find(|ordering| ordering.is_ne()).unwrap_or(Ordering::Equal)
}

/// Sorts `rows` by `keys[0]`, and then recursively sorts each run of ties. `keys` and `comparators`
/// have one element per remaining sort key column.
fn sort_group(
    rows: &mut [u32],
    keys: &[NormalizedKeys],
    comparators: &[DynComparator],
    scratch: &mut Vec<u64>,
) {
    let Some(NormalizedKeys { words, is_exact }) = keys.first().filter(|_| rows.len() > 1) else {
        return;
    };
    let get_key = |row: u32| words[row as usize];
    let (min_key, max_key) = (rows.iter().map(|&row| get_key(row)))
        .fold((u64::MAX, 0), |(min, max), key| (key.min(min), key.max(max)));
    if min_key == max_key {
        return match is_exact {
            true => sort_group(rows, &keys[1..], &comparators[1..], scratch),
            false => rows.sort_by(|&a, &b| compare_rows(comparators, a as usize, b as usize)),
        };
    }

    // Each sorted word has the row index in its low bits, and as much of the key as fits above it.
    let row_bits = usize::BITS - words.len().leading_zeros();
    let dropped_bits = row_bits.saturating_sub((max_key - min_key).leading_zeros());
    let get_prefix = |row: u32| (get_key(row) - min_key) >> dropped_bits;
    scratch.clear();
    scratch.extend(rows.iter().map(|&row| get_prefix(row) << row_bits | u64::from(row)));
    scratch.sort_unstable();
    for (row, packed) in rows.iter_mut().zip(scratch.iter()) {
        *row = (packed & ((1 << row_bits) - 1)) as u32;
    }
    if dropped_bits > 0 || !is_exact || keys.len() > 1 {
        let runs = rows.chunk_by_mut(|&a, &b| get_prefix(a) == get_prefix(b));
        for ties in runs.filter(|ties| ties.len() > 1) {
            sort_group(ties, keys, comparators, scratch);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use datafusion::arrow::array::Int64Array;

    use super::*;
    use crate::kernels::test_arrays::{SORT_OPTIONS, generate_arrays};

    #[test]
    fn matches_a_stable_sort_with_arrow_comparators() {
        let arrays = generate_arrays(300);
        let group_ids: Vec<_> = (0..300).map(|row| row % 3).collect();
        for (index, options) in itertools::iproduct!(0..arrays.len(), SORT_OPTIONS) {
            for column_count in [1, 3] {
                let columns: Vec<_> = (0..column_count)
                    .map(|column| Arc::clone(&arrays[(index + 17 * column) % arrays.len()]))
                    .collect();
                let sorter = PrefixSorter(vec![options; column_count]);
                let mut groups = GroupedRowIndices::new(&group_ids, 3);
                let comparators = sorter.create_comparators(&columns, &columns).unwrap();
                let mut expected = groups.row_indices.clone();
                for range in groups.group_ranges() {
                    expected[range]
                        .sort_by(|&a, &b| compare_rows(&comparators, a as usize, b as usize));
                }
                sorter.sort_groups(&columns, &mut groups, 2).unwrap();
                assert_eq!(groups.row_indices, expected, "{} {options}", columns[0].data_type());
            }
        }
    }

    #[test]
    fn groups_below_the_minimum_size_stay_unsorted() {
        let columns: [ArrayRef; 1] = [Arc::new(Int64Array::from(vec![5, 4, 3, 2, 1]))];
        let mut groups = GroupedRowIndices::new(&[0, 0, 1, 1, 1], 2);
        PrefixSorter(vec![SortOptions::default()]).sort_groups(&columns, &mut groups, 3).unwrap();
        assert_eq!(groups.row_indices, [0, 1, 4, 3, 2]);
    }
}
