//! A hash table's copy of its keys, which is compared with input rows to detect hash collisions.

use datafusion::arrow::array::{Array, BinaryViewArray};

use super::NOT_FOUND;
use super::hashed_keys::KeyColumn;
use crate::kernels::prefetch;

/// The maximum length in bytes of a string that is stored in its view.
const MAX_INLINE_LENGTH: u32 = 12;
/// The view that represents NULL. No string has it, because its length field is too large.
const NULL_VIEW: u128 = u128::MAX;

/// One [`KeyColumn`] of all keys in a table, indexed by key id. It uses either `words` or `views`.
#[derive(Debug, Clone, Default)]
pub(super) struct StoredKeyColumn {
    words: Vec<u64>,
    /// Arrow's views, except that the high 64 bits of an out-of-line view are an offset in
    /// `string_bytes`.
    views: Vec<u128>,
    string_bytes: Vec<u8>,
    /// Whether each key is NULL in this column. It is empty until a batch with NULLs is inserted.
    nulls: Vec<bool>,
}

impl StoredKeyColumn {
    pub(super) fn get_memory_size(&self) -> usize {
        let Self { words, views, string_bytes, nulls } = self;
        8 * words.capacity() + 16 * views.capacity() + string_bytes.capacity() + nulls.capacity()
    }

    /// Returns true if each of `rows` is bitwise identical to the stored key `ids[row]`, or has the
    /// id [`NOT_FOUND`]. This is a branch-free check for the common case. A false result is
    /// inconclusive: out-of-line strings, and NULLs mixed with values, always give it.
    #[inline(always)]
    pub(super) fn are_all_identical(
        &self,
        column: &KeyColumn,
        rows: impl Iterator<Item = u32>,
        ids: &[u32],
    ) -> bool {
        #[inline(always)]
        fn are_all_equal<T: Copy + Eq>(
            stored: &[T],
            rows: impl Iterator<Item = u32>,
            ids: &[u32],
            get_value: impl Fn(usize) -> T,
        ) -> bool {
            let Some(last_id) = stored.len().checked_sub(1) else { return true };
            rows.map(|row| row as usize).fold(true, |are_equal, row| {
                are_equal
                    & ((ids[row] == NOT_FOUND)
                        | (stored[last_id.min(ids[row] as usize)] == get_value(row)))
            })
        }
        let (null_count, row_count) = (column.as_array().null_count(), column.as_array().len());
        if null_count == row_count {
            return self.nulls.len() == self.words.len() + self.views.len()
                && are_all_equal(&self.nulls, rows, ids, |_| true);
        }
        match column {
            KeyColumn::Words(words) if null_count == 0 && self.nulls.is_empty() => {
                let words: &[u64] = words.values();
                are_all_equal(&self.words, rows, ids, |row| words[row])
            }
            KeyColumn::Bytes(strings) if null_count == 0 && self.string_bytes.is_empty() => {
                let views: &[u128] = strings.views();
                are_all_equal(&self.views, rows, ids, |row| views[row])
            }
            _ => false,
        }
    }

    /// Appends `rows` of `column` as the keys with consecutive ids from `first_id`.
    pub(super) fn extend(&mut self, first_id: usize, column: &KeyColumn, rows: &[u32]) {
        let rows = rows.iter().map(|&row| row as usize);
        if let Some(nulls) = column.as_array().nulls().filter(|nulls| nulls.null_count() > 0) {
            self.nulls.resize(first_id, false);
            self.nulls.extend(rows.clone().map(|row| nulls.is_null(row)));
        } else if !self.nulls.is_empty() {
            self.nulls.resize(first_id + rows.len(), false);
        }
        match column {
            KeyColumn::Words(words) => self.words.extend(rows.map(|row| words.values()[row])),
            KeyColumn::Bytes(strings) => {
                let lengths = rows.clone().map(|row| strings.views()[row] as u32);
                self.string_bytes
                    .reserve(lengths.filter(|&n| n > MAX_INLINE_LENGTH).map(|n| n as usize).sum());
                self.views.reserve(rows.len());
                rows.for_each(|row| self.push_string(strings, row));
            }
        }
    }

    fn push_string(&mut self, strings: &BinaryViewArray, row: usize) {
        let view = strings.views()[row];
        if strings.is_null(row) {
            self.views.push(NULL_VIEW);
        } else if view as u32 <= MAX_INLINE_LENGTH {
            self.views.push(view);
        } else {
            self.views.push(u128::from(view as u64) | (self.string_bytes.len() as u128) << 64);
            self.string_bytes.extend_from_slice(strings.value(row));
        }
    }

