//! The window operator, which splits hot window partitions into ranges of the sort key.
//!
//! ```text
//!                             ┌─ cold buckets: many window partitions each ─┐
//! input ─► rank limit filter ─┤                                             ├─► sort ─► steps
//!                             └─ hot window partitions: split by sort key ──┘
//! ```
//!
//! Each cold bucket and each split is sorted into a [`SortedRange`](sorted_range::SortedRange), and evaluated by one task. A
//! range of a hot partition reads neighbouring rows and summaries from the other ranges in its
//! list. Aggregates over whole partitions need no sort; see [`whole_partition`].

mod call;
mod exec;
mod frame;
mod morsel;
mod plan;
mod rank_limit;
mod sliding;
mod sorted_range;
mod step;
mod value_functions;
mod whole_partition;

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{NullArray, RecordBatch};
use datafusion::common::Result;
use datafusion::physical_expr::{LexOrdering, PhysicalExprRef, PhysicalSortExpr};
use datafusion_skew_core::{Decision, HotKeys, Strategy};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

pub use self::exec::SkewWindowExec;
pub(crate) use self::plan::StockWindowStep;
use self::rank_limit::{RankLimit, RankLimitFilter};
use self::step::WindowStep;
use super::{AdaptiveOperator, Driver, InputStreams, Plan};
use crate::aggregation::AggregateCallList;
use crate::execution::{OperatorContext, assign_to_tasks};
use crate::hash_table::KeyEncoder;
use crate::kernels::{Chunk, ChunkStream};
use crate::memory::SpillableBuffer;
use crate::shuffle::{
    DEFAULT_SPLIT_BATCHES, HotKeyPartitioning, PartitionedRows, PeerPolicy, RowSample,
    SkewPartitioner, choose_bucket_count,
};
use crate::sort::PrefixSorter;

/// The adaptive operator for a stack of windows with the same `PARTITION BY`, and the projections
/// between and above them.
#[derive(Debug)]
pub(crate) struct WindowOperator {
    partition_keys: Vec<PhysicalExprRef>,
    key_encoder: KeyEncoder,
    /// The longest `ORDER BY` of the calls. Every other is a prefix of it.
    sort_keys: Vec<PhysicalSortExpr>,
    /// The length of the shortest non-empty `ORDER BY`. Hot partitions are split on this prefix of
    /// `sort_keys`, so that the peers of every call can stay in one range.
    split_key_count: usize,
    /// The columns buffered after the partition keys: the sort keys, and then the other input
    /// columns that the steps read.
    buffered_expressions: Vec<PhysicalExprRef>,
    /// For each input column, its index in `buffered_expressions`, or `None` if nothing reads it.
    buffered_indices: Vec<Option<usize>>,
    steps: Vec<WindowStep>,
    /// Set if there is one step, and all of its calls are aggregates over whole partitions.
    whole_partition_calls: Option<AggregateCallList>,
    /// Set if a filter above keeps only the first ranks of each partition.
    rank_limit: Option<RankLimit>,
    maintains_order: bool,
    /// Every expression that the operator evaluates.
    expressions: Vec<PhysicalExprRef>,
}

impl WindowOperator {
    /// Whether the operator sorts its input.
    pub(crate) fn requires_sort(&self) -> bool {
        self.whole_partition_calls.is_none()
    }

    /// Makes the operator maintain the stock plan's `ordering` if it can. Without `PARTITION BY`,
    /// the concatenated ranges are sorted by `sort_keys`.
    pub(crate) fn maintain_order_if_sorted_by(&mut self, ordering: Option<&LexOrdering>) {
        let mut calls = self.steps.iter().flat_map(|step| &step.calls);
        self.maintains_order = !calls.any(|call| call.has_unsound_ordering)
            && self.partition_keys.is_empty()
            && self.requires_sort()
            && ordering.is_some_and(|keys| keys[..] == self.sort_keys);
    }

    /// Creates a sorter for the first `key_count` sort keys.
    fn create_sorter(&self, key_count: usize) -> PrefixSorter {
        PrefixSorter(self.sort_keys[..key_count].iter().map(|key| key.options).collect())
    }

    /// Evaluates the partition keys of `batch`, followed by `buffered_expressions`.
    fn evaluate_buffered_columns(&self, batch: &RecordBatch) -> Result<Chunk> {
        Ok(Chunk::from_expressions(&self.partition_keys, batch)?
            .append_columns(Chunk::from_expressions(&self.buffered_expressions, batch)?.columns))
    }

    /// Puts buffered `values` back at their input column indices. Unused columns are NULL arrays.
    fn restore_input_columns(&self, values: &Chunk) -> Chunk {
        let get_column = |index: &Option<usize>| match index {
            Some(index) => Arc::clone(&values.columns[*index]),
            None => Arc::new(NullArray::new(values.row_count)),
        };
        Chunk::new(self.buffered_indices.iter().map(get_column).collect(), values.row_count)
    }

