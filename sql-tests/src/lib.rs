//! Table registration, shared by the timing programs and the tests.

mod tables;

pub use tables::register_tables;
