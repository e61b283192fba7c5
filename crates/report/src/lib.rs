//! The report of one query's run: its stages and tasks under Spark's names, its keys, and the
//! findings derived from them. It can be written as text, JSON, HTML and a Spark event log.
//!
//! This crate does not depend on DataFusion, so tools can read saved reports cheaply.

mod balance;
mod diagnosis;
mod event_log;
mod exchange;
mod finding;
#[cfg(feature = "html")]
mod html;
mod key_sample;
mod keys;
mod model;
mod summary;
mod task;
mod task_sample;
mod text;

pub use balance::{Balance, Grade, StageBalance};
pub use diagnosis::Thresholds;
pub use exchange::{AdaptiveRead, Exchange};
pub use finding::{Cause, Finding};
pub use key_sample::{KeySample, SampledInput, SampledKey};
pub use keys::{Key, KeyProfile, KeyUse, Shape};
pub use model::{
    CriticalPath, FORMAT_VERSION, InputStatistics, Operator, Report, Rewrite, Size, Stage, Status,
};
pub use summary::TaskSummary;
pub use task::{
    InputMetrics, Metrics, OutputMetrics, ShuffleReadMetrics, ShuffleWriteMetrics, Task,
};
pub use task_sample::TaskSample;

/// Implements `Display` for an enum, using its variants' JSON names.
macro_rules! display_as_json {
    ($type:ty) => {
        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                serde::Serialize::serialize(self, f)
            }
        }
    };
}
use display_as_json;
