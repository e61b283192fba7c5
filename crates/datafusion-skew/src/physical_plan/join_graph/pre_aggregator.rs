//! Pre-aggregates one input of a join into partial groups.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, NullArray};
use datafusion::common::Result;
use datafusion::physical_plan::aggregates::AggregateInputMode;
use futures::{StreamExt, TryStreamExt, stream};

use super::EagerAggregationPlan;
use super::plan::SideAggregationPlan;
use crate::aggregation::Combiner;
use crate::hash_table::mask_found;
use crate::kernels::{Chunk, ChunkStream, collect_bitmask};
use crate::memory::MemoryBudget;
use crate::physical_plan::join::BuildTable;

/// For a probe row with fewer matches than this, pre-aggregation costs more than it saves.
const MIN_MATCHES_TO_PRE_AGGREGATE: usize = 3;

/// Converts the rows of one side of the join to partial groups, within one task.
pub(super) struct SidePreAggregator {
    plan: Arc<EagerAggregationPlan>,
    side_index: usize,
    combiner: Combiner,
}

impl SidePreAggregator {
    pub(super) fn new(
        memory: &MemoryBudget,
        plan: &Arc<EagerAggregationPlan>,
        side_index: usize,
    ) -> Self {
        let SideAggregationPlan { encoder, calls, .. } = &plan.sides[side_index];
        Self { plan: Arc::clone(plan), side_index, combiner: Combiner::new(memory, encoder, calls) }
    }

    fn get_side_plan(&self) -> &SideAggregationPlan {
        &self.plan.sides[self.side_index]
    }

    /// Returns the grouping columns of `chunk`, which are its keys and its retained columns, and
    /// the arguments of this side's calls.
    fn evaluate_inputs(&self, chunk: &Chunk) -> Result<(Chunk, Vec<ArrayRef>)> {
        let key_column_count = self.plan.join.encoder.column_count();
        let payload = chunk.skip_columns(key_column_count);
        let retained_columns = self
            .get_side_plan()
            .retained_columns
            .iter()
            .map(|&column| Arc::clone(&payload.columns[column]));
        let arguments = self
            .get_side_plan()
            .calls
            .evaluate_arguments(&self.plan.to_joined_batch(self.side_index, &payload)?)?;
        Ok((chunk.take_columns(key_column_count).append_columns(retained_columns), arguments))
    }

    /// Converts `groups` from keys, retained columns and states to the layout of
    /// [`EagerAggregationPlan::join`], in which the other payload columns are NULL.
    fn to_join_layout(&self, groups: &Chunk) -> Chunk {
        let (key_column_count, SideAggregationPlan { retained_columns, payload_width, .. }) =
            (self.plan.join.encoder.column_count(), self.get_side_plan());
        let payload =
            (0..*payload_width).map(|column| match retained_columns.binary_search(&column) {
                Ok(position) => Arc::clone(&groups.columns[key_column_count + position]),
                Err(_) => Arc::new(NullArray::new(groups.row_count)),
            });
        groups
            .take_columns(key_column_count)
            .append_columns(payload)
            .append_columns(groups.skip_columns(key_column_count + retained_columns.len()).columns)
    }

    /// Aggregates `chunk`, and returns the partial groups if the combiner flushed them.
    pub(super) fn push(&mut self, chunk: &Chunk) -> Result<Option<Chunk>> {
        if chunk.row_count == 0 {
            return Ok(None);
        }
        let (group_columns, arguments) = self.evaluate_inputs(chunk)?;
        let groups = self
            .combiner
            .push(&group_columns.append_columns(arguments), AggregateInputMode::Raw)?;
        Ok(groups.map(|groups| self.to_join_layout(&groups)))
    }

    /// Returns the partial groups that remain in the combiner.
    pub(super) fn flush(&mut self) -> Result<Option<Chunk>> {
        Ok(self.combiner.flush()?.map(|groups| self.to_join_layout(&groups)))
    }

    /// Converts each row of `chunk` to a partial group with a multiplicity of 1.
    pub(super) fn convert_rows_to_groups(&self, chunk: &Chunk) -> Result<Chunk> {
        let (group_columns, arguments) = self.evaluate_inputs(chunk)?;
        let states = self
            .get_side_plan()
            .calls
            .convert_to_states(&Chunk::new(arguments, chunk.row_count))?;
        Ok(self.to_join_layout(&group_columns.append_columns(states.into_iter().flatten())))
    }

    /// Wraps a probe-side `input` to emit partial groups. Only rows with at least
    /// [`MIN_MATCHES_TO_PRE_AGGREGATE`] matches in `table` are merged, or all rows if there is no
    /// table.
    pub(super) fn pre_aggregate_probe_stream(
        mut self,
        input: ChunkStream,
        table: Option<Arc<BuildTable>>,
    ) -> ChunkStream {
        let with_end_marker = input.map_ok(Some).chain(stream::iter([Ok(None)]));
        let groups = with_end_marker.map(move |chunk| -> Result<_> {
            let groups = match chunk? {
                Some(chunk) => self.pre_aggregate_probe_batch(&chunk, table.as_deref())?,
                None => Vec::from_iter(self.flush()?),
            };
            Ok(stream::iter(groups).map(Ok))
        });
        groups.try_flatten().boxed()
    }

    /// Returns the partial groups that are ready after `chunk`. Rows without a match are dropped
    /// unless the join emits them.
    fn pre_aggregate_probe_batch(
        &mut self,
        chunk: &Chunk,
        table: Option<&BuildTable>,
    ) -> Result<Vec<Chunk>> {
        if self.combiner.should_bypass_batch() {
            return Ok(vec![self.convert_rows_to_groups(chunk)?]);
        }
        let Some(table) = table else { return Ok(Vec::from_iter(self.push(chunk)?)) };
        let key_ids =
            table.find_key_ids(&table.join.encoder.encode(&chunk.columns, chunk.row_count)?);

        let merged_mask = collect_bitmask(
            key_ids
                .iter()
                .map(|&key_id| table.get_row_range(key_id).len() >= MIN_MATCHES_TO_PRE_AGGREGATE),
        );
        let unmerged_mask = if table.join.emits_unmatched_probe_rows() {
            !&merged_mask
        } else {
            &mask_found(&key_ids) ^ &merged_mask
        };
        let mut groups = Vec::new();
        if unmerged_mask.count_set_bits() > 0 {
            groups.push(self.convert_rows_to_groups(&chunk.select_rows(&unmerged_mask)?)?);
        }
        if merged_mask.count_set_bits() > 0 {
            groups.extend(self.push(&chunk.select_rows(&merged_mask)?)?);
        }
        Ok(groups)
    }
}
