//! Makes [Apache DataFusion](https://datafusion.apache.org) fast on skewed data, with one builder
//! call and no change to any SQL.
//!
//! ```
//! use datafusion::execution::SessionStateBuilder;
//! use datafusion::prelude::SessionContext;
//! use datafusion_skew::SessionStateBuilderExt;
//!
//! let state = SessionStateBuilder::new().with_default_features().with_skew().build();
//! let context = SessionContext::new_with_state(state);
//! ```
//!
//! [`SkewRule`] replaces joins, aggregates, windows and partitioned writes with adaptive operators.
//! Their plan nodes are [`SkewJoinExec`], [`SkewAggregateExec`], [`SkewAggregateJoinExec`],
//! [`SkewWindowExec`] and [`SkewWriteExec`]. Each reads statistics from the rows of the running
//! query, and picks its strategy from them. The statistics choose the speed and never the answer:
//! the rows are those of stock DataFusion.
//!
//! Settings are `SET skew.*`; see [`SkewConfig`]. `EXPLAIN ANALYZE` shows each decision, and
//! [`report()`] gives every stage's tasks, the hot keys and the findings of a plan that has run.

mod aggregation;
mod config;
pub mod distributed;
mod execution;
mod hash_table;
mod kernels;
mod memory;
mod metrics;
mod optimizer;
mod physical_plan;
pub mod report;
mod session;
mod shuffle;
mod sort;
mod table_functions;

pub use config::{Mode, SkewConfig};
pub use metrics::{SpawnTracer, profile_keys};
pub use optimizer::SkewRule;
pub use physical_plan::write::WriteTracker;
pub use physical_plan::{
    PLANNING_ERROR_PREFIX, SkewAggregateExec, SkewAggregateJoinExec, SkewJoinExec, SkewMetricsExec,
    SkewWindowExec, SkewWriteExec,
};
pub use report::builder::report;
#[cfg(feature = "prometheus")]
pub use report::collector::SkewCollector;
pub use session::SessionStateBuilderExt;
