//! A buffer of rows that spills to disk when the memory pool is full.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion_skew_core::DataSize;

use super::key_encoded::KeyEncodedBatch;
use crate::hash_table::KeyEncoder;
use crate::kernels::Chunk;
use crate::kernels::byte_view::drop_unused_buffers;
use crate::memory::MemoryBudget;
use crate::memory::{Reservation, SpilledBatch};
use crate::metrics::{DataFlow, clock};

/// The maximum number of batches in a morsel from [`SpillableBuffer::split_into_morsels`]: enough
/// to give hundreds of partitions arrays of a useful length, and few enough to stay in cache.
const MAX_MORSEL_BATCHES: usize = 32;
/// The maximum size of such a morsel, which applies when rows are wide.
const MAX_MORSEL_BYTES: u64 = 32 << 20;

/// Rows buffered for a later stage. A chunk that does not fit in the memory pool is spilled.
///
/// It is the unit that stages exchange: an input partition, a hash bucket, or one split of a hot
/// key. A caller that loads all of it at once must first have sized it to fit a task.
#[derive(Debug)]
pub(crate) struct SpillableBuffer {
    batches: Vec<BufferedBatch>,
    size: DataSize,
    /// Accounts for the batches that are in memory.
    reservation: Reservation,
    /// Whether spilling is disabled, because the rows are one task's working set and spilling would
    /// gain nothing.
    is_pinned: bool,
    /// If set, a chunk with many duplicate keys is stored as a [`KeyEncodedBatch`].
    key_encoder: Option<KeyEncoder>,
}

/// One chunk of a [`SpillableBuffer`], in memory or spilled.
#[derive(Debug)]
pub(crate) struct BufferedBatch {
    /// The size of the chunk once it is loaded.
    pub(crate) size: DataSize,
    storage: BatchStorage,
}

/// Where and how a [`BufferedBatch`] is stored.
#[derive(Debug)]
enum BatchStorage {
    Memory(Chunk),
    KeyEncoded(Box<KeyEncodedBatch>),
    Spilled(SpilledBatch),
}

impl BufferedBatch {
    /// Returns the chunk, decoding it or reading it from disk if necessary.
    pub(super) fn load(&self) -> Result<Chunk> {
        Ok(match &self.storage {
            BatchStorage::Memory(chunk) => chunk.clone(),
            BatchStorage::KeyEncoded(encoded) => encoded.decode()?,
            BatchStorage::Spilled(spilled) => {
                Chunk::new(spilled.read_batch()?.columns().to_vec(), self.size.row_count as usize)
            }
        })
    }

    /// Returns a chunk that contains the rows at `indices`, and their indices in that chunk. The
    /// result retains little additional memory.
    pub(crate) fn load_rows(&self, indices: Vec<u32>) -> Result<(Chunk, Vec<u32>)> {
        let sequential_indices = (0..indices.len() as u32).collect();
        Ok(match &self.storage {
            BatchStorage::Memory(chunk) => (chunk.clone(), indices),
            BatchStorage::KeyEncoded(encoded) => (encoded.take(indices)?, sequential_indices),
            BatchStorage::Spilled(_) => (self.load()?.take(indices)?.compact(), sequential_indices),
        })
    }

    pub(crate) fn is_spilled(&self) -> bool {
        matches!(self.storage, BatchStorage::Spilled(_))
    }

    /// Returns the bytes that the batch occupies in memory.
    fn resident_bytes(&self) -> usize {
        match &self.storage {
            BatchStorage::Memory(_) => self.size.byte_count as usize,
            BatchStorage::KeyEncoded(encoded) => encoded.byte_count,
            BatchStorage::Spilled(_) => 0,
        }
    }
}

impl SpillableBuffer {
    /// Creates an empty buffer. It can spill unless `memory.is_single_task` is set.
    pub(crate) fn new(memory: &MemoryBudget) -> Self {
        Self::from_reservation(memory.new_reservation(), memory.is_single_task)
    }

    /// Creates an empty buffer that stores duplicate keys once. The chunks must start with the key
    /// columns of `key_encoder`, which must not normalize floats.
    pub(crate) fn new_key_encoded(memory: &MemoryBudget, key_encoder: &KeyEncoder) -> Self {
        Self { key_encoder: Some(key_encoder.clone()), ..Self::new(memory) }
    }

