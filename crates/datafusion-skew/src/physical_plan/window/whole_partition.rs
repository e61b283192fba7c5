//! Aggregates over whole window partitions, without sorting or shuffling rows.
//!
//! Each input partition buffers its rows, each with the id of its group (window partition) in a
//! local hash table. Only the groups' partial states are exchanged. The final results are sent
//! back, and looked up by that id.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, UInt8Array, UInt16Array, UInt32Array};
use datafusion::arrow::datatypes::UInt32Type;
use datafusion::common::Result;
use datafusion::physical_plan::aggregates::AggregateInputMode;
use datafusion_skew_core::{DataSize, Decision, Strategy};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use parking_lot::Mutex;

use super::WindowOperator;
use crate::aggregation::{AggregateCallList, AggregateHashTable};
use crate::execution::{OperatorContext, assign_to_tasks};
use crate::kernels::byte_view::take;
use crate::kernels::{Chunk, ChunkStream};
use crate::memory::SpillableBuffer;
use crate::physical_plan::InputStreams;
use crate::shuffle::HotKeyDetector;
use crate::shuffle::{choose_bucket_count, scatter_by_key};

/// A segment of the input: rows with group ids from one hash table, and that table's partial
/// states. An input partition has several segments only if its table exceeds a task's memory.
type PreAggregatedRows = (SpillableBuffer, SpillableBuffer);

/// Consumes `input`, and returns `output_count` streams of its rows with the results of `calls`.
pub(super) async fn evaluate_whole_partitions(
    window: &Arc<WindowOperator>,
    calls: &AggregateCallList,
    context: &OperatorContext,
    input: InputStreams,
    output_count: usize,
) -> Result<Vec<ChunkStream>> {
    let detector = Arc::new(Mutex::new(HotKeyDetector::new(&context.policy)));
    let tasks = input.into_iter().enumerate().map(|(partition, mut batches)| {
        let (window, calls) = (Arc::clone(window), calls.clone());
        let (detector, context) = (Arc::clone(&detector), context.clone());
        async move {
            let (mut segments, mut batch) =
                (Vec::<PreAggregatedRows>::new(), batches.try_next().await?);
            while batch.is_some() {
                let mut table =
                    AggregateHashTable::new(&context.memory, &window.key_encoder, &calls)?;
                let mut buffer = SpillableBuffer::new(&context.memory);
                while let Some(input) = batch.take_if(|_| {
                    table.get_memory_size() as u64 <= context.memory.max_morsel_bytes()
                }) {
                    let rows = Chunk::from_expressions(&window.partition_keys, &input)?
                        .append_columns(calls.evaluate_arguments(&input)?);
                    let keys = window.key_encoder.encode(&rows.columns, rows.row_count)?;
                    detector.lock().add_batch(partition, rows.estimate_size(), &keys);
                    let group_ids =
                        table.aggregate_hashed_rows(&rows, AggregateInputMode::Raw, &keys)?;
                    buffer.push_unrecorded(
                        Chunk::from_expressions(&window.buffered_expressions, &input)?
                            .append_columns([narrow_group_ids(group_ids, table.len())]),
                    )?;
                    batch = batches.try_next().await?;
                }
                if table.len() > 0 {
                    segments.push((
                        buffer,
                        SpillableBuffer::new(&context.memory)
                            .with_chunk(table.into_states()?)?
                            .record_shuffle_write(),
                    ));
                }
            }
            Ok(segments)
        }
    });
    let input_segments = context.stages.run_stage("window: aggregate", tasks.collect_vec()).await?;
    let mut decision = Decision::new(
        Strategy::Plain,
        "rows stay in their input partitions, so no key can cause skew",
    );
    decision.rewrites.push(("whole_partitions", "no sort and no shuffle".into()));
    context
        .record_decision(decision.with_statistics("input", detector.lock().compute_statistics()));

    let (buffers, states): (Vec<_>, Vec<_>) = input_segments.into_iter().flatten().unzip();
    let results = merge_group_states(window, calls, context, states).await?;
    let morsels = buffers.into_iter().zip(results).flat_map(|(buffer, results)| {
        let results = Arc::new(results);
        let morsels =
            SpillableBuffer::split_into_morsels(vec![buffer], &context.memory).into_iter();
        morsels.map(move |(size, rows)| (size, (rows, Arc::clone(&results))))
    });
    let streams =
        assign_to_tasks(morsels.collect(), output_count).into_iter().map(|task_morsels| {
            let window = Arc::clone(window);
            let emit_morsel =
                move |(rows, results): (SpillableBuffer, Arc<SpillableBuffer>)| -> Result<_> {
                    let (window, results) = (Arc::clone(&window), results.to_chunk()?);
                    Ok(rows.drain().map(move |rows| window.append_results(rows?, &results)))
                };
            let rows = task_morsels.into_iter().map(emit_morsel).flatten_ok().map(Result::flatten);
            context.stages.instrument_output(stream::iter(rows).boxed())
        });
    Ok(streams.collect())
}

/// Stores `group_ids`, all below `group_count`, in the narrowest unsigned type. One is buffered for
/// every input row.
fn narrow_group_ids(group_ids: Vec<u32>, group_count: usize) -> ArrayRef {
    match group_count {
        ..=0x100 => Arc::new(UInt8Array::from_iter_values(group_ids.iter().map(|&id| id as u8))),
        0x101..=0x1_0000 => {
            Arc::new(UInt16Array::from_iter_values(group_ids.iter().map(|&id| id as u16)))
        }
        _ => Arc::new(UInt32Array::from(group_ids)),
    }
}

