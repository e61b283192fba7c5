//! How much of an operator's memory one task may work in.

use std::sync::Arc;

use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::SpillMetrics;

use super::{BuildReservation, OperatorMemory, Reservation};

/// The maximum number of rows that [`MemoryBudget::batches_to_rows`] counts as one batch.
const MAX_SIZING_BATCH_ROWS: usize = 8192;
/// Under a memory limit, a batch counts one row for this many bytes of the task's memory budget. A
/// task processes up to some tens of batches at once, with some tens of bytes in each row.
const TASK_BYTES_PER_ROW: usize = 2048;
/// Processing a morsel takes about this many times its size, for its copies and hash tables.
const MORSEL_MEMORY_FACTOR: usize = 4;

/// An operator's memory, and the sizes of the morsels and tables that fit one of its tasks. It is all
/// that a buffer or a hash table knows of its operator. Clones share the memory.
#[derive(Debug, Clone)]
pub(crate) struct MemoryBudget {
    memory: Arc<OperatorMemory>,
    batch_size: usize,
    /// The number of tasks that share the operator's work.
    pub(super) task_count: usize,
    /// Whether the work has been sized to fit one task, so that spilling it would free nothing.
    pub(super) is_single_task: bool,
}

impl MemoryBudget {
    /// Registers `operator_name` with the memory pool of `task_context`.
    pub(crate) fn new(
        operator_name: &str,
        task_context: &TaskContext,
        spills: SpillMetrics,
    ) -> Self {
        let task_count = task_context.session_config().target_partitions().max(1);
        Self {
            memory: OperatorMemory::new(operator_name, task_context, task_count, spills),
            batch_size: task_context.session_config().batch_size().max(1),
            task_count,
            is_single_task: false,
        }
    }

    /// Returns the budget of work that has been sized to fit one task. Its buffers do not spill.
    pub(crate) fn to_single_task(&self) -> Self {
        Self { task_count: 1, is_single_task: true, ..self.clone() }
    }

    /// Returns the number of rows in `batch_count` batches.
    ///
    /// Hash tables and morsels are sized in batches, so that a small batch size takes a small input
    /// through the code paths of a large one.
    pub(crate) fn batches_to_rows(&self, batch_count: usize) -> usize {
        let max_rows_for_memory =
            self.task_budget().map_or(usize::MAX, |bytes| bytes / TASK_BYTES_PER_ROW);
        batch_count * self.batch_size.min(MAX_SIZING_BATCH_ROWS).min(max_rows_for_memory)
    }

    /// Returns the maximum bytes of input that one task should process at once.
    pub(crate) fn max_morsel_bytes(&self) -> u64 {
        let task_budget = self.task_budget().filter(|_| !self.is_single_task);
        task_budget.map_or(u64::MAX, |bytes| (bytes / MORSEL_MEMORY_FACTOR) as u64)
    }

    /// The working memory in bytes that one task should stay within, or `None` for an unbounded pool.
    pub(crate) fn task_budget(&self) -> Option<usize> {
        self.memory.task_budget
    }

    /// Returns whether `byte_count` exceeds [`Self::task_budget`].
    pub(crate) fn exceeds_task_budget(&self, byte_count: usize) -> bool {
        self.memory.exceeds_task_budget(byte_count)
    }

    /// Returns whether the operator may keep `extra_bytes` more in memory for a later stage.
    pub(crate) fn can_buffer(&self, extra_bytes: usize) -> bool {
        self.memory.can_buffer(extra_bytes)
    }

    /// Returns an empty reservation from the query's memory pool.
    pub(crate) fn new_reservation(&self) -> Reservation {
        self.memory.new_reservation()
    }

    /// Reserves `extra_bytes` in advance for a join's build, unless the join should spill instead.
    pub(crate) fn try_reserve_build(&self, extra_bytes: usize) -> Option<BuildReservation> {
        self.memory.try_reserve_build(extra_bytes)
    }
}