    /// Creates an empty buffer that never spills, for a task's working set.
    pub(crate) fn new_pinned(memory: &MemoryBudget) -> Self {
        Self::from_reservation(memory.new_reservation(), true)
    }

    fn from_reservation(reservation: Reservation, is_pinned: bool) -> Self {
        Self {
            batches: Vec::new(),
            size: DataSize::default(),
            reservation,
            is_pinned,
            key_encoder: None,
        }
    }

    /// Returns the buffer after [`Self::push_unrecorded`] of `chunk`.
    pub(crate) fn with_chunk(mut self, chunk: Chunk) -> Result<Self> {
        self.push_unrecorded(chunk).map(|()| self)
    }

    /// Appends `chunk`, and records it as a shuffle write of the running task.
    pub(crate) fn push(&mut self, chunk: Chunk) -> Result<()> {
        let size = chunk.estimate_size();
        clock::record_data_size(DataFlow::ShuffleWrite, size);
        self.store_chunk(chunk, size)
    }

    /// Appends `chunk` without recording a shuffle write, because it is not yet the task's output.
    pub(crate) fn push_unrecorded(&mut self, chunk: Chunk) -> Result<()> {
        let size = chunk.estimate_size();
        self.store_chunk(chunk, size)
    }

    /// Records all rows, which were added by [`Self::push_unrecorded`], as a shuffle write of the
    /// running task.
    pub(crate) fn record_shuffle_write(self) -> Self {
        clock::record_data_size(DataFlow::ShuffleWrite, self.size);
        self
    }

    /// Stores `chunk` in memory if the pool allows it, and spills it otherwise. If it cannot be
    /// spilled either, returns the pool's error.
    fn store_chunk(&mut self, mut chunk: Chunk, size: DataSize) -> Result<()> {
        if chunk.row_count == 0 {
            return Ok(());
        }
        chunk.columns = chunk.columns.into_iter().map(drop_unused_buffers).collect();
        let encoded = self
            .key_encoder
            .as_ref()
            .map_or(Ok(None), |key_encoder| KeyEncodedBatch::try_encode(&chunk, key_encoder))?;
        let storage = encoded.map_or_else(
            || BatchStorage::Memory(chunk.clone()),
            |batch| BatchStorage::KeyEncoded(batch.into()),
        );
        let mut batch = BufferedBatch { size, storage };
        let (byte_count, memory) = (batch.resident_bytes(), Arc::clone(self.reservation.memory()));
        match memory.spill_store.as_ref().filter(|_| !self.is_pinned && byte_count > 0) {
            Some(_) if self.reservation.try_grow_buffered(byte_count) => {}
            Some(spill_store) => {
                let (spilled, byte_count) = spill_store.write_batch(&chunk.columns)?;
                clock::record_data_size(DataFlow::MemorySpill, size);
                clock::record_data_size(DataFlow::DiskSpill, DataSize { byte_count, ..size });
                batch.storage = BatchStorage::Spilled(spilled);
            }
            None => self.reservation.grow(byte_count)?,
        }
        self.size += size;
        self.batches.push(batch);
        Ok(())
    }

    /// Moves the rows and the reservation of `other` to the end of this buffer.
    pub(crate) fn append(&mut self, mut other: Self) {
        self.reservation.merge(other.reservation);
        self.size += other.size;
        self.batches.append(&mut other.batches);
    }

    /// Moves all rows to a new buffer, and leaves this one empty.
    pub(crate) fn take(&mut self) -> Self {
        let empty = Self {
            key_encoder: self.key_encoder.clone(),
            ..Self::from_reservation(self.reservation.split(0), self.is_pinned)
        };
        std::mem::replace(self, empty)
    }

    pub(crate) fn size(&self) -> DataSize {
        self.size
    }

    pub(crate) fn row_count(&self) -> u64 {
        self.size.row_count
    }

    /// Returns the bytes that the buffer occupies in memory.
    pub(crate) fn resident_bytes(&self) -> usize {
        self.reservation.size()
    }

    pub(crate) fn batches(&self) -> &[BufferedBatch] {
        &self.batches
    }

    /// Iterates over the chunks without removing them. Spilled chunks are read one at a time.
    pub(crate) fn iter_chunks(&self) -> impl Iterator<Item = Result<Chunk>> {
        self.batches.iter().map(BufferedBatch::load)
    }

