//! Publishing all of a write's files, or none.

use std::sync::Arc;

use datafusion::common::{DataFusionError, Result};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use super::created_files::CreatedFiles;
use super::tracker::{ActiveWrite, WriteTracker};

/// Rolls back in a detached task if it is dropped before [`Self::finish`] returns.
///
/// Publishing is never interrupted. If the transaction is dropped meanwhile, all files are
/// published and then deleted, so a store that refuses deletes keeps all of them, not some.
pub(super) struct WriteTransaction {
    created_files: Arc<CreatedFiles>,
    /// `None` once the transaction has committed, or its rollback has started.
    active_write: Option<ActiveWrite>,
    /// A query may be dropped on a thread outside the runtime.
    runtime: Handle,
}

impl WriteTransaction {
    pub(super) fn begin(created_files: Arc<CreatedFiles>, tracker: &WriteTracker) -> Self {
        let active_write = Some(tracker.register_write());
        Self { created_files, active_write, runtime: Handle::current() }
    }

    /// Commits if `staging_result` is `Ok`. Before it returns any error, it rolls back.
    pub(super) async fn finish<T>(mut self, staging_result: Result<T>) -> Result<T> {
        let result = match staging_result {
            Ok(value) => self.commit().await.map(|()| value),
            Err(error) => Err(error),
        };
        if let Some(rollback) = self.spawn_rollback() {
            let _ = rollback.await;
        }
        result.map_err(|error| match self.created_files.describe_published_files() {
            Some(description) => error.context(description),
            None => error,
        })
    }

    async fn commit(&mut self) -> Result<()> {
        self.active_write.iter().try_for_each(ActiveWrite::begin_commit)?;
        let created_files = Arc::clone(&self.created_files);
        let request = async move { created_files.publish_files().await };
        self.created_files.run_request(request).await.map_err(DataFusionError::from)?;
        self.active_write = None;
        Ok(())
    }

    fn spawn_rollback(&mut self) -> Option<JoinHandle<()>> {
        let active_write = self.active_write.take()?;
        let created_files = Arc::clone(&self.created_files);
        Some(self.runtime.spawn(async move {
            created_files.discard_files().await;
            drop(active_write);
        }))
    }
}

impl Drop for WriteTransaction {
    fn drop(&mut self) {
        self.spawn_rollback();
    }
}
