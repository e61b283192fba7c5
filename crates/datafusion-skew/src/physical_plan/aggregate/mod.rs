//! The two-phase hash aggregate, with salting for hot groups.
//!
//! ```text
//!          ┌─ streaming calls ─► partial aggregation ─► hash partitions ─┐
//!          │  (sum, avg, …)                                              │
//! input ───┤                                                             ├─► finalize ─► output
//!          └─ holistic calls ──► buffer ─┬─► cold groups, by hash ───────┤
//!             (DISTINCT, quantile,       └─► hot groups, salted ─────────┘
//!             ordered list)
//! ```
//!
//! A *streaming* call has a small state, so a hot group adds no cost: each input partition
//! aggregates it locally. The state of a *holistic* call is its group's values. Those rows are
//! buffered, and each hot group is divided into *splits* that all tasks process in parallel.

mod exec;
mod finalize;
mod grouping_sets;
mod holistic;
mod output;
mod packed_lists;
mod partial;
mod plan;
mod salted_step;
mod salting;
mod sink;

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{
    AggregateExec, AggregateInputMode, AggregateOutputMode, PhysicalGroupBy,
};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use parking_lot::Mutex;

pub use self::exec::SkewAggregateExec;
pub(crate) use self::exec::SkewSaltExec;
use self::grouping_sets::GroupingSets;
use self::holistic::HolisticAggregate;
pub(crate) use self::salted_step::create_partial_template;
pub use self::salted_step::{SaltedStep, SaltedStepExec};
use self::salting::SaltOperator;
use self::sink::AggregateSink;
use super::{AdaptiveOperator, Driver, InputStreams, Plan};
use crate::aggregation::{AggregateCall, AggregateCallList, PartitionedAggregateTable};
use crate::execution::OperatorContext;
use crate::hash_table::KeyEncoder;
use crate::kernels::ChunkStream;
use crate::shuffle::HotKeyDetector;

/// The parameters of the stock aggregate to replace, from raw rows to final values in one step or
/// two. In a cluster's task, it may cover only one of the two steps.
#[derive(Debug, Clone)]
pub(crate) struct StockAggregate {
    pub(crate) group_by: PhysicalGroupBy,
    pub(crate) calls: Vec<AggregateCall>,
    /// The schema that the calls' arguments and filters are bound to.
    pub(crate) input_schema: SchemaRef,
    pub(crate) output_schema: SchemaRef,
    /// Whether the stock plan merges partial states, which proves that the calls support merging.
    pub(crate) merges_states: bool,
    /// With [`AggregateInputMode::Partial`], the input does not have `input_schema`. It has the
    /// keys, the streaming calls' states, and then one list column for each holistic aggregate, as
    /// packed by [`SaltOperator`].
    pub(crate) input_mode: AggregateInputMode,
    /// Whether the output has partial states instead of final values.
    pub(crate) emits_states: bool,
}

impl StockAggregate {
    pub(super) fn list_functions(&self) -> Vec<Arc<AggregateFunctionExpr>> {
        self.calls.iter().map(|call| Arc::clone(&call.function)).collect()
    }

    pub(super) fn list_filters(&self) -> Vec<Option<PhysicalExprRef>> {
        self.calls.iter().map(|call| call.filter.clone()).collect()
    }

    /// Describes the aggregate from `first_step` to `last_step`, which may be the same node.
    pub(crate) fn new(first_step: &AggregateExec, last_step: &AggregateExec) -> Self {
        let is_raw_input = first_step.mode().input_mode() == AggregateInputMode::Raw;
        let emits_states = last_step.mode().output_mode() == AggregateOutputMode::Partial;
        let to_call = |(function, filter): (_, &Option<_>)| AggregateCall {
            function: Arc::clone(function),
            filter: filter.clone(),
        };
        Self {
            group_by: first_step.group_expr().clone(),
            calls: first_step
                .aggr_expr()
                .iter()
                .zip(first_step.filter_expr())
                .map(to_call)
                .collect(),
            input_schema: if is_raw_input {
                first_step.input().schema()
            } else {
                first_step.input_schema()
            },
            output_schema: last_step.schema(),
            merges_states: emits_states
                || last_step.mode().input_mode() == AggregateInputMode::Partial,
            input_mode: if is_raw_input {
                AggregateInputMode::Raw
            } else {
                AggregateInputMode::Partial
            },
            emits_states,
        }
    }

