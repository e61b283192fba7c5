//! Rank limit pushdown: drops the input rows that cannot be among the first ranks of their window
//! partition.
//!
//! The filter compares a 64-bit normalized prefix of the first sort key and keeps all ties, so it
//! may keep extra rows but never drops a qualifying one. The window and the filter above it then
//! run unchanged.

use datafusion::common::Result;

use crate::hash_table::{KeyEncoder, KeyHashTable};
use crate::kernels::{Chunk, collect_bitmask, get_set_indices};
use crate::memory::MemoryBudget;
use crate::memory::{Reservation, SpillableBuffer};
use crate::sort::PrefixSorter;

/// For a larger limit, maintaining each partition's smallest prefixes costs more than it saves.
const MAX_RANK_LIMIT: u64 = 1024;
/// The buffer is first pruned at this many batches, and then each time it has grown fourfold.
const PRUNE_THRESHOLD_BATCHES: usize = 64;
/// The filter stops tracking new partitions while it stores more prefixes than this per input row.
const MAX_PREFIXES_PER_ROW: usize = 4;

/// The condition `rank <= max_rank` on a ranking function.
#[derive(Debug, Clone, Copy)]
pub(super) struct RankLimit {
    max_rank: usize,
    /// Whether peers share one rank without leaving a gap, as in `dense_rank`.
    is_dense: bool,
}

impl RankLimit {
    /// Returns `None` unless `max_rank` is from 1 to [`MAX_RANK_LIMIT`].
    pub(super) fn new(max_rank: u64, is_dense: bool) -> Option<Self> {
        (1..=MAX_RANK_LIMIT)
            .contains(&max_rank)
            .then_some(Self { max_rank: max_rank as usize, is_dense })
    }
}

/// Applies a [`RankLimit`] to one input partition.
pub(super) struct RankLimitFilter {
    rank_limit: RankLimit,
    key_encoder: KeyEncoder,
    sorter: PrefixSorter,
    partition_table: KeyHashTable,
    /// For each window partition, its `max_rank` smallest prefixes so far in ascending order,
    /// padded with `u64::MAX`.
    min_prefixes: Vec<u64>,
    /// The number of input rows so far, plus an initial allowance.
    row_budget: usize,
    /// The buffered row count at which the buffer is next pruned.
    prune_threshold: u64,
    reservation: Reservation,
}

impl RankLimitFilter {
    pub(super) fn new(
        memory: &MemoryBudget,
        rank_limit: RankLimit,
        encoder: &KeyEncoder,
        sorter: PrefixSorter,
    ) -> Self {
        let (row_budget, encoder) =
            (memory.batches_to_rows(PRUNE_THRESHOLD_BATCHES), encoder.clone());
        Self {
            rank_limit,
            key_encoder: encoder,
            sorter,
            partition_table: KeyHashTable::default(),
            min_prefixes: Vec::new(),
            row_budget,
            prune_threshold: row_budget as u64,
            reservation: memory.new_reservation(),
        }
    }

    /// Appends to `buffer` those of `rows` that can still be within the limit. `rows` start with
    /// their partition keys, followed by the sort keys.
    pub(super) fn push(&mut self, rows: &Chunk, buffer: &mut SpillableBuffer) -> Result<()> {
        let (keys, RankLimit { max_rank, is_dense }) =
            (self.key_encoder.encode(&rows.columns, rows.row_count)?, self.rank_limit);
        self.row_budget += rows.row_count;
        // A partition that is not in the table keeps all of its rows.
        let can_grow = self.min_prefixes.len() <= MAX_PREFIXES_PER_ROW * self.row_budget
            && !self
                .reservation
                .memory()
                .exceeds_task_budget(2 * self.reservation.size() + 16 * max_rank * rows.row_count);
        let partition_ids = if can_grow {
            self.partition_table.intern(&keys).0
        } else {
            self.partition_table.find_ids(&keys)
        };
        self.min_prefixes.resize(self.partition_table.len() * max_rank, u64::MAX);
        self.reservation
            .resize(self.partition_table.get_memory_size() + 8 * self.min_prefixes.capacity())?;

        let prefixes =
            self.sorter.normalize_first_column(&rows.columns[self.key_encoder.column_count()..])?;
        let mut candidates = self.get_candidate_rows(&partition_ids, &prefixes);
        for row in candidates.iter().map(|&row| row as usize) {
            let (start, prefix) = (partition_ids[row] as usize * max_rank, prefixes[row]);
            let Some(min_prefixes) = self
                .min_prefixes
                .get_mut(start..start + max_rank)
                .filter(|min_prefixes| prefix < min_prefixes[max_rank - 1])
            else {
                continue;
            };
            let index = min_prefixes.partition_point(|&other| other < prefix);
            if !(is_dense && min_prefixes[index] == prefix) {
                min_prefixes.copy_within(index..max_rank - 1, index + 1);
                min_prefixes[index] = prefix;
            }
        }
        candidates.retain(|&row| {
            prefixes[row as usize] <= self.get_max_prefix(partition_ids[row as usize])
        });
        buffer.push_unrecorded(take_candidate_rows(rows, candidates)?)?;
        if buffer.row_count() >= self.prune_threshold {
            self.prune_buffer(buffer)?;
        }
        Ok(())
    }

    /// Drops the rows of `buffer` that later rows have displaced from the limit.
    pub(super) fn prune_buffer(&mut self, buffer: &mut SpillableBuffer) -> Result<()> {
        let unpruned = buffer.take();
        for rows in unpruned.iter_chunks() {
            let rows = rows?;
            let partition_ids = self
                .partition_table
                .find_ids(&self.key_encoder.encode(&rows.columns, rows.row_count)?);
            let prefixes = self
                .sorter
                .normalize_first_column(&rows.columns[self.key_encoder.column_count()..])?;
            buffer.push_unrecorded(take_candidate_rows(
                &rows,
                self.get_candidate_rows(&partition_ids, &prefixes),
            )?)?;
        }
        self.prune_threshold = self.prune_threshold.max(4 * buffer.row_count());
        Ok(())
    }

    /// Returns the maximum prefix that can still be within the limit in a window partition.
    #[inline]
    fn get_max_prefix(&self, partition_id: u32) -> u64 {
        self.min_prefixes
            .get((partition_id as usize + 1) * self.rank_limit.max_rank - 1)
            .copied()
            .unwrap_or(u64::MAX)
    }

    /// Returns the indices of the rows that can still be within the limit.
    fn get_candidate_rows(&self, partition_ids: &[u32], prefixes: &[u64]) -> Vec<u32> {
        get_set_indices(&collect_bitmask(
            partition_ids
                .iter()
                .zip(prefixes)
                .map(|(&partition_id, &prefix)| prefix <= self.get_max_prefix(partition_id)),
        ))
    }
}

/// Returns the `candidates` of `rows`, compacted so that dropped rows' strings are freed.
fn take_candidate_rows(rows: &Chunk, candidates: Vec<u32>) -> Result<Chunk> {
    Ok(if candidates.len() == rows.row_count {
        rows.clone()
    } else {
        rows.take(candidates)?.compact()
    })
}
