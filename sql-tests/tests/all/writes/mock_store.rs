//! An `ObjectStore` wrapper that counts requests, and delays, refuses or fails some of them.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use async_trait::async_trait;
use datafusion::object_store::path::Path;
use datafusion::object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result, UploadPart,
};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use crate::timeout::wait_until;

/// The time between a request's effect and its response, in which the caller may be dropped.
const LATENCY: Duration = Duration::from_millis(1);

#[derive(Debug, Clone)]
pub(super) struct MockStore {
    inner: Arc<dyn ObjectStore>,
    pub(super) state: Arc<MockState>,
}

/// A publish request is one that makes a file visible at a path that does not end in `.tmp`.
#[derive(Debug, Default)]
pub(super) struct MockState {
    /// Refuses every request that `s3:PutObject` does not allow.
    pub(super) is_put_only: AtomicBool,
    /// Refuses every put and multipart upload.
    pub(super) is_read_only: AtomicBool,
    /// Makes publish requests wait.
    pub(super) is_paused: AtomicBool,
    /// The value of `publish_count` at which a publish request fails, or 0 for none.
    pub(super) failing_publish_number: AtomicUsize,
    pub(super) publish_count: AtomicUsize,
    pub(super) upload_count: AtomicUsize,
    /// Multipart uploads that have been neither completed nor aborted.
    pub(super) open_upload_count: AtomicUsize,
}

#[derive(Debug)]
struct MockUpload {
    inner: Box<dyn MultipartUpload>,
    path: Path,
    state: Arc<MockState>,
}

impl MockStore {
    pub(super) fn new(inner: impl ObjectStore) -> Self {
        Self { inner: Arc::new(inner), state: Arc::default() }
    }

    /// Returns the sorted paths and sizes of the files under `prefix`, whatever the permissions.
    pub(super) async fn list_files(&self, prefix: &Path) -> Result<Vec<(Path, u64)>> {
        let files = self.inner.list(Some(prefix)).map_ok(|file| (file.location, file.size));
        let mut files: Vec<_> = files.try_collect().await?;
        files.sort();
        Ok(files)
    }
}

impl MockState {
    async fn intercept_publish(&self, path: &Path) -> Result<()> {
        if path.extension() == Some("tmp") {
            return Ok(());
        }
        let number = self.publish_count.fetch_add(1, SeqCst) + 1;
        wait_until(|| !self.is_paused.load(SeqCst)).await;
        tokio::time::sleep(LATENCY).await;
        fail_if(number == self.failing_publish_number.load(SeqCst), "injected failure")
    }

    fn check_full_access(&self) -> Result<()> {
        fail_if(self.is_put_only.load(SeqCst), "access denied")
    }
}

fn fail_if(condition: bool, message: &str) -> Result<()> {
    match condition {
        true => Err(Error::Generic { store: "MockStore", source: message.into() }),
        false => Ok(()),
    }
}

impl fmt::Display for MockStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MockStore({})", self.inner)
    }
}

#[async_trait]
impl ObjectStore for MockStore {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        fail_if(self.state.is_read_only.load(SeqCst), "access denied")?;
        self.state.intercept_publish(path).await?;
        self.inner.put_opts(path, payload, options).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        fail_if(self.state.is_read_only.load(SeqCst), "access denied")?;
        let inner = self.inner.put_multipart_opts(path, options).await?;
        self.state.upload_count.fetch_add(1, SeqCst);
        self.state.open_upload_count.fetch_add(1, SeqCst);
        tokio::time::sleep(LATENCY).await;
        Ok(Box::new(MockUpload { inner, path: path.clone(), state: Arc::clone(&self.state) }))
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.state.check_full_access()?;
        self.inner.get_opts(path, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        match self.state.check_full_access() {
            Ok(()) => self.inner.delete_stream(paths),
            Err(error) => stream::iter([Err(error)]).boxed(),
        }
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        match self.state.check_full_access() {
            Ok(()) => self.inner.list(prefix),
            Err(error) => stream::iter([Err(error)]).boxed(),
        }
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.state.check_full_access()?;
        self.inner.list_with_delimiter(prefix).await
    }

    /// The default `rename_opts` calls this.
    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.state.check_full_access()?;
        self.state.intercept_publish(to).await?;
        self.inner.copy_opts(from, to, options).await
    }
}

#[async_trait]
impl MultipartUpload for MockUpload {
    fn put_part(&mut self, payload: PutPayload) -> UploadPart {
        self.inner.put_part(payload)
    }

    async fn complete(&mut self) -> Result<PutResult> {
        self.state.intercept_publish(&self.path).await?;
        self.state.open_upload_count.fetch_sub(1, SeqCst);
        self.inner.complete().await
    }

    async fn abort(&mut self) -> Result<()> {
        self.state.check_full_access()?;
        self.state.open_upload_count.fetch_sub(1, SeqCst);
        self.inner.abort().await
    }
}
