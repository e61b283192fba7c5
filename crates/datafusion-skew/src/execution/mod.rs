//! How an operator runs: its context, its parallel stages and cooperative yielding.

mod concat_parallel;
mod context;
mod coop;
mod stages;

pub(crate) use concat_parallel::concat_parallel;
pub(crate) use context::OperatorContext;
pub(crate) use coop::{yield_after_time_slice, yield_to_run_queue};
pub(crate) use stages::{StageRunner, assign_to_tasks};
