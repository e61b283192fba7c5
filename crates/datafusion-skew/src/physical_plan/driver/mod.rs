//! What the plan nodes of all adaptive operators share: their properties, state and execution.

mod claims;
mod fallback;
mod node;
mod stock_plan;

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::DynamicFilterPhysicalExpr;
use datafusion::physical_plan::coop::make_cooperative;
use datafusion::physical_plan::execution_plan::{EvaluationType, SchedulingType};
use datafusion::physical_plan::metrics::{BaselineMetrics, MetricBuilder};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayFormatType, ExecutionPlanProperties, Partitioning, PlanProperties, StatisticsArgs,
    StatisticsContext,
};
use futures::future::BoxFuture;
use futures::stream::{self, poll_fn};
use futures::{FutureExt, StreamExt, TryStreamExt};

use self::claims::PartitionClaims;
pub(crate) use self::node::get_driver;
pub(super) use self::node::impl_execution_plan;
pub(crate) use self::stock_plan::StockPlan;
use super::{AdaptiveOperator, InputStreams, Plan};
use crate::SkewConfig;
use crate::execution::OperatorContext;
use crate::execution::yield_after_time_slice;
use crate::kernels::{Chunk, ChunkStream, estimate_data_size};
use crate::metrics::{
    KeySampler, OperatorMetrics, exclude_from_compute_time, measure_compute_time,
};

/// Runs an [`AdaptiveOperator`] in place of a stock operator and its exchanges.
///
/// ```text
/// input partitions     the operator's stages, in spawned tasks      output partitions
///   0 ──┐                                                             ┌── 0
///   1 ──┼──► read to the barrier ─► statistics ─► decision ─► ... ────┼── 1
///   2 ──┘                                                             └── 2
/// ```
///
/// It has as many partitions as the operator that it replaces, and no known partitioning. It has an
/// ordering only if [`AdaptiveOperator::maintains_order`].
pub(crate) struct Driver {
    pub(super) operator: Arc<dyn AdaptiveOperator>,
    pub(super) inputs: Vec<Plan>,
    pub(super) stock: Arc<StockPlan>,
    pub(super) properties: Arc<PlanProperties>,
    /// The planner's estimates for the operator that was replaced.
    pub(super) statistics: Arc<Statistics>,
    pub(crate) metrics: Arc<OperatorMetrics>,
    config: Arc<SkewConfig>,
    claims: PartitionClaims,
}

impl Driver {
    /// Returns the plan node that runs `operator` over `inputs` in place of `stock`.
    pub(crate) fn create_node(
        operator: Arc<dyn AdaptiveOperator>,
        inputs: Vec<Plan>,
        stock: StockPlan,
        config: Arc<SkewConfig>,
        key_sampler: Option<Arc<KeySampler>>,
    ) -> Result<Plan> {
        let replaced = &stock.root;
        let mut equivalences = replaced.equivalence_properties().clone();
        if !operator.maintains_order() {
            equivalences.clear_orderings();
        }
        let partition_count = replaced.output_partitioning().partition_count();
        if partition_count > 1 {
            equivalences.clear_per_partition_constants();
        }
        let properties = PlanProperties::new(
            equivalences,
            Partitioning::UnknownPartitioning(partition_count),
            replaced.pipeline_behavior(),
            replaced.boundedness(),
        )
        .with_evaluation_type(EvaluationType::Eager)
        .with_scheduling_type(SchedulingType::Cooperative);
        let driver = Self {
            operator: Arc::clone(&operator),
            inputs,
            properties: Arc::new(properties),
            statistics: StatisticsContext::new()
                .compute(replaced.as_ref(), &StatisticsArgs::new())?,
            stock: Arc::new(stock),
            metrics: OperatorMetrics::new(key_sampler),
            config,
            claims: PartitionClaims::default(),
        };
        Ok(operator.into_node(driver))
    }

    /// Returns a copy of the node over `inputs`. It adds to the same metrics, since an engine may
    /// run a copy of the plan that it was given.
    pub(super) fn replace_inputs(&self, inputs: Vec<Plan>) -> Plan {
        self.copy_node(inputs, Arc::clone(&self.metrics))
    }

    /// Returns a copy of the node that has not run.
    pub(super) fn reset_state(&self) -> Plan {
        self.reset_dynamic_filter();
        self.copy_node(self.inputs.clone(), OperatorMetrics::new(self.metrics.key_sampler.clone()))
    }

