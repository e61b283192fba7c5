//! A table's location, with its latest snapshot.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use datafusion::common::Result;
use datafusion::execution::SessionState;
use datafusion::prelude::SessionContext;
use tokio::sync::Mutex;

use super::listing::Listing;
use super::snapshot::Snapshot;

#[derive(Debug, Clone, Copy)]
pub(crate) struct OpenOptions {
    /// Whether logical plans are serialized to the processes of a cluster.
    pub(crate) is_shared: bool,
    /// Whether the user has set `datafusion.catalog.has_header`.
    pub(crate) is_header_declared: bool,
}

/// What all tables of one session are opened with.
#[derive(Debug)]
pub(super) struct OpenContext {
    /// Has an empty catalog: the session's would form a reference cycle.
    pub(super) state: SessionState,
    pub(super) options: OpenOptions,
    has_writes: AtomicBool,
}

impl OpenContext {
    pub(super) fn new(session: &SessionContext, options: OpenOptions) -> Self {
        let (config, runtime) = (session.copied_config(), session.runtime_env());
        let state = SessionContext::new_with_config_rt(config, runtime).state();
        Self { state, options, has_writes: AtomicBool::new(false) }
    }

    /// Stops the reuse of listings for the rest of the session, since a write can target any
    /// table's directory. A session that only reads lists each table once.
    pub(super) fn record_write(&self) {
        self.has_writes.store(true, Relaxed);
        // The tables of `CREATE EXTERNAL TABLE` use this cache.
        if let Some(cache) = self.state.runtime_env().cache_manager.get_list_files_cache() {
            cache.update_cache_limit(0);
        }
    }
}

#[derive(Debug)]
pub(super) struct TableLocation {
    /// A path, URL or glob, as the user wrote it.
    pub(super) path: String,
    pub(super) context: Arc<OpenContext>,
    latest: Mutex<Option<Arc<Snapshot>>>,
}

impl TableLocation {
    pub(super) fn new(path: String, context: Arc<OpenContext>) -> Self {
        Self { path, context, latest: Mutex::default() }
    }

    /// Returns the current snapshot. The schema is inferred again only if the files have changed.
    pub(super) async fn get_snapshot(&self) -> Result<Arc<Snapshot>> {
        let mut latest = self.latest.lock().await;
        if let Some(snapshot) = latest.as_ref()
            && !self.context.has_writes.load(Relaxed)
        {
            return Ok(Arc::clone(snapshot));
        }
        let listing = Listing::read(&self.context.state, &self.path).await?;
        let snapshot = match latest.as_ref() {
            Some(snapshot) if snapshot.listing.files == listing.files => Arc::clone(snapshot),
            _ => Arc::new(Snapshot::infer(&self.context, listing).await?),
        };
        *latest = Some(Arc::clone(&snapshot));
        Ok(snapshot)
    }
}
