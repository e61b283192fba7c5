//! A perfect hash join index, for build keys that are distinct integers in a narrow range, as
//! primary keys often are.
//!
//! It needs no hash table and no partitioning: the rows stay in input order, and an array maps each
//! key to its row. Sorted probe rows then access both sequentially.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use datafusion::common::Result;
use datafusion_skew_core::RuntimeStatistics;
use itertools::Itertools;

use crate::execution::OperatorContext;
use crate::hash_table::{HashedKeys, KeyEncoder, NOT_FOUND};
use crate::kernels::Chunk;
use crate::memory::{Reservation, SpillableBuffer};
use crate::physical_plan::join::JoinSpec;

/// The maximum number of slots for each build row, at which the array is about as large as a hash
/// table.
const MAX_SLOTS_PER_ROW: u64 = 8;
/// The number of slots, one megabyte, that is allowed however few rows there are.
const SMALL_INDEX_SLOTS: u64 = 1 << 18;

/// The build row index of a chunk's first row, and the chunk's key column.
type OffsetKeyChunk = (u32, Chunk);
/// The minimum and the maximum key.
type KeyRange = (i64, i64);

/// An array that maps each distinct integer key to its build row.
#[derive(Debug)]
pub(super) struct PerfectHashIndex {
    min_key: i64,
    /// At index `key - min_key`, the key's row or [`NOT_FOUND`].
    slots: Vec<AtomicU32>,
    _reservation: Reservation,
}

impl PerfectHashIndex {
    /// Indexes the rows of `build` in input order. Returns `None` unless the key is a single
    /// integer column whose values are distinct, not NULL, and in a narrow range.
    pub(super) async fn try_build(
        context: &OperatorContext,
        spec: &JoinSpec,
        build: &[SpillableBuffer],
        statistics: &RuntimeStatistics,
    ) -> Result<Option<Arc<Self>>> {
        let is_integer = matches!(&spec.key_types[..], [key] if key.is_integer());
        if !is_integer || statistics.duplicates_per_key > Some(1.0) || statistics.null_share > 0.0 {
            return Ok(None);
        }
        let (mut first_row, mut key_chunks) = (0, Vec::new());
        for chunk in build.iter().flat_map(SpillableBuffer::iter_chunks) {
            let chunk = chunk?.take_columns(1);
            first_row += chunk.row_count as u32;
            key_chunks.push((first_row - chunk.row_count as u32, chunk));
        }
        let max_slot_count = SMALL_INDEX_SLOTS
            .min(context.memory.max_morsel_bytes())
            .max(MAX_SLOTS_PER_ROW * u64::from(first_row));
        match find_key_range(context, &spec.encoder, &key_chunks, max_slot_count).await? {
            Some(key_range) => {
                Self::build_for_range(context, &spec.encoder, &key_chunks, key_range).await
            }
            None => Ok(None),
        }
    }

    /// Fills an index whose `key_chunks` lie in `min_key..=max_key`. Returns `None` if a key occurs
    /// twice.
    async fn build_for_range(
        context: &OperatorContext,
        encoder: &KeyEncoder,
        key_chunks: &[OffsetKeyChunk],
        (min_key, max_key): KeyRange,
    ) -> Result<Option<Arc<Self>>> {
        let (slot_count, mut reservation) =
            (max_key.abs_diff(min_key) as usize + 1, context.memory.new_reservation());
        reservation.resize(4 * slot_count)?;
        let slots = (0..slot_count).map(|_| AtomicU32::new(NOT_FOUND)).collect();
        let index = Arc::new(Self { min_key, slots, _reservation: reservation });
        let (shared_index, encoder) = (Arc::clone(&index), encoder.clone());
        let fill_slots = move |morsel: Vec<OffsetKeyChunk>| {
            for (first_row, chunk) in morsel {
                for (row, &word) in
                    (first_row..).zip(encoder.encode_single_word(&chunk.columns)?.0.iter())
                {
                    shared_index.slots[shared_index.get_slot_index(word)].store(row, Relaxed);
                }
            }
            Ok(())
        };
        context
            .stages
            .map_parallel(
                "join: build the perfect hash index",
                group_into_morsels(context, key_chunks),
                fill_slots,
            )
            .await?;
        // A duplicate key overwrites its slot, which leaves fewer occupied slots than rows.
        let occupied_count =
            index.slots.iter().filter(|slot| slot.load(Relaxed) != NOT_FOUND).count();
        Ok((occupied_count == key_chunks.iter().map(|(_, chunk)| chunk.row_count).sum::<usize>())
            .then_some(index))
    }

    /// Returns the slot of the encoded key `word`, which is out of bounds if the key is outside the
    /// range.
    #[inline]
    fn get_slot_index(&self, word: u64) -> usize {
        usize::try_from(word.wrapping_sub(self.min_key as u64)).unwrap_or(usize::MAX)
    }

