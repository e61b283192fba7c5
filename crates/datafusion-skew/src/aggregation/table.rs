//! A hash table of groups with their accumulators.

use datafusion::common::Result;
use datafusion::physical_plan::aggregates::AggregateInputMode;

use super::calls::{AccumulatorList, AggregateCallList};
use crate::hash_table::{HashedKeys, KeyEncoder, KeyHashTable};
use crate::kernels::Chunk;
use crate::memory::MemoryBudget;
use crate::memory::Reservation;

/// Maps group keys to dense group ids, and keeps each group's accumulator states.
///
/// Input chunks have the key columns first, followed by arguments or partial states.
pub(crate) struct AggregateHashTable {
    encoder: KeyEncoder,
    key_table: KeyHashTable,
    /// The key columns in their input types, with one row per group in the order of the group ids.
    key_chunks: Vec<Chunk>,
    key_bytes: usize,
    accumulators: AccumulatorList,
    reservation: Reservation,
}

impl AggregateHashTable {
    pub(crate) fn new(
        memory: &MemoryBudget,
        encoder: &KeyEncoder,
        calls: &AggregateCallList,
    ) -> Result<Self> {
        Ok(Self {
            encoder: encoder.clone(),
            key_table: KeyHashTable::default(),
            key_chunks: Vec::new(),
            key_bytes: 0,
            accumulators: calls.create_accumulators()?,
            reservation: memory.new_reservation(),
        })
    }

    /// Preallocates the table, which must be empty, for `group_count` groups.
    pub(crate) fn with_capacity(self, group_count: usize) -> Self {
        Self { key_table: KeyHashTable::with_capacity(group_count), ..self }
    }

    pub(crate) fn len(&self) -> usize {
        self.key_table.len()
    }

    /// Returns the bytes that are reserved for the hash table, the keys and the accumulators.
    pub(crate) fn get_memory_size(&self) -> usize {
        self.reservation.size()
    }

    pub(crate) fn key_table(&self) -> &KeyHashTable {
        &self.key_table
    }

    /// Aggregates `rows` into their groups, and creates the groups that are absent.
    pub(crate) fn aggregate_rows(
        &mut self,
        rows: &Chunk,
        input_mode: AggregateInputMode,
    ) -> Result<()> {
        if self.encoder.column_count() == 0 && self.len() == 1 {
            return self.update_groups(rows, input_mode, &[]);
        }
        self.aggregate_hashed_rows(
            rows,
            input_mode,
            &self.encoder.encode(&rows.columns, rows.row_count)?,
        )
        .map(drop)
    }

    /// Like [`Self::aggregate_rows`], for `rows` whose `keys` are already encoded. Returns each row's
    /// group id.
    pub(crate) fn aggregate_hashed_rows(
        &mut self,
        rows: &Chunk,
        input_mode: AggregateInputMode,
        keys: &HashedKeys,
    ) -> Result<Vec<u32>> {
        let (group_ids, new_key_rows) = self.key_table.intern(keys);
        self.store_keys(rows, new_key_rows)?;
        self.update_groups(
            &rows.skip_columns(self.encoder.column_count()),
            input_mode,
            &group_ids,
        )?;
        Ok(group_ids)
    }

    /// Creates the groups of the `row_indices` of `rows`, and writes each group id to `group_ids[row]`.
    /// The caller must then pass those rows to [`Self::update_groups`].
    pub(crate) fn insert_groups(
        &mut self,
        rows: &Chunk,
        keys: &HashedKeys,
        row_indices: Vec<u32>,
        group_ids: &mut [u32],
    ) -> Result<()> {
        let new_key_rows = self.key_table.intern_rows(keys, row_indices.into_iter(), group_ids);
        self.store_keys(rows, new_key_rows)
    }

    fn store_keys(&mut self, rows: &Chunk, new_key_rows: Vec<u32>) -> Result<()> {
        if !new_key_rows.is_empty() {
            let keys = rows.take_columns(self.encoder.column_count()).take(new_key_rows)?.compact();
            self.key_bytes += keys.estimate_size().byte_count as usize;
            self.key_chunks.push(keys);
        }
        Ok(())
    }

    /// Aggregates each row of `values`, which has no key columns, into the group `group_ids[row]`.
    pub(crate) fn update_groups(
        &mut self,
        values: &Chunk,
        input_mode: AggregateInputMode,
        group_ids: &[u32],
    ) -> Result<()> {
        self.accumulators.accumulate(values, input_mode, group_ids, self.key_table.len())?;
        self.reservation.resize(
            self.key_table.get_memory_size() + self.key_bytes + self.accumulators.get_memory_size(),
        )
    }

    /// Returns one row per group, with its keys and partial states. The table must not be empty.
    pub(crate) fn into_states(self) -> Result<Chunk> {
        Ok(Chunk::concat(&self.key_chunks)?.append_columns(self.accumulators.into_states()?))
    }

    /// Returns one row per group, with its keys and results. The table must not be empty.
    pub(crate) fn into_results(self) -> Result<Chunk> {
        Ok(Chunk::concat(&self.key_chunks)?.append_columns(self.accumulators.into_results()?))
    }
}
