//! Builds one shard of the table from one hash bucket of the build side.

use datafusion::arrow::array::UInt32Array;
use datafusion::common::Result;

use super::row_layout::{BuildRowLayout, KeyGroupedRows};
use crate::hash_table::KeyHashTable;
use crate::kernels::Chunk;
use crate::memory::{Reservation, SpillableBuffer};
use crate::physical_plan::join::JoinSpec;
use crate::physical_plan::join::dynamic_filter::summarize_keys;
use crate::shuffle::HotKeyRows;

/// The maximum number of keys to preallocate for. A bucket with more rows probably contains a hot
/// key that was too large to be separated.
const MAX_PREALLOCATED_KEYS: usize = 1 << 20;
/// The maximum extra capacity, in keys, of a table that has a single shard.
const MAX_SPARE_CAPACITY: usize = 16_384;

/// The keys and rows of one hash bucket, before the shards are merged into a table.
pub(super) struct BuildShard {
    pub(super) keys: KeyHashTable,
    /// One entry for each hot key, followed by one for all cold keys.
    pub(super) row_groups: Vec<KeyGroupedRows>,
    /// The keys, or their bounds, for the dynamic filter.
    pub(super) key_summary: Vec<Chunk>,
    pub(super) reservation: Reservation,
}

/// The options shared by all shards of a table.
pub(super) struct ShardOptions {
    pub(super) join: JoinSpec,
    pub(super) row_layout: BuildRowLayout,
    /// Whether a dynamic filter needs a summary of the keys.
    pub(super) needs_key_summary: bool,
    /// Whether the build side was partitioned into more than one bucket.
    pub(super) has_multiple_shards: bool,
}

impl BuildShard {
    /// Builds a shard from the `cold` rows of a bucket and the `hot_keys` that hash to it. The hot
    /// keys get the lowest key ids.
    pub(super) fn new(
        options: &ShardOptions,
        cold: SpillableBuffer,
        hot_keys: Vec<HotKeyRows>,
    ) -> Result<Self> {
        let &ShardOptions {
            join: ref spec,
            ref row_layout,
            needs_key_summary,
            has_multiple_shards,
        } = options;
        let (cold, reservation) = cold.read_concatenated()?;
        // A single small table is in cache, and lookups are faster at a lower load factor.
        let spare_capacity =
            if has_multiple_shards { 0 } else { cold.row_count.min(MAX_SPARE_CAPACITY) };
        let mut shard = Self {
            keys: KeyHashTable::with_capacity(
                cold.row_count.min(MAX_PREALLOCATED_KEYS) + spare_capacity,
            ),
            row_groups: Vec::new(),
            key_summary: Vec::new(),
            reservation,
        };
        for HotKeyRows { key, splits, .. } in hot_keys {
            shard.keys.intern(&spec.encoder.encode(&key.columns, 1)?);
            let chunks =
                splits.into_iter().flat_map(SpillableBuffer::drain).collect::<Result<_>>()?;
            shard.row_groups.push(row_layout.group_single_key(chunks)?);
            shard.key_summary.extend(needs_key_summary.then_some(key));
        }
        if cold.row_count > 0 {
            let (key_column_count, hot_key_count) =
                (spec.encoder.column_count(), shard.keys.len() as u32);
            let (mut key_ids, first_rows) =
                shard.keys.intern(&spec.encoder.encode(&cold.columns, cold.row_count)?);
            key_ids.iter_mut().for_each(|id| *id -= hot_key_count);
            shard.row_groups.push(row_layout.group_by_key(
                cold.skip_columns(key_column_count),
                key_ids,
                first_rows.len(),
            )?);
            if needs_key_summary {
                shard.key_summary.push(summarize_keys(
                    cold.take_columns(key_column_count),
                    UInt32Array::from(first_rows),
                )?);
            }
        }

        let mut byte_count = shard.keys.get_memory_size() + 4 * cold.row_count;
        for row_group in &mut shard.row_groups {
            // Compact to one string buffer for each shard, because every output batch references
            // all of the buffers.
            row_group.payload = row_group.payload.drain(..).map(Chunk::compact).collect();
            let chunks = row_group.payload.iter().chain(&row_group.search_columns);
            byte_count +=
                chunks.map(|chunk| chunk.estimate_size().byte_count as usize).sum::<usize>();
        }
        shard.reservation.resize(byte_count)?;
        Ok(shard)
    }
}
