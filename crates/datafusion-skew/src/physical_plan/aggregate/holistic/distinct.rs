//! Row deduplication for `DISTINCT` aggregates.

use datafusion::common::Result;

use crate::hash_table::{HashedKeys, KeyEncoder, KeyHashTable};
use crate::kernels::Chunk;
use crate::memory::MemoryBudget;
use crate::memory::{Reservation, SpillableBuffer};

/// The filter's drop rate is first checked when this many batches of rows are buffered.
const WARMUP_BATCHES: usize = 8;
/// Without a memory limit, a disabled filter is retried when this many batches are buffered.
const FIRST_RETRY_BATCHES: usize = 2048;
/// Each later retry waits until the buffer has grown by this factor.
const RETRY_BACKOFF_FACTOR: u64 = 8;

/// Returns the index of the first row with each distinct key.
pub(super) fn find_first_occurrences(keys: &HashedKeys) -> Vec<u32> {
    KeyHashTable::with_capacity(keys.len()).intern(keys).1
}

/// Returns `rows` without duplicates. They are loaded one morsel at a time, because the duplicates
/// of a single value may exceed a task's memory.
pub(super) fn deduplicate_rows(
    memory: &MemoryBudget,
    rows: SpillableBuffer,
    encoder: &KeyEncoder,
) -> Result<SpillableBuffer> {
    let (mut distinct, mut seen_rows) = (SpillableBuffer::new_pinned(memory), None);
    for rows in rows.split_to_fit_memory(memory) {
        let (rows, _reservation) = rows.read_concatenated()?;
        let seen_rows =
            seen_rows.get_or_insert_with(|| KeyHashTable::with_capacity(rows.row_count));
        distinct.push_unrecorded(
            rows.take(seen_rows.intern(&encoder.encode(&rows.columns, rows.row_count)?).1)?,
        )?;
    }
    Ok(distinct)
}

/// Drops duplicates before they reach one input partition's buffer, for as long as it drops at
/// least half of its input.
///
/// Remaining duplicates are dropped later, so the filter affects only memory and time. If most rows
/// are distinct it disables itself, so that each value is inserted into only one hash table.
pub(super) struct DuplicateFilter {
    memory: MemoryBudget,
    encoder: KeyEncoder,
    /// `None` while the filter is disabled.
    seen_rows: Option<KeyHashTable>,
    input_row_count: u64,
    /// The buffered row count at which a disabled filter is enabled again.
    retry_threshold: u64,
    reservation: Reservation,
}

impl DuplicateFilter {
    pub(super) fn new(memory: &MemoryBudget, encoder: KeyEncoder) -> Self {
        let retry_threshold = memory.batches_to_rows(FIRST_RETRY_BATCHES) as u64;
        let seen_rows = Some(KeyHashTable::default());
        Self {
            memory: memory.clone(),
            encoder,
            seen_rows,
            input_row_count: 0,
            retry_threshold,
            reservation: memory.new_reservation(),
        }
    }

    pub(super) fn is_active(&self) -> bool {
        self.seen_rows.is_some()
    }

    /// Appends to `buffer` those of `rows` that are not known to be duplicates, and returns them.
    pub(super) fn push(&mut self, rows: Chunk, buffer: &mut SpillableBuffer) -> Result<Chunk> {
        self.input_row_count += rows.row_count as u64;
        if self.seen_rows.is_none()
            && buffer.row_count() >= self.retry_threshold
            && self.memory.task_budget().is_none()
        {
            self.retry_threshold = buffer.row_count() * RETRY_BACKOFF_FACTOR;
            self.seen_rows = Some(KeyHashTable::default());
            buffer
                .take()
                .iter_chunks()
                .try_for_each(|rows| buffer.push_unrecorded(self.remove_duplicates(rows?)?))?;
        }
        let new_rows = self.remove_duplicates(rows)?;
        buffer.push_unrecorded(new_rows.clone())?;
        let is_warmed_up = buffer.row_count() >= self.memory.batches_to_rows(WARMUP_BATCHES) as u64;
        if (is_warmed_up && 2 * buffer.row_count() > self.input_row_count)
            || self.reservation.size() as u64 > self.memory.max_morsel_bytes()
        {
            self.seen_rows = None;
            self.reservation = self.memory.new_reservation();
        }
        Ok(new_rows)
    }

    /// Returns the rows that are not yet in `seen_rows`, and inserts them. If the filter is
    /// disabled, returns all `rows`.
    fn remove_duplicates(&mut self, rows: Chunk) -> Result<Chunk> {
        let Some(seen_rows) = &mut self.seen_rows else { return Ok(rows) };
        let (_, new_rows) = seen_rows.intern(&self.encoder.encode(&rows.columns, rows.row_count)?);
        self.reservation.resize(seen_rows.get_memory_size())?;
        Ok(if new_rows.len() == rows.row_count { rows } else { rows.take(new_rows)?.compact() })
    }
}