    /// Like [`Self::iter_chunks`], for a buffer that several tasks read. Records a shuffle read.
    pub(crate) fn iter_shared_chunks(self: Arc<Self>) -> impl Iterator<Item = Result<Chunk>> {
        clock::record_data_size(DataFlow::ShuffleRead, self.size);
        (0..self.batches.len()).map(move |index| self.batches[index].load())
    }

    /// Returns all rows as one chunk without removing them. A single in-memory chunk is not copied.
    pub(crate) fn to_chunk(&self) -> Result<Chunk> {
        Chunk::concat(&self.iter_chunks().collect::<Result<Vec<_>>>()?)
    }

    /// Splits `partitions` into morsels of similar size, several for each task, each paired with
    /// its row count.
    pub(crate) fn split_into_morsels(
        partitions: Vec<Self>,
        memory: &MemoryBudget,
    ) -> Vec<(u64, Self)> {
        let even_row_count =
            partitions.iter().map(Self::row_count).sum::<u64>() / (4 * memory.task_count) as u64;
        let row_count = even_row_count.clamp(
            memory.batches_to_rows(2) as u64,
            memory.batches_to_rows(MAX_MORSEL_BATCHES) as u64,
        );
        let target_size =
            DataSize { row_count, byte_count: MAX_MORSEL_BYTES.min(memory.max_morsel_bytes()) };
        let morsels = partitions.into_iter().flat_map(|buffer| buffer.split_by_size(target_size));
        morsels.map(|morsel| (morsel.row_count(), morsel)).collect()
    }

    /// Splits the buffer into buffers that each fit a task's memory. Without a memory limit, there
    /// is at most one.
    pub(crate) fn split_to_fit_memory(self, memory: &MemoryBudget) -> Vec<Self> {
        self.split_by_size(DataSize { row_count: u64::MAX, byte_count: memory.max_morsel_bytes() })
    }

    /// Splits the buffer at chunk boundaries. Each result ends with the chunk at which it reaches
    /// the row count or the byte count of `target_size`.
    pub(crate) fn split_by_size(mut self, target_size: DataSize) -> Vec<Self> {
        let mut buffers: Vec<Self> = Vec::new();
        for batch in self.batches {
            let is_below_target = |buffer: &&mut Self| {
                buffer.row_count() < target_size.row_count
                    && buffer.size.byte_count < target_size.byte_count
            };
            let (size, reservation) = (batch.size, self.reservation.split(batch.resident_bytes()));
            let next = Self {
                batches: vec![batch],
                size,
                ..Self::from_reservation(reservation, self.is_pinned)
            };
            match buffers.last_mut().filter(is_below_target) {
                Some(buffer) => buffer.append(next),
                None => buffers.push(next),
            }
        }
        buffers
    }

    /// Iterates over the chunks, releasing each one's reservation and recording it as a shuffle
    /// read.
    pub(crate) fn drain(self) -> impl Iterator<Item = Result<Chunk>> {
        let Self { batches, mut reservation, .. } = self;
        batches.into_iter().map(move |batch| {
            clock::record_data_size(DataFlow::ShuffleRead, batch.size);
            reservation.shrink(batch.resident_bytes());
            batch.load()
        })
    }

    /// Loads all chunks, records a shuffle read, and returns the chunks with their reservation.
    pub(crate) fn read_chunks(self) -> Result<(Vec<Chunk>, Reservation)> {
        clock::record_data_size(DataFlow::ShuffleRead, self.size);
        self.into_chunks()
    }

    /// Like [`Self::read_chunks`] without recording a shuffle read, for the task that filled the
    /// buffer.
    pub(crate) fn into_chunks(mut self) -> Result<(Vec<Chunk>, Reservation)> {
        self.reservation.resize(self.size.byte_count as usize)?;
        let load = |batch: BufferedBatch| match batch.storage {
            BatchStorage::Memory(chunk) => Ok(chunk),
            _ => batch.load(),
        };
        Ok((self.batches.into_iter().map(load).collect::<Result<_>>()?, self.reservation))
    }

    /// Like [`Self::read_chunks`], concatenated into one chunk, which has no columns if there are
    /// no rows.
    ///
    /// With several chunks the reservation is doubled: first for the copy, and then for the hash
    /// tables that the caller builds from it.
    pub(crate) fn read_concatenated(self) -> Result<(Chunk, Reservation)> {
        let (chunks, mut reservation) = self.read_chunks()?;
        if chunks.len() > 1 {
            reservation.grow(reservation.size())?;
        }
        Ok((Chunk::concat(&chunks)?, reservation))
    }
}