    /// Whether the input has raw rows and the output has final values.
    pub(crate) fn is_raw_to_final(&self) -> bool {
        self.input_mode == AggregateInputMode::Raw && !self.emits_states
    }
}

/// The adaptive operator that replaces a [`StockAggregate`]. See the module documentation.
#[derive(Debug)]
pub(crate) struct AggregateOperator {
    pub(crate) stock: StockAggregate,
    grouping_sets: GroupingSets,
    /// Encodes the group keys, followed by the grouping set id if there is one.
    key_encoder: KeyEncoder,
    /// The calls whose accumulators are updated as each batch arrives.
    streaming_calls: AggregateCallList,
    /// The calls that need their groups' rows buffered, grouped by the input that they share.
    holistic_aggregates: Vec<HolisticAggregate>,
    /// For each output column after the keys, its index among the results of `streaming_calls`
    /// followed by those of `holistic_aggregates`.
    result_indices: Vec<usize>,
}

/// An input batch and, if it is pre-aggregated, the streaming calls' partial states for each row.
pub(crate) type AggregateInput = (RecordBatch, Option<Vec<ArrayRef>>);

impl AggregateOperator {
    /// Consumes every partition of `input`, and returns `output_count` result streams. `input_mode`
    /// says whether the streaming calls receive raw arguments or partial states.
    pub(crate) async fn aggregate_input(
        self: Arc<Self>,
        context: OperatorContext,
        input: Vec<BoxStream<'static, Result<AggregateInput>>>,
        input_mode: AggregateInputMode,
        output_count: usize,
    ) -> Result<Vec<ChunkStream>> {
        let shared_table = Arc::new(PartitionedAggregateTable::new(
            &context,
            &self.key_encoder,
            &self.streaming_calls,
        ));
        let detector = Arc::new(Mutex::new(HotKeyDetector::new(&context.policy)));
        let mut tasks = Vec::new();
        for (partition, mut input) in input.into_iter().enumerate() {
            let mut sink =
                AggregateSink::new(&self, partition, input_mode, &shared_table, &detector)?;
            tasks.push(async move {
                while let Some(batch) = input.try_next().await? {
                    sink.push(batch).await?;
                }
                sink.finish().await
            });
        }
        let sink_outputs = context.stages.run_stage("aggregate: partial", tasks).await?;
        let statistics = detector.lock().compute_statistics();
        self.finalize(&context, sink_outputs, shared_table, statistics, output_count).await
    }
}

#[async_trait]
impl AdaptiveOperator for AggregateOperator {
    fn name(&self) -> &'static str {
        "SkewAggregateExec"
    }

    fn into_node(self: Arc<Self>, driver: Driver) -> Plan {
        Arc::new(SkewAggregateExec { operator: self, driver })
    }

    fn expressions(&self) -> Vec<PhysicalExprRef> {
        let calls = self.stock.calls.iter().flat_map(AggregateCall::input_expressions);
        self.stock.group_by.input_exprs().into_iter().chain(calls).collect()
    }

    async fn start(
        self: Arc<Self>,
        context: OperatorContext,
        inputs: Vec<InputStreams>,
        output_count: usize,
    ) -> Result<Vec<ChunkStream>> {
        let input = inputs
            .into_iter()
            .flatten()
            .map(|batches| batches.map_ok(|batch| (batch, None)).boxed());
        let input_mode = self.stock.input_mode;
        self.aggregate_input(context, input.collect(), input_mode, output_count).await
    }
}

impl fmt::Display for AggregateOperator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let keys = self.stock.group_by.expr().iter().map(|(key, _)| key).join(", ");
        let calls = self.stock.calls.iter().map(|call| call.function.name()).join(", ");
        write!(f, "gby=[{keys}], aggr=[{calls}]")
    }
}
