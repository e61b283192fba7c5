//! `dfskew` as a user runs it. It is one test binary, since each links DataFusion.

mod commands;
mod fixtures;
mod process;
mod tables;
