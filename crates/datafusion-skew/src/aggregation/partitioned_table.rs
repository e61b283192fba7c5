//! A hash-partitioned aggregate table that all tasks of an operator share.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use datafusion::common::Result;
use datafusion::physical_plan::aggregates::AggregateInputMode;
use datafusion_skew_core::DataSize;
use parking_lot::Mutex;

use super::{AggregateCallList, AggregateHashTable};
use crate::execution::OperatorContext;
use crate::hash_table::KeyEncoder;
use crate::kernels::Chunk;
use crate::memory::SpillableBuffer;
use crate::metrics::clock::{self, CpuOwner};
use crate::shuffle::{choose_bucket_count, choose_bucket_count_for_memory, scatter_by_key};

/// A partition's pending rows are aggregated once there are this many batches of them, and at least
/// as many rows as it has groups. Memory is thus proportional to the group count, and loading the
/// partition's table into cache is amortized over many rows.
const MIN_PENDING_BATCH_COUNT: usize = 2;
/// Every input mode, in the order of its discriminant.
pub(crate) const INPUT_MODES: [AggregateInputMode; 2] =
    [AggregateInputMode::Raw, AggregateInputMode::Partial];

/// An aggregate hash table that is split into partitions by key hash.
///
/// Tasks append rows to the spillable buffers of the partitions. Any task may aggregate a partition
/// that has enough pending rows, and each partition is finished independently of the others.
pub(crate) struct PartitionedAggregateTable {
    pub(crate) context: OperatorContext,
    pub(crate) encoder: KeyEncoder,
    calls: AggregateCallList,
    /// Created on first use, so that a small input gets few partitions.
    partitions: OnceLock<Vec<AggregatePartition>>,
}

/// The groups and the pending rows of one hash partition.
struct AggregatePartition {
    /// The rows that are not yet aggregated, indexed by [`AggregateInputMode`].
    pending: Mutex<[SpillableBuffer; 2]>,
    table: Mutex<Option<AggregateHashTable>>,
    /// Whether memory pressure has moved `table` back to `pending` as partial states. All later rows
    /// then stay in `pending` until the partition is finished.
    is_evicted: AtomicBool,
}

impl PartitionedAggregateTable {
    pub(crate) fn new(
        context: &OperatorContext,
        encoder: &KeyEncoder,
        calls: &AggregateCallList,
    ) -> Self {
        Self {
            context: context.clone(),
            encoder: encoder.clone(),
            calls: calls.clone(),
            partitions: OnceLock::new(),
        }
    }

    /// Creates an empty, unpartitioned table with the same keys and calls.
    pub(crate) fn create_table(&self) -> Result<AggregateHashTable> {
        AggregateHashTable::new(&self.context.memory, &self.encoder, &self.calls)
    }

    /// Returns the number of partitions. If they do not exist yet, it is chosen for `row_count` rows.
    pub(crate) fn get_or_init_partition_count(&self, row_count: u64) -> usize {
        self.get_or_init_partitions(|| {
            choose_bucket_count(&self.context, DataSize { row_count, byte_count: 0 })
        })
        .len()
    }

    fn get_or_init_partitions(
        &self,
        choose_count: impl FnOnce() -> usize,
    ) -> &[AggregatePartition] {
        let create_partition = |_| AggregatePartition {
            pending: Mutex::new(INPUT_MODES.map(|_| SpillableBuffer::new(&self.context.memory))),
            table: Mutex::default(),
            is_evicted: AtomicBool::new(false),
        };
        self.partitions.get_or_init(|| (0..choose_count()).map(create_partition).collect())
    }

    /// Returns the partitions. If they do not exist yet, they are created for an unbounded input.
    fn partitions(&self) -> &[AggregatePartition] {
        self.get_or_init_partitions(|| {
            choose_bucket_count(&self.context, DataSize { row_count: u64::MAX, byte_count: 0 })
        })
    }

    /// Returns a table with the same contents in which an average partition, plus its share of
    /// `extra_bytes`, fits a task's memory budget. That is `self` if it has enough partitions.
    pub(crate) async fn repartition_to_fit(self: Arc<Self>, extra_bytes: u64) -> Result<Arc<Self>> {
        let get_byte_count = |partition: &AggregatePartition| {
            let pending: DataSize =
                partition.pending.lock().iter().map(SpillableBuffer::size).sum();
            pending.byte_count
                + partition.table.lock().as_ref().map_or(0, AggregateHashTable::get_memory_size)
                    as u64
        };
        let target_count = choose_bucket_count_for_memory(
            &self.context,
            self.partitions().iter().map(get_byte_count).sum::<u64>() + extra_bytes,
        );
        if target_count <= self.partitions().len() {
            return Ok(self);
        }
        // With a multiple of the old count, each new partition's rows come from one old partition.
        let repartitioned = Arc::new(Self::new(&self.context, &self.encoder, &self.calls));
        repartitioned
            .get_or_init_partitions(|| target_count.next_multiple_of(self.partitions().len()));
        let mut morsels = Vec::new();
        for partition in self.partitions() {
            partition.evict_table(&mut partition.table.lock())?;
            for (rows, input_mode) in partition.take_pending() {
                morsels.extend(
                    rows.split_to_fit_memory(&self.context.memory)
                        .into_iter()
                        .map(|rows| (rows, input_mode)),
                );
            }
        }
        repartitioned.append_buffers("aggregate: repartition", morsels).await?;
        Ok(repartitioned)
    }

