//! Demultiplexing one input partition's rows by partition value.

use std::sync::Arc;

use datafusion::common::Result;
use itertools::Itertools;
use parking_lot::Mutex;

use super::directories::{PartitionDirectories, PartitionDirectory};
use super::files::OpenFile;
use crate::execution::OperatorContext;
use crate::hash_table::{KeyEncoder, KeyHashTable};
use crate::kernels::{Chunk, collect_bitmask};
use crate::memory::SpillableBuffer;
use crate::shuffle::{HotKeyDetector, scatter_rows};

/// A value with at least `1 / FREQUENT_SHARE_DIVISOR` of a batch's rows is written immediately. The
/// rows of other values are buffered first, so that each value gets arrays of a useful length.
const FREQUENT_SHARE_DIVISOR: usize = 8;
const MAX_BUFFERED_BYTES: u64 = 16 << 20;

/// Sends each row of one input partition to a file in the directory of its partition value.
pub(super) struct RowDemuxer {
    partition_index: usize,
    encoder: KeyEncoder,
    directories: Arc<PartitionDirectories>,
    detector: Arc<Mutex<HotKeyDetector>>,
    key_table: KeyHashTable,
    /// Indexed by key id.
    destinations: Vec<Destination>,
    buffered_rows: SpillableBuffer,
    /// The key id of each row in `buffered_rows`.
    buffered_key_ids: Vec<u32>,
    max_buffered_bytes: u64,
}

struct Destination {
    directory: Arc<PartitionDirectory>,
    /// This input partition's own file, which exists once the directory's shared file is full.
    exclusive_file: Option<OpenFile>,
}

impl RowDemuxer {
    pub(super) fn new(
        context: &OperatorContext,
        partition_index: usize,
        encoder: &KeyEncoder,
        directories: &Arc<PartitionDirectories>,
        detector: &Arc<Mutex<HotKeyDetector>>,
    ) -> Self {
        Self {
            partition_index,
            encoder: encoder.clone(),
            directories: Arc::clone(directories),
            detector: Arc::clone(detector),
            key_table: KeyHashTable::default(),
            destinations: Vec::new(),
            buffered_rows: SpillableBuffer::new(&context.memory),
            buffered_key_ids: Vec::new(),
            max_buffered_bytes: MAX_BUFFERED_BYTES.min(context.memory.max_morsel_bytes()),
        }
    }

    /// Writes or buffers `keyed_rows`, which has the partition columns and then the file's columns.
    pub(super) async fn push_rows(&mut self, keyed_rows: &Chunk) -> Result<()> {
        let keys = self.encoder.encode(&keyed_rows.columns, keyed_rows.row_count)?;
        let sampled_rows =
            self.detector.lock().add_batch(self.partition_index, keyed_rows.estimate_size(), &keys);
        let (key_ids, new_key_rows) = self.key_table.intern(&keys);
        for row in new_key_rows {
            let directory = self.directories.get_or_insert_directory(keyed_rows, row as usize)?;
            self.destinations.push(Destination { directory, exclusive_file: None });
        }

        let rows = keyed_rows.skip_columns(self.encoder.column_count());
        let sample_counts = sampled_rows.iter().map(|&row| key_ids[row]).counts();
        let frequent_ids = sample_counts
            .into_iter()
            .filter(|(_, count)| count * FREQUENT_SHARE_DIVISOR >= sampled_rows.len())
            .map(|(key_id, _)| key_id)
            .collect_vec();
        for &frequent_id in &frequent_ids {
            let selection = collect_bitmask(key_ids.iter().map(|&key_id| key_id == frequent_id));
            self.write_rows(frequent_id as usize, rows.select_rows(&selection)?).await?;
        }
        let infrequent =
            collect_bitmask(key_ids.iter().map(|key_id| !frequent_ids.contains(key_id)));
        self.buffered_rows.push_unrecorded(rows.select_rows(&infrequent)?.compact())?;
        self.buffered_key_ids.extend(infrequent.set_indices().map(|row| key_ids[row]));
        if self.buffered_rows.size().byte_count >= self.max_buffered_bytes {
            self.flush_buffered_rows().await?;
        }
        Ok(())
    }

    async fn flush_buffered_rows(&mut self) -> Result<()> {
        let (chunks, _reservation) = self.buffered_rows.take().into_chunks()?;
        let key_ids = std::mem::take(&mut self.buffered_key_ids);
        let rows_by_key = scatter_rows(&chunks, &key_ids, self.destinations.len(), |_| 0)?;
        drop((chunks, key_ids));
        for (key_id, rows) in rows_by_key {
            self.write_rows(key_id, rows).await?;
        }
        Ok(())
    }

    async fn write_rows(&mut self, key_id: usize, mut rows: Chunk) -> Result<()> {
        let Destination { directory, exclusive_file } = &mut self.destinations[key_id];
        if exclusive_file.is_none() {
            rows = self.directories.append_to_shared_file(directory, rows).await?;
        }
        let max_file_rows = self.directories.max_file_rows();
        while rows.row_count > 0 {
            if let Some(file) = exclusive_file.take_if(|file| file.row_count() == max_file_rows) {
                file.close().await;
            }
            let file =
                exclusive_file.get_or_insert_with(|| self.directories.create_file(directory));
            let row_count = (max_file_rows - file.row_count()).min(rows.row_count as u64) as usize;
            file.write_rows(rows.slice(0, row_count)).await?;
            rows = rows.slice(row_count, rows.row_count - row_count);
        }
        Ok(())
    }

    /// Writes the buffered rows, and closes this input partition's own files.
    pub(super) async fn finish(mut self) -> Result<()> {
        self.flush_buffered_rows().await?;
        for destination in self.destinations {
            if let Some(file) = destination.exclusive_file {
                file.close().await;
            }
        }
        Ok(())
    }
}
