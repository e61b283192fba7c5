//! The metrics that a task sends to the scheduler.

use ballista_core::serde::protobuf::{ColumnSketch, SuccessfulTask, TaskColumnStats};
use datafusion_skew_report::{Metrics, Operator, TaskSample};
use serde::{Deserialize, Serialize};

/// A [`TaskReport`] is sent as the statistics of this column, which no table has. Ballista stores
/// column statistics with the task and otherwise ignores them. A metric would be logged, with the
/// key values in it.
const REPORT_COLUMN_INDEX: u32 = u32::MAX;

/// One task's metrics, decisions and key samples.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct TaskReport {
    /// The stage's name, which lists its last few operators.
    pub(crate) name: String,
    pub(crate) plan: String,
    /// Excludes the duration and the output size, which the scheduler already knows.
    pub(crate) metrics: Metrics<u64>,
    /// Each operator's `key_profile` is an index into `samples`.
    pub(crate) operators: Vec<Operator>,
    pub(crate) samples: Vec<TaskSample>,
}

impl TaskReport {
    /// Encodes the report as JSON in the statistics of [`REPORT_COLUMN_INDEX`].
    pub(crate) fn to_column_stats(&self) -> Option<TaskColumnStats> {
        let sketch = ColumnSketch { r#type: 0, data: serde_json::to_vec(self).ok()? };
        Some(TaskColumnStats { column: REPORT_COLUMN_INDEX, null_count: 0, sketches: vec![sketch] })
    }

    /// Decodes the report in the column statistics of `task`, if it has one.
    pub(crate) fn from_task(task: &SuccessfulTask) -> Option<Self> {
        let column =
            task.task_column_stats.iter().find(|stats| stats.column == REPORT_COLUMN_INDEX)?;
        serde_json::from_slice(&column.sketches.first()?.data).ok()
    }
}