    /// Returns the key id, which is also the build row, of each of `keys`, or [`NOT_FOUND`].
    pub(super) fn find_key_ids(&self, keys: &HashedKeys) -> Vec<u32> {
        let find_key_id = |&word: &u64| {
            self.slots.get(self.get_slot_index(word)).map_or(NOT_FOUND, |slot| slot.load(Relaxed))
        };
        let mut key_ids: Vec<u32> = keys.words().iter().map(find_key_id).collect();
        if let Some(nulls) = keys.nulls() {
            (!nulls.inner()).set_indices().for_each(|null_row| key_ids[null_row] = NOT_FOUND);
        }
        key_ids
    }
}

/// Groups `key_chunks` into at most one morsel for each partition, each paired with its chunk
/// count.
fn group_into_morsels(
    context: &OperatorContext,
    key_chunks: &[OffsetKeyChunk],
) -> Vec<(u64, Vec<OffsetKeyChunk>)> {
    let morsels =
        key_chunks.chunks(key_chunks.len().div_ceil(context.policy.partition_count).max(16));
    morsels.map(|morsel| (morsel.len() as u64, morsel.to_vec())).collect_vec()
}

/// Returns the range of all keys, or `None` if a key is NULL or the range needs more than
/// `max_slot_count` slots.
async fn find_key_range(
    context: &OperatorContext,
    encoder: &KeyEncoder,
    key_chunks: &[OffsetKeyChunk],
    max_slot_count: u64,
) -> Result<Option<KeyRange>> {
    const EMPTY_RANGE: KeyRange = (i64::MAX, i64::MIN);
    let union = |a: KeyRange, b: KeyRange| (a.0.min(b.0), a.1.max(b.1));
    let is_narrow =
        move |&(min_key, max_key): &KeyRange| max_key.abs_diff(min_key) < max_slot_count;
    let encoder = encoder.clone();
    let compute_range = move |morsel: Vec<OffsetKeyChunk>| {
        morsel.iter().try_fold(EMPTY_RANGE, |key_range, (_, chunk)| -> Result<KeyRange> {
            Ok(match encoder.encode_single_word(&chunk.columns)? {
                (words, None) => {
                    words.iter().map(|&word| (word as i64, word as i64)).fold(key_range, union)
                }
                (_, Some(_)) => (i64::MIN, i64::MAX),
            })
        })
    };
    // Sparse keys are usually evident from the first chunk, which saves a stage.
    if !is_narrow(&compute_range(key_chunks.iter().take(1).cloned().collect())?) {
        return Ok(None);
    }
    let ranges = context
        .stages
        .map_parallel(
            "join: find the key range",
            group_into_morsels(context, key_chunks),
            compute_range,
        )
        .await?;
    Ok(Some(ranges.into_iter().fold(EMPTY_RANGE, union)).filter(is_narrow))
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::Int64Array;
    use datafusion::arrow::datatypes::DataType;

    use super::*;
    use crate::hash_table::FloatNormalization;

    fn create_encoder() -> KeyEncoder {
        KeyEncoder::new([&DataType::Int64], FloatNormalization::Enabled).unwrap()
    }

    fn create_chunk(keys: &[Option<i64>]) -> Chunk {
        Chunk::new(vec![Arc::new(Int64Array::from(keys.to_vec()))], keys.len())
    }

    /// Indexes `keys` in chunks of two rows, with at most 100 slots.
    async fn build_index(keys: &[Option<i64>]) -> Option<Arc<PerfectHashIndex>> {
        let (context, encoder) = (OperatorContext::new_for_test(8), create_encoder());
        let key_chunks = (0u32..).step_by(2).zip(keys.chunks(2).map(create_chunk)).collect_vec();
        let key_range = find_key_range(&context, &encoder, &key_chunks, 100).await.unwrap()?;
        PerfectHashIndex::build_for_range(&context, &encoder, &key_chunks, key_range).await.unwrap()
    }

    #[tokio::test]
    async fn lookup_matches_a_linear_search() {
        let build_keys = [3, -4, 0, 9, -1].map(Some);
        let index = build_index(&build_keys).await.unwrap();
        let probe_keys = (-6..12).chain([i64::MIN, i64::MAX]).map(Some).chain([None]).collect_vec();
        let probe = create_chunk(&probe_keys);
        let actual =
            index.find_key_ids(&create_encoder().encode(&probe.columns, probe.row_count).unwrap());
        let expected = probe_keys.iter().map(|key| {
            let row = build_keys.iter().position(|build_key| build_key == key);
            row.map_or(NOT_FOUND, |row| row as u32)
        });
        assert_eq!(actual, expected.collect_vec());
    }

    #[tokio::test]
    async fn duplicate_null_and_sparse_keys_are_rejected() {
        for last_key in [Some(1), None, Some(101), Some(i64::MIN)] {
            assert!(build_index(&[Some(1), Some(2), last_key]).await.is_none(), "{last_key:?}");
        }
    }
}
