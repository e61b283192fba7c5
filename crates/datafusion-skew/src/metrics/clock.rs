//! Attributes thread CPU time to the task that is being polled.
//!
//! A thread has at most one running task. When a measured poll starts inside another, the outer
//! task's clock stops until it ends, so no time is counted twice.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cpu_time::ThreadTime;
use datafusion::common::runtime::JoinSetTracer;
use datafusion_skew_core::DataSize;
use futures::future::BoxFuture;

use super::stage::TaskRecord;
use super::{DataFlow, DecisionSlot, StageMetrics};

/// What a task's CPU time is attributed to. Only the critical path model uses it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CpuOwner {
    /// Work that is sequential within this partition, such as reading its input stream.
    Partition(usize),
    /// Work that any task of the stage could have run.
    Shared,
}

/// Measures the polls of one task, and records their time in the task's stage.
#[derive(Debug, Clone)]
pub(crate) struct TaskClock {
    stage: Arc<StageMetrics>,
    task_index: usize,
    cpu_owner: CpuOwner,
}

/// The wall clock and the thread's CPU clock, read together.
#[derive(Clone, Copy)]
struct ClockReading {
    wall_time: Instant,
    cpu_time: Duration,
}

impl ClockReading {
    fn now() -> Self {
        let cpu = ThreadTime::try_now().map_or(Duration::ZERO, |time| time.as_duration());
        Self { wall_time: Instant::now(), cpu_time: cpu }
    }
}

/// The task that a thread is currently polling.
struct RunningTask {
    clock: TaskClock,
    last_reading: ClockReading,
}

impl RunningTask {
    /// Records the time from the last reading to `now` in the task's stage.
    fn record_cpu_time(&mut self, now: ClockReading) {
        let TaskClock { stage, task_index, cpu_owner } = &self.clock;
        let cpu_nanos = now.cpu_time.saturating_sub(self.last_reading.cpu_time).as_nanos() as u64;
        stage.record_cpu_time(
            *task_index,
            *cpu_owner,
            (self.last_reading.wall_time, now.wall_time),
            cpu_nanos,
        );
        self.last_reading = now;
    }
}

thread_local! {
    static RUNNING_TASK: RefCell<Option<RunningTask>> = const { RefCell::new(None) };
    /// Whether the thread is in a poll that [`SpawnTracer`] wraps.
    static IN_TRACED_POLL: Cell<bool> = const { Cell::new(false) };
}

/// Makes `next` the thread's running task. Records the previous task's time, and returns its clock.
fn switch_task(next: Option<TaskClock>) -> Option<TaskClock> {
    let now = ClockReading::now();
    let mut previous =
        RUNNING_TASK.replace(next.map(|clock| RunningTask { clock, last_reading: now }))?;
    previous.record_cpu_time(now);
    Some(previous.clock)
}

impl TaskClock {
    pub(crate) fn new(stage: &Arc<StageMetrics>, task_index: usize) -> Self {
        Self { stage: Arc::clone(stage), task_index, cpu_owner: CpuOwner::Partition(task_index) }
    }

    /// Runs `poll` with this task as the thread's running task.
    pub(crate) fn measure_poll<T>(&mut self, poll: impl FnOnce() -> T) -> T {
        /// Restores the outer task on drop, so also when `poll` panics.
        struct OuterTaskGuard<'a>(&'a mut TaskClock, Option<TaskClock>);

        impl Drop for OuterTaskGuard<'_> {
            fn drop(&mut self) {
                if let Some(finished) = switch_task(self.1.take()) {
                    self.0.cpu_owner = finished.cpu_owner;
                }
            }
        }

        let outer =
            switch_task(Some(self.clone())).or_else(|| IN_TRACED_POLL.get().then(|| self.clone()));
        let _guard = OuterTaskGuard(self, outer);
        poll()
    }
}

/// Calls `action` on the thread's running task, if there is one.
fn with_running_task(action: impl FnOnce(&mut RunningTask)) {
    RUNNING_TASK.with_borrow_mut(|running| running.as_mut().map(action));
}

/// Ends the running task's current time slice, and attributes its later CPU time to `cpu_owner`.
pub(crate) fn set_cpu_owner(cpu_owner: CpuOwner) {
    with_running_task(|running| {
        running.record_cpu_time(ClockReading::now());
        running.clock.cpu_owner = cpu_owner;
    });
}

