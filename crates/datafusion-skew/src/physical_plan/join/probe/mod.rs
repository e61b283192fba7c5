//! The probe phase, whose work is shared among the output partitions.
//!
//! One step processes a probe batch, a bounded number of candidate pairs, or a batch of build rows
//! at the end, and completes within one poll. Between steps all unfinished work is in shared
//! queues, so a partition that is dropped or never polled blocks no other.

mod candidates;
mod input;
mod lookup;
mod matcher;
mod output;
mod visited;

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use futures::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;

use self::candidates::CandidatePairs;
use self::input::WorkStealingInput;
use self::matcher::{JoinMatcher, ProbeStepResult};
use self::output::ChunkCoalescer;
use super::BuildTable;
use crate::execution::{OperatorContext, yield_to_run_queue};
use crate::kernels::{Chunk, ChunkStream};
use crate::metrics::clock::{self, CpuOwner};

/// The probe phase's state that all output partitions share.
struct SharedProbeState {
    matcher: JoinMatcher,
    input: WorkStealingInput,
    /// Candidate pairs that any partition may take.
    candidate_queue: Mutex<VecDeque<CandidatePairs>>,
    /// The next unclaimed argument for [`JoinMatcher::emit_build_rows`].
    next_final_step: AtomicUsize,
    /// The number of partitions that are waiting for work.
    waiting_partition_count: AtomicUsize,
    /// The first error of any partition, which all the others return too.
    first_error: OnceLock<Arc<DataFusionError>>,
}

/// The input of one step.
enum ProbeWork {
    /// A probe batch, with the index of its input partition.
    Batch(usize, Chunk),
    /// Candidate pairs of a batch whose keys have been looked up.
    Candidates(CandidatePairs),
    /// The index of a batch of build rows to emit after all probe rows have been processed.
    BuildRows(usize),
}

/// The state of one output partition's stream.
struct ProbeStream {
    shared: Arc<SharedProbeState>,
    partition: usize,
    coalescer: ChunkCoalescer,
    is_finished: bool,
}

/// Returns `output_count` streams that together join `input` with `table`. If the table is empty
/// and no probe row can be emitted, `input` is not read.
pub(super) fn start_probe(
    context: &OperatorContext,
    table: Arc<BuildTable>,
    mut input: Vec<ChunkStream>,
    output_count: usize,
) -> Vec<ChunkStream> {
    if table.payload.row_count == 0
        && table.input_chunks.is_empty()
        && !table.join.emits_unmatched_probe_rows()
    {
        input.clear();
    }
    let shared = Arc::new(SharedProbeState {
        matcher: JoinMatcher::new(context, table),
        input: WorkStealingInput::new(input),
        candidate_queue: Mutex::default(),
        next_final_step: AtomicUsize::new(0),
        waiting_partition_count: AtomicUsize::new(0),
        first_error: OnceLock::new(),
    });
    let create_output = |partition| {
        let coalescer = ChunkCoalescer::new(context.batch_size);
        let probe_stream =
            ProbeStream { shared: Arc::clone(&shared), partition, coalescer, is_finished: false };
        context.stages.instrument_output(
            stream::try_unfold(probe_stream, ProbeStream::next_chunk_or_record_error).boxed(),
        )
    };
    (0..output_count).map(create_output).collect()
}

impl ProbeStream {
    /// Like [`Self::next_chunk`], but propagates an error or a panic to the other partitions, which
    /// would otherwise wait forever for this one's batch.
    async fn next_chunk_or_record_error(mut self) -> Result<Option<(Chunk, Self)>> {
        match AssertUnwindSafe(self.next_chunk()).catch_unwind().await {
            Ok(Ok(chunk)) => Ok(chunk.map(|chunk| (chunk, self))),
            Ok(Err(error)) => Err(self.shared.record_error(error)),
            Err(panic) => {
                self.shared
                    .record_error(exec_datafusion_err!("another partition of the join panicked"));
                resume_unwind(panic)
            }
        }
    }

