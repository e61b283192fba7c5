//! The optimizer rules, which replace stock operators with adaptive ones and instrument the plan.

mod distribute_by;
mod instrumentation;
mod key_sampling;
mod required_properties;
mod rewrite;
mod skew_rule;
mod window_filter;
mod write_order;

pub(crate) use distribute_by::DistributeByRule;
pub(crate) use required_properties::strip_exchanges;
pub use skew_rule::SkewRule;
pub(crate) use skew_rule::rewrite_task_plan;
pub use window_filter::WindowFilterRule;
pub(crate) use write_order::WriteOrderRule;
