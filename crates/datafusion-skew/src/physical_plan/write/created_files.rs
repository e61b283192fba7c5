//! All files of one write, and the requests in flight for them.

use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use datafusion::datasource::physical_plan::FileSinkConfig;
use datafusion::object_store::path::Path;
use datafusion::object_store::{Error, ObjectStore, Result};
use datafusion_skew_core::DataSize;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::staged_file::StagedFile;

const MAX_CONCURRENT_REQUESTS: u32 = 64;

/// The files of one write. Their names have a new random id, so no existing file is overwritten.
#[derive(Debug)]
pub(super) struct CreatedFiles {
    pub(super) store: Arc<dyn ObjectStore>,
    /// The total size of the payloads that wait in memory.
    pub(super) buffered_bytes: AtomicUsize,
    table_path: Path,
    write_id: String,
    file_extension: String,
    temporary_directory: Option<TemporaryDirectory>,
    files: Mutex<Vec<Arc<StagedFile>>>,
    /// A request in flight holds one permit. It is closed when the files are discarded.
    request_permits: Arc<Semaphore>,
}

/// Where files are staged on a file system: `_temporary-{write_id}/{column}=_/` in the table.
///
/// DataFusion skips subdirectories that are not partition directories. If it is set to list them,
/// it finds the table's own partition columns in these paths, and still reads none of the files.
#[derive(Debug)]
struct TemporaryDirectory {
    /// The directory that has the files.
    store_path: Path,
    /// The outermost directory, which `ObjectStore` has no call to remove.
    local_path: PathBuf,
}

impl CreatedFiles {
    pub(super) fn new(config: &FileSinkConfig, store: Arc<dyn ObjectStore>) -> Self {
        let table_url = &config.table_paths[0];
        let write_id = format!("{:016x}", RandomState::new().hash_one(SystemTime::now()));
        let local_table_path =
            table_url.get_url().to_file_path().ok().filter(|_| table_url.scheme() == "file");
        let temporary_directory = local_table_path.map(|local_table_path| {
            let name = format!("_temporary-{write_id}");
            let segments = config.table_partition_cols.iter().map(|(name, _)| format!("{name}=_"));
            TemporaryDirectory {
                local_path: local_table_path.join(&name),
                store_path: segments.fold(table_url.prefix().clone().join(name), Path::join),
            }
        });
        Self {
            store,
            buffered_bytes: AtomicUsize::default(),
            table_path: table_url.prefix().clone(),
            write_id,
            file_extension: config.file_extension.clone(),
            temporary_directory,
            files: Mutex::default(),
            request_permits: Arc::new(Semaphore::new(MAX_CONCURRENT_REQUESTS as usize)),
        }
    }

    /// Each of `directory_segments` becomes one path segment, whatever characters it has.
    pub(super) fn add_file(&self, directory_segments: &[String]) -> Arc<StagedFile> {
        let mut files = self.files.lock();
        let file_name = format!("{}-{}.{}", self.write_id, files.len(), self.file_extension);
        let segments = directory_segments.iter().chain([&file_name]);
        let path = segments.map(String::as_str).fold(self.table_path.clone(), Path::join);
        let temporary_path = (self.temporary_directory.as_ref())
            .map(|directory| directory.store_path.clone().join(format!("{}.tmp", files.len())));
        let file = Arc::new(StagedFile::new(path, temporary_path));
        files.push(Arc::clone(&file));
        file
    }

    pub(super) fn get_file_sizes(&self) -> Vec<DataSize> {
        self.files.lock().iter().map(|file| file.size()).collect()
    }

    /// Runs `request` in a detached task, which [`Self::discard_files`] waits for. A request that
    /// was dropped halfway could still create its file or upload, after the cleanup.
    pub(super) async fn run_request(
        &self,
        request: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Result<()> {
        let permit =
            Arc::clone(&self.request_permits).acquire_owned().await.map_err(to_store_error)?;
        let task = tokio::spawn(async move {
            let _permit = permit;
            request.await
        });
        task.await.map_err(to_store_error)?
    }

    /// Publishes every file. After a failure it starts no more requests, and awaits those in flight.
    pub(super) async fn publish_files(&self) -> Result<()> {
        let first_error = OnceLock::new();
        self.for_each_file(|file| {
            let first_error = &first_error;
            async move {
                if first_error.get().is_none()
                    && let Err(error) = file.publish(&self.store).await
                {
                    let _ = first_error.set(error);
                }
            }
        })
        .await;
        self.remove_temporary_directory().await;
        first_error.into_inner().map_or(Ok(()), Err)
    }

    /// Waits for the requests in flight, refuses later ones, and removes every file.
    pub(super) async fn discard_files(&self) {
        let _permits = self.request_permits.acquire_many(MAX_CONCURRENT_REQUESTS).await;
        self.request_permits.close();
        self.for_each_file(|file| async move { file.discard(&self.store).await }).await;
        self.remove_temporary_directory().await;
    }

    /// Describes the files that [`Self::discard_files`] could not delete, if there are any.
    pub(super) fn describe_published_files(&self) -> Option<String> {
        let files = self.files.lock();
        let published_count = files.iter().filter(|file| file.is_published()).count();
        (published_count > 0).then(|| {
            format!(
                "{published_count} of {} files were published and could not be deleted; remove the files named {}-* under {}",
                files.len(),
                self.write_id,
                self.table_path
            )
        })
    }

    async fn for_each_file<F: Future<Output = ()>>(&self, action: impl Fn(Arc<StagedFile>) -> F) {
        let files = self.files.lock().clone();
        stream::iter(files).for_each_concurrent(MAX_CONCURRENT_REQUESTS as usize, action).await;
    }

    async fn remove_temporary_directory(&self) {
        if let Some(directory) = &self.temporary_directory {
            let local_path = directory.local_path.clone();
            let _ = tokio::task::spawn_blocking(|| std::fs::remove_dir_all(local_path)).await;
        }
    }
}

pub(super) fn to_store_error(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::Generic { store: "StagingStore", source: cause.into() }
}
