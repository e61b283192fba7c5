//! From a command line to an exit code.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use datafusion::common::runtime::set_join_set_tracer;
use datafusion_skew::SpawnTracer;

use crate::failure;

/// Deeply nested SQL becomes deeply nested calls in DataFusion's planner and streams.
const STACK_BYTES: usize = 64 << 20;
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

/// Parses the arguments, runs `execute` on them, and prints its error as one line.
pub fn main<C: Parser + Send + 'static>(
    execute: impl AsyncFnOnce(C) -> Result<()> + Send + 'static,
) -> ExitCode {
    let command = C::try_parse().unwrap_or_else(|error| failure::exit_on_usage_error(&error));
    let program = move || {
        set_join_set_tracer(&SpawnTracer)?;
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .enable_all()
            .thread_stack_size(STACK_BYTES)
            .build()?;
        let result = runtime.block_on(execute(command));
        match result {
            // A shutdown that does not wait detaches threads as they end. glibc's `pthread_detach`
            // can then read a stack that is already unmapped, and crash.
            Ok(()) => std::mem::forget(runtime),
            // The tasks of a query that did not end own its spill files.
            Err(_) => runtime.shutdown_timeout(SHUTDOWN_TIMEOUT),
        }
        result
    };
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(program);
    match thread.map(std::thread::JoinHandle::join) {
        Ok(Ok(result)) => failure::report_outcome(result),
        Ok(Err(panic)) => std::panic::resume_unwind(panic),
        Err(error) => failure::report_outcome(Err(error.into())),
    }
}
