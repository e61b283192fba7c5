//! The plan nodes of the aggregate.

use std::sync::Arc;

use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::PhysicalGroupBy;

use super::AggregateOperator;
use crate::physical_plan::driver::{Driver, impl_execution_plan};

/// An aggregate in place of the partial and final `AggregateExec`, with the exchange between them.
///
/// ```text
///         ┌─► small states: a table in each partition ─► hash buckets ─┐
/// input ──┤                                                            ├─► output
///         └─► DISTINCT, quantiles, lists: hot groups are salted ───────┘
/// ```
///
/// The output has no known partitioning or ordering. The accessors have the meaning of those of the
/// first `AggregateExec` that it replaces.
#[derive(Debug)]
pub struct SkewAggregateExec {
    pub(super) operator: Arc<AggregateOperator>,
    pub(in crate::physical_plan) driver: Driver,
}

impl SkewAggregateExec {
    /// The input, which the expressions read.
    pub fn input(&self) -> &Arc<dyn ExecutionPlan> {
        &self.driver.inputs[0]
    }

    /// The grouping keys and sets.
    pub fn group_expr(&self) -> &PhysicalGroupBy {
        &self.operator.stock.group_by
    }

    /// The aggregate calls.
    pub fn aggr_expr(&self) -> Vec<Arc<AggregateFunctionExpr>> {
        self.operator.stock.list_functions()
    }

    /// The `FILTER` of each of [`Self::aggr_expr`].
    pub fn filter_expr(&self) -> Vec<Option<PhysicalExprRef>> {
        self.operator.stock.list_filters()
    }
}

impl_execution_plan!(SkewAggregateExec);

/// The step of a cluster's `DISTINCT` aggregate that gives each value a salt, ahead of a shuffle.
#[derive(Debug)]
pub(crate) struct SkewSaltExec {
    pub(in crate::physical_plan) driver: Driver,
}

impl_execution_plan!(SkewSaltExec);
