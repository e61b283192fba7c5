//! The build side of a join: one hash table that all partitions build and share.

mod builder;
mod perfect_hash;
mod row_layout;
mod shard;

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::buffer::BooleanBuffer;
use datafusion_skew_core::Decision;

use self::perfect_hash::PerfectHashIndex;
use super::range_search::RangeSearch;
use super::{BUILD, JoinSpec};
use crate::hash_table::{BloomFilter, HashedKeys, KeyHashTable, NOT_FOUND, get_hash_partition};
use crate::kernels::{Chunk, byte_view, collect_bitmask, get_set_indices};
use crate::memory::MemoryBudget;
use crate::memory::Reservation;

/// A build side with fewer batches than this has a single shard.
const MIN_SHARDED_BATCHES: usize = 8;

/// A join's hash table: an index from key to dense key id, and the build rows in key id order.
#[derive(Debug)]
pub(crate) struct BuildTable {
    pub(crate) join: JoinSpec,
    /// If present, this indexes the keys and `shards` is empty.
    perfect_hash_index: Option<Arc<PerfectHashIndex>>,
    shards: Vec<KeyHashTable>,
    /// The id of each shard's first key.
    first_key_ids: Vec<u32>,
    key_row_mapping: KeyRowMapping,
    /// The first `keyed_row_count` rows belong to a key. They are followed by the rows whose NULL
    /// key cannot match.
    pub(super) payload: Chunk,
    pub(super) keyed_row_count: usize,
    /// The build rows in input order, with their keys, for a left semi, anti or mark join that has
    /// no residual. The table then stores only the keys. Otherwise this is empty.
    pub(super) input_chunks: Vec<Chunk>,
    /// Present if the rows of large keys are sorted, with the columns to search.
    pub(super) range_search: Option<(RangeSearch, Chunk)>,
    /// The hashes of the keys that are hot on the build side.
    pub(super) hot_key_hashes: Vec<u64>,
    /// The decision from the build side's statistics alone.
    pub(super) decision: Decision,
    /// The average size of a build row.
    pub(super) bytes_per_row: u64,
    reservations: Vec<Reservation>,
}

/// How key ids map to payload rows.
#[derive(Debug)]
enum KeyRowMapping {
    /// Each key has one row, whose index is the key id.
    Unique,
    /// The rows of key `id` are `offsets[id]..offsets[id + 1]`.
    Offsets(Vec<u32>),
}

impl BuildTable {
    /// Returns the number of distinct keys.
    pub(super) fn key_count(&self) -> usize {
        if self.perfect_hash_index.is_some() {
            self.keyed_row_count
        } else {
            self.shards.iter().map(KeyHashTable::len).sum()
        }
    }

    /// Whether lookups are likely to miss the CPU cache, so that a separate table of hot keys is
    /// faster.
    pub(super) fn exceeds_cache(&self, memory: &MemoryBudget) -> bool {
        self.perfect_hash_index.is_none()
            && self.key_count() >= memory.batches_to_rows(MIN_SHARDED_BATCHES)
    }

    /// Whether each key has one row, whose index is the key id.
    pub(super) fn is_unique(&self) -> bool {
        matches!(self.key_row_mapping, KeyRowMapping::Unique)
    }

    /// Returns the payload rows of `key_id`, or an empty range for [`NOT_FOUND`]. If the join forms
    /// no pairs, only the length is meaningful: it is the work that a probe row causes.
    #[inline]
    pub(crate) fn get_row_range(&self, key_id: u32) -> Range<u32> {
        let is_found = key_id != NOT_FOUND;
        let key_id = std::hint::select_unpredictable(is_found, key_id, 0);
        match &self.key_row_mapping {
            KeyRowMapping::Offsets(offsets) => {
                offsets[key_id as usize]..offsets[key_id as usize + usize::from(is_found)]
            }
            KeyRowMapping::Unique => key_id..key_id + u32::from(is_found),
        }
    }

    /// Returns the key id of each of `keys`, or [`NOT_FOUND`].
    pub(crate) fn find_key_ids(&self, keys: &HashedKeys) -> Vec<u32> {
        self.find_key_ids_with_filter(None, keys)
    }

