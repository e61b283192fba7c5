//! The partitioner shared by all operators: cold keys are hash-partitioned, and hot keys are split.
//!
//! ```text
//!                        ┌─► cold bucket 0 .. n       whole keys, by hash
//! buffered rows ─► key ──┼─► hot key A: split 0 .. a  by salt or range, without the key columns
//!                        └─► hot key B: split 0 .. b
//! ```
//!
//! The set of hot keys is fixed before any row is copied, and rows are matched to it by value, so
//! each key is entirely hot or entirely cold.

use std::hint::select_unpredictable;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion_skew_core::HeavyKey;
use itertools::Itertools;

use super::{RowSample, scatter_rows};
use crate::execution::OperatorContext;
use crate::hash_table::{KeyEncoder, KeyHashTable, NOT_FOUND, get_hash_partition};
use crate::kernels::Chunk;
use crate::memory::SpillableBuffer;
use crate::sort::{GroupedRowIndices, PrefixSorter, RangePartitioner};

/// The number of batches in a split of a hot key at which its hash table or sort fits a core's
/// cache.
pub(crate) const DEFAULT_SPLIT_BATCHES: usize = 6;

/// How the rows of one hot key are divided into splits. Hashing and ranges use the columns that
/// follow the key.
#[derive(Debug, Clone)]
pub(crate) enum HotKeyPartitioning {
    /// All rows are in one split.
    Single,
    /// Rows go to the splits in rotation.
    RoundRobin,
    /// By a hash of the values, so that equal values are in the same split.
    Hash(KeyEncoder),
    /// By ranges of a sort key, so that the splits are in sort order.
    Range(PrefixSorter, PeerPolicy),
}

/// Whether [`HotKeyPartitioning::Range`] may separate peers, which are rows with equal sort keys.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum PeerPolicy {
    /// Peers are always in the same split.
    KeepTogether,
    /// Peers may span adjacent splits, if there are so many that one split might not fit in memory.
    AllowSplit,
}

/// Partitions rows by key into hash buckets, and gives each hot key partitions of its own.
#[derive(Debug)]
pub(crate) struct SkewPartitioner {
    pub(crate) encoder: KeyEncoder,
    /// The number of hash buckets for cold keys.
    pub(crate) bucket_count: usize,
    pub(crate) hot_key_partitioning: HotKeyPartitioning,
    /// The target size of a hot key's split, usually [`DEFAULT_SPLIT_BATCHES`].
    pub(crate) batches_per_split: usize,
    /// Whether rows with a NULL in their key go to [`PartitionedRows::null_key_rows`].
    pub(crate) separate_null_keys: bool,
}

/// The output of [`SkewPartitioner::partition_rows`].
#[derive(Debug)]
pub(crate) struct PartitionedRows {
    pub(crate) cold_buckets: Vec<SpillableBuffer>,
    pub(crate) hot_keys: Vec<HotKeyRows>,
    /// The rows with a NULL in their key, without the key columns, if they were separated.
    pub(crate) null_key_rows: SpillableBuffer,
}

/// The rows of one hot key.
#[derive(Debug)]
pub(crate) struct HotKeyRows {
    /// The key columns, with one row.
    pub(crate) key: Chunk,
    pub(crate) hash: u64,
    /// The rows, without the key columns. A split may be empty.
    pub(crate) splits: Vec<SpillableBuffer>,
}

impl HotKeyRows {
    pub(crate) fn row_count(&self) -> u64 {
        self.splits.iter().map(SpillableBuffer::row_count).sum()
    }
}

/// Computes each row's output partition. The partitions are numbered in this order: the cold
/// buckets, one for NULL keys, and the splits of each hot key.
struct PartitionAssigner {
    partitioner: SkewPartitioner,
    hot_keys: KeyHashTable,
    /// The first partition and the split count of each hot key.
    hot_key_partition_ranges: Vec<(usize, usize)>,
    /// The split points of each hot key, for [`HotKeyPartitioning::Range`].
    range_partitioner: Option<RangePartitioner>,
    context: OperatorContext,
    partition_count: usize,
}

