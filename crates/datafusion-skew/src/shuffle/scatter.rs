//! Copies rows to their output partitions.

use datafusion::arrow::array::UInt32Array;
use datafusion::common::Result;
use datafusion_skew_core::DataSize;

use crate::execution::OperatorContext;
use crate::hash_table::{KeyEncoder, get_hash_partition};
use crate::kernels::Chunk;
use crate::kernels::byte_view::take;
use crate::metrics::clock;
use crate::sort::GroupedRowIndices;

/// With more buckets than this, each gets too few rows from one scatter to amortize its arrays.
const DEFAULT_MAX_BUCKETS: usize = 128;
/// The maximum is raised to this many buckets for each partition, so that buckets can be assigned
/// evenly to many tasks.
const BUCKETS_PER_PARTITION: usize = 4;

/// The maximum number of buckets that a memory limit can require.
const MAX_BUCKETS_FOR_MEMORY: u64 = 4096;

/// Returns the number of hash buckets for an input of `size`. With `skew.coalesce`, a small input
/// gets one bucket, and so one task.
pub(crate) fn choose_bucket_count(context: &OperatorContext, size: DataSize) -> usize {
    let max_count = DEFAULT_MAX_BUCKETS.max(BUCKETS_PER_PARTITION * context.policy.partition_count);
    let count_for_rows = match context.config.coalesce {
        true => (size.row_count / context.memory.batches_to_rows(1) as u64)
            .clamp(1, max_count as u64) as usize,
        false => max_count,
    };
    count_for_rows.max(choose_bucket_count_for_memory(context, size.byte_count))
}

/// Returns the number of hash buckets at which an even share of `byte_count` fits a task's memory.
pub(crate) fn choose_bucket_count_for_memory(context: &OperatorContext, byte_count: u64) -> usize {
    byte_count.div_ceil(context.memory.max_morsel_bytes()).min(MAX_BUCKETS_FOR_MEMORY) as usize
}

/// Copies each row of `chunks` to the partition given by `partition_indices`, and returns the
/// non-empty partitions with their indices. A partition may be returned as several chunks.
///
/// `count_skipped_columns(partition)` is the number of leading columns that the partition omits.
pub(crate) fn scatter_rows(
    chunks: &[Chunk],
    partition_indices: &[u32],
    partition_count: usize,
    count_skipped_columns: impl Fn(usize) -> usize,
) -> Result<Vec<(usize, Chunk)>> {
    let mut grouped_rows = GroupedRowIndices::new(partition_indices, partition_count);
    let sorted_indices = UInt32Array::from(std::mem::take(&mut grouped_rows.row_indices));
    let outputs = grouped_rows.group_ranges().enumerate().filter(|(_, range)| !range.is_empty());
    let (row_indices, mut outputs): (Vec<_>, Vec<_>) = outputs
        .map(|(partition, range)| {
            (
                sorted_indices.slice(range.start, range.len()),
                (partition, Chunk::new(vec![], range.len())),
            )
        })
        .unzip();
    if let [(partition, _)] = outputs[..] {
        return Ok(chunks
            .iter()
            .map(|chunk| (partition, chunk.skip_columns(count_skipped_columns(partition))))
            .collect());
    }
    clock::time_shuffle_write(|| {
        // Copy one column at a time, so that the source stays in cache.
        for index in 0..chunks.first().map_or(0, |chunk| chunk.columns.len()) {
            let column = Chunk::concat_column(chunks, index)?;
            for (row_indices, (partition, chunk)) in row_indices.iter().zip(&mut outputs) {
                if index >= count_skipped_columns(*partition) {
                    chunk.columns.push(take(&column, row_indices)?);
                }
            }
        }
        // Copy the strings while their source is still in cache, which also lets it be freed.
        Ok(outputs.into_iter().map(|(partition, chunk)| (partition, chunk.compact())).collect())
    })
}

/// Copies each row of `chunks` to the hash bucket of its key; see [`scatter_rows`].
pub(crate) fn scatter_by_key(
    chunks: &[Chunk],
    encoder: &KeyEncoder,
    bucket_count: usize,
) -> Result<Vec<(usize, Chunk)>> {
    let mut bucket_indices = Vec::with_capacity(chunks.iter().map(|chunk| chunk.row_count).sum());
    for chunk in chunks {
        let keys = encoder.encode(&chunk.columns, chunk.row_count)?;
        bucket_indices.extend(
            keys.hashes().iter().map(|&hash| get_hash_partition(hash, bucket_count) as u32),
        );
    }
    scatter_rows(chunks, &bucket_indices, bucket_count, |_| 0)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use datafusion::arrow::array::{ArrayRef, AsArray, Int64Array};
    use datafusion::arrow::datatypes::{DataType, Int64Type};

    use super::*;
    use crate::hash_table::FloatNormalization;

    /// Returns 100 rows of `(row % 10, row)`, in three chunks.
    fn create_chunks() -> Vec<Chunk> {
        let keys: ArrayRef = Arc::new(Int64Array::from_iter_values((0..100).map(|row| row % 10)));
        let rows: ArrayRef = Arc::new(Int64Array::from_iter_values(0..100));
        Chunk::new(vec![keys, rows], 100).into_slices(40).collect()
    }

    /// Returns the values in the last column of `partition`.
    fn collect_rows(outputs: &[(usize, Chunk)], partition: usize) -> Vec<i64> {
        let chunks = outputs.iter().filter(|(index, _)| *index == partition);
        let columns = chunks.map(|(_, chunk)| chunk.columns.last().unwrap());
        columns.flat_map(|column| column.as_primitive::<Int64Type>().values().to_vec()).collect()
    }

    #[test]
    fn scatter_matches_a_filter_for_each_partition() {
        // A modulus of 1 sends every row to partition 1, which is the zero-copy path.
        for modulus in [1, 4] {
            let partition_indices: Vec<u32> = (0..100).map(|row| 1 + row % modulus).collect();
            let outputs =
                scatter_rows(&create_chunks(), &partition_indices, 6, |partition| partition % 2)
                    .unwrap();
            for partition in 0..6 {
                let expected = (0..100i64)
                    .filter(|&row| partition_indices[row as usize] as usize == partition);
                assert_eq!(collect_rows(&outputs, partition), expected.collect::<Vec<_>>());
            }
            for (partition, chunk) in &outputs {
                assert!(chunk.row_count > 0);
                assert_eq!(chunk.columns.len(), 2 - partition % 2);
            }
        }
    }

    #[test]
    fn equal_keys_are_scattered_to_one_bucket() {
        let encoder = KeyEncoder::new([&DataType::Int64], FloatNormalization::Enabled).unwrap();
        let outputs = scatter_by_key(&create_chunks(), &encoder, 4).unwrap();
        for key in 0..10 {
            let count_rows = |index| {
                collect_rows(&outputs, index).into_iter().filter(|row| row % 10 == key).count()
            };
            let mut row_counts = [0, 1, 2, 3].map(count_rows);
            row_counts.sort_unstable();
            assert_eq!(row_counts, [0, 0, 0, 10], "key={key}");
        }
    }
}
