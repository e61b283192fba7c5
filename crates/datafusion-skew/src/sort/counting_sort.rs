//! A counting sort of row indices by group id.

use std::ops::Range;

/// Row indices ordered by group, in compressed sparse row (CSR) form: group `g` has the rows
/// `row_indices[offsets[g]..offsets[g + 1]]`.
#[derive(Debug)]
pub(crate) struct GroupedRowIndices {
    pub(crate) row_indices: Vec<u32>,
    /// The start of each group in `row_indices`, followed by the end of the last group.
    pub(crate) offsets: Vec<u32>,
}

impl GroupedRowIndices {
    /// Sorts rows by `group_ids[row]`, which must be below `group_count`. The sort is stable.
    pub(crate) fn new(group_ids: &[u32], group_count: usize) -> Self {
        // Counts are shifted by two, so that `offsets[g + 1]` is first the write cursor of group `g`
        // and finally its end.
        let mut offsets = vec![0; group_count + 2];
        group_ids.iter().for_each(|&group| offsets[group as usize + 2] += 1);
        (2..offsets.len()).for_each(|group| offsets[group] += offsets[group - 1]);
        let mut row_indices = vec![0; group_ids.len()];
        for (row, &group) in (0..).zip(group_ids) {
            let cursor = &mut offsets[group as usize + 1];
            row_indices[*cursor as usize] = row;
            *cursor += 1;
        }
        offsets.pop();
        Self { row_indices, offsets }
    }

    /// Creates one group with the rows `0..row_count`.
    pub(crate) fn from_single_group(row_count: usize) -> Self {
        Self { row_indices: (0..row_count as u32).collect(), offsets: vec![0, row_count as u32] }
    }

    /// Returns each group's range in `row_indices`.
    pub(crate) fn group_ranges(&self) -> impl Iterator<Item = Range<usize>> + Clone {
        self.offsets.windows(2).map(|bounds| bounds[0] as usize..bounds[1] as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sort_is_stable_and_keeps_empty_groups() {
        let grouped = GroupedRowIndices::new(&[3, 1, 3, 1, 1], 5);
        assert_eq!(grouped.row_indices, [1, 3, 4, 0, 2]);
        assert_eq!(grouped.group_ranges().collect::<Vec<_>>(), [0..0, 0..3, 3..3, 3..5, 5..5]);
        assert_eq!(GroupedRowIndices::new(&[], 0).group_ranges().count(), 0);
    }
}
