//! Detects batches in which most rows duplicate another row's key.
//!
//! A hot key fills most of every batch, and sorted files and join outputs have runs of equal keys.
//! Comparing raw bits finds these duplicates at a fraction of the cost of hashing and lookup.

use datafusion::arrow::buffer::BooleanBuffer;
use datafusion_skew_core::sample_stratified_indices;

use super::hashed_keys::KeyColumn;
use crate::kernels::collect_bitmask;

/// The number of rows that are sampled to decide whether a batch has enough duplicates.
const SAMPLE_SIZE: usize = 16;
/// A key is dominant if at least this many sampled rows have it.
const DOMINANT_KEY_THRESHOLD: usize = 10;
/// A batch is run-length encoded if at least this many sampled rows have the next row's key.
const RUN_THRESHOLD: usize = 14;

/// Maps each row of a batch to a representative row with the same key.
#[derive(Debug)]
pub(crate) struct DuplicateKeyMap {
    /// The indices of the rows that must be looked up. Some of them may still have equal keys.
    pub(crate) representative_rows: Vec<u32>,
    /// If true, each representative starts a run of equal keys. If false, the first representative
    /// has the dominant key, and represents every row that is not itself a representative.
    is_run_length: bool,
    row_count: usize,
}

impl DuplicateKeyMap {
    /// Returns `None` unless a sample of `columns` shows a dominant key or long runs.
    pub(super) fn detect(columns: &[KeyColumn], row_count: usize) -> Option<Self> {
        if row_count < SAMPLE_SIZE {
            return None;
        }
        let sample: Vec<_> = sample_stratified_indices(row_count - 1, SAMPLE_SIZE, 0).collect();
        let are_identical = |a, b| columns.iter().all(|column| column.are_rows_identical(a, b));
        let is_dominant = |&&candidate: &&usize| {
            sample.iter().filter(|&&row| are_identical(candidate, row)).count()
                >= DOMINANT_KEY_THRESHOLD
        };
        let intersect =
            |masks: &mut dyn Iterator<Item = BooleanBuffer>| masks.reduce(|a, b| &a & &b);

        let has_runs =
            sample.iter().filter(|&&row| are_identical(row, row + 1)).count() >= RUN_THRESHOLD;
        let dominant_row = sample[..3].iter().find(is_dominant).copied();

        let representative_rows = match dominant_row {
            Some(row) => {
                let duplicates =
                    intersect(&mut columns.iter().map(|c| c.mask_identical_to_row(row)))?;
                collect_row_indices(row, &!&duplicates, 0)
            }
            None if has_runs => collect_row_indices(
                0,
                &!&intersect(&mut columns.iter().map(KeyColumn::mask_identical_to_next))?,
                1,
            ),
            None => return None,
        };
        Some(Self { representative_rows, is_run_length: dominant_row.is_none(), row_count })
    }

    /// Returns the index in [`Self::representative_rows`] of the representative of `row`.
    pub(crate) fn get_representative_index(&self, row: u32) -> u32 {
        match self.representative_rows[1..].binary_search(&row) {
            Ok(index) => index as u32 + 1,
            Err(preceding_run) if self.is_run_length => preceding_run as u32,
            Err(_) => 0,
        }
    }

    /// Expands `values`, which has one value per representative, to one value per row.
    pub(crate) fn expand<T: Copy>(&self, values: &[T]) -> Vec<T> {
        let mut expanded = Vec::with_capacity(self.row_count);
        if self.is_run_length {
            let run_ends = self.representative_rows[1..]
                .iter()
                .map(|&row| row as usize)
                .chain([self.row_count]);
            run_ends.zip(values).for_each(|(end, &value)| expanded.resize(end, value));
        } else {
            expanded.resize(self.row_count, values[0]);
            self.representative_rows
                .iter()
                .zip(values)
                .for_each(|(&row, &value)| expanded[row as usize] = value);
        }
        expanded
    }
}

/// Returns `first_row`, followed by the index plus `offset` of each set bit in `other_rows`.
fn collect_row_indices(first_row: usize, other_rows: &BooleanBuffer, offset: u32) -> Vec<u32> {
    let mut rows = Vec::with_capacity(1 + other_rows.count_set_bits());
    rows.push(first_row as u32);
    rows.extend(other_rows.set_indices_u32().map(|row| row + offset));
    rows
}

