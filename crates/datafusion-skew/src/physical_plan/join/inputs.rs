//! Chooses a join's build side at run time, by reading both inputs under a growing row budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use datafusion::common::{JoinType, Result};
use futures::{StreamExt, TryStreamExt, stream};

use super::JoinSpec;
use super::null_aware::NullAwareState;
use crate::execution::OperatorContext;
use crate::kernels::ChunkStream;
use crate::memory::SpillableBuffer;
use crate::shuffle::RowSample;

/// The number of left batches read before the right side is tried. The dynamic filter cannot prune
/// the right side's scan until the build ends, so that side is read early only if a swap could gain
/// much.
const INITIAL_BUDGET_BATCHES: usize = 128;
/// The sides are swapped if the right side ends within the left rows read so far, divided by this.
const SWAP_SIZE_RATIO: u64 = 4;
/// The factor by which the budget grows each time neither side ends within it.
const BUDGET_GROWTH_FACTOR: u64 = 2;

/// A join's inputs once the build side is chosen: that side is completely buffered, and the probe
/// side is still a stream.
pub(crate) struct JoinInputs {
    pub(crate) build: Vec<SpillableBuffer>,
    /// A sample of the build side's keys.
    pub(crate) sample: RowSample,
    pub(crate) probe: Vec<ChunkStream>,
    /// Why the right input is the build side, if it is.
    pub(crate) swap_reason: Option<String>,
}

impl JoinInputs {
    /// Reads `left` and `right` alternately until one ends, and makes that one the build side.
    pub(super) async fn read_build_side(
        context: &OperatorContext,
        spec: &JoinSpec,
        mut left: Vec<ChunkStream>,
        mut right: Vec<ChunkStream>,
    ) -> Result<Self> {
        if spec.null_aware && spec.join_type == JoinType::RightAnti {
            let null_aware_state = Arc::<NullAwareState>::default();
            left = left
                .into_iter()
                .map(|stream| null_aware_state.observe_build_side(stream))
                .collect();
            right = right
                .into_iter()
                .map(|stream| null_aware_state.filter_probe_side(stream))
                .collect();
        }
        let (mut left, mut right) =
            (SideReader::new(context, left), SideReader::new(context, right));
        let can_swap = context.config.swap_sides && !spec.null_aware;
        let (batch_count, size_ratio) =
            if context.policy.force { (1, 1) } else { (INITIAL_BUDGET_BATCHES, SWAP_SIZE_RATIO) };
        let mut row_budget =
            if can_swap { context.memory.batches_to_rows(batch_count) as u64 } else { u64::MAX };
        let (build, probe, swap_reason) = loop {
            left = left.read_up_to(context, "join: read the build side", row_budget).await?;
            if left.is_exhausted() {
                break (left, right, None);
            }
            right = right
                .read_up_to(context, "join: read the other side", left.row_count() / size_ratio)
                .await?;
            if right.is_exhausted() {
                let (right_rows, left_rows) = (right.row_count(), left.row_count());
                let reason =
                    format!("the right side has {right_rows} rows, the left at least {left_rows}");
                break (right, left, Some(reason));
            }
            row_budget = row_budget.saturating_mul(BUDGET_GROWTH_FACTOR);
        };
        let build: Vec<_> = build.0.into_iter().map(|partition| partition.buffer).collect();
        let probe = probe.0.into_iter().map(PartiallyReadPartition::into_stream).collect();
        Ok(Self { sample: Self::sample_build_keys(spec, &build)?, build, probe, swap_reason })
    }

    /// Samples the key columns of `build`.
    pub(crate) fn sample_build_keys(
        spec: &JoinSpec,
        build: &[SpillableBuffer],
    ) -> Result<RowSample> {
        RowSample::from_buffers(
            build,
            &spec.encoder,
            0..spec.encoder.column_count(),
            !spec.null_equals_null,
        )
    }
}

/// The partitions of one join input, of which a prefix has been buffered.
struct SideReader(Vec<PartiallyReadPartition>);

/// One input partition: the rows read so far, and the stream of the remaining rows.
struct PartiallyReadPartition {
    buffer: SpillableBuffer,
    /// It is `None` once the stream has ended.
    remaining: Option<ChunkStream>,
}

impl SideReader {
    fn new(context: &OperatorContext, streams: Vec<ChunkStream>) -> Self {
        Self(
            streams
                .into_iter()
                .map(|stream| PartiallyReadPartition {
                    buffer: SpillableBuffer::new(&context.memory),
                    remaining: Some(stream),
                })
                .collect(),
        )
    }

    fn row_count(&self) -> u64 {
        self.0.iter().map(|partition| partition.buffer.row_count()).sum()
    }

    fn is_exhausted(&self) -> bool {
        self.0.iter().all(|partition| partition.remaining.is_none())
    }

    /// Reads all partitions in parallel, until they end or more than `row_budget` rows are
    /// buffered.
    async fn read_up_to(
        self,
        context: &OperatorContext,
        stage_name: &str,
        row_budget: u64,
    ) -> Result<Self> {
        let total_row_count = Arc::new(AtomicU64::new(self.row_count()));
        let tasks = self.0.into_iter().map(move |mut partition| {
            let total_row_count = Arc::clone(&total_row_count);
            async move {
                // The budget is checked after a read, so that every partition is polled: a stock
                // join below emits no row until all of its partitions have started.
                while let Some(remaining) = &mut partition.remaining {
                    let Some(chunk) = remaining.try_next().await? else {
                        partition.remaining = None;
                        break;
                    };
                    let row_count = chunk.row_count as u64;
                    partition.buffer.push(chunk)?;
                    if total_row_count.fetch_add(row_count, Ordering::Relaxed) + row_count
                        > row_budget
                    {
                        break;
                    }
                    // With more partitions than cores, the first would otherwise use up the budget.
                    tokio::task::yield_now().await;
                }
                Ok(partition)
            }
        });
        Ok(Self(context.stages.run_stage(stage_name, tasks.collect::<Vec<_>>()).await?))
    }
}

impl PartiallyReadPartition {
    /// Returns a stream of the buffered rows followed by the remaining rows.
    fn into_stream(self) -> ChunkStream {
        stream::iter(self.buffer.drain()).chain(stream::iter(self.remaining).flatten()).boxed()
    }
}
