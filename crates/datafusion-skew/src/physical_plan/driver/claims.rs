//! Dividing one execution's rows among the output partitions, so that each row is returned once.
//!
//! Which partition gets a row depends on timing, so it differs between executions. Partitions of two
//! executions must therefore never add up to one result. That would happen if an engine ran each
//! partition on its own copy of the plan, or retried one of them.
//!
//! | Situation | Result |
//! |---|---|
//! | Partition 0 has been executed on this copy | Each partition returns its share. |
//! | It has not | The partition returns no rows, and leaves its share to partition 0. |
//! | A partition has not been executed when partition 0 ends | Partition 0 returns its share too. |
//! | An earlier execution divided its rows | All partitions must be executed again, or it fails. |

use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::common::{DataFusionError, Result, SharedResult, exec_err, internal_err};
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use crate::kernels::ChunkStream;

/// How long a repeated execution waits for its other partitions. DataFusion executes them from
/// separate tasks, which a busy runtime may delay.
const RETRY_TIMEOUT: Duration = Duration::from_secs(5);

/// Each partition's stream, until it is taken.
type OutputStreams = Arc<Mutex<Vec<Option<ChunkStream>>>>;
/// The operator's work up to its barrier. Whichever partition is polled drives it.
type SharedStart = Shared<BoxFuture<'static, SharedResult<OutputStreams>>>;

/// The latest execution of one plan node.
#[derive(Default)]
pub(super) struct PartitionClaims(Mutex<Option<Execution>>);

struct Execution {
    /// A handle for each partition that has not been executed. The streams own the other handles,
    /// so that dropping them stops the tasks and frees the memory, even if the plan lives on.
    unclaimed: Vec<Option<SharedStart>>,
    progress: Arc<Mutex<Progress>>,
}

struct Progress {
    partitions: Vec<PartitionState>,
    /// Whether a partition other than 0 has taken its share.
    is_divided: bool,
    /// Whether that was so in an earlier execution.
    was_divided: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum PartitionState {
    NotExecuted,
    Executed,
    /// It has left its share to partition 0.
    Delegated,
}

impl PartitionClaims {
    /// Returns the rows of `partition`. If it is the first to be executed, or has been executed
    /// before, `start` is called for a new execution.
    pub(super) fn claim(
        &self,
        node_name: &'static str,
        partition: usize,
        partition_count: usize,
        start: impl FnOnce() -> BoxFuture<'static, Result<Vec<ChunkStream>>>,
    ) -> Result<ChunkStream> {
        let mut latest = self.0.lock();
        let is_repeated = |execution: &mut Execution| {
            execution.unclaimed.get(partition).is_some_and(Option::is_none)
        };
        let was_divided = latest.take_if(is_repeated).is_some_and(|previous| {
            let progress = previous.progress.lock();
            progress.is_divided || progress.was_divided
        });
        let execution =
            latest.get_or_insert_with(|| Execution::new(start(), partition_count, was_divided));
        let Some(start) = execution.unclaimed.get_mut(partition).and_then(Option::take) else {
            return internal_err!(
                "{node_name} has {partition_count} partitions, and no partition {partition}"
            );
        };
        let progress = Arc::clone(&execution.progress);
        progress.lock().partitions[partition] = PartitionState::Executed;
        let chunks = async move {
            wait_for_repeated_partitions(node_name, &progress).await?;
            let outputs = start.await.map_err(DataFusionError::Shared)?;
            Result::<_>::Ok(take_assigned_streams(partition, outputs, progress))
        };
        Ok(stream::once(chunks).try_flatten().boxed())
    }
}

impl Execution {
    fn new(
        start: BoxFuture<'static, Result<Vec<ChunkStream>>>,
        partition_count: usize,
        was_divided: bool,
    ) -> Self {
        let start = start.map(|streams| {
            Ok(Arc::new(Mutex::new(streams.map_err(Arc::new)?.into_iter().map(Some).collect())))
        });
        let partitions = vec![PartitionState::NotExecuted; partition_count];
        Self {
            unclaimed: vec![Some(start.boxed().shared()); partition_count],
            progress: Arc::new(Mutex::new(Progress { partitions, is_divided: false, was_divided })),
        }
    }
}

/// If an earlier execution divided its rows, waits until every partition has been executed again.
async fn wait_for_repeated_partitions(node_name: &str, progress: &Mutex<Progress>) -> Result<()> {
    let find_missing = || {
        let progress = progress.lock();
        let mut states = progress.partitions.iter();
        states.position(|&state| progress.was_divided && state == PartitionState::NotExecuted)
    };
    let start = Instant::now();
    while let Some(missing) = find_missing() {
        if start.elapsed() > RETRY_TIMEOUT {
            return exec_err!(
                "{node_name} was executed again without its partition {missing}; its partitions \
                 share their rows, so execute all of them together, or call reset_plan_states first"
            );
        }
        // The embedder's runtime may have no timer.
        tokio::task::yield_now().await;
    }
    Ok(())
}

/// Returns the rows that `partition` is responsible for.
fn take_assigned_streams(
    partition: usize,
    outputs: OutputStreams,
    progress: Arc<Mutex<Progress>>,
) -> ChunkStream {
    if partition == 0 {
        let partition_count = progress.lock().partitions.len();
        let take_if_assigned = move |index: usize| {
            let progress = progress.lock();
            let is_assigned_to_first =
                index == 0 || progress.partitions[index] != PartitionState::Executed;
            outputs.lock()[index].take_if(|_| is_assigned_to_first)
        };
        return stream::iter((0..partition_count).filter_map(take_if_assigned)).flatten().boxed();
    }
    let mut progress = progress.lock();
    if progress.partitions[0] == PartitionState::NotExecuted {
        progress.partitions[partition] = PartitionState::Delegated;
        return stream::empty().boxed();
    }
    let partition_stream = outputs.lock()[partition].take();
    progress.is_divided |= partition_stream.is_some();
    stream::iter(partition_stream).flatten().boxed()
}