impl SkewPartitioner {
    /// Partitions `inputs` as the stage `stage_name`. `heavy_keys` are the keys to treat as hot,
    /// and must be among the keys of `sample`.
    pub(crate) async fn partition_rows(
        self,
        context: &OperatorContext,
        stage_name: &str,
        inputs: Vec<SpillableBuffer>,
        sample: &RowSample,
        heavy_keys: &[HeavyKey],
    ) -> Result<PartitionedRows> {
        let (assigner, mut hot_keys) = PartitionAssigner::new(self, context, sample, heavy_keys)?;
        let assigner = Arc::new(assigner);
        let mut partitions = (0..assigner.partition_count)
            .map(|_| SpillableBuffer::new(&context.memory))
            .collect_vec();
        if assigner.partition_count == 2 && !assigner.partitioner.separate_null_keys {
            inputs.into_iter().for_each(|buffer| partitions[0].append(buffer));
        } else {
            let morsels = SpillableBuffer::split_into_morsels(inputs, &context.memory);
            let shared_assigner = Arc::clone(&assigner);
            let outputs = context
                .stages
                .map_parallel(stage_name, morsels, move |morsel| {
                    shared_assigner.partition_morsel(morsel)
                })
                .await?;
            outputs
                .into_iter()
                .flatten()
                .for_each(|(partition, buffer)| partitions[partition].append(buffer));
        }
        for (hot_key, &(first_partition, _)) in
            hot_keys.iter_mut().zip(&assigner.hot_key_partition_ranges).rev()
        {
            hot_key.splits = partitions.split_off(first_partition);
        }
        let null_key_rows = partitions.remove(assigner.partitioner.bucket_count);
        Ok(PartitionedRows { cold_buckets: partitions, hot_keys, null_key_rows })
    }
}

impl PartitionAssigner {
    /// Chooses the splits of each of `heavy_keys` from `sample`. Also returns an empty
    /// [`HotKeyRows`] for each, in partition order.
    fn new(
        partitioner: SkewPartitioner,
        context: &OperatorContext,
        sample: &RowSample,
        heavy_keys: &[HeavyKey],
    ) -> Result<(Self, Vec<HotKeyRows>)> {
        let (key_column_count, mut partition_count) =
            (partitioner.encoder.column_count(), partitioner.bucket_count + 1);
        let (mut hot_keys, mut partition_ranges, mut hot_key_rows) =
            (KeyHashTable::default(), Vec::new(), Vec::new());
        let (mut split_point_rows, mut split_point_ranges) = (Vec::new(), Vec::new());
        for (hash, rows) in &sample.rows_by_key_hash {
            let Some(heavy_key) = heavy_keys.iter().find(|heavy_key| heavy_key.hash == *hash)
            else {
                continue;
            };
            let key = sample.rows.take_columns(key_column_count).take(vec![rows[0]])?.compact();
            hot_keys.intern(&partitioner.encoder.encode(&key.columns, 1)?);
            let split_count = match partitioner.hot_key_partitioning {
                HotKeyPartitioning::Single => 1,
                _ => context.policy.choose_salt_count(
                    heavy_key,
                    &sample.statistics,
                    context.memory.batches_to_rows(partitioner.batches_per_split),
                ),
            };
            if let HotKeyPartitioning::Range(sorter, _) = &partitioner.hot_key_partitioning {
                let values = sample.rows.skip_columns(key_column_count).take(rows.clone())?;
                let mut sorted = GroupedRowIndices::from_single_group(values.row_count);
                sorter.sort_groups(&values.columns, &mut sorted, 2)?;
                let first_split_point = split_point_rows.len();
                let get_split_point =
                    |split| rows[sorted.row_indices[split * rows.len() / split_count] as usize];
                split_point_rows.extend((1..split_count).map(get_split_point));
                split_point_ranges.push(first_split_point..split_point_rows.len());
            }
            hot_key_rows.push(HotKeyRows { key, hash: *hash, splits: Vec::new() });
            partition_ranges.push((partition_count, split_count));
            partition_count += split_count;
        }
        let range_partitioner = match &partitioner.hot_key_partitioning {
            HotKeyPartitioning::Range(sorter, peer_policy) if !hot_key_rows.is_empty() => {
                let columns =
                    sample.rows.skip_columns(key_column_count).take(split_point_rows)?.columns;
                let exceeds_task_memory = sample.statistics.get_total_size().byte_count
                    > context.memory.max_morsel_bytes();
                Some(RangePartitioner::new(
                    sorter.clone(),
                    columns,
                    split_point_ranges,
                    exceeds_task_memory && *peer_policy == PeerPolicy::AllowSplit,
                )?)
            }
            _ => None,
        };
        Ok((
            Self {
                partitioner,
                hot_keys,
                hot_key_partition_ranges: partition_ranges,
                range_partitioner,
                context: context.clone(),
                partition_count,
            },
            hot_key_rows,
        ))
    }

