//! The Grace hash join, for a build side whose table does not fit in memory.
//!
//! ```text
//! build side ─► hash partitions ─► blocks that fit a task ─┐
//! probe side ─► hash partitions ─► slices ─────────────────┴─► a queue of SpilledPartitionJoin
//! ```
//!
//! Each [`SpilledPartitionJoin`] is a complete in-memory join that any output partition may run. A
//! partition's table is built on its smaller side. If a hot key makes even that side too large, it
//! falls back to a block nested loop: each block is joined with all rows of the other side.

use std::sync::Arc;

use datafusion::common::{JoinType, Result};
use datafusion_skew_core::{DataSize, Decision, Strategy};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use parking_lot::Mutex;

use super::spec::MatchSelection;
use super::{BuildTable, JoinInputs, JoinSpec, probe};
use crate::execution::OperatorContext;
use crate::kernels::ChunkStream;
use crate::memory::SpillableBuffer;
use crate::shuffle::scatter_by_key;

/// With more partitions, each would get too few rows from one scatter to amortize a spill write.
const MAX_GRACE_PARTITIONS: u64 = 1024;
/// The number of probe blocks in a slice. The table is rebuilt for each slice of a large probe
/// partition, so a slice must be several times larger than the table.
const PROBE_BLOCKS_PER_SLICE: u64 = 8;

/// One side's hash partitions, and whether any of its keys contains a NULL.
type PartitionedSide = (Vec<SpillableBuffer>, bool);

/// An in-memory join, run by one task, of one block of build rows with some probe rows of the same
/// partition.
struct SpilledPartitionJoin {
    join: JoinSpec,
    build: Arc<SpillableBuffer>,
    probe: Vec<Arc<SpillableBuffer>>,
}

/// Hash-partitions both of `join_inputs`, and returns `output_count` streams that share the joins
/// of the partitions.
pub(super) async fn start_grace_join(
    context: &OperatorContext,
    mut spec: JoinSpec,
    join_inputs: JoinInputs,
    output_count: usize,
) -> Result<Vec<ChunkStream>> {
    let statistics = join_inputs.sample.statistics;
    let task_bytes = context.memory.task_budget().unwrap_or(usize::MAX) as u64;
    let table_count =
        BuildTable::estimate_build_bytes(statistics.get_total_size()) as f64 / task_bytes as f64;
    let partition_count = ((1.25 * table_count) as u64 + 1).min(MAX_GRACE_PARTITIONS) as usize;
    let reason = format!(
        "its table does not fit in memory: Grace hash join of {partition_count} partitions"
    );
    let mut decision =
        Decision::new(Strategy::Plain, reason).with_statistics("build", statistics.clone());
    decision.rewrites.extend(join_inputs.swap_reason.map(|reason| ("swap_sides", reason)));
    context.record_decision(decision.clone());

    let probe = partition_side(
        context,
        "join: partition the probe side",
        &spec,
        join_inputs.probe,
        partition_count,
        false,
    );
    let (probe, probe_has_null) = probe.await?;
    // `x NOT IN (…, NULL)` is never true, and `NULL NOT IN (…)` is true only for an empty list.
    let is_null_aware = std::mem::take(&mut spec.null_aware);
    let drop_null_keys = is_null_aware && probe.iter().any(|buffer| buffer.row_count() > 0);
    let build = join_inputs.build.into_iter().filter(|_| !(is_null_aware && probe_has_null));
    let build = build.map(|buffer| stream::iter(buffer.drain()).boxed()).collect();
    let (build, _) = partition_side(
        context,
        "join: partition the build side",
        &spec,
        build,
        partition_count,
        drop_null_keys,
    )
    .await?;

    let DataSize { row_count, byte_count } = statistics.get_total_size();
    let block_size = DataSize {
        row_count: (row_count as f64 / table_count) as u64 + 1,
        byte_count: (byte_count as f64 / table_count) as u64 + 1,
    };
    let mut joins = Vec::new();
    for (build, probe) in build.into_iter().zip(probe) {
        let partition_joins = plan_partition_joins(&spec, [build, probe], block_size);
        if partition_joins.len() > 1 {
            decision.split_key_count += 1;
            decision.split_count += partition_joins.len();
        }
        joins.extend(partition_joins);
    }
    if decision.split_key_count > 0 {
        decision.strategy = Strategy::SplitBroadcast;
        decision.reason +=
            &format!(", of which {} are split because of hot keys", decision.split_key_count);
    }
    context.record_decision(decision);

    let (joins, single_task_context) = (Arc::new(Mutex::new(joins)), context.to_single_task());
    let create_output = |_| {
        let (joins, single_task_context) = (Arc::clone(&joins), single_task_context.clone());
        let claimed_joins = stream::iter(std::iter::from_fn(move || joins.lock().pop()));
        context.stages.instrument_output(
            claimed_joins
                .then(move |join| join.execute(single_task_context.clone()))
                .try_flatten()
                .boxed(),
        )
    };
    Ok((0..output_count).map(create_output).collect())
}