    /// Like [`Self::find_key_ids`], but skips the keys that `bloom_filter` rejects.
    pub(super) fn find_key_ids_with_filter(
        &self,
        bloom_filter: Option<&BloomFilter>,
        keys: &HashedKeys,
    ) -> Vec<u32> {
        if let Some(index) = &self.perfect_hash_index {
            return index.find_key_ids(keys);
        }
        keys.lookup_deduplicated(|keys| {
            let mut key_ids = vec![NOT_FOUND; keys.len()];
            match self.get_matchable_mask(bloom_filter, keys) {
                Some(rows) => self.find_key_ids_for_rows(
                    keys,
                    get_set_indices(&rows).iter().copied(),
                    &mut key_ids,
                ),
                None => self.find_key_ids_for_rows(keys, 0..keys.len() as u32, &mut key_ids),
            }
            key_ids
        })
    }

    /// Builds a Bloom filter of the keys. Returns `None` for a perfect hash index, whose lookups
    /// are as fast as a filter's.
    pub(super) fn build_bloom_filter(&self) -> Option<BloomFilter> {
        self.perfect_hash_index.is_none().then(|| BloomFilter::new(&self.shards))
    }

    /// Returns a mask of the `keys` that NULLs and `bloom_filter` do not rule out, or `None` if
    /// neither applies.
    pub(super) fn get_matchable_mask(
        &self,
        bloom_filter: Option<&BloomFilter>,
        keys: &HashedKeys,
    ) -> Option<BooleanBuffer> {
        let valid = keys.nulls().filter(|_| !self.join.null_equals_null).map(|n| n.inner().clone());
        valid
            .into_iter()
            .chain(bloom_filter.map(|bloom_filter| bloom_filter.may_contain(keys)))
            .reduce(|a, b| &a & &b)
    }

    /// Returns the number of leading payload rows that may be emitted after the probe phase.
    pub(super) fn get_emittable_row_count(&self, exclude_null_keys: bool) -> usize {
        if exclude_null_keys { self.keyed_row_count } else { self.payload.row_count }
    }

    /// Returns a mask of the payload `rows` whose key id satisfies `predicate`. A row without a key
    /// is unset.
    pub(super) fn get_row_mask_by_key(
        &self,
        rows: Range<usize>,
        predicate: impl Fn(u32) -> bool,
    ) -> BooleanBuffer {
        let keyed_rows = rows.start.min(self.keyed_row_count)..rows.end.min(self.keyed_row_count);
        let mut results: Vec<bool> = match &self.key_row_mapping {
            KeyRowMapping::Unique => keyed_rows.map(|row| predicate(row as u32)).collect(),
            KeyRowMapping::Offsets(offsets) => {
                let mut key_id =
                    offsets.partition_point(|&start| start as usize <= keyed_rows.start) - 1;
                let test_next_row = |row| {
                    key_id += usize::from(row == offsets[key_id + 1] as usize);
                    predicate(key_id as u32)
                };
                keyed_rows.map(test_next_row).collect()
            }
        };
        results.resize(rows.len(), false);
        collect_bitmask(results.into_iter())
    }

    /// Loads the output columns at build `rows` into cache, in a loop whose cache misses overlap. A
    /// gather that reaches those rows only occasionally, between a hot key's, would stall on each
    /// miss.
    pub(super) fn prefetch_rows(&self, rows: &[u32]) {
        for column in self.join.output_columns.iter().filter(|column| column.side == BUILD) {
            let column = &self.payload.columns[column.index];
            let (values, width) =
                match (byte_view::get_view_parts(column), column.data_type().primitive_width()) {
                    (Some((views, _)), _) => (views.into_inner(), size_of::<u128>()),
                    (None, Some(width)) => (column.to_data().buffers()[0].clone(), width),
                    (None, None) => continue,
                };
            std::hint::black_box(
                rows.iter().fold(0, |checksum, &row| checksum ^ values[row as usize * width]),
            );
        }
    }

    /// Looks up `rows` of `keys` in the shards, and writes their table-wide ids to `key_ids`.
    pub(super) fn find_key_ids_for_rows(
        &self,
        keys: &HashedKeys,
        rows: impl Iterator<Item = u32> + Clone,
        key_ids: &mut [u32],
    ) {
        KeyHashTable::find_ids_in_shards(&self.shards, keys, rows.clone(), key_ids);
        if self.shards.len() > 1 {
            let hashes = keys.hashes();
            for row in rows.map(|row| row as usize) {
                let first_key_id =
                    self.first_key_ids[get_hash_partition(hashes[row], self.shards.len())];
                key_ids[row] = key_ids[row].saturating_add(first_key_id);
            }
        }
    }
}
