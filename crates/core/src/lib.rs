//! The run-time statistics of `datafusion-skew`, and the policy that turns them into decisions.
//!
//! This crate does not depend on DataFusion and never sees a key's value. Keys are identified by
//! 64-bit hashes. A collision is harmless, because statistics affect the speed of a query and never
//! its result.

mod assignment;
mod decision;
mod layout;
mod policy;
mod sample;
mod sketch;
mod statistics;

pub use assignment::{assign_longest_first, estimate_makespan};
pub use decision::{Decision, Strategy};
pub use layout::{ShuffleBlockId, ShuffleInput, StageLayout};
pub use policy::{HotKeys, MIN_VIRTUAL_PARTITION_COUNT, Policy};
pub use sample::sample_stratified_indices;
pub use sketch::HeavyHitterSketch;
pub use statistics::{DataSize, HeavyKey, RuntimeStatistics};
