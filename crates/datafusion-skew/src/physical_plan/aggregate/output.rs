//! The aggregate's output rows, which are computed as its streams are polled.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::physical_plan::aggregates::{PhysicalGroupBy, evaluate_group_by};

use super::AggregateOperator;
use super::finalize::SaltedGroup;
use crate::aggregation::PartitionedAggregateTable;
use crate::kernels::Chunk;
use crate::memory::SpillableBuffer;

/// A unit of work for an output stream.
pub(super) enum OutputMorsel {
    /// A hash partition that is not yet evaluated, and its rows for each holistic aggregate.
    Partition(usize, Vec<SpillableBuffer>),
    /// The finished results of cold groups.
    Cold(SpillableBuffer),
    /// A hot group's incomplete row, and the split results to merge into it.
    Hot(Chunk, Vec<SaltedGroup>),
}

impl AggregateOperator {
    /// Finishes `morsel`, and returns its rows in the output schema.
    pub(super) fn emit_morsel(
        &self,
        morsel: OutputMorsel,
        shared_table: &PartitionedAggregateTable,
    ) -> Result<Vec<Chunk>> {
        let chunks = match morsel {
            OutputMorsel::Partition(index, rows) => {
                self.evaluate_partition(shared_table, index, rows, Vec::new())?.0
            }
            OutputMorsel::Cold(rows) => rows.read_chunks()?.0,
            OutputMorsel::Hot(mut row, groups) => {
                for SaltedGroup { holistic_index: index, row_count, split_results, .. } in groups {
                    let preceding_columns: usize = self.holistic_aggregates[..index]
                        .iter()
                        .map(|holistic| holistic.result_column_count)
                        .sum();
                    let first_column = self.key_encoder.column_count()
                        + self.streaming_calls.output_column_count()
                        + preceding_columns;
                    let (split_results, _reservation) = split_results.read_concatenated()?;
                    let results = self.holistic_aggregates[index]
                        .evaluator
                        .merge_splits(&split_results, row_count)?;
                    row.columns.splice(first_column..first_column + results.len(), results);
                }
                vec![row]
            }
        };
        Ok(chunks.iter().map(|chunk| self.project_output(chunk)).collect())
    }

    /// Puts the results of `rows` in the query's order, after the keys.
    fn project_output(&self, rows: &Chunk) -> Chunk {
        let (keys, results) = rows.columns.split_at(self.key_encoder.column_count());
        let results = self.result_indices.iter().map(|&index| Arc::clone(&results[index]));
        Chunk::new(keys.to_vec(), rows.row_count).append_columns(results)
    }

    /// Returns the output for an empty input: one row if there is no `GROUP BY`, and one for each
    /// empty grouping set.
    pub(super) fn evaluate_empty_input(&self) -> Result<Vec<Chunk>> {
        let group_by = &self.stock.group_by;
        let mut keys: Vec<Vec<ArrayRef>> = Vec::new();
        if group_by.is_true_no_grouping() && !self.stock.emits_states {
            keys.push(Vec::new());
        } else if group_by.has_grouping_set() {
            let (nulls, sets) = (group_by.null_expr().to_vec(), group_by.groups());
            let all_null = PhysicalGroupBy::new(nulls.clone(), nulls, sets.to_vec(), true);
            let one_row: RecordBatch =
                Chunk::new(Vec::new(), 1).into_batch(&Arc::new(Schema::empty()))?;
            let rows = evaluate_group_by(&all_null, &one_row)?.into_iter().zip(sets);
            keys.extend(rows.filter(|(_, set)| set.iter().all(|&null| null)).map(|(row, _)| row));
        }
        let build_row = |keys| {
            if self.stock.emits_states {
                let states = self.streaming_calls.create_initial_states()?;
                return Ok(Chunk::new(keys, 1).append_columns(states.columns));
            }
            let results = self
                .stock
                .calls
                .iter()
                .map(|call| call.function.create_accumulator()?.evaluate()?.to_array());
            Ok(Chunk::new(keys, 1).append_columns(results.collect::<Result<Vec<_>>>()?))
        };
        keys.into_iter().map(build_row).collect()
    }
}
