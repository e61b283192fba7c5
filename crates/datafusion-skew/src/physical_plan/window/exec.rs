//! The plan node of the window.

use std::sync::Arc;

use datafusion::physical_expr::{PhysicalExprRef, PhysicalSortExpr};
use datafusion::physical_plan::ExecutionPlan;

use super::WindowOperator;
use crate::physical_plan::driver::{Driver, impl_execution_plan};

/// Windows over the same partitions, in place of their stock nodes, the projections between and above
/// those, and the exchange and sort below.
///
/// ```text
///         ┌─► cold partitions, in hash buckets ────┐
/// input ──┤                                        ├─► sort ─► evaluate ─► output
///         └─► hot partitions, in ranges of the key ┘
/// ```
///
/// The output has no known partitioning, and an ordering only without `PARTITION BY`.
#[derive(Debug)]
pub struct SkewWindowExec {
    pub(super) operator: Arc<WindowOperator>,
    pub(in crate::physical_plan) driver: Driver,
}

impl SkewWindowExec {
    /// The input, which the keys read.
    pub fn input(&self) -> &Arc<dyn ExecutionPlan> {
        &self.driver.inputs[0]
    }

    /// The `PARTITION BY` of all calls.
    pub fn partition_keys(&self) -> &[PhysicalExprRef] {
        &self.operator.partition_keys
    }

    /// The longest `ORDER BY` of any call. It is empty if all calls aggregate whole partitions.
    pub fn sort_keys(&self) -> &[PhysicalSortExpr] {
        &self.operator.sort_keys
    }

    /// The name of each call's function, in the order of evaluation.
    pub fn function_names(&self) -> impl Iterator<Item = &str> {
        self.operator.steps.iter().flat_map(|step| &step.calls).map(|call| call.name.as_str())
    }
}

impl_execution_plan!(SkewWindowExec);