    /// Appends the rows of `buffers` in parallel, as a stage named `stage_name`.
    pub(crate) async fn append_buffers(
        self: &Arc<Self>,
        stage_name: &str,
        buffers: Vec<(SpillableBuffer, AggregateInputMode)>,
    ) -> Result<()> {
        let morsels = buffers.into_iter().map(|morsel| (morsel.0.row_count(), morsel)).collect();
        let table = Arc::clone(self);
        let append_morsel = move |(buffer, input_mode): (SpillableBuffer, AggregateInputMode)| {
            table.append_chunks(&buffer.read_chunks()?.0, input_mode)
        };
        self.context.stages.map_parallel(stage_name, morsels, append_morsel).await.map(drop)
    }

    /// Appends each row of `chunks`, which start with the key columns, to the pending rows of its
    /// partition.
    pub(crate) fn append_chunks(
        &self,
        chunks: &[Chunk],
        input_mode: AggregateInputMode,
    ) -> Result<()> {
        for (index, rows) in scatter_by_key(chunks, &self.encoder, self.partitions().len())? {
            self.partitions()[index].pending.lock()[input_mode as usize].push(rows)?;
        }
        Ok(())
    }

    /// Aggregates each partition that has enough pending rows and is not locked by another task.
    ///
    /// That CPU time is attributed to shared work, and not to the caller's `input_partition`.
    pub(crate) async fn aggregate_ready_partitions(&self, input_partition: usize) -> Result<()> {
        for partition in self.partitions() {
            {
                let Some(mut table) = partition.table.try_lock() else { continue };
                let group_count = table.as_ref().map_or(0, AggregateHashTable::len);
                let min_row_count =
                    self.context.memory.batches_to_rows(MIN_PENDING_BATCH_COUNT).max(group_count)
                        as u64;
                if partition.is_evicted.load(Relaxed)
                    || partition.pending_row_count() < min_row_count
                {
                    continue;
                }
                clock::set_cpu_owner(CpuOwner::Shared);
                self.aggregate_pending_rows(partition, &mut table)?;
                let memory = &self.context.memory;
                if !memory.can_buffer(0)
                    || memory.exceeds_task_budget(
                        table.as_ref().map_or(0, AggregateHashTable::get_memory_size),
                    )
                {
                    partition.evict_table(&mut table)?;
                    partition.is_evicted.store(true, Relaxed);
                }
                clock::set_cpu_owner(CpuOwner::Partition(input_partition));
            }
            tokio::task::consume_budget().await;
        }
        Ok(())
    }

    fn aggregate_pending_rows(
        &self,
        partition: &AggregatePartition,
        table: &mut Option<AggregateHashTable>,
    ) -> Result<()> {
        for (rows, input_mode) in partition.take_pending() {
            for rows in rows.split_to_fit_memory(&self.context.memory) {
                let table = match table {
                    Some(table) => table,
                    None => table.insert(self.create_table()?),
                };
                table.aggregate_rows(&rows.read_concatenated()?.0, input_mode)?;
            }
        }
        Ok(())
    }

    /// Returns the pending rows plus the groups of partition `index`, as the cost of finishing it.
    pub(crate) fn estimate_partition_work(&self, index: usize) -> u64 {
        let partition = &self.partitions()[index];
        partition.pending_row_count()
            + partition.table.lock().as_ref().map_or(0, AggregateHashTable::len) as u64
    }

    /// Aggregates the pending rows of partition `index`, and takes its table unless it is empty. All
    /// rows must have been appended.
    pub(crate) fn finish_partition(&self, index: usize) -> Result<Option<AggregateHashTable>> {
        let partition = &self.partitions()[index];
        let mut table = partition.table.lock().take();
        if let (None, row_count @ 1..) = (&table, partition.pending_row_count() as usize) {
            let capacity =
                row_count.min(self.context.memory.batches_to_rows(MIN_PENDING_BATCH_COUNT));
            table = Some(self.create_table()?.with_capacity(capacity));
        }
        self.aggregate_pending_rows(partition, &mut table)?;
        Ok(table)
    }
}

impl AggregatePartition {
    fn take_pending(&self) -> impl Iterator<Item = (SpillableBuffer, AggregateInputMode)> {
        self.pending.lock().each_mut().map(SpillableBuffer::take).into_iter().zip(INPUT_MODES)
    }

    /// Moves the groups of `table` to `pending` as partial states, where they can spill.
    fn evict_table(&self, table: &mut Option<AggregateHashTable>) -> Result<()> {
        let Some(states) = table.take().map(AggregateHashTable::into_states) else { return Ok(()) };
        self.pending.lock()[AggregateInputMode::Partial as usize].push_unrecorded(states?)
    }

    fn pending_row_count(&self) -> u64 {
        self.pending.lock().iter().map(SpillableBuffer::row_count).sum()
    }
}
