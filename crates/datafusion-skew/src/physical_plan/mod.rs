//! The adaptive operators, and their plan nodes.

pub(crate) mod aggregate;
mod driver;
pub(crate) mod join;
pub(crate) mod join_graph;
mod metrics_exec;
pub(crate) mod window;
pub(crate) mod write;

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DataFusionError, Result};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::ExecutionPlan;
use futures::stream::BoxStream;

pub use self::aggregate::SkewAggregateExec;
use self::aggregate::SkewSaltExec;
pub(crate) use self::driver::{Driver, StockPlan, get_driver};
pub use self::join::SkewJoinExec;
pub use self::join_graph::SkewAggregateJoinExec;
pub use self::metrics_exec::SkewMetricsExec;
pub(crate) use self::metrics_exec::{MetricsRole, PartitionCloser, QueryObserver};
pub use self::window::SkewWindowExec;
pub use self::write::SkewWriteExec;

use crate::execution::OperatorContext;
use crate::kernels::{ChunkStream, has_narrow_index, has_unmergeable_dictionary, widen_type};

pub(crate) type Plan = Arc<dyn ExecutionPlan>;

/// One stream for each partition of an input. A partition is executed when it is first polled.
pub(crate) type InputStreams = Vec<BoxStream<'static, Result<RecordBatch>>>;

/// An operator that chooses its strategy at run time. `Display` prints its parameters for
/// `EXPLAIN`.
#[async_trait]
pub(crate) trait AdaptiveOperator: fmt::Debug + fmt::Display + Send + Sync {
    /// The name of its plan node.
    fn name(&self) -> &'static str;

    /// Returns its plan node, which `driver` runs.
    fn into_node(self: Arc<Self>, driver: Driver) -> Plan;

    /// The expressions that it evaluates.
    fn expressions(&self) -> Vec<PhysicalExprRef>;

    /// The dynamic filter that it updates, if any.
    fn dynamic_filter(&self) -> Option<PhysicalExprRef> {
        None
    }

    /// Whether it has one output partition, with every ordering of the operator that it replaces.
    fn maintains_order(&self) -> bool {
        false
    }

    /// Reads `inputs` up to the operator's barrier, and returns `output_count` streams.
    ///
    /// Any row may come from any stream, and no stream waits for another to be polled.
    async fn start(
        self: Arc<Self>,
        context: OperatorContext,
        inputs: Vec<InputStreams>,
        output_count: usize,
    ) -> Result<Vec<ChunkStream>>;
}

/// Why a stock operator is not replaced, as shown to the user.
#[derive(Debug)]
pub(crate) struct SkipReason(pub(crate) String);

/// A planned replacement, or the reason to keep the stock operator.
pub(crate) type PlanResult<T> = std::result::Result<T, SkipReason>;

/// Rejects a `data_type` that the rows of many batches can overflow, and that cannot be widened.
pub(crate) fn check_bufferable_type(data_type: &DataType) -> PlanResult<()> {
    match has_narrow_index(&widen_type(data_type)) || has_unmergeable_dictionary(data_type) {
        true => Err(SkipReason(format!(
            "Arrow cannot re-encode or merge {data_type}, whose indices are under 32 bits wide"
        ))),
        false => Ok(()),
    }
}

/// The prefix of a reason that is an unexpected error, and not a known limit. Tests fail on it.
pub const PLANNING_ERROR_PREFIX: &str = "planning the rewrite failed";

impl From<DataFusionError> for SkipReason {
    fn from(error: DataFusionError) -> Self {
        Self(format!("{PLANNING_ERROR_PREFIX}: {}", error.strip_backtrace()))
    }
}

impl SkipReason {
    /// A call that DataFusion itself rejects is left to the stock operator, which reports that.
    pub(crate) fn from_stock_error(error: DataFusionError) -> Self {
        Self(format!("DataFusion does not support the call: {}", error.strip_backtrace()))
    }
}

impl From<&str> for SkipReason {
    fn from(reason: &str) -> Self {
        Self(reason.into())
    }
}