    /// Returns whether the stored key `id` equals `row` of `column`. NULL equals NULL.
    #[inline(always)]
    pub(super) fn equals(&self, id: usize, column: &KeyColumn, row: usize) -> bool {
        match column {
            KeyColumn::Words(words) => {
                let is_null = self.nulls.get(id).is_some_and(|&is_null| is_null);
                (is_null == words.is_null(row))
                    & (is_null | (self.words[id] == words.values()[row]))
            }
            KeyColumn::Bytes(strings) => self.equals_string(id, strings, row),
        }
    }

    /// Prefetches the first and last byte of key `id` if it is an out-of-line string. Any other view
    /// gives an arbitrary offset, which is harmless because it is bounds-checked.
    #[inline(always)]
    fn prefetch_string(&self, id: usize) {
        let (start, length) = ((self.views[id] >> 64) as usize, self.views[id] as u32 as usize);
        for offset in [start, start.wrapping_add(length).wrapping_sub(1)] {
            self.string_bytes.get(offset).into_iter().for_each(prefetch);
        }
    }

    #[inline(always)]
    fn equals_string(&self, id: usize, strings: &BinaryViewArray, row: usize) -> bool {
        let (stored, view) = (self.views[id], strings.views()[row]);
        if strings.is_null(row) {
            return stored == NULL_VIEW;
        }
        if view as u32 <= MAX_INLINE_LENGTH {
            return stored == view;
        }
        let offset = (stored >> 64) as usize;
        stored as u64 == view as u64
            && self.string_bytes[offset..offset + view as u32 as usize] == *strings.value(row)
    }
}

/// Appends to `mismatched_rows` each of `rows` that differs in `column` from the key `ids[row]`.
///
/// `get_stored_column(row)` returns the stored column of the table that `row` was looked up in.
#[inline(always)]
pub(super) fn find_mismatches<'a>(
    column: &KeyColumn,
    rows: impl Iterator<Item = u32>,
    ids: &[u32],
    mismatched_rows: &mut Vec<u32>,
    get_stored_column: impl Fn(usize) -> &'a StoredKeyColumn,
) {
    /// Generic over `is_equal`, so that each comparison gets its own tight loop.
    #[inline(always)]
    fn collect_mismatches(
        rows: impl Iterator<Item = u32>,
        ids: &[u32],
        mismatched_rows: &mut Vec<u32>,
        is_equal: impl Fn(usize, usize) -> bool,
    ) {
        for row in rows {
            let id = ids[row as usize];
            if id != NOT_FOUND && !is_equal(id as usize, row as usize) {
                mismatched_rows.push(row);
            }
        }
    }

    match column {
        KeyColumn::Bytes(strings) if !strings.data_buffers().is_empty() => {
            let found_rows = rows.filter(|&row| ids[row as usize] != NOT_FOUND);
            let candidates =
                found_rows.map(|row| (get_stored_column(row as usize), ids[row as usize], row));
            compare_long_strings(strings, &candidates.collect::<Vec<_>>(), mismatched_rows)
        }
        _ if column.as_array().null_count() > 0 => {
            collect_mismatches(rows, ids, mismatched_rows, |id, row| {
                get_stored_column(row).equals(id, column, row)
            })
        }
        KeyColumn::Words(words) => {
            let words: &[u64] = words.values();
            collect_mismatches(rows, ids, mismatched_rows, |id, row| {
                (get_stored_column(row).words[id] == words[row])
                    & (get_stored_column(row).nulls.get(id) != Some(&true))
            });
        }
        KeyColumn::Bytes(strings) => {
            let views: &[u128] = strings.views();
            collect_mismatches(rows, ids, mismatched_rows, |id, row| {
                get_stored_column(row).views[id] == views[row]
            });
        }
    }
}

/// Appends to `mismatched_rows` the rows of `strings` that differ from their stored key. Each of
/// `candidates` is `(stored column, key id, row)`.
///
/// Reading an out-of-line key costs two dependent cache misses, so first its view and then its bytes
/// are prefetched.
fn compare_long_strings(
    strings: &BinaryViewArray,
    candidates: &[(&StoredKeyColumn, u32, u32)],
    mismatched_rows: &mut Vec<u32>,
) {
    const PREFETCH_DISTANCE: usize = 16;
    for (index, &(stored, id, row)) in candidates.iter().enumerate() {
        if let Some(&(stored, id, _)) = candidates.get(index + 2 * PREFETCH_DISTANCE) {
            prefetch(&stored.views[id as usize]);
        }
        if let Some(&(stored, id, _)) = candidates.get(index + PREFETCH_DISTANCE) {
            stored.prefetch_string(id as usize);
        }
        if !stored.equals_string(id as usize, strings, row as usize) {
            mismatched_rows.push(row);
        }
    }
}
