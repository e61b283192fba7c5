//! One-line error messages, and exit codes.

use std::fmt;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use datafusion::common::DataFusionError;
use itertools::Itertools;

/// An error that has its own exit code.
#[derive(Debug, Clone, Copy)]
pub(crate) enum ExitReason {
    Skew = 3,
    Interrupted = 130,
}

impl fmt::Display for ExitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Skew => "skew was found, and --fail-on-skew is set",
            Self::Interrupted => "the query was cancelled",
        })
    }
}

impl std::error::Error for ExitReason {}

/// Prints the error in `outcome`, if any, and returns the exit code. A broken pipe counts as
/// success, because the reader needs no more output.
pub(crate) fn report_outcome(outcome: anyhow::Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    let mut causes = Vec::new();
    for cause in error.chain() {
        // DataFusion's messages already include their sources.
        if let Some(error) = cause.downcast_ref::<DataFusionError>() {
            causes.push(format_error(error));
            break;
        }
        causes.push(cause.to_string());
    }
    print_to_stderr(&format!("error: {}", to_single_line(&causes.join(": "))));
    error.downcast_ref::<ExitReason>().map_or(ExitCode::FAILURE, |&exit| ExitCode::from(exit as u8))
}

/// Exits after printing help as clap does, or an argument error without the usage text.
pub(crate) fn exit_on_usage_error(error: &clap::Error) -> ! {
    let text = error.to_string();
    let Some((message, _)) = text.split_once("\n\n").filter(|_| text.starts_with("error:")) else {
        error.exit()
    };
    print_to_stderr(&to_single_line(message));
    std::process::exit(error.exit_code())
}

/// Writes `line` to standard error. Write errors are ignored, since it may be closed.
pub fn print_to_stderr(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Writes `message` to standard error as a one-line warning.
pub(crate) fn print_warning(message: &str) {
    print_to_stderr(&format!("warning: {}", to_single_line(message)));
}

/// Formats `error` without DataFusion's category prefixes and backtrace.
fn format_error(error: &DataFusionError) -> String {
    match error {
        DataFusionError::Context(context, cause) => format!("{context}: {}", format_error(cause)),
        DataFusionError::Diagnostic(_, cause) => format_error(cause),
        DataFusionError::Shared(cause) => format_error(cause),
        DataFusionError::SQL(cause, _) => cause.to_string(),
        DataFusionError::Plan(message)
        | DataFusionError::Execution(message)
        | DataFusionError::Configuration(message) => message.clone(),
        other => other.strip_backtrace(),
    }
}

/// Replaces control characters with spaces. Messages quote user input, which must not break the
/// line or send escape sequences to the terminal.
fn to_single_line(text: &str) -> String {
    text.split(char::is_control).map(str::trim).filter(|part| !part.is_empty()).join(" ")
}
