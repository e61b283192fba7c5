//! The [`ExecutionPlan`](datafusion::physical_plan::ExecutionPlan) implementation that all adaptive
//! plan nodes share.

use super::Driver;
use crate::physical_plan::{
    Plan, SkewAggregateExec, SkewAggregateJoinExec, SkewJoinExec, SkewSaltExec, SkewWindowExec,
    SkewWriteExec,
};

/// Returns the driver of `plan`, if it is the node of an adaptive operator.
pub(crate) fn get_driver(plan: &Plan) -> Option<&Driver> {
    (plan.downcast_ref::<SkewJoinExec>().map(|node| &node.driver))
        .or_else(|| plan.downcast_ref::<SkewAggregateExec>().map(|node| &node.driver))
        .or_else(|| plan.downcast_ref::<SkewAggregateJoinExec>().map(|node| &node.driver))
        .or_else(|| plan.downcast_ref::<SkewWindowExec>().map(|node| &node.driver))
        .or_else(|| plan.downcast_ref::<SkewWriteExec>().map(|node| &node.driver))
        .or_else(|| plan.downcast_ref::<SkewSaltExec>().map(|node| &node.driver))
}

/// Implements `ExecutionPlan` for a struct whose field `driver` is a [`Driver`]. The struct must
/// also be listed in [`get_driver`].
macro_rules! impl_execution_plan {
    ($node:ty) => {
        const _: () = {
            use std::fmt;
            use std::sync::Arc;

            use datafusion::common::tree_node::TreeNodeRecursion;
            use datafusion::common::{Result, Statistics};
            use datafusion::execution::{SendableRecordBatchStream, TaskContext};
            use datafusion::physical_expr::PhysicalExprRef;
            use datafusion::physical_plan::metrics::MetricsSet;
            use datafusion::physical_plan::{
                DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, StatisticsArgs,
                apply_expression_roots,
            };
            use $crate::physical_plan::Plan;

            impl DisplayAs for $node {
                fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
                    self.driver.fmt_as(format, f)
                }
            }

            impl ExecutionPlan for $node {
                fn name(&self) -> &str {
                    self.driver.operator.name()
                }

                fn properties(&self) -> &Arc<PlanProperties> {
                    &self.driver.properties
                }

                fn children(&self) -> Vec<&Plan> {
                    self.driver.inputs.iter().collect()
                }

                fn apply_expressions(
                    &self,
                    visit: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
                ) -> Result<TreeNodeRecursion> {
                    let expressions = self.driver.operator.expressions().into_iter();
                    apply_expression_roots(
                        expressions.chain(self.dynamic_expressions_produced()),
                        visit,
                    )
                }

                fn dynamic_expressions_produced(&self) -> Vec<PhysicalExprRef> {
                    self.driver.operator.dynamic_filter().into_iter().collect()
                }

                fn with_new_children(self: Arc<Self>, inputs: Vec<Plan>) -> Result<Plan> {
                    Ok(self.driver.replace_inputs(inputs))
                }

                fn reset_state(self: Arc<Self>) -> Result<Plan> {
                    Ok(self.driver.reset_state())
                }

                fn statistics_from_inputs(
                    &self,
                    _: &[Arc<Statistics>],
                    arguments: &StatisticsArgs,
                ) -> Result<Arc<Statistics>> {
                    Ok(match arguments.partition() {
                        None => Arc::clone(&self.driver.statistics),
                        Some(_) => Arc::new(Statistics::new_unknown(&self.schema())),
                    })
                }

                fn metrics(&self) -> Option<MetricsSet> {
                    Some(self.driver.metrics.standard.clone_inner())
                }

                fn execute(
                    &self,
                    partition: usize,
                    task_context: Arc<TaskContext>,
                ) -> Result<SendableRecordBatchStream> {
                    self.driver.execute(partition, task_context)
                }

                /// Encodes the stock operators that this node replaced.
                #[cfg(feature = "proto")]
                fn try_to_proto(
                    &self,
                    encoder: &datafusion_physical_plan::proto::ExecutionPlanEncodeCtx<'_>,
                ) -> Result<Option<datafusion_proto_models::protobuf::PhysicalPlanNode>> {
                    let stock = self.driver.stock.restore(&self.driver.inputs)?;
                    encoder.encode_child(&stock).map(Some)
                }
            }
        };
    };
}
pub(in crate::physical_plan) use impl_execution_plan;
