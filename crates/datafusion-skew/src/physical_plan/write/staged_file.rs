//! One output file, from its hidden state to its final path.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use datafusion::object_store::path::Path;
use datafusion::object_store::{
    Error, MultipartUpload, ObjectStore, ObjectStoreExt, PutOptions, PutPayload, Result,
};
use datafusion_skew_core::DataSize;
use parking_lot::Mutex;

use crate::memory::Reservation;

/// A file that readers of the table do not see until [`Self::publish`].
#[derive(Debug)]
pub(super) struct StagedFile {
    /// The final path.
    pub(super) path: Path,
    /// Where the file is written first, on a file system. Object stores have no cheap rename.
    pub(super) temporary_path: Option<Path>,
    pub(super) row_count: AtomicU64,
    pub(super) byte_count: AtomicU64,
    pub(super) deferred_request: Mutex<Option<DeferredRequest>>,
    /// The store's first error. The CSV and JSON writers replace it by a message without the cause.
    pub(super) store_error: Mutex<Option<Error>>,
    visibility: Mutex<Visibility>,
}

/// The request that has not been sent yet, and would complete the file.
#[derive(Debug)]
pub(super) enum DeferredRequest {
    Put { payload: PutPayload, options: PutOptions, reservation: Reservation },
    CompleteUpload(Box<dyn MultipartUpload>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Visibility {
    Hidden,
    /// The request to publish has failed, but may have taken effect.
    Unknown,
    Published,
}

impl StagedFile {
    pub(super) fn new(path: Path, temporary_path: Option<Path>) -> Self {
        Self {
            path,
            temporary_path,
            row_count: AtomicU64::default(),
            byte_count: AtomicU64::default(),
            deferred_request: Mutex::default(),
            store_error: Mutex::default(),
            visibility: Mutex::new(Visibility::Hidden),
        }
    }

    pub(super) fn size(&self) -> DataSize {
        DataSize {
            row_count: self.row_count.load(Relaxed),
            byte_count: self.byte_count.load(Relaxed),
        }
    }

    pub(super) fn is_published(&self) -> bool {
        *self.visibility.lock() == Visibility::Published
    }

    /// Sends the deferred request, if there is one. An upload that fails is kept for its abort.
    pub(super) async fn send_deferred_request(&self, store: &Arc<dyn ObjectStore>) -> Result<()> {
        let request = self.deferred_request.lock().take();
        match request {
            None => {}
            Some(DeferredRequest::Put { payload, options, reservation: _reservation }) => {
                store.put_opts(&self.path, payload, options).await?;
            }
            Some(DeferredRequest::CompleteUpload(mut upload)) => {
                if let Err(error) = upload.complete().await {
                    *self.deferred_request.lock() = Some(DeferredRequest::CompleteUpload(upload));
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    /// Makes the file visible at its final path, with one request.
    pub(super) async fn publish(&self, store: &Arc<dyn ObjectStore>) -> Result<()> {
        *self.visibility.lock() = Visibility::Unknown;
        match &self.temporary_path {
            Some(temporary_path) => store.rename(temporary_path, &self.path).await?,
            None => self.send_deferred_request(store).await?,
        }
        *self.visibility.lock() = Visibility::Published;
        Ok(())
    }

    /// Removes the file in whichever state it is. Errors are ignored: what remains is hidden,
    /// unless [`Self::is_published`] still holds.
    pub(super) async fn discard(&self, store: &Arc<dyn ObjectStore>) {
        let request = self.deferred_request.lock().take();
        if let Some(DeferredRequest::CompleteUpload(mut upload)) = request {
            let _ = upload.abort().await;
        }
        let visibility = *self.visibility.lock();
        if let Some(temporary_path) = &self.temporary_path
            && visibility != Visibility::Published
        {
            let _ = store.delete(temporary_path).await;
        }
        if visibility != Visibility::Hidden && store.delete(&self.path).await.is_ok() {
            *self.visibility.lock() = Visibility::Hidden;
        }
    }
}
