//! The plan node of an aggregate over a join.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{JoinType, NullEquality};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_plan::aggregates::PhysicalGroupBy;
use datafusion::physical_plan::joins::utils::JoinFilter;

use super::AggregateOverJoin;
use crate::physical_plan::driver::{Driver, impl_execution_plan};

/// An aggregate and the equi-join below it. If the join fans out, its sides are aggregated first.
///
/// ```text
/// left ───► partial groups ─┐
///                           ├─► join ─► states, scaled by the pairs' row counts ─► output
/// right ──► partial groups ─┘
/// ```
///
/// Its children are the join's inputs. The accessors have the meaning of those of
/// [`SkewJoinExec`](crate::SkewJoinExec) and [`SkewAggregateExec`](crate::SkewAggregateExec).
#[derive(Debug)]
pub struct SkewAggregateJoinExec {
    pub(super) operator: Arc<AggregateOverJoin>,
    pub(in crate::physical_plan) driver: Driver,
}

impl SkewAggregateJoinExec {
    /// The pairs of keys that must be equal, over the left and the right input.
    pub fn on(&self) -> &[(PhysicalExprRef, PhysicalExprRef)] {
        &self.operator.join.stock.on
    }

    /// Which rows the join returns.
    pub fn join_type(&self) -> &JoinType {
        &self.operator.join.stock.join_type
    }

    /// The condition that a pair of rows with equal keys must also meet.
    pub fn filter(&self) -> Option<&JoinFilter> {
        self.operator.join.stock.filter.as_ref()
    }

    /// Whether NULL keys match each other.
    pub fn null_equality(&self) -> NullEquality {
        self.operator.join.stock.null_equality
    }

    /// The schema of the join's rows, which the aggregate's expressions read.
    pub fn join_schema(&self) -> &SchemaRef {
        &self.operator.aggregate.stock.input_schema
    }

    /// The grouping keys and sets.
    pub fn group_expr(&self) -> &PhysicalGroupBy {
        &self.operator.aggregate.stock.group_by
    }

    /// The aggregate calls.
    pub fn aggr_expr(&self) -> Vec<Arc<AggregateFunctionExpr>> {
        self.operator.aggregate.stock.list_functions()
    }

    /// The `FILTER` of each of [`Self::aggr_expr`].
    pub fn filter_expr(&self) -> Vec<Option<PhysicalExprRef>> {
        self.operator.aggregate.stock.list_filters()
    }
}

impl_execution_plan!(SkewAggregateJoinExec);