/// Hash-partitions `input` into `partition_count` spillable buffers, as the stage `stage_name`.
/// With `drop_null_keys`, discards the rows that have a NULL in their key.
async fn partition_side(
    context: &OperatorContext,
    stage_name: &str,
    spec: &JoinSpec,
    input: Vec<ChunkStream>,
    partition_count: usize,
    drop_null_keys: bool,
) -> Result<PartitionedSide> {
    let create_partitions =
        || (0..partition_count).map(|_| SpillableBuffer::new(&context.memory)).collect_vec();
    let tasks = input.into_iter().map(|mut input| {
        let (encoder, mut partitions, max_pending_bytes) =
            (spec.encoder.clone(), create_partitions(), context.memory.max_morsel_bytes());
        let (mut pending, mut has_null) = (SpillableBuffer::new_pinned(&context.memory), false);
        async move {
            loop {
                let next = input.try_next().await?;
                let is_exhausted = next.is_none();
                if let Some(mut chunk) = next {
                    if let Some(valid) =
                        chunk.take_columns(encoder.column_count()).get_non_null_mask()
                    {
                        has_null = true;
                        chunk = if drop_null_keys { chunk.select_rows(&valid)? } else { chunk };
                    }
                    pending.push_unrecorded(chunk)?;
                }
                if is_exhausted || pending.size().byte_count >= max_pending_bytes {
                    let (chunks, _reservation) = pending.take().into_chunks()?;
                    for (index, chunk) in scatter_by_key(&chunks, &encoder, partition_count)? {
                        partitions[index].push(chunk)?;
                    }
                    tokio::task::yield_now().await;
                }
                if is_exhausted {
                    return Ok((partitions, has_null));
                }
            }
        }
    });
    let mut merged = (create_partitions(), false);
    for (partitions, has_null) in context.stages.run_stage(stage_name, tasks.collect_vec()).await? {
        merged.0.iter_mut().zip(partitions).for_each(|(target, buffer)| target.append(buffer));
        merged.1 |= has_null;
    }
    Ok(merged)
}

/// Plans the joins for one partition, so that each table is built from about `block_size`.
fn plan_partition_joins(
    spec: &JoinSpec,
    [build, probe]: [SpillableBuffer; 2],
    block_size: DataSize,
) -> Vec<SpilledPartitionJoin> {
    let estimate_table_bytes =
        |buffer: &SpillableBuffer| BuildTable::estimate_build_bytes(buffer.size());
    if estimate_table_bytes(&probe) < estimate_table_bytes(&build) {
        return plan_partition_joins(&spec.swap_sides(), [probe, build], block_size);
    }
    let slice_rows = PROBE_BLOCKS_PER_SLICE * block_size.row_count;
    let [build, probe] = [build, probe]
        .map(|buffer| buffer.split_by_size(block_size).into_iter().map(Arc::new).collect_vec());
    let plan_block_joins = |spec: JoinSpec,
                            build_blocks: &[Arc<SpillableBuffer>],
                            probe_blocks: &[Arc<SpillableBuffer>]| {
        // Unless build rows are emitted after the probe phase, no table needs to see all probe
        // rows.
        let blocks_per_slice = if spec.get_build_row_selection().is_none() {
            slice_rows / block_size.row_count
        } else {
            u64::MAX
        };
        let slices = match probe_blocks.is_empty() {
            true => vec![probe_blocks],
            false => probe_blocks.chunks(blocks_per_slice as usize).collect(),
        };
        let create_join = |(build, probe): (&Arc<SpillableBuffer>, &[Arc<SpillableBuffer>])| {
            SpilledPartitionJoin {
                join: spec.clone(),
                build: Arc::clone(build),
                probe: probe.to_vec(),
            }
        };
        build_blocks.iter().cartesian_product(slices).map(create_join).collect_vec()
    };
    let Some(selection) = spec.get_probe_row_selection().filter(|_| build.len() != 1) else {
        return plan_block_joins(spec.clone(), &build, &probe);
    };

    // No single build block determines whether a probe row has a match. So the probe rows are also
    // built into tables, each of which is probed with all build rows.
    let single_side_type = match selection {
        MatchSelection::Matched => JoinType::LeftSemi,
        MatchSelection::Unmatched => JoinType::LeftAnti,
        MatchSelection::Marked => JoinType::LeftMark,
    };
    let mut joins = plan_block_joins(
        JoinSpec { join_type: single_side_type, ..spec.swap_sides() },
        &probe,
        &build,
    );
    let pair_type = match spec.join_type {
        JoinType::Right => JoinType::Inner,
        JoinType::Full => JoinType::Left,
        _ => return joins,
    };
    joins.extend(plan_block_joins(
        JoinSpec { join_type: pair_type, ..spec.clone() },
        &build,
        &probe,
    ));
    joins
}

impl SpilledPartitionJoin {
    /// Builds the table, and returns the stream of joined rows.
    async fn execute(self, context: OperatorContext) -> Result<ChunkStream> {
        let mut build = SpillableBuffer::new_pinned(&context.memory);
        self.build.iter_shared_chunks().try_for_each(|chunk| build.push_unrecorded(chunk?))?;
        let build = vec![build];
        let sample = JoinInputs::sample_build_keys(&self.join, &build)?;
        let join_inputs = JoinInputs { build, sample, probe: Vec::new(), swap_reason: None };
        let (table, _) = BuildTable::build(&context, self.join, join_inputs, false).await?;
        let input =
            stream::iter(self.probe.into_iter().flat_map(SpillableBuffer::iter_shared_chunks))
                .boxed();
        Ok(probe::start_probe(&context, table, vec![input], 1).remove(0))
    }
}
