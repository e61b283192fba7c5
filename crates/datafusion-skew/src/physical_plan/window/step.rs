//! Evaluation of one stock window's calls, and the projections above it, on sorted ranges.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayRef, AsArray, Float64Array, Int64Array, NullArray, RecordBatch, UInt32Array, UInt64Array,
};
use datafusion::arrow::compute::{cast, partition};
use datafusion::arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::common::{Result, internal_err};
use datafusion::physical_expr::PhysicalExprRef;
use itertools::Itertools;

use super::call::{WindowCall, WindowFunctionKind};
use super::sorted_range::{CallInput, SortedRange, SortedRangeList};
use super::{sliding, value_functions};
use crate::kernels::Chunk;
use crate::memory::MemoryBudget;
use crate::memory::SpillableBuffer;

/// The calls of one stock window node, and the projections between it and the next.
#[derive(Debug)]
pub(super) struct WindowStep {
    pub(super) input_schema: SchemaRef,
    pub(super) calls: Vec<WindowCall>,
    pub(super) projections: Vec<StepProjection>,
}

/// A projection that is applied to a step's output.
#[derive(Debug, Clone)]
pub(super) struct StepProjection {
    /// The schema that `columns` are bound to.
    pub(super) input_schema: SchemaRef,
    /// `None` for a column that nothing reads.
    pub(super) columns: Vec<Option<PhysicalExprRef>>,
}

impl WindowStep {
    /// Evaluates each call's input on the sorted `rows`, so that other ranges can read it.
    /// `partition_offsets` is `Some` for a cold bucket.
    pub(super) fn prepare_range(
        &self,
        memory: &MemoryBudget,
        rows: Chunk,
        partition_offsets: Option<Vec<u32>>,
    ) -> Result<SortedRange> {
        // One task runs every step on a cold bucket, so spilling it would free nothing.
        let to_buffer = |rows| {
            if partition_offsets.is_some() {
                SpillableBuffer::new_pinned(memory)
            } else {
                SpillableBuffer::new(memory)
            }
            .with_chunk(rows)
        };
        let calls = self.calls.iter().map(|call| {
            prepare_call_input(
                call,
                &rows,
                &self.input_schema,
                partition_offsets.as_deref(),
                to_buffer,
            )
        });
        Ok(SortedRange {
            call_inputs: calls.try_collect()?,
            rows: to_buffer(rows)?,
            partition_offsets,
        })
    }

    /// Returns the step's output for one of `ranges`.
    pub(super) fn evaluate_range(
        &self,
        ranges: &SortedRangeList,
        range_index: usize,
    ) -> Result<Chunk> {
        let results: Vec<_> = self
            .calls
            .iter()
            .enumerate()
            .map(|(call_index, call)| evaluate_call(call, call_index, ranges, range_index))
            .try_collect()?;
        self.apply_projections(
            ranges.get_range(range_index).rows.to_chunk()?.append_columns(results),
        )
    }

    /// Applies the projections to `rows`: the step's input columns, followed by the calls' results.
    pub(super) fn apply_projections(&self, rows: Chunk) -> Result<Chunk> {
        self.projections.iter().try_fold(
            rows,
            |rows, StepProjection { input_schema: schema, columns }| {
                rows.map_batches(schema, |batch| {
                    let row_count = batch.num_rows();
                    let column = |column: &Option<PhysicalExprRef>| match column {
                        Some(expression) => expression.evaluate(batch)?.into_array(row_count),
                        None => Ok(Arc::new(NullArray::new(row_count)) as _),
                    };
                    Ok(Chunk::new(columns.iter().map(column).collect::<Result<_>>()?, row_count))
                })
            },
        )
    }
}

