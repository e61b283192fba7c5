//! The code of the `dfskew` program. What is public is what `dfskew-cluster` shares with it, and
//! may change in any release.

#[cfg(target_os = "linux")]
mod allocator;
mod cluster;
mod commands;
mod failure;
mod interrupt;
mod output;
mod program;
mod progress;
mod query;
mod report_outputs;
mod script;
mod session;
mod stores;
mod tables;

pub use cluster::Cluster;
pub use commands::{Command, run};
pub use failure::print_to_stderr;
pub use program::main;
pub use session::parse_size;
pub use stores::create_runtime_builder;
