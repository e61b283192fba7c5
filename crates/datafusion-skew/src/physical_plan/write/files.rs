//! Encoding the rows of each file with the writer of DataFusion's sink.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{Result, internal_err};
use datafusion::datasource::file_format::write::demux::FileMetadata;
use datafusion::datasource::file_format::write::get_writer_schema;
use datafusion::datasource::physical_plan::{FileSink, FileSinkConfig};
use futures::{TryStreamExt, stream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::created_files::CreatedFiles;
use super::staged_file::StagedFile;
use super::staging_store::StagingStore;
use crate::execution::OperatorContext;
use crate::kernels::Chunk;

/// The capacity of the channel to one file's writer.
const MAX_QUEUED_BATCHES: usize = 2;
/// How many closed files may still be encoding or uploading, in addition to one per partition.
const MAX_CLOSING_FILES: usize = 16;

/// Holds a closed file's permit until both the [`OpenFile`] and its [`FileWriter`] are dropped.
type PermitSlot = Arc<OnceLock<Option<OwnedSemaphorePermit>>>;

/// Creates files. [`run_writers`] does not return until this is dropped.
pub(super) struct FileFactory {
    schema: SchemaRef,
    created_files: Arc<CreatedFiles>,
    writers: mpsc::UnboundedSender<FileWriter>,
    closing_permits: Arc<Semaphore>,
}

/// The sending end of one file's rows.
pub(super) struct OpenFile {
    file: Arc<StagedFile>,
    schema: SchemaRef,
    batches: mpsc::Sender<RecordBatch>,
    closing_permits: Arc<Semaphore>,
    permit_slot: PermitSlot,
}

/// The receiving end of one file's rows.
pub(super) struct FileWriter {
    file: Arc<StagedFile>,
    batches: mpsc::Receiver<RecordBatch>,
    permit_slot: PermitSlot,
}

impl FileFactory {
    /// Returns the factory, and the receiver to pass to [`run_writers`].
    pub(super) fn new(
        context: &OperatorContext,
        config: &FileSinkConfig,
        created_files: Arc<CreatedFiles>,
    ) -> (Self, mpsc::UnboundedReceiver<FileWriter>) {
        let (writers, receiver) = mpsc::unbounded_channel();
        let closing_permits =
            Arc::new(Semaphore::new(MAX_CLOSING_FILES + context.policy.partition_count));
        let schema = get_writer_schema(config);
        (Self { schema, created_files, writers, closing_permits }, receiver)
    }

    pub(super) fn create_file(&self, directory_segments: &[String]) -> OpenFile {
        let file = self.created_files.add_file(directory_segments);
        let (sender, receiver) = mpsc::channel(MAX_QUEUED_BATCHES);
        let permit_slot = PermitSlot::default();
        // This fails only after `run_writers` has ended the write with a writer's error.
        let _ = self.writers.send(FileWriter {
            file: Arc::clone(&file),
            batches: receiver,
            permit_slot: Arc::clone(&permit_slot),
        });
        OpenFile {
            file,
            schema: Arc::clone(&self.schema),
            batches: sender,
            closing_permits: Arc::clone(&self.closing_permits),
            permit_slot,
        }
    }
}

impl OpenFile {
    pub(super) fn row_count(&self) -> u64 {
        self.file.row_count.load(Relaxed)
    }

    pub(super) async fn write_rows(&self, rows: Chunk) -> Result<()> {
        self.file.row_count.fetch_add(rows.row_count as u64, Relaxed);
        for batch in rows.into_batches(&self.schema)? {
            // A writer that has stopped reports the cause through `run_writers`.
            let _ = self.batches.send(batch).await;
        }
        Ok(())
    }

    /// Ends the file's input. It waits while too many closed files are unfinished, which is the
    /// backpressure from a slow store.
    pub(super) async fn close(self) {
        let _ = self.permit_slot.set(self.closing_permits.acquire_owned().await.ok());
    }
}

impl FileWriter {
    /// Calls the sink for this file alone. Given several files, its CSV and JSON writers keep every
    /// file's buffer and descriptor until the last file ends.
    async fn write_file(
        self,
        context: &OperatorContext,
        sink: &dyn FileSink,
        created_files: &Arc<CreatedFiles>,
    ) -> Result<()> {
        let Self { file, batches, permit_slot: _permit_slot } = self;
        let (sender, receiver) = mpsc::unbounded_channel();
        let _ =
            sender.send((FileMetadata { path: file.path.clone(), size: Arc::default() }, batches));
        drop(sender);
        let store = StagingStore::new(context, Arc::clone(created_files), Arc::clone(&file));
        let demux_task = SpawnedTask::spawn(async { Ok(()) });
        let written_rows = sink
            .spawn_writer_tasks_and_join(
                context.task_context(),
                demux_task,
                receiver,
                Arc::new(store),
            )
            .await
            .map_err(|error| file.store_error.lock().take().map_or(error, Into::into))?;
        let sent_rows = file.row_count.load(Relaxed);
        if written_rows != sent_rows {
            return internal_err!(
                "{written_rows} of {sent_rows} rows were written to {}",
                file.path
            );
        }
        Ok(())
    }
}

/// Runs the writer of each file concurrently, until all have finished or one fails.
pub(super) async fn run_writers(
    context: &OperatorContext,
    sink: &dyn FileSink,
    created_files: &Arc<CreatedFiles>,
    mut writers: mpsc::UnboundedReceiver<FileWriter>,
) -> Result<()> {
    stream::poll_fn(|cx| writers.poll_recv(cx).map(|writer| writer.map(Ok)))
        .try_for_each_concurrent(None, |writer| writer.write_file(context, sink, created_files))
        .await
}