    fn copy_node(&self, inputs: Vec<Plan>, metrics: Arc<OperatorMetrics>) -> Plan {
        Arc::clone(&self.operator).into_node(Self {
            operator: Arc::clone(&self.operator),
            inputs,
            stock: Arc::clone(&self.stock),
            properties: Arc::clone(&self.properties),
            statistics: Arc::clone(&self.statistics),
            metrics,
            config: Arc::clone(&self.config),
            claims: PartitionClaims::default(),
        })
    }

    /// Opens the dynamic filter. An execution that swaps sides or spills publishes none, so the
    /// probe scan would otherwise keep filtering by the keys of the execution before.
    fn reset_dynamic_filter(&self) {
        let filter = self.operator.dynamic_filter();
        let filter = filter.as_ref().and_then(|filter| filter.downcast_ref());
        filter.into_iter().for_each(DynamicFilterPhysicalExpr::reset);
    }

    /// Returns the operator's work up to its barrier, which yields a stream for each partition.
    fn start_execution(
        &self,
        task_context: Arc<TaskContext>,
    ) -> BoxFuture<'static, Result<Vec<ChunkStream>>> {
        self.reset_dynamic_filter();
        self.metrics.decision_slots.lock().clear();
        let inputs = self.inputs.iter().map(|input| create_input_streams(input, &task_context));
        let inputs = inputs.collect();
        let (operator, stock) = (Arc::clone(&self.operator), Arc::clone(&self.stock));
        let (config, metrics) = (Arc::clone(&self.config), Arc::clone(&self.metrics));
        let context = OperatorContext::new(operator.name(), config, task_context, metrics);
        let output_count = self.properties.partitioning.partition_count();
        let start = async move {
            if fallback::is_required(&stock, &context) {
                return fallback::start(&stock, &*operator, &context, inputs, output_count);
            }
            operator.start(context, inputs, output_count).await
        };
        start.boxed()
    }

    pub(super) fn execute(
        &self,
        partition: usize,
        task_context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let batch_size = task_context.session_config().batch_size().max(1);
        let partition_count = self.properties.partitioning.partition_count();
        let chunks = self.claims.claim(self.operator.name(), partition, partition_count, || {
            self.start_execution(task_context)
        })?;
        let schema = Arc::clone(self.properties.eq_properties.schema());
        let slices =
            chunks.map_ok(move |chunk| stream::iter(chunk.into_slices(batch_size).map(Ok)));
        let batches = slices.try_flatten().map(move |slice: Result<Chunk>| -> Result<_> {
            Ok(stream::iter(slice?.into_batches(&schema)?).map(Ok))
        });
        let mut batches = yield_after_time_slice(batches.try_flatten().boxed());

        let baseline = BaselineMetrics::new(&self.metrics.standard, partition);
        // `BaselineMetrics::record_poll` would count a join's whole table for each output batch.
        let output_bytes = MetricBuilder::new(&self.metrics.standard).output_bytes(partition);
        let measured = poll_fn(move |cx| {
            let poll =
                measure_compute_time(baseline.elapsed_compute(), || batches.poll_next_unpin(cx));
            poll.map_ok(|batch: RecordBatch| {
                baseline.record_output(batch.num_rows());
                baseline.output_batches().add(1);
                output_bytes
                    .add(estimate_data_size(batch.columns(), batch.num_rows()).byte_count as usize);
                batch
            })
        });
        let schema = Arc::clone(self.properties.eq_properties.schema());
        Ok(make_cooperative(Box::pin(RecordBatchStreamAdapter::new(schema, measured))))
    }

    /// Writes the node's line of `EXPLAIN`, with its decisions once it has run.
    pub(super) fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let name = self.operator.name();
        if format != DisplayFormatType::TreeRender {
            write!(f, "{name}: ")?;
        }
        write!(f, "{}", self.operator)?;
        for slot in self.metrics.decision_slots.lock().iter() {
            match &*slot.decision.lock() {
                Some(decision) if slot.operator_name == name => write!(f, ", {decision}")?,
                Some(decision) => write!(f, ", {}=({decision})", slot.operator_name)?,
                None => {}
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver").field("inputs", &self.inputs).finish_non_exhaustive()
    }
}

/// Returns a stream for each partition of `plan`, which executes that partition when first polled.
fn create_input_streams(plan: &Plan, task_context: &Arc<TaskContext>) -> InputStreams {
    let create_stream = |partition| {
        let (plan, task_context) = (Arc::clone(plan), Arc::clone(task_context));
        let stream = async move { plan.execute(partition, task_context).map(make_cooperative) };
        let mut stream = yield_after_time_slice(stream::once(stream).try_flatten().boxed());
        poll_fn(move |cx| exclude_from_compute_time(|| stream.poll_next_unpin(cx))).boxed()
    };
    (0..plan.output_partitioning().partition_count()).map(create_stream).collect()
}
