//! The plan node of the split write.

use std::sync::Arc;

use datafusion::physical_plan::ExecutionPlan;

use super::WriteOperator;
use crate::physical_plan::driver::{Driver, impl_execution_plan};

/// A Hive-partitioned write in place of a `DataSinkExec`. It returns one row, with the number of rows
/// written.
///
/// ```text
/// partition 0 ─┬─► cold value: one file, filled by all partitions ─┬─► publish
/// partition 1 ─┴─► hot value: files of each partition's own ───────┘
/// ```
#[derive(Debug)]
pub struct SkewWriteExec {
    pub(super) operator: Arc<WriteOperator>,
    pub(in crate::physical_plan) driver: Driver,
}

impl SkewWriteExec {
    /// The rows to write.
    pub fn input(&self) -> &Arc<dyn ExecutionPlan> {
        &self.driver.inputs[0]
    }

    /// The names of the columns whose values become directories, outermost first.
    pub fn partition_columns(&self) -> &[String] {
        &self.operator.partition_column_names
    }
}

impl_execution_plan!(SkewWriteExec);
