//! The reports of each session's latest queries.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, Weak};

use datafusion_skew_report::Report;
use itertools::Itertools;
use parking_lot::Mutex;

use super::query::QueryExecution;

/// The maximum number of entries over all sessions. Sessions that are cloned from one another share
/// a history, which cannot detect when one of them has ended.
const MAX_ENTRIES: usize = 256;

/// The most recent queries, oldest first. Each session sees only its own.
#[derive(Debug, Default)]
pub(crate) struct QueryHistory(Mutex<VecDeque<HistoryEntry>>);

/// One query in the history. The report comes from the execution until the final report is set.
#[derive(Debug, Clone)]
struct HistoryEntry {
    session_id: String,
    /// Starts at 1 in each session.
    query_id: u64,
    execution: Weak<QueryExecution>,
    final_report: Arc<OnceLock<Arc<Report>>>,
}

impl QueryHistory {
    /// Adds `query`, and evicts all but the session's `capacity` most recent queries.
    pub(crate) fn add_query(&self, session: String, query: &Arc<QueryExecution>, capacity: usize) {
        let entries = &mut *self.0.lock();
        let latest = entries.iter().rfind(|entry| entry.session_id == session);
        let id = latest.map_or(0, |entry| entry.query_id) + 1;
        let (running, outcome) = (Arc::downgrade(query), Arc::clone(&query.final_report));
        entries.push_back(HistoryEntry {
            session_id: session.clone(),
            query_id: id,
            execution: running,
            final_report: outcome,
        });
        entries
            .retain(|entry| entry.session_id != session || id - entry.query_id < capacity as u64);
        entries.drain(..entries.len().saturating_sub(MAX_ENTRIES));
    }

    /// Returns the id and report of each query of `session_id`, running ones included.
    pub(crate) fn get_reports(&self, session_id: &str) -> Vec<(u64, Arc<Report>)> {
        let entries =
            self.0.lock().iter().filter(|e| e.session_id == session_id).cloned().collect_vec();
        let get_report = |HistoryEntry {
                              query_id: id,
                              execution: running,
                              final_report: outcome,
                              ..
                          }: HistoryEntry| {
            let build_live_report = || Some(Arc::new(running.upgrade()?.build_report()));
            Some((id, outcome.get().cloned().or_else(build_live_report)?))
        };
        entries.into_iter().filter_map(get_report).collect()
    }
}
