//! Partial aggregation of the streaming calls, in one cache-sized hash table per input partition.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_plan::aggregates::AggregateInputMode;
use parking_lot::Mutex;

use crate::aggregation::{AggregateHashTable, INPUT_MODES, PartitionedAggregateTable};
use crate::hash_table::{HashedKeys, mask_found};
use crate::kernels::{Chunk, get_set_indices};
use crate::memory::MemoryBudget;
use crate::memory::SpillableBuffer;
use crate::shuffle::HotKeyDetector;

/// The local table accepts any key until it has this many batches of groups, so it stays in cache.
const TABLE_CAPACITY_BATCHES: usize = 8;
/// The capacity for small integer keys, whose array index is far smaller than a hash index.
const ARRAY_TABLE_CAPACITY_BATCHES: usize = 32;
/// Rows that miss the local table are flushed to the shared table once they fill this many batches,
/// or `FLUSH_THRESHOLD_BYTES`.
const FLUSH_THRESHOLD_BATCHES: usize = 16;
const FLUSH_THRESHOLD_BYTES: u64 = 16 << 20;
/// If a batch takes more lookups than this for each hit, the lookups cost more than they save.
const MAX_LOOKUPS_PER_HIT: usize = 8;
/// After such a batch, this many batches skip the lookup, unless they contain a hot key.
const BYPASS_BATCH_COUNT: usize = 15;

/// Aggregates the rows whose group is in its local table, and forwards the others unchanged to the
/// shared table.
///
/// The stock partial aggregate disables itself permanently if its first rows have few duplicates.
/// This one keeps sampling, and inserts a key into the full table whenever that key becomes hot.
pub(super) struct PartialAggregator {
    memory: MemoryBudget,
    partition: usize,
    shared_table: Arc<PartitionedAggregateTable>,
    detector: Arc<Mutex<HotKeyDetector>>,
    local_table: AggregateHashTable,
    /// The number of rows aggregated into `local_table` before it reached its capacity.
    fill_row_count: usize,
    /// The number of further batches that skip the lookup.
    remaining_bypass_batches: usize,
    /// The rows that missed `local_table` and await a flush, indexed by [`AggregateInputMode`].
    missed_rows: [SpillableBuffer; 2],
}

impl PartialAggregator {
    pub(super) fn new(
        memory: &MemoryBudget,
        partition: usize,
        shared_table: &Arc<PartitionedAggregateTable>,
        detector: &Arc<Mutex<HotKeyDetector>>,
    ) -> Result<Self> {
        Ok(Self {
            memory: memory.clone(),
            partition,
            shared_table: Arc::clone(shared_table),
            detector: Arc::clone(detector),
            local_table: shared_table.create_table()?,
            fill_row_count: 0,
            remaining_bypass_batches: 0,
            missed_rows: INPUT_MODES.map(|_| SpillableBuffer::new_pinned(memory)),
        })
    }

    /// Aggregates or forwards `rows`: key columns, then arguments or states per `input_mode`.
    pub(super) async fn push(&mut self, rows: Chunk, input_mode: AggregateInputMode) -> Result<()> {
        let encoder = &self.shared_table.encoder;
        if encoder.column_count() == 0 {
            let size = rows.estimate_size();
            self.detector.lock().add_weighted_batch(self.partition, size, 0, |_| (Some(0), 1));
            return self.local_table.aggregate_rows(&rows, input_mode);
        }
        let keys = encoder.encode(&rows.columns, rows.row_count)?;
        let hot_rows = self.detect_hot_rows(&rows, &keys);
        if self.memory.exceeds_task_budget(2 * self.local_table.get_memory_size()) {
            self.flush_local_table()?;
        }
        let capacity_batches = if self.local_table.key_table().has_array_index() {
            ARRAY_TABLE_CAPACITY_BATCHES
        } else {
            TABLE_CAPACITY_BATCHES
        };
        if self.local_table.len() < self.memory.batches_to_rows(capacity_batches) {
            self.fill_row_count += rows.row_count;
            return self.local_table.aggregate_hashed_rows(&rows, input_mode, &keys).map(drop);
        }

        let missed_rows = if self.remaining_bypass_batches > 0 && hot_rows.is_empty() {
            self.remaining_bypass_batches -= 1;
            rows
        } else {
            self.aggregate_hits(&rows, input_mode, &keys, hot_rows)?
        };
        let pending = &mut self.missed_rows[input_mode as usize];
        pending.push_unrecorded(missed_rows)?;
        let pending_size = pending.size();
        if pending_size.row_count >= self.memory.batches_to_rows(FLUSH_THRESHOLD_BATCHES) as u64
            || pending_size.byte_count >= FLUSH_THRESHOLD_BYTES.min(self.memory.max_morsel_bytes())
        {
            self.shared_table.append_chunks(&pending.take().into_chunks()?.0, input_mode)?;
            self.shared_table.aggregate_ready_partitions(self.partition).await?;
        }
        Ok(())
    }