/// Calls `update` on the running task's record. Does nothing if no task is running.
pub(super) fn update_task_record(update: impl FnOnce(&mut TaskRecord)) {
    with_running_task(|RunningTask { clock, .. }| {
        clock.stage.record.lock().tasks.get_mut(clock.task_index).map(update);
    });
}

/// Adds `size` to the rows and bytes that the running task has recorded for `flow`.
pub(crate) fn record_data_size(flow: DataFlow, size: DataSize) {
    update_task_record(|task| task.flow_sizes[flow as usize] += size);
}

/// Runs `write`, and adds its time to the running task's shuffle write time.
pub(crate) fn time_shuffle_write<T>(write: impl FnOnce() -> T) -> T {
    let (start, result) = (Instant::now(), write());
    update_task_record(|task| task.flow_times[DataFlow::ShuffleWrite as usize] += start.elapsed());
    result
}

/// Records that the running task has reserved `byte_delta` bytes, or released them if negative.
pub(crate) fn record_memory_change(byte_delta: isize) {
    update_task_record(|task| {
        task.reserved_bytes = task.reserved_bytes.saturating_add_signed(byte_delta);
        task.peak_reserved_bytes = task.peak_reserved_bytes.max(task.reserved_bytes);
    });
}

/// Records that the operator that owns `decision_slot` runs in the running task's stage.
pub(crate) fn attach_decision(decision_slot: &Arc<DecisionSlot>) {
    with_running_task(|running| running.clock.stage.attach_decision(decision_slot));
}

/// Returns the running task's stage, or `None` if no task is running.
pub(crate) fn get_running_stage() -> Option<Arc<StageMetrics>> {
    RUNNING_TASK.with_borrow(|running| Some(Arc::clone(&running.as_ref()?.clock.stage)))
}

/// Attributes the CPU time of DataFusion's exchanges to the tasks whose rows they hash.
///
/// An exchange does that work in spawned tasks, outside any plan node's poll, so it is otherwise
/// missing from the report. A process can have only one tracer, so the application must install it:
///
/// ```
/// datafusion::common::runtime::set_join_set_tracer(&datafusion_skew::SpawnTracer).unwrap();
/// ```
#[derive(Debug)]
pub struct SpawnTracer;

type TracedOutput = Box<dyn Any + Send>;

impl JoinSetTracer for SpawnTracer {
    /// The spawned task keeps running the clock of the first stage that it polls.
    fn trace_future(
        &self,
        mut future: BoxFuture<'static, TracedOutput>,
    ) -> BoxFuture<'static, TracedOutput> {
        /// Stops that clock on drop, so also when the poll panics.
        struct TracedPollGuard<'a>(&'a mut Option<TaskClock>, Option<TaskClock>, bool);

        impl Drop for TracedPollGuard<'_> {
            fn drop(&mut self) {
                *self.0 = switch_task(self.1.take());
                IN_TRACED_POLL.set(self.2);
            }
        }

        let mut adopted_clock = None;
        Box::pin(std::future::poll_fn(move |cx| {
            let outer = switch_task(adopted_clock.take());
            let _guard = TracedPollGuard(&mut adopted_clock, outer, IN_TRACED_POLL.replace(true));
            future.as_mut().poll(cx)
        }))
    }

    fn trace_block(
        &self,
        work: Box<dyn FnOnce() -> TracedOutput + Send>,
    ) -> Box<dyn FnOnce() -> TracedOutput + Send> {
        work
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_poll_is_attributed_only_to_the_inner_task() {
        let (outer, inner) = (StageMetrics::new("outer", 1), StageMetrics::new("inner", 1));
        let spin_time = Duration::from_millis(20);
        let start = ThreadTime::now();
        TaskClock::new(&outer, 0).measure_poll(|| {
            TaskClock::new(&inner, 0).measure_poll(|| {
                let start = ThreadTime::now();
                while start.elapsed() < spin_time {}
            });
        });
        let get_cpu_time =
            |stage: &StageMetrics| Duration::from_nanos(stage.record.lock().tasks[0].cpu_nanos);
        assert!(get_cpu_time(&inner) >= spin_time);
        assert!(get_cpu_time(&inner) + get_cpu_time(&outer) <= start.elapsed());
    }
}
