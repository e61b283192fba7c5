//! Best-effort partial aggregation, ahead of a step that multiplies rows.

use datafusion::common::Result;
use datafusion::physical_plan::aggregates::AggregateInputMode;

use super::{AggregateCallList, AggregateHashTable};
use crate::hash_table::KeyEncoder;
use crate::kernels::Chunk;
use crate::memory::MemoryBudget;

/// The table is flushed when it has this many batches of groups, which keeps it in cache.
const FLUSH_THRESHOLD_BATCHES: usize = 8;
/// If a flush finds fewer than 1.5 input rows per group, this many batches skip the combiner.
const BYPASS_BATCH_COUNT: usize = 128;

/// Combines rows that have equal keys into partial states, in a table of bounded size, like a
/// MapReduce combiner. Each flush may emit the same key again.
pub(crate) struct Combiner {
    memory: MemoryBudget,
    encoder: KeyEncoder,
    calls: AggregateCallList,
    table: Option<AggregateHashTable>,
    /// The number of input rows since the table last filled up.
    input_row_count: usize,
    /// The number of batches that are still to skip the combiner.
    remaining_bypass_count: usize,
}

impl Combiner {
    pub(crate) fn new(
        memory: &MemoryBudget,
        encoder: &KeyEncoder,
        calls: &AggregateCallList,
    ) -> Self {
        let (memory, encoder, calls) = (memory.clone(), encoder.clone(), calls.clone());
        Self { memory, encoder, calls, table: None, input_row_count: 0, remaining_bypass_count: 0 }
    }

    /// Returns whether the next batch should skip the combiner, and if so counts it as skipped.
    pub(crate) fn should_bypass_batch(&mut self) -> bool {
        self.remaining_bypass_count
            .checked_sub(1)
            .inspect(|&remaining| self.remaining_bypass_count = remaining)
            .is_some()
    }

    /// Aggregates `rows`, which must be non-empty and start with the key columns. If the table is then
    /// full, flushes it and returns its keys and partial states.
    pub(crate) fn push(
        &mut self,
        rows: &Chunk,
        input_mode: AggregateInputMode,
    ) -> Result<Option<Chunk>> {
        let table = match &mut self.table {
            Some(table) => table,
            none => none.insert(AggregateHashTable::new(&self.memory, &self.encoder, &self.calls)?),
        };
        table.aggregate_rows(rows, input_mode)?;
        self.input_row_count += rows.row_count;
        let exceeds_budget = self.memory.exceeds_task_budget(2 * table.get_memory_size());
        if table.len() < self.memory.batches_to_rows(FLUSH_THRESHOLD_BATCHES) && !exceeds_budget {
            return Ok(None);
        }
        if 2 * std::mem::take(&mut self.input_row_count) < 3 * table.len() {
            self.remaining_bypass_count = BYPASS_BATCH_COUNT;
        }
        self.flush()
    }

    /// Empties the table, and returns its keys and partial states if it had any.
    pub(crate) fn flush(&mut self) -> Result<Option<Chunk>> {
        self.table.take().map(AggregateHashTable::into_states).transpose()
    }
}
