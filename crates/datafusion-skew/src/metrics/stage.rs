//! The per-stage and per-task metrics that are recorded while a query runs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::physical_plan::metrics::{
    ExecutionPlanMetricsSet, MetricBuilder, SpillMetrics, Time,
};
use datafusion_skew_core::{DataSize, Decision};
use parking_lot::Mutex;

use super::KeySampler;
use super::clock::CpuOwner;

/// Shared CPU time is merged into time slices of at least this many nanoseconds, and of at least
/// the stage's shared time so far divided by [`TIME_SLICE_DIVISOR`]. This keeps the list short.
const MIN_TIME_SLICE_NANOS: u64 = 50_000;
const TIME_SLICE_DIVISOR: u64 = 4096;

/// The ways in which rows enter and leave a task.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum DataFlow {
    Input,
    Output,
    ShuffleRead,
    ShuffleWrite,
    /// Spilled rows, measured by their size in memory.
    MemorySpill,
    /// The same rows, measured by their size on disk.
    DiskSpill,
}

const DATA_FLOW_COUNT: usize = DataFlow::DiskSpill as usize + 1;

/// Holds one operator's decision, which the operator may revise while it runs.
#[derive(Debug)]
pub(crate) struct DecisionSlot {
    pub(crate) operator_name: String,
    pub(crate) decision: Mutex<Option<Decision>>,
    pub(crate) key_sampler: Option<Arc<KeySampler>>,
}

impl DecisionSlot {
    pub(crate) fn new(
        operator: impl Into<String>,
        decision: Option<Decision>,
        keys: Option<Arc<KeySampler>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            operator_name: operator.into(),
            decision: Mutex::new(decision),
            key_sampler: keys,
        })
    }
}

/// The stages, decisions and key sampler of one adaptive plan node.
#[derive(Debug)]
pub(crate) struct OperatorMetrics {
    /// DataFusion's standard metrics, which `EXPLAIN ANALYZE` shows.
    pub(crate) standard: ExecutionPlanMetricsSet,
    /// The part of `elapsed_compute` that the operator's own tasks spend. Those and its spill files
    /// belong to no output partition, so they are counted under the first.
    pub(crate) stage_compute_time: Time,
    pub(crate) spills: SpillMetrics,
    pub(crate) stages: Mutex<Vec<Arc<StageMetrics>>>,
    pub(crate) decision_slots: Mutex<Vec<Arc<DecisionSlot>>>,
    pub(crate) key_sampler: Option<Arc<KeySampler>>,
}

impl OperatorMetrics {
    pub(crate) fn new(key_sampler: Option<Arc<KeySampler>>) -> Arc<Self> {
        let standard = ExecutionPlanMetricsSet::new();
        Arc::new(Self {
            stage_compute_time: MetricBuilder::new(&standard).elapsed_compute(0),
            spills: SpillMetrics::new(&standard, 0),
            standard,
            stages: Mutex::default(),
            decision_slots: Mutex::default(),
            key_sampler,
        })
    }

    /// Adds an empty slot for a decision of `operator_name`, and returns it.
    pub(crate) fn add_decision_slot(&self, operator_name: &str) -> Arc<DecisionSlot> {
        let decision_slot = DecisionSlot::new(operator_name, None, self.key_sampler.clone());
        self.decision_slots.lock().push(Arc::clone(&decision_slot));
        decision_slot
    }
}

/// The metrics of one stage, which is the work between two exchanges or barriers.
#[derive(Debug)]
pub(crate) struct StageMetrics {
    pub(crate) name: String,
    pub(crate) record: Mutex<StageRecord>,
}

/// The mutable part of [`StageMetrics`]. A report clones it as a snapshot.
#[derive(Debug, Default, Clone)]
pub(crate) struct StageRecord {
    pub(crate) tasks: Vec<TaskRecord>,
    pub(crate) decision_slots: Vec<Arc<DecisionSlot>>,
    /// CPU nanoseconds of each partition's sequential work, whichever task ran it.
    pub(crate) partition_cpu_nanos: Vec<u64>,
    /// CPU nanoseconds of each time slice of work that any task could have run.
    pub(crate) shared_time_slices: Vec<u64>,
    /// The sum of `shared_time_slices`.
    shared_cpu_nanos: u64,
}

/// The metrics of one task.
#[derive(Debug, Default, Clone)]
pub(crate) struct TaskRecord {
    /// The start of the first poll and the end of the last.
    pub(crate) poll_span: Option<(Instant, Instant)>,
    pub(crate) wall_time: Duration,
    pub(crate) cpu_nanos: u64,
    /// Indexed by [`DataFlow`].
    pub(crate) flow_sizes: [DataSize; DATA_FLOW_COUNT],
    /// Indexed by [`DataFlow`]: the wait time of an incoming flow, or the write time of an outgoing
    /// one.
    pub(crate) flow_times: [Duration; DATA_FLOW_COUNT],
    /// The bytes that this task has reserved, less those that it has released itself.
    pub(super) reserved_bytes: usize,
    pub(crate) peak_reserved_bytes: usize,
}

impl StageMetrics {
    pub(crate) fn new(name: impl Into<String>, task_count: usize) -> Arc<Self> {
        let record = StageRecord {
            tasks: vec![TaskRecord::default(); task_count.max(1)],
            partition_cpu_nanos: vec![0; task_count.max(1)],
            ..Default::default()
        };
        Arc::new(Self { name: name.into(), record: Mutex::new(record) })
    }

    /// Records that the operator that owns `decision_slot` runs in this stage. It is idempotent.
    pub(crate) fn attach_decision(&self, decision_slot: &Arc<DecisionSlot>) {
        let decision_slots = &mut self.record.lock().decision_slots;
        if !decision_slots.iter().any(|slot| Arc::ptr_eq(slot, decision_slot)) {
            decision_slots.push(Arc::clone(decision_slot));
        }
    }

    /// Adds one time slice to the task at `task_index`, and its `cpu_nanos` to `cpu_owner`. `span`
    /// is the slice's start and end on the wall clock.
    pub(super) fn record_cpu_time(
        &self,
        task_index: usize,
        cpu_owner: CpuOwner,
        span: (Instant, Instant),
        cpu_nanos: u64,
    ) {
        let record = &mut *self.record.lock();
        let Some(task) = record.tasks.get_mut(task_index) else { return };
        task.poll_span = Some((task.poll_span.map_or(span.0, |(first, _)| first), span.1));
        task.wall_time += span.1 - span.0;
        task.cpu_nanos += cpu_nanos;
        match cpu_owner {
            CpuOwner::Partition(partition) => {
                record.partition_cpu_nanos[partition % record.tasks.len()] += cpu_nanos
            }
            CpuOwner::Shared => {
                record.shared_cpu_nanos += cpu_nanos;
                let min_slice_nanos =
                    MIN_TIME_SLICE_NANOS.max(record.shared_cpu_nanos / TIME_SLICE_DIVISOR);
                match record.shared_time_slices.last_mut() {
                    Some(last) if *last < min_slice_nanos => *last += cpu_nanos,
                    _ => record.shared_time_slices.push(cpu_nanos),
                }
            }
        }
    }
}
