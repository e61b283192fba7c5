//! Eager aggregation (Yan and Larson): an aggregate over a join, whose inputs are pre-aggregated if
//! the join has a high fan-out.
//!
//! ```text
//! orders (key, channel)         (key, channel, count)     ┐
//!   20,000 rows of one key  ─►    20 partial groups       ├─► 20 pairs, not 400 million
//! clicks (key, amount)          (key, count, sum(amount)) ┘   sum = sum(amount) × left count
//!   20,000 rows of that key ─►    1 partial group
//! ```
//!
//! A *partial group* represents the rows of one side that are equal in the join key and in every
//! column that is read after the join. Its *multiplicity* is the number of those rows. Partial
//! groups are joined like rows, so outer joins and residuals need no special handling, and the
//! partial states of each pair are scaled by the multiplicities.

mod exec;
mod plan;
mod pre_aggregator;
mod pushdown;
mod scale;

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::common::Result;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::aggregates::AggregateInputMode;
use datafusion_skew_core::{Decision, Strategy};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;

pub use self::exec::SkewAggregateJoinExec;
pub(crate) use self::plan::EagerAggregationPlan;
use self::pre_aggregator::SidePreAggregator;
use super::aggregate::AggregateOperator;
use super::join::{JoinInputs, JoinOperator};
use super::{AdaptiveOperator, Driver, InputStreams, Plan};
use crate::execution::{OperatorContext, yield_after_time_slice};
use crate::kernels::{Chunk, ChunkStream};
use crate::memory::SpillableBuffer;
use crate::shuffle::RowSample;

/// An aggregate fused with the join below it, which decides at run time whether to pre-aggregate
/// the join's inputs.
#[derive(Debug)]
pub(crate) struct AggregateOverJoin {
    pub(crate) join: JoinOperator,
    /// The aggregate over the joined rows, used when the inputs are not pre-aggregated.
    pub(crate) aggregate: Arc<AggregateOperator>,
    /// The plan used when they are.
    pub(crate) eager_plan: Arc<EagerAggregationPlan>,
}

impl AggregateOverJoin {
    /// Decides whether to pre-aggregate, and records the decision. Returns `None` for a plain join,
    /// and otherwise whether merging the build rows into partial groups would reduce them.
    fn choose_pre_aggregation(
        &self,
        context: &OperatorContext,
        join_inputs: &JoinInputs,
        build_side: usize,
    ) -> Result<Option<bool>> {
        let statistics = &join_inputs.sample.statistics;
        let mut merge_build_rows = None;
        let mut reason = format!(
            "a build row shares its key with {:.0} rows",
            statistics.duplicates_per_key.unwrap_or(1.0)
        );
        if context.policy.has_high_fan_out(statistics) {
            let (build_plan, key_column_count) =
                (&self.eager_plan.sides[build_side], self.eager_plan.join.encoder.column_count());
            let columns = (0..key_column_count)
                .chain(build_plan.retained_columns.iter().map(|column| key_column_count + column));
            let is_reducible = context.policy.should_pre_aggregate(
                &RowSample::from_buffers(&join_inputs.build, &build_plan.encoder, columns, false)?
                    .statistics,
            );
            // Aggregate arguments and residual columns tend to make rows distinct, whereas grouping
            // columns rarely do.
            merge_build_rows = (is_reducible
                || self.eager_plan.sides[1 - build_side].retains_only_group_columns)
                .then_some(is_reducible);
            if merge_build_rows.is_none() {
                reason += ", but the rows differ in what the query reads of them";
            }
        }
        let strategy =
            if merge_build_rows.is_some() { Strategy::PreAggregated } else { Strategy::Plain };
        context.record_decision(Decision::new(strategy, reason));
        Ok(merge_build_rows)
    }

