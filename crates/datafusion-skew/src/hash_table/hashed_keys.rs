//! The encoded keys of a batch, and their hashes.

use std::sync::OnceLock;

use datafusion::arrow::array::{Array, AsArray, BinaryViewArray, UInt32Array, UInt64Array};
use datafusion::arrow::buffer::{NullBuffer, ScalarBuffer};
use datafusion::common::Result;
use datafusion::common::hash_utils::{RandomState, create_hashes};

use super::duplicate_keys::DuplicateKeyMap;
use super::packed_hash;
use crate::kernels::byte_view::{prefetch_strings, take};

/// The hash of NULL in a single-word key, and the word that replaces NULL in a multi-word key.
pub(super) const NULL_HASH: u64 = 0x5851_F42D_4C95_7F2D;

/// One encoded key column: fixed-width values as 64-bit words, or variable-length values as bytes.
#[derive(Debug, Clone)]
pub(super) enum KeyColumn {
    Words(UInt64Array),
    Bytes(BinaryViewArray),
}

/// The encoded keys of one batch with their hashes, as input to a [`KeyHashTable`](super::KeyHashTable).
#[derive(Debug)]
pub(crate) struct HashedKeys {
    row_count: usize,
    /// Computed lazily for a single-word key, which the array index may look up by value.
    pub(super) hashes: OnceLock<Vec<u64>>,
    /// The columns to compare when hashes are equal. It is empty for a single-word key, whose hash
    /// is a bijection.
    pub(super) columns: Vec<KeyColumn>,
    pub(super) nulls: Option<NullBuffer>,
    /// Whether every key packs into one word. Two such keys are equal if their hashes are equal.
    pub(super) has_exact_hashes: bool,
    /// The values of a single-word key. It is empty for any other key.
    words: ScalarBuffer<u64>,
    /// If most rows are duplicates, the map to their representative rows and the keys of those rows.
    deduplicated: Option<(DuplicateKeyMap, Box<HashedKeys>)>,
}

impl HashedKeys {
    /// The first `input_column_count` of `columns` correspond to the input columns, and the others
    /// have the higher words of wide types. Duplicate keys are hashed once if they are frequent.
    pub(super) fn new(
        mut columns: Vec<KeyColumn>,
        input_column_count: usize,
        nulls: Option<NullBuffer>,
        row_count: usize,
    ) -> Result<Self> {
        let Some(duplicates) = DuplicateKeyMap::detect(&columns, row_count) else {
            return Self::hash_columns(columns, input_column_count, nulls, row_count);
        };
        let indices = UInt32Array::from(duplicates.representative_rows.clone());
        let taken_columns =
            columns.iter().map(|column| column.take(&indices)).collect::<Result<_>>()?;
        let taken_nulls = nulls.as_ref().map(|nulls| {
            duplicates.representative_rows.iter().map(|&row| nulls.is_valid(row as usize)).collect()
        });
        let representatives =
            Self::hash_columns(taken_columns, input_column_count, taken_nulls, indices.len())?;
        let words = get_single_word_values(&columns).unwrap_or_default();
        columns.truncate(representatives.columns.len());
        Ok(Self {
            row_count,
            hashes: OnceLock::new(),
            has_exact_hashes: representatives.has_exact_hashes,
            columns,
            nulls,
            words,
            deduplicated: Some((duplicates, Box::new(representatives))),
        })
    }

