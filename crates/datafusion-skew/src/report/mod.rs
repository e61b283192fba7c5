//! The [`Report`] of a query, and its parts.

pub(crate) mod builder;
#[cfg(feature = "prometheus")]
pub(crate) mod collector;
mod history;
mod query;

pub(crate) use history::QueryHistory;
pub(crate) use query::QueryTracker;

pub use datafusion_skew_report::{
    AdaptiveRead, Balance, Cause, CriticalPath, Exchange, FORMAT_VERSION, Finding, Grade,
    InputMetrics, InputStatistics, Key, KeyProfile, KeyUse, Metrics, Operator, OutputMetrics,
    Report, Rewrite, Shape, ShuffleReadMetrics, ShuffleWriteMetrics, Size, Stage, StageBalance,
    Status, Task, TaskSummary,
};