    /// Buffers each partition of `input`. Also returns the input row count, which includes the rows
    /// that the rank limit dropped.
    async fn buffer_input(
        self: &Arc<Self>,
        context: &OperatorContext,
        input: InputStreams,
    ) -> Result<(Vec<SpillableBuffer>, u64)> {
        let tasks = input.into_iter().map(|mut batches| {
            let (operator, mut buffer) = (
                Arc::clone(self),
                SpillableBuffer::new_key_encoded(&context.memory, &self.key_encoder),
            );
            let mut rank_filter = self.rank_limit.map(|rank_limit| {
                RankLimitFilter::new(
                    &context.memory,
                    rank_limit,
                    &self.key_encoder,
                    self.create_sorter(1),
                )
            });
            async move {
                let mut input_row_count = 0;
                while let Some(batch) = batches.try_next().await? {
                    input_row_count += batch.num_rows() as u64;
                    match &mut rank_filter {
                        Some(rank_filter) => rank_filter
                            .push(&operator.evaluate_buffered_columns(&batch)?, &mut buffer)?,
                        None => {
                            buffer.push_unrecorded(operator.evaluate_buffered_columns(&batch)?)?
                        }
                    }
                }
                rank_filter
                    .iter_mut()
                    .try_for_each(|rank_filter| rank_filter.prune_buffer(&mut buffer))?;
                Ok((buffer.record_shuffle_write(), input_row_count))
            }
        });
        let (buffers, row_counts): (_, Vec<_>) = context
            .stages
            .run_stage("window: read", tasks.collect_vec())
            .await?
            .into_iter()
            .unzip();
        Ok((buffers, row_counts.iter().sum()))
    }

    /// Decides which window partitions are hot, and partitions `buffers` into cold buckets and
    /// splits.
    async fn partition_rows(
        &self,
        context: &OperatorContext,
        buffers: Vec<SpillableBuffer>,
        input_row_count: u64,
    ) -> Result<PartitionedRows> {
        let sample = RowSample::from_buffers(
            &buffers,
            &self.key_encoder,
            0..self.partition_keys.len() + self.split_key_count,
            false,
        )?;
        let hot = match context.config.range_split {
            true => context.policy.select_hot_keys(&sample.statistics),
            false => HotKeys::none("skew.range_split is off"),
        };
        let row_count = sample.statistics.get_total_size().row_count;
        let mut decision =
            Decision::from_split_keys(Strategy::RangeSplit, hot.keys.len(), hot.reason);
        decision.rewrites.extend(self.rank_limit.map(|_| {
            ("top_n", format!("{row_count} of {input_row_count} rows can be within the rank limit"))
        }));
        decision = decision.with_statistics("input", sample.statistics.clone());

        let mut calls = self.steps.iter().flat_map(|step| &step.calls);
        let splits_on_all_keys = self.split_key_count == self.sort_keys.len();
        let peer_policy =
            match splits_on_all_keys && !calls.any(|call| call.frame.depends_on_peers()) {
                true => PeerPolicy::AllowSplit,
                false => PeerPolicy::KeepTogether,
            };
        let hot_key_partitioning = if self.split_key_count == 0 {
            HotKeyPartitioning::RoundRobin
        } else {
            HotKeyPartitioning::Range(self.create_sorter(self.split_key_count), peer_policy)
        };
        let partitioner = SkewPartitioner {
            encoder: self.key_encoder.clone(),
            bucket_count: choose_bucket_count(context, sample.statistics.get_total_size()),
            hot_key_partitioning,
            batches_per_split: DEFAULT_SPLIT_BATCHES,
            separate_null_keys: false,
        };
        let partitioned = partitioner
            .partition_rows(context, "window: partition", buffers, &sample, &hot.keys)
            .await?;
        decision.split_count = partitioned.hot_keys.iter().map(|group| group.splits.len()).sum();
        context.record_decision(decision);
        Ok(partitioned)
    }
}

#[async_trait]
impl AdaptiveOperator for WindowOperator {
    fn name(&self) -> &'static str {
        "SkewWindowExec"
    }

    fn into_node(self: Arc<Self>, driver: Driver) -> Plan {
        Arc::new(SkewWindowExec { operator: self, driver })
    }

    fn expressions(&self) -> Vec<PhysicalExprRef> {
        self.expressions.clone()
    }

    fn maintains_order(&self) -> bool {
        self.maintains_order
    }

    async fn start(
        self: Arc<Self>,
        context: OperatorContext,
        inputs: Vec<InputStreams>,
        output_count: usize,
    ) -> Result<Vec<ChunkStream>> {
        let input = inputs.into_iter().flatten().collect();
        if let Some(calls) = &self.whole_partition_calls {
            return whole_partition::evaluate_whole_partitions(
                &self,
                calls,
                &context,
                input,
                output_count,
            )
            .await;
        }
        let (buffers, input_row_count) = self.buffer_input(&context, input).await?;
        let morsels = self
            .prepare_morsels(
                &context,
                self.partition_rows(&context, buffers, input_row_count).await?,
            )
            .await?;
        let worker_context = context.clone();
        if output_count == 1 {
            // A single output stream would run the last step serially, so run it as a stage.
            let evaluate = move |morsel| {
                SpillableBuffer::new(&worker_context.memory)
                    .with_chunk(self.evaluate_morsel(&worker_context, morsel)?)
                    .map(SpillableBuffer::record_shuffle_write)
            };
            let results =
                context.stages.map_parallel("window: evaluate", morsels, evaluate).await?;
            return Ok(vec![context.stages.instrument_output(
                stream::iter(results.into_iter().flat_map(SpillableBuffer::drain)).boxed(),
            )]);
        }
        let streams = assign_to_tasks(morsels, output_count).into_iter().map(|task_morsels| {
            let (operator, worker_context) = (Arc::clone(&self), worker_context.clone());
            context.stages.map_to_output(task_morsels, move |morsel| {
                Ok(vec![operator.evaluate_morsel(&worker_context, morsel)?])
            })
        });
        Ok(streams.collect())
    }
}

impl fmt::Display for WindowOperator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (keys, sort_keys) =
            (self.partition_keys.iter().join(", "), self.sort_keys.iter().join(", "));
        let calls =
            self.steps.iter().flat_map(|step| &step.calls).map(|call| &call.name).join(", ");
        write!(f, "partition_by=[{keys}], order_by=[{sort_keys}], calls=[{calls}]")
    }
}
