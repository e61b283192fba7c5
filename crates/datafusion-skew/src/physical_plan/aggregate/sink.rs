//! The entry point of the aggregate's input: one sink for each input partition.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::physical_plan::aggregates::AggregateInputMode;
use parking_lot::Mutex;

use super::finalize::SinkOutput;
use super::grouping_sets::GroupingSets;
use super::holistic::HolisticWriter;
use super::partial::PartialAggregator;
use super::{AggregateInput, AggregateOperator, packed_lists};
use crate::aggregation::{Combiner, PartitionedAggregateTable};
use crate::kernels::Chunk;
use crate::memory::SpillableBuffer;
use crate::shuffle::HotKeyDetector;

/// Routes one input partition's rows to the partial aggregator, for the streaming calls, and to a
/// writer for each holistic aggregate.
pub(super) struct AggregateSink {
    aggregate: Arc<AggregateOperator>,
    batch_size: usize,
    input_mode: AggregateInputMode,
    partial_aggregator: PartialAggregator,
    holistic_writers: Vec<HolisticWriter>,
    /// With multiple grouping sets, pre-aggregates rows by all keys, so that each set receives
    /// partial states instead of every row.
    combiner: Combiner,
}

impl AggregateSink {
    /// Creates the sink of input `partition`. `input_mode` describes the streaming calls' columns.
    pub(super) fn new(
        aggregate: &Arc<AggregateOperator>,
        partition: usize,
        input_mode: AggregateInputMode,
        shared_table: &Arc<PartitionedAggregateTable>,
        detector: &Arc<Mutex<HotKeyDetector>>,
    ) -> Result<Self> {
        let context = &shared_table.context;
        let writers = (aggregate
            .holistic_aggregates
            .iter()
            .map(|holistic| holistic.distinct.as_ref()))
        .map(|distinct| {
            let buffer = SpillableBuffer::new_key_encoded(&context.memory, &aggregate.key_encoder);
            HolisticWriter::new(&context.memory, buffer, distinct.map(|d| &d.keys_and_values))
        });
        Ok(Self {
            aggregate: Arc::clone(aggregate),
            batch_size: context.batch_size,
            input_mode,
            partial_aggregator: PartialAggregator::new(
                &context.memory,
                partition,
                shared_table,
                detector,
            )?,
            holistic_writers: writers.collect(),
            combiner: Combiner::new(
                &context.memory,
                &aggregate.grouping_sets.key_encoder,
                &aggregate.streaming_calls,
            ),
        })
    }

    /// Evaluates the keys and arguments of `batch`, and aggregates or buffers its rows.
    pub(super) async fn push(&mut self, (batch, states): AggregateInput) -> Result<()> {
        let AggregateOperator {
            stock, grouping_sets, streaming_calls, holistic_aggregates, ..
        } = &*self.aggregate;
        if batch.num_rows() == 0 {
            return Ok(());
        } else if stock.input_mode == AggregateInputMode::Partial {
            return self.push_packed(&batch).await;
        }
        let keys = grouping_sets.evaluate_keys(&batch)?;
        for (writer, holistic) in self.holistic_writers.iter_mut().zip(holistic_aggregates) {
            buffer_grouping_sets(
                writer,
                grouping_sets,
                holistic.evaluate_values(&batch)?.prepend_keys(&keys)?,
            )?;
        }
        let rows = keys
            .append_columns(states.map_or_else(|| streaming_calls.evaluate_arguments(&batch), Ok)?);
        if !grouping_sets.has_multiple_sets() || self.combiner.should_bypass_batch() {
            return self.aggregate_grouping_sets(rows, self.input_mode).await;
        }
        match self.combiner.push(&rows, self.input_mode)? {
            Some(states) => self.aggregate_grouping_sets(states, AggregateInputMode::Partial).await,
            None => Ok(()),
        }
    }

    /// Consumes a `batch` in the packed format of [`super::SaltOperator`].
    async fn push_packed(&mut self, batch: &RecordBatch) -> Result<()> {
        let keys = self.aggregate.grouping_sets.evaluate_keys(batch)?;
        let (states, lists) = batch.columns()[keys.columns.len()..]
            .split_at(self.aggregate.streaming_calls.state_column_count());
        for (writer, lists) in self.holistic_writers.iter_mut().zip(lists) {
            writer.push(packed_lists::unpack_lists(&keys, lists)?)?;
        }
        self.partial_aggregator
            .push(keys.append_columns(states.iter().cloned()), AggregateInputMode::Partial)
            .await
    }

    /// Expands `rows` to each grouping set, and passes them to the partial aggregator.
    async fn aggregate_grouping_sets(
        &mut self,
        rows: Chunk,
        input_mode: AggregateInputMode,
    ) -> Result<()> {
        for rows in rows.into_slices(self.batch_size) {
            for rows in self.aggregate.grouping_sets.expand_rows(&rows)? {
                self.partial_aggregator.push(rows, input_mode).await?;
            }
        }
        Ok(())
    }

    /// Flushes the combiner, and returns the rows that are still buffered.
    pub(super) async fn finish(mut self) -> Result<SinkOutput> {
        if let Some(states) = self.combiner.flush()? {
            self.aggregate_grouping_sets(states, AggregateInputMode::Partial).await?;
        }
        Ok((
            self.partial_aggregator.finish()?,
            self.holistic_writers.into_iter().map(HolisticWriter::finish).collect(),
        ))
    }
}

/// Buffers `rows`, which start with their keys, once for each grouping set.
///
/// A duplicate in the set of all keys is a duplicate in every other set, so that set goes first and
/// only the rows that it retains are expanded.
fn buffer_grouping_sets(
    writer: &mut HolisticWriter,
    grouping_sets: &GroupingSets,
    rows: Chunk,
) -> Result<()> {
    let mut rows_by_set = grouping_sets.expand_rows(&rows)?;
    let finest_index = grouping_sets.find_finest_set();
    if let Some(finest_index) =
        finest_index.filter(|_| rows_by_set.len() > 1 && grouping_sets.has_multiple_sets())
    {
        let mut new_rows = writer.push(rows_by_set.remove(finest_index))?;
        if new_rows.row_count == 0 {
            return Ok(());
        }
        new_rows.columns.remove(grouping_sets.key_encoder.column_count());
        rows_by_set = grouping_sets.expand_rows(&new_rows)?;
        rows_by_set.remove(finest_index);
    }
    rows_by_set.into_iter().try_for_each(|rows| writer.push(rows).map(drop))
}
