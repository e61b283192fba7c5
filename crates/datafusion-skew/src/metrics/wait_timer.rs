//! Measures how long a task waits for a scan or an exchange.

use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use futures::task::AtomicWaker;
use parking_lot::Mutex;

use super::{DataFlow, clock};

/// Times the waits of one input stream. A wait ends when the task is woken: the scheduling delay
/// until the next poll is not caused by the input.
pub(crate) struct WaitTimer {
    flow: DataFlow,
    pending_since: Option<Instant>,
    timestamp_waker: Arc<TimestampWaker>,
    waker: Waker,
}

/// Forwards wake-ups to the task's waker, and records the time of the first since the last poll.
#[derive(Default)]
struct TimestampWaker {
    task_waker: AtomicWaker,
    woken_at: Mutex<Option<Instant>>,
}

impl Wake for TimestampWaker {
    fn wake(self: Arc<Self>) {
        self.woken_at.lock().get_or_insert_with(Instant::now);
        self.task_waker.wake();
    }
}

impl WaitTimer {
    pub(crate) fn new(flow: DataFlow) -> Self {
        let timestamp_waker = Arc::<TimestampWaker>::default();
        Self {
            flow,
            pending_since: None,
            waker: Arc::clone(&timestamp_waker).into(),
            timestamp_waker,
        }
    }

    /// Runs one `poll` of the input, and adds the wait that preceded it to the running task.
    pub(crate) fn poll_input<T>(
        &mut self,
        cx: &Context,
        poll: impl FnOnce(&mut Context) -> Poll<T>,
    ) -> Poll<T> {
        let woken_at = self.timestamp_waker.woken_at.lock().take();
        if let Some(pending_since) = self.pending_since.take() {
            let wait_time =
                woken_at.unwrap_or_else(Instant::now).saturating_duration_since(pending_since);
            clock::update_task_record(|task| task.flow_times[self.flow as usize] += wait_time);
        }
        self.timestamp_waker.task_waker.register(cx.waker());
        let result = poll(&mut Context::from_waker(&self.waker));
        // With Tokio's cooperative budget exhausted, `Pending` is a yield and not a wait.
        if result.is_pending() && tokio::task::coop::has_budget_remaining() {
            self.pending_since = Some(Instant::now());
        }
        result
    }
}