    /// Replaces the buffered build rows with partial groups. With `merge_rows`, equal rows are
    /// merged; otherwise each row becomes a partial group of its own.
    async fn pre_aggregate_build_side(
        &self,
        context: &OperatorContext,
        join_inputs: &mut JoinInputs,
        side_index: usize,
        merge_rows: bool,
    ) -> Result<()> {
        let morsels = SpillableBuffer::split_into_morsels(
            std::mem::take(&mut join_inputs.build),
            &context.memory,
        );
        let (plan, morsel_context) = (Arc::clone(&self.eager_plan), context.clone());
        let pre_aggregate = move |morsel: SpillableBuffer| {
            let (mut aggregator, mut buffer) = (
                SidePreAggregator::new(&morsel_context.memory, &plan, side_index),
                SpillableBuffer::new(&morsel_context.memory),
            );
            for chunk in morsel.drain() {
                let chunk = chunk?;
                let groups = if merge_rows {
                    aggregator.push(&chunk)?
                } else {
                    Some(aggregator.convert_rows_to_groups(&chunk)?)
                };
                groups.into_iter().try_for_each(|groups| buffer.push(groups))?;
            }
            aggregator.flush()?.into_iter().try_for_each(|groups| buffer.push(groups))?;
            Ok(buffer)
        };
        join_inputs.build = context
            .stages
            .map_parallel("join: aggregate the build side", morsels, pre_aggregate)
            .await?;
        join_inputs.sample =
            JoinInputs::sample_build_keys(&self.eager_plan.join, &join_inputs.build)?;
        Ok(())
    }
}

/// Replaces each chunk of `chunks` with the items that `convert` returns for it.
fn flat_map_chunks<T: Send + 'static>(
    chunks: ChunkStream,
    convert: impl Fn(Chunk) -> Result<Vec<T>> + Send + 'static,
) -> BoxStream<'static, Result<T>> {
    let lists = yield_after_time_slice(chunks).map(move |chunk| convert(chunk?));
    lists.map_ok(|items| stream::iter(items).map(Ok)).try_flatten().boxed()
}

#[async_trait]
impl AdaptiveOperator for AggregateOverJoin {
    fn name(&self) -> &'static str {
        "SkewAggregateJoinExec"
    }

    fn into_node(self: Arc<Self>, driver: Driver) -> Plan {
        Arc::new(SkewAggregateJoinExec { operator: self, driver })
    }

    fn expressions(&self) -> Vec<PhysicalExprRef> {
        [self.join.expressions(), self.aggregate.expressions()].concat()
    }

    fn dynamic_filter(&self) -> Option<PhysicalExprRef> {
        self.join.dynamic_filter()
    }

    async fn start(
        self: Arc<Self>,
        context: OperatorContext,
        inputs: Vec<InputStreams>,
        output_count: usize,
    ) -> Result<Vec<ChunkStream>> {
        let (join_context, aggregate_context) =
            (context.create_child("join"), context.create_child("aggregate"));
        let mut join_inputs = self.join.read_inputs(&join_context, inputs).await?;
        let (task_count, build_side) =
            (context.policy.partition_count, usize::from(join_inputs.swap_reason.is_some()));
        let Some(merge_build_rows) =
            self.choose_pre_aggregation(&context, &join_inputs, build_side)?
        else {
            let mut spec = self.join.spec.clone();
            if context.policy.has_high_fan_out(&join_inputs.sample.statistics) {
                spec.group_by_columns = self.eager_plan.group_by_columns.clone();
            }
            let pairs = self
                .join
                .execute_join(&join_context, &spec, join_inputs, |stream, _| stream, task_count)
                .await?;
            let batches = pairs.into_iter().map(|pairs| {
                let schema = Arc::clone(&self.aggregate.stock.input_schema);
                let batches = flat_map_chunks(pairs, move |chunk| chunk.into_batches(&schema));
                batches.map_ok(|batch| (batch, None)).boxed()
            });
            let aggregate = Arc::clone(&self.aggregate);
            return aggregate
                .aggregate_input(
                    aggregate_context,
                    batches.collect(),
                    AggregateInputMode::Raw,
                    output_count,
                )
                .await;
        };

        self.pre_aggregate_build_side(&context, &mut join_inputs, build_side, merge_build_rows)
            .await?;
        let pre_aggregate = |stream, table: Option<&_>| {
            SidePreAggregator::new(&context.memory, &self.eager_plan, 1 - build_side)
                .pre_aggregate_probe_stream(stream, table.cloned())
        };
        let pairs = self
            .join
            .execute_join(
                &join_context,
                &self.eager_plan.join,
                join_inputs,
                pre_aggregate,
                task_count,
            )
            .await?;
        let states = pairs.into_iter().map(|pairs| {
            let plan = Arc::clone(&self.eager_plan);
            context
                .stages
                .instrument_output(flat_map_chunks(pairs, move |pairs| plan.compute_states(pairs)))
        });
        let aggregate = Arc::clone(&self.eager_plan.aggregate);
        aggregate
            .aggregate_input(
                aggregate_context,
                states.collect_vec(),
                AggregateInputMode::Partial,
                output_count,
            )
            .await
    }
}

impl fmt::Display for AggregateOverJoin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.aggregate, self.join)
    }
}
