//! Holistic aggregates: those whose state is all of their group's values.

mod distinct;
mod ordered_list;
pub(crate) mod quantile;

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BooleanArray, RecordBatch, new_empty_array};
use datafusion::arrow::compute::{filter_record_batch, is_not_null};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::common::cast::as_boolean_array;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::aggregates::AggregateInputMode;
use datafusion_skew_core::DataSize;

use self::distinct::DuplicateFilter;
use crate::aggregation::AggregateCallList;
use crate::hash_table::{KeyEncoder, KeyHashTable};
use crate::kernels::Chunk;
use crate::memory::MemoryBudget;
use crate::memory::SpillableBuffer;
use crate::shuffle::{DEFAULT_SPLIT_BATCHES, HotKeyPartitioning, PeerPolicy};

pub(crate) use self::ordered_list::{ListOutput, OrderedListEvaluator};

/// Computes the results of one or more calls from their groups' buffered values.
///
/// Cold groups go to [`Self::evaluate_groups`], many at a time. Each split of a hot group goes to
/// [`Self::evaluate_split`], and those results go to [`Self::merge_splits`].
pub(super) trait HolisticEvaluator: Debug + Send + Sync {
    /// Returns how a hot group must be divided into splits.
    fn hot_key_partitioning(&self) -> HotKeyPartitioning;

    /// Returns the target size of a split, in batches.
    fn batches_per_split(&self) -> usize {
        DEFAULT_SPLIT_BATCHES
    }

    /// Returns one column for each call, with a row for each of `group_count` groups. `group_ids`
    /// has the group of each row of `values`. A group may have no rows.
    fn evaluate_groups(
        &self,
        values: &Chunk,
        group_ids: &[u32],
        group_count: usize,
    ) -> Result<Vec<ArrayRef>>;

    /// Reduces a non-empty split to the input of [`Self::merge_splits`]. `values` are the rows at
    /// `row_range` in a group of `group_row_count` rows.
    fn evaluate_split(
        &self,
        values: &[Chunk],
        row_range: Range<usize>,
        group_row_count: usize,
    ) -> Result<Chunk>;

    /// Returns the results of a hot group of `group_row_count` rows. `split_results` is the output
    /// of [`Self::evaluate_split`] for all of its splits, concatenated in order.
    fn merge_splits(&self, split_results: &Chunk, group_row_count: usize) -> Result<Vec<ArrayRef>>;
}

/// The holistic calls that have the same filter, ordering and `DISTINCT` argument, and so share one
/// buffered copy of their values.
#[derive(Debug)]
pub(super) struct HolisticAggregate {
    pub(super) filter: Option<PhysicalExprRef>,
    pub(super) value_expressions: Vec<PhysicalExprRef>,
    pub(super) value_types: Vec<DataType>,
    /// The index of a value column whose NULL rows are dropped before buffering.
    pub(super) non_null_column: Option<usize>,
    pub(super) distinct: Option<DistinctEncoders>,
    pub(super) evaluator: Box<dyn HolisticEvaluator>,
    /// The number of result columns.
    pub(super) result_column_count: usize,
}

/// The encoders that deduplicate the values of a `DISTINCT` aggregate within each group.
#[derive(Debug)]
pub(super) struct DistinctEncoders {
    pub(super) values: KeyEncoder,
    pub(super) keys_and_values: KeyEncoder,
}

/// A batch's value columns after filtering, and the masks that were applied to them, in order.
pub(super) struct FilteredValues {
    masks: Vec<BooleanArray>,
    values: Chunk,
}

impl FilteredValues {
    /// Applies the same masks to `keys`, which are unfiltered, and returns them followed by the
    /// values.
    pub(super) fn prepend_keys(&self, keys: &Chunk) -> Result<Chunk> {
        let keys = self.masks.iter().try_fold(keys.clone(), |keys, mask| keys.filter(mask))?;
        Ok(keys.append_columns(self.values.columns.iter().cloned()))
    }
}

impl HolisticAggregate {
    /// Evaluates the value columns on the rows of `batch` that pass `filter` and `non_null_column`.
    pub(super) fn evaluate_values(&self, batch: &RecordBatch) -> Result<FilteredValues> {
        let (mut batch, mut masks) = (batch.clone(), Vec::new());
        if let Some(filter) = &self.filter {
            let mask = filter.evaluate(&batch)?.into_array(batch.num_rows())?;
            let mask = as_boolean_array(&mask)?.clone();
            batch = filter_record_batch(&batch, &mask)?;
            masks.push(mask);
        }
        let mut values = Chunk::from_expressions(&self.value_expressions, &batch)?;
        let non_null_column = self.non_null_column.map(|index| Arc::clone(&values.columns[index]));
        if let Some(non_null_column) =
            non_null_column.filter(|column| column.logical_null_count() > 0)
        {
            let mask = is_not_null(&non_null_column)?;
            values = values.filter(&mask)?;
            masks.push(mask);
        }
        Ok(FilteredValues { masks, values })
    }

    /// Returns how a hot group is divided. With `DISTINCT`, equal values must be in the same split,
    /// so that each split can be deduplicated independently.
    pub(super) fn hot_key_partitioning(&self) -> HotKeyPartitioning {
        match (self.evaluator.hot_key_partitioning(), &self.distinct) {
            (HotKeyPartitioning::RoundRobin, Some(distinct)) => {
                HotKeyPartitioning::Hash(distinct.values.clone())
            }
            (HotKeyPartitioning::Range(sorter, _), Some(_)) => {
                HotKeyPartitioning::Range(sorter, PeerPolicy::KeepTogether)
            }
            (partitioning, _) => partitioning,
        }
    }