impl WindowOperator {
    /// Returns the output for buffered `rows`, whose last column is a row index into `results`.
    fn append_results(&self, rows: Chunk, results: &Chunk) -> Result<Chunk> {
        let group_ids = &rows.columns[rows.columns.len() - 1];
        let row_results: Vec<_> =
            results.columns.iter().map(|column| take(column, group_ids)).try_collect()?;
        self.steps[0]
            .apply_projections(self.restore_input_columns(&rows).append_columns(row_results))
    }
}

/// Merges the segments' partial `states` by hash bucket, and returns each segment's results in the
/// order of its local group ids. Each state carries that id as its last column.
async fn merge_group_states(
    window: &WindowOperator,
    calls: &AggregateCallList,
    context: &OperatorContext,
    states: Vec<SpillableBuffer>,
) -> Result<Vec<SpillableBuffer>> {
    let (segment_count, total_size) =
        (states.len(), states.iter().map(SpillableBuffer::size).sum::<DataSize>());
    let with_sizes = |rows: Vec<SpillableBuffer>| {
        rows.into_iter().map(|rows| (rows.row_count(), rows)).collect()
    };
    let (num_buckets, encoder, worker_context) =
        (choose_bucket_count(context, total_size), window.key_encoder.clone(), context.clone());
    let scatter = move |states: SpillableBuffer| -> Result<Vec<_>> {
        let (states, _reservation) = states.read_concatenated()?;
        let local_ids =
            Arc::new(UInt32Array::from_iter_values(0..states.row_count as u32)) as ArrayRef;
        let parts = scatter_by_key(&[states.append_columns([local_ids])], &encoder, num_buckets)?
            .into_iter();
        parts
            .map(|(bucket, rows)| {
                Ok((
                    bucket,
                    SpillableBuffer::new(&worker_context.memory)
                        .with_chunk(rows)?
                        .record_shuffle_write(),
                ))
            })
            .collect()
    };
    let mut buckets = (0..num_buckets).map(|_| (0, Vec::new())).collect_vec();
    for (segment, parts) in context
        .stages
        .map_parallel("window: exchange", with_sizes(states), scatter)
        .await?
        .into_iter()
        .enumerate()
    {
        for (bucket, rows) in parts {
            buckets[bucket].0 += rows.row_count();
            buckets[bucket].1.push((segment, rows));
        }
    }
    buckets.retain(|(rows, _)| *rows > 0);

    let (encoder, calls, worker_context) =
        (window.key_encoder.clone(), calls.clone(), context.clone());
    let merge_bucket = move |parts: Vec<(usize, SpillableBuffer)>| -> Result<Vec<_>> {
        let (mut table, mut requests) =
            (AggregateHashTable::new(&worker_context.memory, &encoder, &calls)?, Vec::new());
        for (segment, states) in parts {
            let (mut states, _reservation) = states.read_concatenated()?;
            let (local_ids, keys) =
                (states.columns.pop(), encoder.encode(&states.columns, states.row_count)?);
            requests.push((
                segment,
                local_ids,
                table.aggregate_hashed_rows(&states, AggregateInputMode::Partial, &keys)?,
            ));
        }
        let results = table.into_results()?.skip_columns(encoder.column_count());
        let take_results =
            |(segment, local_ids, merged_ids): (usize, Option<ArrayRef>, Vec<u32>)| {
                Ok((
                    segment,
                    SpillableBuffer::new(&worker_context.memory)
                        .with_chunk(results.take(merged_ids)?.append_columns(local_ids))?
                        .record_shuffle_write(),
                ))
            };
        requests.into_iter().map(take_results).collect()
    };
    let mut segment_results =
        (0..segment_count).map(|_| SpillableBuffer::new(&context.memory)).collect_vec();
    for (segment, rows) in context
        .stages
        .map_parallel("window: merge", buckets, merge_bucket)
        .await?
        .into_iter()
        .flatten()
    {
        segment_results[segment].append(rows);
    }

    let worker_context = context.clone();
    let reorder = move |segment_results: SpillableBuffer| {
        let (segment_results, _reservation) = segment_results.read_concatenated()?;
        let (column_count, mut row_indices) =
            (segment_results.columns.len() - 1, vec![0; segment_results.row_count]);
        let local_ids = segment_results.columns[column_count].as_primitive::<UInt32Type>().values();
        (0..).zip(local_ids).for_each(|(row, &local_id)| row_indices[local_id as usize] = row);
        Ok(SpillableBuffer::new(&worker_context.memory)
            .with_chunk(segment_results.take_columns(column_count).take(row_indices)?)?
            .record_shuffle_write())
    };
    context
        .stages
        .map_parallel("window: reorder results", with_sizes(segment_results), reorder)
        .await
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::compute::cast;
    use datafusion::arrow::datatypes::DataType;

    use super::*;

    #[test]
    fn narrowing_preserves_the_maximum_group_id() -> Result<()> {
        for (group_count, byte_count) in [(256_u32, 1), (257, 2), (65_536, 2), (65_537, 4)] {
            let narrowed = narrow_group_ids(vec![group_count - 1], group_count as usize);
            assert_eq!(narrowed.data_type().primitive_width(), Some(byte_count));
            let widened = cast(&narrowed, &DataType::UInt32)?;
            assert_eq!(widened.as_primitive::<UInt32Type>().value(0), group_count - 1);
        }
        Ok(())
    }
}