    /// Copies the rows of `morsel` to their partitions, and returns the non-empty partitions with
    /// their indices.
    fn partition_morsel(&self, morsel: SpillableBuffer) -> Result<Vec<(usize, SpillableBuffer)>> {
        let mut partition_indices = Vec::with_capacity(morsel.row_count() as usize);
        let (chunks, reservation) = morsel.read_chunks()?;
        for chunk in &chunks {
            self.assign_partitions(chunk, &mut partition_indices)?;
        }
        let SkewPartitioner { encoder, bucket_count, .. } = &self.partitioner;
        let count_skipped_columns =
            |partition| if partition < *bucket_count { 0 } else { encoder.column_count() };
        let outputs =
            scatter_rows(&chunks, &partition_indices, self.partition_count, count_skipped_columns)?;
        drop((chunks, reservation));
        let buffer_output = |(partition, chunk)| {
            Ok((
                partition,
                SpillableBuffer::new(&self.context.memory)
                    .with_chunk(chunk)?
                    .record_shuffle_write(),
            ))
        };
        outputs.into_iter().map(buffer_output).collect()
    }

    /// Appends the partition of each row of `chunk` to `partition_indices`.
    fn assign_partitions(&self, chunk: &Chunk, partition_indices: &mut Vec<u32>) -> Result<()> {
        let SkewPartitioner {
            encoder, bucket_count, hot_key_partitioning, separate_null_keys, ..
        } = &self.partitioner;
        let keys = encoder.encode(&chunk.columns, chunk.row_count)?;
        let start = partition_indices.len();
        partition_indices.extend(
            keys.hashes().iter().map(|&hash| get_hash_partition(hash, *bucket_count) as u32),
        );
        let partition_indices = &mut partition_indices[start..];

        if !self.hot_key_partition_ranges.is_empty() {
            let (hot_key_ids, values) =
                (self.hot_keys.find_ids(&keys), &chunk.columns[encoder.column_count()..]);
            match (hot_key_partitioning, &self.range_partitioner) {
                (_, Some(range_partitioner)) => {
                    let find_split = range_partitioner.create_range_lookup(values)?;
                    self.assign_hot_rows(&hot_key_ids, partition_indices, |hot_key_id, row, _| {
                        find_split(hot_key_id, row)
                    });
                }
                (HotKeyPartitioning::Hash(encoder), _) => {
                    let values = encoder.encode(values, chunk.row_count)?;
                    let hashes = values.hashes();
                    self.assign_hot_rows(&hot_key_ids, partition_indices, |_, row, split_count| {
                        get_hash_partition(hashes[row], split_count)
                    });
                }
                (HotKeyPartitioning::RoundRobin, _) => {
                    self.assign_hot_rows(&hot_key_ids, partition_indices, |_, row, split_count| {
                        (start + row) % split_count
                    })
                }
                _ => self.assign_hot_rows(&hot_key_ids, partition_indices, |_, _, _| 0),
            }
        }
        if let Some(nulls) = keys.nulls().filter(|_| *separate_null_keys) {
            (!nulls.inner())
                .set_indices()
                .for_each(|row| partition_indices[row] = *bucket_count as u32);
        }
        Ok(())
    }

    /// Overwrites the partition of each row of a hot key with that of the split that
    /// `get_split(hot_key_id, row, split_count)` returns.
    fn assign_hot_rows(
        &self,
        hot_key_ids: &[u32],
        partition_indices: &mut [u32],
        get_split: impl Fn(usize, usize, usize) -> usize,
    ) {
        for (row, (&hot_key_id, partition)) in hot_key_ids.iter().zip(partition_indices).enumerate()
        {
            // Computing a split for a cold row too, and discarding it, is cheaper than a branch.
            let clamped_id = (hot_key_id as usize).min(self.hot_key_partition_ranges.len() - 1);
            let (first_partition, split_count) = self.hot_key_partition_ranges[clamped_id];
            *partition = select_unpredictable(
                hot_key_id == NOT_FOUND,
                *partition,
                (first_partition + get_split(clamped_id, row, split_count)) as u32,
            );
        }
    }
}
