//! Work stealing over the probe side's input partitions.
//!
//! An output partition whose own input is not ready takes batches from the others. It can therefore
//! wait for the whole join to end without depending on another output partition being polled.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};

use datafusion::common::Result;
use futures::StreamExt;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::kernels::{Chunk, ChunkStream};
use crate::metrics::clock::{self, CpuOwner};

/// The probe side's input partitions, which any output partition may poll.
pub(super) struct WorkStealingInput {
    partitions: Vec<InputPartition>,
    /// The number of partitions that have not ended, plus the batches that were taken and are not
    /// yet fully processed.
    pending_count: AtomicUsize,
    /// Notified whenever a waiting output partition may be able to make progress.
    pub(super) work_available: Arc<Notify>,
}

/// One input stream, and the waker that it is polled with.
struct InputPartition {
    /// Locked only for the duration of one poll. It is `None` once the stream has ended.
    stream: Mutex<Option<ChunkStream>>,
    waker: Arc<ReadinessWaker>,
}

/// A waker that marks its input partition as ready to poll, and wakes the waiting output
/// partitions.
struct ReadinessWaker {
    is_ready: AtomicBool,
    work_available: Arc<Notify>,
}

impl Wake for ReadinessWaker {
    fn wake(self: Arc<Self>) {
        self.is_ready.store(true, SeqCst);
        self.work_available.notify_waiters();
    }
}

impl WorkStealingInput {
    pub(super) fn new(streams: Vec<ChunkStream>) -> Self {
        let work_available = Arc::new(Notify::new());
        let create_partition = |stream| InputPartition {
            stream: Mutex::new(Some(stream)),
            waker: Arc::new(ReadinessWaker {
                is_ready: AtomicBool::new(true),
                work_available: Arc::clone(&work_available),
            }),
        };
        let partitions: Vec<_> = streams.into_iter().map(create_partition).collect();
        Self { pending_count: AtomicUsize::new(partitions.len()), partitions, work_available }
    }

    /// Returns a batch that is ready now, with the index of its input partition.
    /// `preferred_partition` is polled first.
    ///
    /// The caller must call [`Self::decrement_pending`] once the batch is fully processed.
    pub(super) fn try_next(&self, preferred_partition: usize) -> Result<Option<(usize, Chunk)>> {
        for index in (0..self.partitions.len())
            .map(|offset| (preferred_partition + offset) % self.partitions.len())
        {
            let InputPartition { stream, waker: readiness } = &self.partitions[index];
            if !readiness.is_ready.load(SeqCst) {
                continue;
            }
            let Some(mut guard) = stream.try_lock() else { continue };
            readiness.is_ready.store(false, SeqCst);
            let Some(stream) = guard.as_mut() else { continue };
            clock::set_cpu_owner(CpuOwner::Partition(index));
            let waker = Waker::from(Arc::clone(readiness));
            match stream.poll_next_unpin(&mut Context::from_waker(&waker)) {
                Poll::Ready(Some(chunk)) => {
                    // After an error the count never reaches zero, so no build row is emitted as
                    // unmatched.
                    self.pending_count.fetch_add(1, SeqCst);
                    drop(guard);
                    let chunk = chunk?;
                    waker.wake();
                    return Ok(Some((index, chunk)));
                }
                Poll::Ready(None) => {
                    *guard = None;
                    self.decrement_pending();
                }
                Poll::Pending => {
                    drop(guard);
                    // An output partition that was woken during the poll found the stream locked.
                    if readiness.is_ready.load(SeqCst) {
                        self.work_available.notify_waiters();
                    }
                }
            }
        }
        Ok(None)
    }

    /// Records that a batch is fully processed or that a partition has ended, and wakes the waiting
    /// output partitions if it was the last.
    pub(super) fn decrement_pending(&self) {
        if self.pending_count.fetch_sub(1, SeqCst) == 1 {
            self.work_available.notify_waiters();
        }
    }

    /// Whether every batch has been read and fully processed.
    pub(super) fn is_finished(&self) -> bool {
        self.pending_count.load(SeqCst) == 0
    }
}