    /// Counts `rows` in the detector, and returns the indices of the sampled rows whose keys are hot.
    fn detect_hot_rows(&self, rows: &Chunk, keys: &HashedKeys) -> Vec<u32> {
        let size = rows.estimate_size();
        let mut detector = self.detector.lock();
        let sampled_rows = detector.add_batch(self.partition, size, keys).into_iter();
        let is_hot = |&row: &usize| detector.hot_hashes().contains(&keys.get_hash(row));
        sampled_rows.filter(is_hot).map(|row| row as u32).collect()
    }

    /// Inserts the keys of `hot_rows` into the full local table, aggregates the rows whose group is
    /// in that table, and returns the remaining rows.
    fn aggregate_hits(
        &mut self,
        rows: &Chunk,
        input_mode: AggregateInputMode,
        keys: &HashedKeys,
        hot_rows: Vec<u32>,
    ) -> Result<Chunk> {
        let mut group_ids = self.local_table.key_table().find_ids(keys);
        self.local_table.insert_groups(rows, keys, hot_rows, &mut group_ids)?;
        let hit_mask = mask_found(&group_ids);
        let hit_rows = get_set_indices(&hit_mask);
        self.remaining_bypass_batches = if hit_rows.len() * MAX_LOOKUPS_PER_HIT < rows.row_count {
            BYPASS_BATCH_COUNT
        } else {
            0
        };
        // Keys that repeated while the table filled and now miss indicate a clustered input. An
        // empty table will aggregate the next cluster.
        let is_stale = 3 * hit_rows.len() < rows.row_count
            && self.fill_row_count >= 2 * self.local_table.len();

        let mut values = rows.skip_columns(self.shared_table.encoder.column_count());
        if hit_rows.len() < rows.row_count {
            group_ids = hit_rows.iter().map(|&row| group_ids[row as usize]).collect();
            values = values.take(hit_rows)?;
        }
        self.local_table.update_groups(&values, input_mode, &group_ids)?;
        if is_stale {
            self.flush_local_table()?;
        }
        rows.select_rows(&!&hit_mask)
    }

    /// Moves the local table's partial states to the shared table, and resets the local table.
    fn flush_local_table(&mut self) -> Result<()> {
        let full_table =
            std::mem::replace(&mut self.local_table, self.shared_table.create_table()?);
        (self.fill_row_count, self.remaining_bypass_batches) = (0, 0);
        self.shared_table.append_chunks(&[full_table.into_states()?], AggregateInputMode::Partial)
    }

    /// Returns the rows and partial states that have not been flushed to the shared table.
    pub(super) fn finish(self) -> Result<Vec<(SpillableBuffer, AggregateInputMode)>> {
        let mut states = SpillableBuffer::new(&self.memory);
        if self.local_table.len() > 0 {
            states.push(self.local_table.into_states()?)?;
        }
        let missed_rows = self
            .missed_rows
            .map(SpillableBuffer::record_shuffle_write)
            .into_iter()
            .zip(INPUT_MODES);
        Ok(missed_rows.chain([(states, AggregateInputMode::Partial)]).collect())
    }
}
