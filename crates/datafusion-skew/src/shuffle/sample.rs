//! Samples buffered rows to estimate their key distribution.

use datafusion::common::Result;
use datafusion_skew_core::{RuntimeStatistics, sample_stratified_indices};
use itertools::Itertools;

use crate::hash_table::{KeyEncoder, KeyHashTable};
use crate::kernels::{Chunk, interleave};
use crate::memory::{BufferedBatch, SpillableBuffer};
use crate::sort::GroupedRowIndices;

/// One row in this many is sampled, within [`MIN_SAMPLE_ROWS`] and [`MAX_SAMPLE_ROWS`].
const ROWS_PER_SAMPLE: usize = 64;
/// Enough rows to distinguish a share of 2% from one of 4%.
const MIN_SAMPLE_ROWS: usize = 1024;
/// Enough rows to split a hot key into hundreds of fairly even ranges.
const MAX_SAMPLE_ROWS: usize = 8192;
/// The maximum number of spilled batches that are read back. If more are spilled, one batch
/// represents several adjacent ones.
const MAX_SPILL_READS: usize = 512;

/// A stratified sample of buffered rows, and the statistics estimated from it. It covers the whole
/// input, so it also finds a key that becomes hot late.
#[derive(Debug)]
pub(crate) struct RowSample {
    pub(crate) statistics: RuntimeStatistics,
    /// The sampled rows, key columns first.
    pub(super) rows: Chunk,
    /// The hash of each sampled key that can be hot, with its indices in `rows`.
    pub(super) rows_by_key_hash: Vec<(u64, Vec<u32>)>,
}

impl RowSample {
    /// Samples the rows of `partitions`, keeping `column_indices`, which must start with the key
    /// columns of `encoder`.
    ///
    /// With `skip_null_keys`, a key that contains a NULL counts toward the NULL share but cannot be
    /// hot.
    pub(crate) fn from_buffers(
        partitions: &[SpillableBuffer],
        encoder: &KeyEncoder,
        column_indices: impl IntoIterator<Item = usize>,
        skip_null_keys: bool,
    ) -> Result<Self> {
        let partition_sizes = partitions.iter().map(SpillableBuffer::size).collect_vec();
        let total_row_count =
            partitions.iter().map(SpillableBuffer::row_count).sum::<u64>() as usize;
        if total_row_count == 0 {
            let statistics = RuntimeStatistics::from_sample(partition_sizes, Vec::new(), 0, 0);
            return Ok(Self { statistics, rows: Chunk::default(), rows_by_key_hash: Vec::new() });
        }

        let batches = partitions.iter().flat_map(SpillableBuffer::batches).collect_vec();
        let (chunks, sampled_indices) = select_sample_rows(&batches, total_row_count)?;
        let columns = column_indices.into_iter().map(|index| {
            let arrays = chunks.iter().map(|chunk| chunk.columns[index].as_ref()).collect_vec();
            interleave(&arrays, &sampled_indices)
        });
        let rows = Chunk::new(columns.try_collect()?, sampled_indices.len());

        let encoded = encoder.encode(&rows.columns, rows.row_count)?;
        let (key_ids, first_rows) = KeyHashTable::with_capacity(rows.row_count).intern(&encoded);
        let grouped_rows = GroupedRowIndices::new(&key_ids, first_rows.len());
        let keys = (first_rows.iter().map(|&row| row as usize).zip(grouped_rows.group_ranges()))
            .filter(|(first_row, _)| !(skip_null_keys && encoded.has_null(*first_row)))
            .map(|(first_row, range)| {
                (encoded.get_hash(first_row), grouped_rows.row_indices[range].to_vec())
            })
            .collect_vec();
        let key_counts = keys.iter().map(|(hash, rows)| (*hash, rows.len())).collect();
        let statistics = RuntimeStatistics::from_sample(
            partition_sizes,
            key_counts,
            rows.row_count,
            encoded.null_count(),
        );
        Ok(Self { statistics, rows, rows_by_key_hash: keys })
    }
}

/// The index of a chunk, and the index of a row in that chunk.
type SampledRowIndex = (usize, usize);

/// Chooses the sample from `batches`, which have `total_row_count` rows. Returns the chunks that
/// contain the sampled rows, and the index of each of those rows.
fn select_sample_rows(
    batches: &[&BufferedBatch],
    total_row_count: usize,
) -> Result<(Vec<Chunk>, Vec<SampledRowIndex>)> {
    let sample_size = (total_row_count / ROWS_PER_SAMPLE).clamp(MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS);
    let mut positions = sample_stratified_indices(total_row_count, sample_size, 0).peekable();
    let batches_per_read =
        batches.iter().filter(|batch| batch.is_spilled()).count().div_ceil(MAX_SPILL_READS);
    let (mut chunks, mut sampled_indices, mut start) = (Vec::new(), Vec::new(), 0);
    for group in batches.chunks(batches_per_read.max(1)) {
        let group_row_count = group.iter().map(|batch| batch.size.row_count).sum::<u64>() as usize;
        let offsets = positions
            .peeking_take_while(|&position| position < start + group_row_count)
            .map(|position| position - start)
            .collect_vec();
        start += group_row_count;
        let largest = group.iter().max_by_key(|batch| batch.size.row_count);
        let Some(batch) = largest.filter(|_| !offsets.is_empty()) else { continue };
        let row_indices = offsets
            .iter()
            .map(|offset| (offset * batch.size.row_count as usize / group_row_count) as u32);
        let (chunk, row_indices) = batch.load_rows(row_indices.collect())?;
        sampled_indices.extend(row_indices.into_iter().map(|row| (chunks.len(), row as usize)));
        chunks.push(chunk);
    }
    Ok((chunks, sampled_indices))
}
