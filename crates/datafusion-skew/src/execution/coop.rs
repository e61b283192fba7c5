//! Cooperative yielding to the Tokio runtime.
//!
//! Tokio makes a task yield after 128 batches, however long those take. Until it yields, the task
//! cannot be cancelled, and other queries wait for its thread.

use std::task::Poll;
use std::time::{Duration, Instant};

use futures::{Stream, StreamExt};

/// How long a task may run between yields. It keeps the latency of a query low behind dozens of
/// other tasks, and is a thousand times the cost of a yield.
const TIME_SLICE: Duration = Duration::from_millis(2);

/// Wraps `stream` so that it also returns `Poll::Pending` once its consumer has run for
/// [`TIME_SLICE`] without yielding.
pub(crate) fn yield_after_time_slice<S: Stream + Unpin>(
    mut stream: S,
) -> impl Stream<Item = S::Item> + Unpin {
    let mut slice_start = None;
    futures::stream::poll_fn(move |cx| {
        let poll = if slice_start.get_or_insert_with(Instant::now).elapsed() < TIME_SLICE {
            stream.poll_next_unpin(cx)
        } else {
            cx.waker().wake_by_ref();
            Poll::Pending
        };
        slice_start.take_if(|_| poll.is_pending());
        poll
    })
}

/// Yields to the back of the run queue. Tokio's `yield_now` would hide the task from idle threads.
pub(crate) use futures_lite::future::yield_now as yield_to_run_queue;

#[cfg(test)]
mod tests {
    use std::task::{Context, Waker};

    use super::*;

    #[test]
    fn ready_stream_yields_once_per_time_slice() {
        let mut stream = yield_after_time_slice(futures::stream::iter(0..));
        let mut context = Context::from_waker(Waker::noop());
        let mut items = Vec::new();
        while items.len() < 3 {
            // A poll may also yield because this thread was descheduled.
            if let Poll::Ready(item) = stream.poll_next_unpin(&mut context) {
                items.extend(item);
                std::thread::sleep(TIME_SLICE);
                assert!(stream.poll_next_unpin(&mut context).is_pending());
            }
        }
        assert_eq!(items, [0, 1, 2]);
    }
}