    /// Runs steps until an output chunk is ready, and returns `None` when no work remains.
    async fn next_chunk(&mut self) -> Result<Option<Chunk>> {
        loop {
            if let Some(chunk) = self.coalescer.pop() {
                return Ok(Some(chunk));
            } else if self.is_finished {
                clock::set_cpu_owner(CpuOwner::Partition(self.partition));
                return Ok(None);
            }
            tokio::task::consume_budget().await;
            // Tokio puts a task that this one has woken in the worker's LIFO slot, from which no
            // idle worker can steal it.
            if self.shared.waiting_partition_count.load(Relaxed) > 0 {
                yield_to_run_queue().await;
            }
            if let Some(work) = self.shared.wait_for_work(self.partition).await? {
                clock::set_cpu_owner(CpuOwner::Shared);
                self.shared.process_work(work, &mut self.coalescer)?;
            } else {
                self.is_finished = true;
                self.coalescer.flush()?;
                self.shared.matcher.lookup.publish_decision();
            }
        }
    }
}

impl SharedProbeState {
    /// Waits for the next work for `partition`, and returns `None` when none remains. Queued
    /// candidates take priority over new input, which bounds the number of batches in flight.
    async fn wait_for_work(&self, partition: usize) -> Result<Option<ProbeWork>> {
        loop {
            let work_available = self.input.work_available.notified();
            if let Some(error) = self.first_error.get() {
                return Err(DataFusionError::Shared(Arc::clone(error)));
            }
            if let Some(candidates) = self.candidate_queue.lock().pop_front() {
                return Ok(Some(ProbeWork::Candidates(candidates)));
            }
            if let Some((partition, batch)) = self.input.try_next(partition)? {
                return Ok(Some(ProbeWork::Batch(partition, batch)));
            }
            if self.input.is_finished() {
                let step = self.next_final_step.fetch_add(1, Relaxed);
                return Ok((step < self.matcher.get_final_step_count())
                    .then_some(ProbeWork::BuildRows(step)));
            }
            self.waiting_partition_count.fetch_add(1, Relaxed);
            work_available.await;
            self.waiting_partition_count.fetch_sub(1, Relaxed);
            // An input that wakes itself in order to yield must cause this task to yield.
            yield_to_run_queue().await;
        }
    }

    /// Runs one step of `work`, and queues the candidate pairs that remain.
    fn process_work(&self, work: ProbeWork, coalescer: &mut ChunkCoalescer) -> Result<()> {
        let mut result = match work {
            ProbeWork::BuildRows(step) => return self.matcher.emit_build_rows(step, coalescer),
            ProbeWork::Batch(partition, batch) => {
                self.matcher.probe_batch(partition, &batch, coalescer)?
            }
            ProbeWork::Candidates(candidates) => ProbeStepResult::Candidates(candidates),
        };
        if let ProbeStepResult::Candidates(candidates) = result {
            let (indices, remaining) = self.matcher.take_join_indices(candidates);
            remaining.into_iter().for_each(|remaining| self.enqueue_candidates(remaining));
            result = self.matcher.process_join_indices(indices, coalescer)?;
        }
        match result {
            ProbeStepResult::BatchFinished => self.input.decrement_pending(),
            ProbeStepResult::InProgressElsewhere => {}
            ProbeStepResult::Candidates(next_pass) => self.enqueue_candidates(next_pass),
        }
        Ok(())
    }

    /// Queues `candidates`, and wakes the waiting partitions.
    fn enqueue_candidates(&self, candidates: CandidatePairs) {
        self.candidate_queue.lock().push_front(candidates);
        self.input.work_available.notify_waiters();
    }

    /// Records `error` unless there is an earlier one, wakes the waiting partitions, and returns
    /// the first error.
    fn record_error(&self, error: DataFusionError) -> DataFusionError {
        let first_error = Arc::clone(self.first_error.get_or_init(|| Arc::new(error)));
        self.input.work_available.notify_waiters();
        DataFusionError::Shared(first_error)
    }
}