/// Evaluates what `call` reads from the sorted `batch`. `to_buffer` stores the per-row data.
fn prepare_call_input(
    call: &WindowCall,
    input: &Chunk,
    schema: &Schema,
    partition_offsets: Option<&[u32]>,
    to_buffer: impl Fn(Chunk) -> Result<SpillableBuffer>,
) -> Result<CallInput> {
    let row_count = input.row_count;
    let evaluate_columns = |expressions: &[PhysicalExprRef]| {
        let values =
            input.clone().map_batches(schema, |batch| Chunk::from_expressions(expressions, batch));
        values.map(|values| values.columns)
    };
    let mut non_null_prefix_counts = UInt32Array::new_null(0);
    let (values, range_state) = match &call.function {
        WindowFunctionKind::Aggregate(merger, calls) => {
            let convert_to_states = |batch: &RecordBatch| {
                let arguments = Chunk::new(calls.evaluate_arguments(batch)?, batch.num_rows());
                Ok(Chunk::new(calls.convert_to_states(&arguments)?.concat(), arguments.row_count))
            };
            let states = input.clone().map_batches(schema, convert_to_states)?.columns;
            let range_state = if partition_offsets.is_none() {
                merger.merge_frames(&states, &[0], &[row_count])?
            } else {
                Vec::new()
            };
            (states, Chunk::new(range_state, 1).compact().columns)
        }
        WindowFunctionKind::NthValue(..) if call.ignores_nulls => {
            let non_null;
            (non_null, non_null_prefix_counts) =
                value_functions::remove_nulls(&evaluate_columns(&call.arguments[..1])?[0])?;
            (vec![non_null], Vec::new())
        }
        WindowFunctionKind::Shift(..) | WindowFunctionKind::NthValue(..) => {
            (evaluate_columns(&call.arguments[..1])?, Vec::new())
        }
        _ => Default::default(),
    };
    let (mut peer_offsets, mut range_keys) = (Vec::new(), Int64Array::new_null(0));
    if call.reads_sort_keys() {
        let sort_keys = evaluate_columns(&call.order_by)?;
        let starts =
            partition(&sort_keys)?.ranges().into_iter().map(|peer_group| peer_group.start as u32);
        peer_offsets = starts
            .merge(partition_offsets.unwrap_or(&[row_count as u32]).iter().copied())
            .dedup()
            .collect();
        if call.frame.has_range_offset() {
            range_keys = cast(&sort_keys[0], &DataType::Int64)?.as_primitive().clone();
        }
    }
    let buffer_column =
        |column: ArrayRef| to_buffer(Chunk::new(vec![Arc::clone(&column)], column.len()));
    let value_count = values.first().map_or(0, |values| values.len());
    Ok(CallInput {
        values: to_buffer(Chunk::new(values, value_count))?,
        non_null_prefix_counts: buffer_column(Arc::new(non_null_prefix_counts))?,
        range_state,
        peer_offsets: buffer_column(Arc::new(UInt32Array::from(peer_offsets)))?,
        last_range_key: range_keys.iter().next_back().into_iter().collect(),
        range_keys: buffer_column(Arc::new(range_keys))?,
    })
}

