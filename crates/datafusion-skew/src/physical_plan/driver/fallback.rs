//! Run-time fallback to the stock operators, when memory is limited and spilling is disabled.
//!
//! An adaptive operator buffers rows where the stock one keeps only states, so it may need more
//! memory. If it cannot spill, the stock plan runs instead, on the same input streams.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, internal_err};
use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::ensure_requirements::EnsureRequirements;
use datafusion::physical_optimizer::output_requirements::{
    OutputRequirementExec, OutputRequirements,
};
use datafusion::physical_optimizer::sanity_checker::check_plan_tree_sanity;
use datafusion::physical_optimizer::update_aggr_exprs::OptimizeAggregateOrder;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_plan::{
    Distribution, ExecutionPlanProperties, StatisticsArgs, StatisticsContext,
};
use datafusion_skew_core::{Decision, Strategy};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;

use super::stock_plan::{StockPlan, replace_descendants};
use crate::execution::OperatorContext;
use crate::kernels::{Chunk, ChunkStream};
use crate::physical_plan::{AdaptiveOperator, InputStreams, Plan};

/// An operator's estimated memory is this many times its input's size, plus `FIXED_OVERHEAD_BYTES`.
const INPUT_MEMORY_FACTOR: usize = 3;
const FIXED_OVERHEAD_BYTES: usize = 16 << 20;
/// The assumed size of a value of a variable-width type.
const DEFAULT_VALUE_BYTES: usize = 48;

/// Whether `stock` must run: nothing can spill, and the planner's estimate of the input does not fit
/// the memory pool.
pub(super) fn is_required(stock: &StockPlan, context: &OperatorContext) -> bool {
    let pool = context.task_context().memory_pool();
    let MemoryLimit::Finite(limit) = pool.memory_limit() else { return false };
    if !stock.is_fallback || context.task_context().runtime_env().disk_manager.tmp_files_enabled() {
        return false;
    }
    let estimate_bytes = |input: &Plan| {
        let schema = input.schema();
        let widths = (schema.fields().iter())
            .map(|field| field.data_type().primitive_width().unwrap_or(DEFAULT_VALUE_BYTES));
        estimate_max_row_count(input)?.checked_mul(INPUT_MEMORY_FACTOR * widths.sum::<usize>())
    };
    let required_bytes = (stock.inputs.iter())
        .try_fold(FIXED_OVERHEAD_BYTES, |sum, input| sum.checked_add(estimate_bytes(input)?));
    required_bytes.is_none_or(|bytes| bytes > limit.saturating_sub(pool.reserved()))
}

/// Runs `stock` in place of `operator`, and returns `output_count` streams.
pub(super) fn start(
    stock: &StockPlan,
    operator: &dyn AdaptiveOperator,
    context: &OperatorContext,
    inputs: Vec<InputStreams>,
    output_count: usize,
) -> Result<Vec<ChunkStream>> {
    let reason = "the input may not fit the memory limit, and spilling is disabled";
    context.record_decision(Decision::new(Strategy::Stock, reason));
    let task_context = context.task_context();
    let plan = build_plan(stock, inputs, operator.maintains_order(), task_context)?;
    let create_output = |first_partition| {
        let partitions =
            (first_partition..plan.output_partitioning().partition_count()).step_by(output_count);
        let streams = partitions.map(|partition| plan.execute(partition, Arc::clone(task_context)));
        // The stock plan owns its exchanges' tasks, so it must live as long as its streams.
        let owner = Arc::clone(&plan);
        let chunks =
            stream::select_all(streams.collect::<Result<Vec<_>>>()?).map_ok(move |batch| {
                let _ = &owner;
                Chunk::new(batch.columns().to_vec(), batch.num_rows())
            });
        Ok(context.stages.instrument_output(chunks.boxed()))
    };
    (0..output_count).map(create_output).collect()
}

/// Builds the stock plan over the streams of `inputs`. They have no partitioning or ordering, so the
/// plan's requirements are enforced again.
fn build_plan(
    stock: &StockPlan,
    inputs: Vec<InputStreams>,
    maintains_order: bool,
    task_context: &TaskContext,
) -> Result<Plan> {
    let mut leaves = Vec::new();
    for (input, streams) in stock.inputs.iter().zip(inputs) {
        let to_partition = |stream| {
            Arc::new(OneShotPartition { schema: input.schema(), stream: Mutex::new(Some(stream)) })
                as _
        };
        let partitions = streams.into_iter().map(to_partition).collect();
        let leaf = StreamingTableExec::try_new(input.schema(), partitions, None, [], false, None)?;
        leaves.push((input, Arc::new(leaf) as Plan));
    }
    let mut plan = reset_plan_states(replace_descendants(&stock.root, &leaves)?)?;
    if maintains_order {
        let ordering = stock.root.output_ordering().cloned().map(Into::into);
        plan = Arc::new(OutputRequirementExec::new(
            plan,
            ordering,
            Distribution::SinglePartition,
            None,
        ));
    }
    let rules: [&dyn PhysicalOptimizerRule; 3] = [
        &EnsureRequirements::new(),
        &OptimizeAggregateOrder::new(),
        &OutputRequirements::new_remove_mode(),
    ];
    let options = task_context.session_config().options();
    let plan = rules.iter().try_fold(plan, |plan, rule| rule.optimize(plan, options))?;
    check_plan_tree_sanity(&plan, &options.optimizer).map(|()| plan)
}

/// Returns the maximum estimated row count of `plan` and its descendants, or `None` if a leaf has
/// no estimate.
fn estimate_max_row_count(plan: &Plan) -> Option<usize> {
    let statistics =
        StatisticsContext::new().compute(plan.as_ref(), &StatisticsArgs::new()).ok()?;
    let child_estimates: Option<Vec<_>> =
        plan.children().into_iter().map(estimate_max_row_count).collect();
    child_estimates?.into_iter().chain(statistics.num_rows.get_value().copied()).max()
}

/// Adapts an input stream to a [`PartitionStream`] that can be executed once.
struct OneShotPartition {
    schema: SchemaRef,
    stream: Mutex<Option<BoxStream<'static, Result<RecordBatch>>>>,
}

impl fmt::Debug for OneShotPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("OneShotPartition")
    }
}

impl PartitionStream for OneShotPartition {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let stream = self.stream.lock().take().unwrap_or_else(|| {
            stream::iter([internal_err!("an input of the stock fallback was executed twice")])
                .boxed()
        });
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.schema), stream))
    }
}