    /// Like [`Self::new`], without looking for duplicates.
    fn hash_columns(
        columns: Vec<KeyColumn>,
        input_column_count: usize,
        nulls: Option<NullBuffer>,
        row_count: usize,
    ) -> Result<Self> {
        if let Some(words) = get_single_word_values(&columns) {
            let (hashes, columns) = (OnceLock::new(), Vec::new());
            return Ok(Self {
                row_count,
                hashes,
                columns,
                nulls,
                has_exact_hashes: true,
                words,
                deduplicated: None,
            });
        }
        let mut hashes = vec![0; row_count];
        let is_packed_exactly =
            packed_hash::hash_packed_words(&columns, input_column_count, &mut hashes);
        if is_packed_exactly.is_none() {
            columns.iter().map(KeyColumn::as_array).for_each(prefetch_strings);
            create_hashes(
                columns.iter().map(KeyColumn::as_array),
                &RandomState::with_seed(0),
                &mut hashes,
            )?;
        }
        Ok(Self {
            row_count,
            hashes: hashes.into(),
            columns,
            nulls,
            has_exact_hashes: is_packed_exactly == Some(true),
            words: ScalarBuffer::default(),
            deduplicated: None,
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.row_count
    }

    /// If the batch was deduplicated, returns the indices of rows among which every key occurs.
    pub(crate) fn representative_rows(&self) -> Option<&[u32]> {
        self.deduplicated.as_ref().map(|(duplicates, _)| duplicates.representative_rows.as_slice())
    }

    /// Returns each row's key id. If the batch was deduplicated, `lookup` gets only the keys of the
    /// [`Self::representative_rows`], and its result is expanded to all rows.
    pub(crate) fn lookup_deduplicated(&self, lookup: impl FnOnce(&Self) -> Vec<u32>) -> Vec<u32> {
        match &self.deduplicated {
            Some((duplicates, representatives)) => duplicates.expand(&lookup(representatives)),
            None => lookup(self),
        }
    }

    /// Returns each row's hash. Equal keys have equal hashes, in every batch and every execution.
    pub(crate) fn hashes(&self) -> &[u64] {
        self.hashes.get_or_init(|| {
            if let Some((duplicates, representatives)) = &self.deduplicated {
                return duplicates.expand(representatives.hashes());
            }
            let mut hashes: Vec<u64> = self.words.iter().map(|&word| mix_bits(word)).collect();
            if let Some(nulls) = &self.nulls {
                (!nulls.inner()).set_indices().for_each(|row| hashes[row] = NULL_HASH);
            }
            hashes
        })
    }

    /// Returns the hash of `row`. For a single-word key, it does not hash the other rows.
    pub(crate) fn get_hash(&self, row: usize) -> u64 {
        match self.words.get(row) {
            Some(_) if self.has_null(row) => NULL_HASH,
            Some(&word) => mix_bits(word),
            None => self.hashes()[row],
        }
    }

    /// Returns the values of a single-word key, or an empty slice for any other key.
    pub(crate) fn words(&self) -> &[u64] {
        &self.words
    }

    /// Returns a null buffer in which a row is NULL if any of its key columns is.
    pub(crate) fn nulls(&self) -> Option<&NullBuffer> {
        self.nulls.as_ref()
    }

    pub(crate) fn has_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
    }

    pub(crate) fn null_count(&self) -> usize {
        self.nulls.as_ref().map_or(0, NullBuffer::null_count)
    }
}

impl KeyColumn {
    fn take(&self, rows: &UInt32Array) -> Result<Self> {
        let taken = take(self.as_array(), rows)?;
        Ok(match self {
            Self::Words(_) => Self::Words(taken.as_primitive().clone()),
            Self::Bytes(_) => Self::Bytes(taken.as_binary_view().clone()),
        })
    }

    pub(super) fn as_array(&self) -> &dyn Array {
        match self {
            Self::Words(words) => words,
            Self::Bytes(bytes) => bytes,
        }
    }
}

/// Returns the values of the key if `columns` is exactly one column of words.
pub(super) fn get_single_word_values(columns: &[KeyColumn]) -> Option<ScalarBuffer<u64>> {
    let [KeyColumn::Words(words)] = columns else { return None };
    Some(words.values().clone())
}

/// Hashes `word` with an xorshift-multiply finalizer, a bijection in which every input bit affects
/// every output bit.
#[inline]
pub(super) fn mix_bits(word: u64) -> u64 {
    let word = (word ^ (word >> 32)).wrapping_mul(0xD6E8_FEB8_6659_FD93);
    let word = (word ^ (word >> 32)).wrapping_mul(0xD6E8_FEB8_6659_FD93);
    word ^ (word >> 32)
}

/// Maps `hash` to a hash partition in `0..partition_count`. It uses the high 32 bits, and leaves the
/// low 32 bits to the hash table of that partition.
#[inline]
pub(crate) fn get_hash_partition(hash: u64, partition_count: usize) -> usize {
    (((hash >> 32) * partition_count as u64) >> 32) as usize
}

#[cfg(test)]
impl HashedKeys {
    /// Gives every row the same `hash`, to force collisions.
    pub(super) fn into_colliding(self, hash: u64) -> Self {
        Self { hashes: vec![hash; self.row_count].into(), deduplicated: None, ..self }
    }
}
