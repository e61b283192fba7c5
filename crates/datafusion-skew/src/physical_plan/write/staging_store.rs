//! The `ObjectStore` that a file's writer sees. It stores the bytes where readers do not find them.
//!
//! | Store | The writer's `put` | The writer's multipart upload | Published by |
//! |---|---|---|---|
//! | File system | Goes to a temporary path | Goes to a temporary path | A rename |
//! | Object store | Waits in memory, or becomes a one-part upload | Is not completed | The deferred request |
//!
//! An object store thus gets only the requests that `s3:PutObject` allows. On a file system, an
//! incomplete upload would keep its file descriptor.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use datafusion::object_store::path::Path;
use datafusion::object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result, UploadPart,
};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};

use super::created_files::{CreatedFiles, to_store_error};
use super::staged_file::{DeferredRequest, StagedFile};
use crate::execution::OperatorContext;
use crate::memory::{MemoryBudget, Reservation};

/// The most bytes of small files that one write keeps in memory. It also bounds the upload that is
/// left for the publish step. Each further small file costs three requests in place of one.
const MAX_BUFFERED_BYTES: u64 = 32 << 20;
/// The writers allocate a payload in blocks of this size.
const PAYLOAD_BLOCK_BYTES: usize = 8 << 10;

/// A write-only store for one file, which is also that file's multipart upload.
#[derive(Debug, Clone)]
pub(super) struct StagingStore {
    created_files: Arc<CreatedFiles>,
    file: Arc<StagedFile>,
    memory: MemoryBudget,
    max_buffered_bytes: usize,
}

impl StagingStore {
    pub(super) fn new(
        context: &OperatorContext,
        created_files: Arc<CreatedFiles>,
        file: Arc<StagedFile>,
    ) -> Self {
        let max_buffered_bytes = MAX_BUFFERED_BYTES.min(context.memory.max_morsel_bytes()) as usize;
        Self { created_files, file, memory: context.memory.clone(), max_buffered_bytes }
    }

    /// Reserves memory for `payload`, if both the pool and `max_buffered_bytes` allow it.
    fn try_reserve_buffer(&self, payload: &PutPayload) -> Option<Reservation> {
        let byte_count = payload.content_length().next_multiple_of(PAYLOAD_BLOCK_BYTES);
        let mut reservation = self.memory.new_reservation();
        reservation.try_grow_buffered(byte_count).then_some(())?;
        let add_bytes = |total| Some(total + byte_count).filter(|&n| n <= self.max_buffered_bytes);
        self.created_files.buffered_bytes.try_update(Relaxed, Relaxed, add_bytes).ok()?;
        Some(reservation)
    }

    /// Runs `request`, and records its error in the file.
    async fn run_request(
        &self,
        request: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Result<()> {
        self.created_files.run_request(request).await.map_err(|error| {
            let copy = to_store_error(error.to_string());
            self.file.store_error.lock().get_or_insert(error);
            copy
        })
    }

    fn count_bytes(&self, payload: &PutPayload) {
        self.file.byte_count.fetch_add(payload.content_length() as u64, Relaxed);
    }

    fn create_unsupported_error(&self, operation: &str) -> Error {
        Error::NotImplemented { operation: operation.into(), implementer: self.to_string() }
    }
}

/// The sinks do not read a put's result, and a deferred request has none yet.
fn create_empty_result() -> PutResult {
    PutResult { e_tag: None, version: None, extensions: Default::default() }
}

impl fmt::Display for StagingStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "StagingStore({})", self.created_files.store)
    }
}

#[async_trait]
impl ObjectStore for StagingStore {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        if let Some(temporary_path) = self.file.temporary_path.clone() {
            self.count_bytes(&payload);
            let store = Arc::clone(&self.created_files.store);
            let request = async move { store.put_opts(&temporary_path, payload, options).await };
            self.run_request(request.map(|result| result.map(drop))).await?;
        } else if let Some(reservation) = self.try_reserve_buffer(&payload) {
            self.count_bytes(&payload);
            let request = DeferredRequest::Put { payload, options, reservation };
            *self.file.deferred_request.lock() = Some(request);
        } else {
            let PutOptions { tags, attributes, extensions, .. } = options;
            let options = PutMultipartOptions { tags, attributes, extensions };
            self.put_multipart_opts(path, options).await?.put_part(payload).await?;
        }
        Ok(create_empty_result())
    }

    async fn put_multipart_opts(
        &self,
        _: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        let (store, file) = (Arc::clone(&self.created_files.store), Arc::clone(&self.file));
        self.run_request(async move {
            let path = file.temporary_path.as_ref().unwrap_or(&file.path);
            let upload = store.put_multipart_opts(path, options).await?;
            *file.deferred_request.lock() = Some(DeferredRequest::CompleteUpload(upload));
            Ok(())
        })
        .await?;
        Ok(Box::new(self.clone()))
    }

    async fn get_opts(&self, _: &Path, _: GetOptions) -> Result<GetResult> {
        Err(self.create_unsupported_error("get"))
    }

    fn delete_stream(
        &self,
        _: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        stream::iter([Err(self.create_unsupported_error("delete"))]).boxed()
    }

    fn list(&self, _: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        stream::iter([Err(self.create_unsupported_error("list"))]).boxed()
    }

    async fn list_with_delimiter(&self, _: Option<&Path>) -> Result<ListResult> {
        Err(self.create_unsupported_error("list"))
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        Err(self.create_unsupported_error("copy"))
    }
}

#[async_trait]
impl MultipartUpload for StagingStore {
    fn put_part(&mut self, payload: PutPayload) -> UploadPart {
        self.count_bytes(&payload);
        // The order of the calls numbers the parts, so the call cannot move into the future.
        let request = match &mut *self.file.deferred_request.lock() {
            Some(DeferredRequest::CompleteUpload(upload)) => upload.put_part(payload),
            _ => async { Err(to_store_error("the multipart upload has ended")) }.boxed(),
        };
        let this = self.clone();
        async move { this.run_request(request).await }.boxed()
    }

    async fn complete(&mut self) -> Result<PutResult> {
        if self.file.temporary_path.is_some() {
            let (store, file) = (Arc::clone(&self.created_files.store), Arc::clone(&self.file));
            self.run_request(async move { file.send_deferred_request(&store).await }).await?;
        }
        Ok(create_empty_result())
    }

    /// A writer aborts only when it fails, and the rollback then aborts the real upload.
    async fn abort(&mut self) -> Result<()> {
        Ok(())
    }
}