/// Two rows are identical if both are NULL or their bits are equal. Identical rows have equal keys,
/// but the converse does not hold: two different views may point to equal strings.
impl KeyColumn {
    fn are_rows_identical(&self, a: usize, b: usize) -> bool {
        match (self.as_array().is_null(a), self.as_array().is_null(b), self) {
            (false, false, Self::Words(words)) => words.value(a) == words.value(b),
            (false, false, Self::Bytes(strings)) => strings.views()[a] == strings.views()[b],
            (is_a_null, is_b_null, _) => is_a_null && is_b_null,
        }
    }

    /// Returns a bitmask of the rows that are identical to `row`.
    fn mask_identical_to_row(&self, row: usize) -> BooleanBuffer {
        let equal = match (self, self.as_array().nulls()) {
            (_, Some(nulls)) if nulls.is_null(row) => return !nulls.inner(),
            (Self::Words(words), _) => mask_equal_to(words.values(), words.value(row)),
            (Self::Bytes(strings), _) => mask_equal_to(strings.views(), strings.views()[row]),
        };
        self.as_array().nulls().map_or_else(|| equal.clone(), |nulls| &equal & nulls.inner())
    }

    /// Returns a bitmask in which bit `i` says whether the rows `i` and `i + 1` are identical.
    fn mask_identical_to_next(&self) -> BooleanBuffer {
        let equal = match self {
            Self::Words(words) => mask_equal_to_next(words.values()),
            Self::Bytes(strings) => mask_equal_to_next(strings.views()),
        };
        let Some(validity) = self.as_array().nulls().map(|nulls| nulls.inner()) else {
            return equal;
        };
        let (valid, next_valid) = (validity.slice(0, equal.len()), validity.slice(1, equal.len()));
        &(&equal & &(&valid & &next_valid)) | &!&(&valid | &next_valid)
    }
}

fn mask_equal_to<T: Copy + Eq>(values: &[T], target: T) -> BooleanBuffer {
    collect_bitmask(values.iter().map(|&value| value == target))
}

fn mask_equal_to_next<T: Eq>(values: &[T]) -> BooleanBuffer {
    collect_bitmask(values.iter().zip(&values[1..]).map(|(value, next)| value == next))
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::BinaryViewArray;

    use super::*;

    /// Checks that `keys`, as words and as strings, are restored from their representatives.
    fn assert_round_trip(keys: &[Option<u64>], expected_representative_count: usize) {
        let strings = keys.iter().map(|key| key.map(u64::to_le_bytes));
        let columns = [
            KeyColumn::Words(keys.iter().collect()),
            KeyColumn::Bytes(BinaryViewArray::from_iter(strings)),
        ];
        for columns in [&columns[..1], &columns[1..], &columns] {
            let duplicates = DuplicateKeyMap::detect(columns, keys.len()).unwrap();
            let values: Vec<_> =
                duplicates.representative_rows.iter().map(|&row| keys[row as usize]).collect();
            assert_eq!(values.len(), expected_representative_count);
            assert_eq!(duplicates.expand(&values), keys);
            assert!((0..).zip(keys).all(|(row, key)| values
                [duplicates.get_representative_index(row) as usize]
                == *key));
        }
    }

    #[test]
    fn dominant_key_has_one_representative() {
        // The value under a NULL is 0, so this also checks that the two stay distinct.
        for (dominant, rare) in [(Some(0), None), (None, Some(0))] {
            let keys: Vec<_> =
                (0..1000).map(|row| if row % 100 == 0 { rare } else { dominant }).collect();
            assert_round_trip(&keys, 11);
        }
    }

    #[test]
    fn each_run_has_one_representative() {
        let keys: Vec<_> = (0..1000u64).map(|row| (row / 200).checked_sub(1)).collect();
        assert_round_trip(&keys, 5);
    }

    #[test]
    fn distinct_keys_and_short_batches_are_not_deduplicated() {
        assert!(DuplicateKeyMap::detect(&[KeyColumn::Words((0..1000).collect())], 1000).is_none());
        assert!(DuplicateKeyMap::detect(&[KeyColumn::Words(vec![1; 15].into())], 15).is_none());
    }
}
