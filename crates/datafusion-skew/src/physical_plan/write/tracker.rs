//! Cancelling writes from outside the query, and waiting for their cleanup.

use datafusion::common::{Result, exec_err};
use tokio::sync::watch;

/// Tracks the split writes that run with it as a `SessionConfig` extension.
///
/// A write that is dropped removes its files in a background task. A process that is about to exit
/// needs this type to wait for that task, and to know whether it is too late to cancel.
///
/// ```
/// # use std::sync::Arc;
/// # use datafusion::prelude::SessionConfig;
/// # use datafusion_skew::WriteTracker;
/// # #[tokio::main]
/// # async fn main() {
/// let tracker = Arc::new(WriteTracker::default());
/// let config = SessionConfig::new().with_extension(Arc::clone(&tracker));
/// // Start a query with `config`. To cancel it:
/// if tracker.try_cancel() {
///     // Drop the query's stream, and then:
///     tracker.wait_for_cleanup().await;
/// }
/// # }
/// ```
#[derive(Debug, Default)]
pub struct WriteTracker {
    state: watch::Sender<TrackerState>,
}

#[derive(Debug, Default)]
struct TrackerState {
    active_write_count: usize,
    /// Whichever of a cancellation and a commit came first.
    outcome: Option<Outcome>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Cancel,
    Commit,
}

/// Counts as an active write until it is dropped.
pub(super) struct ActiveWrite {
    state: watch::Sender<TrackerState>,
}

impl WriteTracker {
    /// Prevents every tracked write from publishing its files, and returns `true`.
    ///
    /// If one has already started to publish, it changes nothing and returns `false`: poll that
    /// query to its end for the result. The answer is final, so each query that may be cancelled
    /// needs its own tracker.
    pub fn try_cancel(&self) -> bool {
        try_set_outcome(&self.state, Outcome::Cancel)
    }

    /// Waits until every tracked write has either published or removed its files.
    pub async fn wait_for_cleanup(&self) {
        let _ = self.state.subscribe().wait_for(|state| state.active_write_count == 0).await;
    }

    pub(super) fn register_write(&self) -> ActiveWrite {
        self.state.send_modify(|state| state.active_write_count += 1);
        ActiveWrite { state: self.state.clone() }
    }
}

impl ActiveWrite {
    /// Fails if [`WriteTracker::try_cancel`] came first, and otherwise makes that call fail.
    pub(super) fn begin_commit(&self) -> Result<()> {
        match try_set_outcome(&self.state, Outcome::Commit) {
            true => Ok(()),
            false => exec_err!("the write was cancelled by WriteTracker::try_cancel"),
        }
    }
}

impl Drop for ActiveWrite {
    fn drop(&mut self) {
        self.state.send_modify(|state| state.active_write_count -= 1);
    }
}

/// Sets `outcome` unless one is set already, and returns whether `outcome` is the one in effect.
fn try_set_outcome(state: &watch::Sender<TrackerState>, outcome: Outcome) -> bool {
    state.send_if_modified(|state| *state.outcome.get_or_insert(outcome) == outcome)
}
