//! The directory of each partition value, and the file in it that all input partitions share.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::util::display::array_value_to_string;
use datafusion::common::{Result, exec_err};
use itertools::Itertools;
use parking_lot::Mutex;

use super::files::{FileFactory, OpenFile};
use crate::execution::OperatorContext;
use crate::kernels::Chunk;
use crate::memory::SpillableBuffer;

/// The directories of all partition values, shared by all input partitions.
pub(super) struct PartitionDirectories {
    context: OperatorContext,
    column_names: Vec<String>,
    file_factory: FileFactory,
    directories: Mutex<HashMap<Vec<String>, Arc<PartitionDirectory>>>,
}

/// The directory of one partition value.
pub(super) struct PartitionDirectory {
    /// One `name=value` path segment for each partition column.
    segments: Vec<String>,
    shared_file: tokio::sync::Mutex<SharedFile>,
}

/// A directory's first file. All input partitions append to it, so a cold value has no other file.
struct SharedFile {
    /// Less than one batch. A value that never has more rows needs no writer until the input ends.
    buffered_rows: SpillableBuffer,
    file: Option<OpenFile>,
    remaining_rows: u64,
    has_overflowed: bool,
}

impl PartitionDirectories {
    pub(super) fn new(
        context: &OperatorContext,
        column_names: Vec<String>,
        file_factory: FileFactory,
    ) -> Self {
        Self { context: context.clone(), column_names, file_factory, directories: Mutex::default() }
    }

    /// Returns the directory for row `row_index` of `rows`, whose first columns are the keys.
    pub(super) fn get_or_insert_directory(
        &self,
        rows: &Chunk,
        row_index: usize,
    ) -> Result<Arc<PartitionDirectory>> {
        let options = self.context.task_context().session_config().options();
        let null_name = &options.execution.listing_table_hive_default_partition_name;
        let mut segments = Vec::new();
        for (name, column) in self.column_names.iter().zip(&rows.columns) {
            let value = array_value_to_string(column, row_index)?;
            let is_null = column.slice(row_index, 1).logical_null_count() == 1;
            if is_null && null_name.is_empty() {
                return exec_err!(
                    "the partition column {name:?} has a NULL, and listing_table_hive_default_partition_name is empty"
                );
            } else if !null_name.is_empty() && value == *null_name {
                return exec_err!(
                    "the partition column {name:?} has the value {null_name}, which would be read back as NULL"
                );
            }
            segments.push(format!("{name}={}", if is_null { null_name } else { &value }));
        }
        let shared_file = SharedFile {
            buffered_rows: SpillableBuffer::new(&self.context.memory),
            file: None,
            remaining_rows: self.max_file_rows(),
            has_overflowed: false,
        };
        let mut directories = self.directories.lock();
        let directory = directories.entry(segments.clone()).or_insert_with(|| {
            Arc::new(PartitionDirectory { segments, shared_file: shared_file.into() })
        });
        Ok(Arc::clone(directory))
    }

    pub(super) fn max_file_rows(&self) -> u64 {
        self.context.config.file_rows.max(1)
    }

    pub(super) fn create_file(&self, directory: &PartitionDirectory) -> OpenFile {
        self.file_factory.create_file(&directory.segments)
    }

    /// Appends `rows` to the shared file of `directory`, and returns the rows that did not fit.
    pub(super) async fn append_to_shared_file(
        &self,
        directory: &PartitionDirectory,
        rows: Chunk,
    ) -> Result<Chunk> {
        let shared_file = &mut *directory.shared_file.lock().await;
        let row_count = shared_file.remaining_rows.min(rows.row_count as u64) as usize;
        shared_file.remaining_rows -= row_count as u64;
        shared_file.has_overflowed |= row_count < rows.row_count;
        shared_file.buffered_rows.push_unrecorded(rows.slice(0, row_count))?;
        if shared_file.remaining_rows == 0 {
            self.close_shared_file(directory, shared_file).await?;
        } else if shared_file.buffered_rows.row_count()
            >= self.context.memory.batches_to_rows(1) as u64
        {
            self.flush_shared_file(directory, shared_file).await?;
        }
        Ok(rows.slice(row_count, rows.row_count - row_count))
    }

    async fn flush_shared_file(
        &self,
        directory: &PartitionDirectory,
        shared_file: &mut SharedFile,
    ) -> Result<()> {
        if shared_file.buffered_rows.row_count() == 0 {
            return Ok(());
        }
        let file = shared_file.file.get_or_insert_with(|| self.create_file(directory));
        let (chunks, _reservation) = shared_file.buffered_rows.take().into_chunks()?;
        file.write_rows(Chunk::concat(&chunks)?).await
    }

    async fn close_shared_file(
        &self,
        directory: &PartitionDirectory,
        shared_file: &mut SharedFile,
    ) -> Result<()> {
        self.flush_shared_file(directory, shared_file).await?;
        if let Some(file) = shared_file.file.take() {
            file.close().await;
        }
        Ok(())
    }

    /// Flushes and closes the shared files one at a time, so that few writers exist at once.
    pub(super) async fn close_shared_files(&self) -> Result<()> {
        let directories = self.directories.lock().values().cloned().collect_vec();
        for directory in directories {
            self.close_shared_file(&directory, &mut *directory.shared_file.lock().await).await?;
        }
        Ok(())
    }

    pub(super) fn count_values(&self) -> usize {
        self.directories.lock().len()
    }

    /// Counts the partition values that have more than one file. Call it after the input has ended.
    pub(super) fn count_split_values(&self) -> usize {
        let is_split = |directory: &&Arc<PartitionDirectory>| {
            directory.shared_file.try_lock().is_ok_and(|file| file.has_overflowed)
        };
        self.directories.lock().values().filter(is_split).count()
    }
}