    /// Returns the results of every group in `table`, from `rows`: the keys and values of its cold
    /// groups. A hot group has no rows here, so the caller overwrites its result.
    pub(super) fn evaluate_cold_groups(
        &self,
        memory: &MemoryBudget,
        mut rows: SpillableBuffer,
        encoder: &KeyEncoder,
        table: &KeyHashTable,
    ) -> Result<Vec<ArrayRef>> {
        let exceeds_budget = memory.exceeds_task_budget(2 * rows.size().byte_count as usize);
        let mut distinct = self.distinct.as_ref();
        if let Some(distinct) = distinct.take_if(|_| exceeds_budget) {
            rows = distinct::deduplicate_rows(memory, rows, &distinct.keys_and_values)?;
        }
        let (rows, _reservation) = rows.read_concatenated()?;
        if rows.row_count == 0 {
            let no_values = Chunk::new(self.value_types.iter().map(new_empty_array).collect(), 0);
            return self.evaluator.evaluate_groups(&no_values, &[], table.len());
        }
        let mut group_ids = table.find_ids(&encoder.encode(&rows.columns, rows.row_count)?);
        let mut values = rows.skip_columns(encoder.column_count());
        if let Some(DistinctEncoders { values: encoder, .. }) = distinct {
            let first_rows = distinct::find_first_occurrences(
                &encoder.encode_with_group_ids(&group_ids, &values.columns)?,
            );
            group_ids = first_rows.iter().map(|&row| group_ids[row as usize]).collect();
            values = values.take(first_rows)?;
        }
        self.evaluator.evaluate_groups(&values, &group_ids, table.len())
    }

    /// Deduplicates a split if the calls are `DISTINCT`, and applies
    /// [`HolisticEvaluator::evaluate_split`].
    pub(super) fn evaluate_split(
        &self,
        memory: &MemoryBudget,
        mut rows: SpillableBuffer,
        row_range: Range<usize>,
        group_row_count: usize,
    ) -> Result<Chunk> {
        if let Some(DistinctEncoders { values: encoder, .. }) = &self.distinct {
            rows = distinct::deduplicate_rows(memory, rows, encoder)?;
        }
        let (chunks, _reservation) =
            if self.distinct.is_some() { rows.into_chunks()? } else { rows.read_chunks()? };
        self.evaluator.evaluate_split(&chunks, row_range, group_row_count)
    }
}

/// Buffers one input partition's rows for one [`HolisticAggregate`].
pub(super) struct HolisticWriter {
    buffer: SpillableBuffer,
    duplicate_filter: Option<DuplicateFilter>,
}

impl HolisticWriter {
    /// With a `duplicate_encoder` for the keys and values, the writer may drop duplicate rows.
    pub(super) fn new(
        memory: &MemoryBudget,
        buffer: SpillableBuffer,
        duplicate_encoder: Option<&KeyEncoder>,
    ) -> Self {
        let duplicate_filter =
            duplicate_encoder.map(|encoder| DuplicateFilter::new(memory, encoder.clone()));
        Self { buffer, duplicate_filter }
    }

    /// Whether the duplicate filter is still enabled.
    pub(super) fn is_deduplicating(&self) -> bool {
        self.duplicate_filter.as_ref().is_some_and(DuplicateFilter::is_active)
    }

    pub(super) fn data_size(&self) -> DataSize {
        self.buffer.size()
    }

    /// Buffers and returns those of `rows` that are not known to be duplicates.
    pub(super) fn push(&mut self, rows: Chunk) -> Result<Chunk> {
        match &mut self.duplicate_filter {
            Some(duplicate_filter) => duplicate_filter.push(rows, &mut self.buffer),
            None => self.buffer.push_unrecorded(rows.clone()).map(|()| rows),
        }
    }

    pub(super) fn finish(self) -> SpillableBuffer {
        self.buffer.record_shuffle_write()
    }
}

/// Evaluates calls with their accumulators: each split yields a partial state, and those are
/// merged.
impl HolisticEvaluator for AggregateCallList {
    fn hot_key_partitioning(&self) -> HotKeyPartitioning {
        HotKeyPartitioning::RoundRobin
    }

    fn evaluate_groups(
        &self,
        values: &Chunk,
        group_ids: &[u32],
        group_count: usize,
    ) -> Result<Vec<ArrayRef>> {
        let mut accumulators = self.create_accumulators()?;
        accumulators.create_groups(group_count)?;
        accumulators.accumulate(values, AggregateInputMode::Raw, group_ids, group_count)?;
        accumulators.into_results()
    }

    fn evaluate_split(&self, values: &[Chunk], _: Range<usize>, _: usize) -> Result<Chunk> {
        let mut accumulators = self.create_accumulators()?;
        for values in values {
            accumulators.accumulate(
                values,
                AggregateInputMode::Raw,
                &vec![0; values.row_count],
                1,
            )?;
        }
        Ok(Chunk::new(accumulators.into_states()?, 1))
    }

    fn merge_splits(&self, split_results: &Chunk, _: usize) -> Result<Vec<ArrayRef>> {
        let mut accumulators = self.create_accumulators()?;
        accumulators.accumulate(
            split_results,
            AggregateInputMode::Partial,
            &vec![0; split_results.row_count],
            1,
        )?;
        accumulators.into_results()
    }
}
