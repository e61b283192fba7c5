//! Runs SQL logic tests in each mode of `datafusion-skew`, and compares query results.
//!
//! `dfskew test`, `dfskew compare` and the project's own tests use this crate.

mod comparison;
mod inspector;
mod plan_properties;
mod runner;
mod script;

pub use comparison::{collect_with_schema, find_difference};
pub use inspector::{Observations, PlanInspector, REWRITES};
pub use runner::{Variant, complete_file, format_rows, run_file};
