//! What a [`SkewMetricsExec`](super::SkewMetricsExec) can measure, and how.

use std::fmt;
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Poll, ready};

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion_skew_report::{Report, Status};
use futures::stream::{BoxStream, poll_fn};
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;

use crate::kernels::estimate_data_size;
use crate::metrics::clock::{self, TaskClock};
use crate::metrics::{DataFlow, DecisionSlot, KeySampler, StageMetrics, WaitTimer};
use crate::physical_plan::Plan;

type BatchStream = BoxStream<'static, Result<RecordBatch>>;

/// Records how a partition has ended. Dropping it uncalled records a cancellation.
pub(crate) type PartitionCloser = Box<dyn FnOnce(Status) + Send>;

/// Follows the executions of a whole plan.
pub(crate) trait QueryObserver: fmt::Debug + Send + Sync {
    /// Records that `partition` of `plan` is being executed.
    fn open_partition(
        &self,
        plan: &Plan,
        partition: usize,
        task_context: &TaskContext,
    ) -> PartitionCloser;

    /// Returns the report of the latest execution of `plan`.
    fn build_report(&self, plan: &Plan) -> Report;
}

/// What a [`SkewMetricsExec`](super::SkewMetricsExec) measures of its node.
#[derive(Debug, Clone)]
pub(crate) enum MetricsRole {
    /// The root of the plan, which tracks the query's status.
    Query(Arc<dyn QueryObserver>),
    /// The root of a stage, and the flow under which its output is counted, if any.
    Stage(Arc<StageMetrics>, Option<DataFlow>),
    /// A leaf of a stage, whose rows are counted under this flow.
    Source(DataFlow),
    /// Samples the keys of one input of an operator, and records the stage that first reads it.
    Keys {
        sampler: Arc<KeySampler>,
        input_index: usize,
        reader_stage: Arc<OnceLock<Weak<StageMetrics>>>,
    },
    /// Records why the node was not rewritten.
    SkipReason(Arc<DecisionSlot>),
    /// The node scans the query history. Such a query is not recorded, so that inspecting the
    /// history does not evict entries from it.
    HistoryScan,
}

impl MetricsRole {
    /// Executes `partition` of `node`, and returns its batches, which are measured as they pass.
    pub(super) fn execute(
        &self,
        node: &Plan,
        partition: usize,
        task_context: Arc<TaskContext>,
    ) -> Result<BatchStream> {
        let execute = || node.execute(partition, Arc::clone(&task_context)).map(StreamExt::boxed);
        Ok(match self.clone() {
            Self::HistoryScan => execute()?,
            Self::Query(observer) => {
                let close = observer.open_partition(node, partition, &task_context);
                match execute() {
                    Ok(input) => close_at_end(input, close),
                    Err(error) => {
                        close(Status::Failed);
                        return Err(error);
                    }
                }
            }
            Self::Stage(stage, flow) => {
                let mut input = count_rows(execute()?, flow);
                let mut clock = TaskClock::new(&stage, partition);
                poll_fn(move |cx| clock.measure_poll(|| input.poll_next_unpin(cx))).boxed()
            }
            Self::Source(flow) => {
                let (mut input, mut timer) =
                    (count_rows(execute()?, Some(flow)), WaitTimer::new(flow));
                poll_fn(move |cx| timer.poll_input(cx, |cx| input.poll_next_unpin(cx))).boxed()
            }
            Self::Keys { sampler, input_index, reader_stage } => {
                let sample_batch = move |batch: &RecordBatch| {
                    reader_stage.get_or_init(|| {
                        clock::get_running_stage().as_ref().map_or_else(Weak::new, Arc::downgrade)
                    });
                    // If a key cannot be evaluated, the operator reports that error.
                    let _ = sampler.sample_batch(input_index, batch);
                };
                execute()?.inspect_ok(sample_batch).boxed()
            }
            Self::SkipReason(slot) => {
                let (mut input, mut slot) = (execute()?, Some(slot));
                Box::pin(poll_fn(move |cx| {
                    slot.take().iter().for_each(clock::attach_decision);
                    input.poll_next_unpin(cx)
                }))
            }
        })
    }

    /// Appends to the node's line of `EXPLAIN`: why it stayed stock, or the tasks of a stage that
    /// has run. Each item starts with `separator`.
    pub(super) fn fmt_suffix(&self, separator: &str, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::SkipReason(slot) => slot
                .decision
                .lock()
                .iter()
                .try_for_each(|decision| write!(f, "{separator}{decision}")),
            Self::Stage(stage, flow) => {
                let tasks = stage.record.lock().tasks.clone();
                if tasks.iter().all(|task| task.poll_span.is_none()) {
                    return Ok(());
                }
                if let Some(flow) = flow {
                    let rows = tasks.iter().map(|task| task.flow_sizes[*flow as usize].row_count);
                    write!(f, "{separator}task_rows=[{}]", rows.format(", "))?;
                }
                let cpu_millis = tasks.iter().map(|task| task.cpu_nanos as f64 / 1e6);
                write!(f, "{separator}task_cpu_ms=[{:.1}]", cpu_millis.format(", "))
            }
            _ => Ok(()),
        }
    }
}

/// Adds the size of each batch of `input` to the running task's `flow`.
fn count_rows(input: BatchStream, flow: Option<DataFlow>) -> BatchStream {
    let Some(flow) = flow else { return input };
    let record = move |batch: &RecordBatch| {
        clock::record_data_size(flow, estimate_data_size(batch.columns(), batch.num_rows()));
    };
    input.inspect_ok(record).boxed()
}

/// Calls `close` when `input` ends or fails.
fn close_at_end(mut input: BatchStream, close: PartitionCloser) -> BatchStream {
    let mut close = Some(close);
    Box::pin(poll_fn(move |cx| {
        let next = ready!(input.poll_next_unpin(cx));
        if let Some(close) = close.take_if(|_| !matches!(next, Some(Ok(_)))) {
            close(if next.is_none() { Status::Succeeded } else { Status::Failed });
        }
        Poll::Ready(next)
    }))
}
