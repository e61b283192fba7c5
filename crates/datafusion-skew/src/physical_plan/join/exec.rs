//! The plan node of the join.

use std::sync::Arc;

use datafusion::common::{JoinType, NullEquality};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::utils::JoinFilter;

use super::JoinOperator;
use crate::physical_plan::driver::{Driver, impl_execution_plan};

/// An equi-join in place of a `HashJoinExec` or a `SortMergeJoinExec`, with its exchanges and sorts.
///
/// ```text
/// left ──► one hash table, built by all partitions ◄── right, read by any partition ──► output
/// ```
///
/// The probe side is not shuffled, so a hot key's rows are spread over all partitions. The output has
/// no known partitioning or ordering. The accessors have the meaning of `HashJoinExec`'s.
#[derive(Debug)]
pub struct SkewJoinExec {
    pub(super) operator: Arc<JoinOperator>,
    pub(in crate::physical_plan) driver: Driver,
}

impl SkewJoinExec {
    /// The left input. It is the build side, unless the right one proves smaller at run time.
    pub fn left(&self) -> &Arc<dyn ExecutionPlan> {
        &self.driver.inputs[0]
    }

    /// The right input.
    pub fn right(&self) -> &Arc<dyn ExecutionPlan> {
        &self.driver.inputs[1]
    }

    /// The pairs of keys that must be equal, over the left and the right input.
    pub fn on(&self) -> &[(PhysicalExprRef, PhysicalExprRef)] {
        &self.operator.stock.on
    }

    /// Which rows the join returns.
    pub fn join_type(&self) -> &JoinType {
        &self.operator.stock.join_type
    }

    /// The condition that a pair of rows with equal keys must also meet.
    pub fn filter(&self) -> Option<&JoinFilter> {
        self.operator.stock.filter.as_ref()
    }

    /// Whether NULL keys match each other.
    pub fn null_equality(&self) -> NullEquality {
        self.operator.stock.null_equality
    }

    /// Whether it is the anti join of a `NOT IN`, which a NULL in the list empties.
    pub fn is_null_aware(&self) -> bool {
        self.operator.stock.null_aware
    }

    /// The indices of the returned columns among those of both inputs, if it does not return all.
    pub fn projection(&self) -> Option<&[usize]> {
        self.operator.stock.projection.as_deref()
    }
}

impl_execution_plan!(SkewJoinExec);