/// Returns the result of `call`, at `call_index` in its step, for each row of one range.
fn evaluate_call(
    call: &WindowCall,
    call_index: usize,
    ranges: &SortedRangeList,
    range_index: usize,
) -> Result<ArrayRef> {
    /// Calls `compute(position, partition's positions, row index in the range)` for each row.
    fn map_rows<T>(
        ranges: &SortedRangeList,
        range_index: usize,
        mut compute: impl FnMut(usize, &Range<usize>, usize) -> T,
    ) -> Vec<T> {
        let (range_positions, mut values) = (
            ranges.get_positions(range_index),
            Vec::with_capacity(ranges.get_positions(range_index).len()),
        );
        for (rows, partition_rows) in ranges.iter_partitions(range_index) {
            values.extend(rows.map(|position| {
                compute(position, &partition_rows, position - range_positions.start)
            }));
        }
        values
    }

    let compute_frames = || call.frame.compute_bounds(ranges, range_index, call_index);
    let to_array = |numbers: Vec<usize>| {
        Arc::new(UInt64Array::from_iter_values(numbers.into_iter().map(|n| n as u64)))
    };
    // The range index after the last selects the default value.
    let locate = |position: Option<usize>| {
        position.map_or((ranges.ranges().len(), 0), |position| {
            ranges.locate_position(position, range_index)
        })
    };
    Ok(match &call.function {
        WindowFunctionKind::RowNumber => {
            to_array(map_rows(ranges, range_index, |position, partition_rows, _| {
                position - partition_rows.start + 1
            }))
        }
        WindowFunctionKind::Ntile(tile_count) => {
            to_array(map_rows(ranges, range_index, |position, partition_rows, _| {
                compute_ntile(position - partition_rows.start, partition_rows.len(), *tile_count)
            }))
        }
        WindowFunctionKind::Rank => {
            let [starts, _] = compute_frames()?;
            to_array(map_rows(ranges, range_index, |_, partition_rows, row| {
                starts[row] - partition_rows.start + 1
            }))
        }
        WindowFunctionKind::DenseRank => {
            let preceding_peer_groups = ranges.ranges()[..range_index].iter().map(|range| {
                range.call_inputs[call_index].peer_offsets.row_count().saturating_sub(1) as usize
            });
            let ([starts, _], mut rank) =
                (compute_frames()?, preceding_peer_groups.sum::<usize>().max(1));
            to_array(map_rows(ranges, range_index, |position, partition_rows, row| {
                rank = if position == partition_rows.start {
                    1
                } else {
                    rank + usize::from(starts[row] == position)
                };
                rank
            }))
        }
        WindowFunctionKind::PercentRank => {
            let [starts, _] = compute_frames()?;
            Arc::new(Float64Array::from(map_rows(ranges, range_index, |_, partition_rows, row| {
                (starts[row] - partition_rows.start) as f64
                    / (partition_rows.len() - 1).max(1) as f64
            })))
        }
        WindowFunctionKind::CumeDist => {
            let [_, ends] = compute_frames()?;
            Arc::new(Float64Array::from(map_rows(ranges, range_index, |_, partition_rows, row| {
                (ends[row] - partition_rows.start) as f64 / partition_rows.len() as f64
            })))
        }
        WindowFunctionKind::Shift(offset, default) => {
            let shift = |position: usize, partition_rows: &Range<usize>| {
                position
                    .checked_add_signed(*offset as isize)
                    .filter(|position| partition_rows.contains(position))
            };
            let value_indices = map_rows(ranges, range_index, |position, partition_rows, _| {
                locate(shift(position, partition_rows))
            });
            value_functions::gather_values(ranges, call_index, &value_indices, default)?
        }
        WindowFunctionKind::NthValue(nth, default) => value_functions::gather_values(
            ranges,
            call_index,
            &value_functions::locate_nth_values(
                ranges,
                range_index,
                call_index,
                *nth,
                compute_frames()?,
            )?,
            default,
        )?,
        WindowFunctionKind::Aggregate(merger, calls) => {
            sliding::aggregate_frames(*merger, calls, ranges, call_index, compute_frames()?)?
        }
        WindowFunctionKind::WholePartitionOnly => {
            return internal_err!("{} cannot be evaluated on a sorted range", call.name);
        }
    })
}

/// Returns the one-based `ntile` of the zero-based `row`. If `tile_count` does not divide
/// `row_count`, the first tiles have one extra row each.
fn compute_ntile(row: usize, row_count: usize, tile_count: usize) -> usize {
    let (tile_size, large_tile_count) = (row_count / tile_count, row_count % tile_count);
    1 + if row < large_tile_count * (tile_size + 1) {
        row / (tile_size + 1)
    } else {
        (row - large_tile_count) / tile_size
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ntile_matches_round_robin_tile_sizes() {
        for (row_count, tile_count) in (1..20_usize).cartesian_product(1..25_usize) {
            let expected = (0..row_count).map(|row| row % tile_count + 1).sorted().collect_vec();
            let actual =
                (0..row_count).map(|row| compute_ntile(row, row_count, tile_count)).collect_vec();
            assert_eq!(actual, expected, "{row_count} rows in {tile_count} tiles");
        }
    }
}
