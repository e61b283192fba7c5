//! The NULL semantics of `NOT IN` when the subquery is the build side. Filtering the probe rows
//! first reduces it to an ordinary anti join.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures::{StreamExt, TryStreamExt, future};

use crate::kernels::{Chunk, ChunkStream};

/// What the build side of a null-aware anti join contains. The join has one key, which is the first
/// column of both sides.
#[derive(Default)]
pub(super) struct NullAwareState {
    has_row: AtomicBool,
    has_null: AtomicBool,
}

impl NullAwareState {
    /// Wraps a build-side `stream` to record whether it has any row and any NULL key.
    pub(super) fn observe_build_side(self: &Arc<Self>, stream: ChunkStream) -> ChunkStream {
        let state = Arc::clone(self);
        let record_chunk = move |chunk: &Chunk| {
            state.has_row.fetch_or(chunk.row_count > 0, Relaxed);
            state.has_null.fetch_or(chunk.columns[0].logical_null_count() > 0, Relaxed);
        };
        stream.inspect_ok(record_chunk).boxed()
    }

    /// Removes from a probe-side `stream` the rows for which `NOT IN` is NULL. The result must not
    /// be polled until the build side has ended.
    pub(super) fn filter_probe_side(self: &Arc<Self>, stream: ChunkStream) -> ChunkStream {
        let state = Arc::clone(self);
        let filter_chunk = move |chunk: Chunk| match chunk.columns[0].logical_nulls() {
            // `x NOT IN (…, NULL)` is never true, and `NULL NOT IN (…)` is true only for an empty
            // list.
            _ if state.has_null.load(Relaxed) => Ok(chunk.slice(0, 0)),
            Some(valid) if state.has_row.load(Relaxed) => chunk.select_rows(valid.inner()),
            _ => Ok(chunk),
        };
        stream.and_then(move |chunk| future::ready(filter_chunk(chunk))).boxed()
    }
}
