//! Running the `dfskew` binary.

use std::path::Path;
use std::process::{Command, Output, Stdio};

pub(crate) fn create_command(directory: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_dfskew"));
    command.current_dir(directory).args(arguments).stdin(Stdio::null());
    command
}

pub(crate) fn decode_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

/// Returns the standard output and the standard error of a command that must succeed.
pub(crate) fn run_and_get_streams(directory: &Path, arguments: &[&str]) -> (String, String) {
    let Output { status, stdout, stderr } = create_command(directory, arguments).output().unwrap();
    let (stdout, stderr) = (decode_text(&stdout), decode_text(&stderr));
    assert!(status.success(), "{arguments:?}: {stdout}{stderr}");
    (stdout, stderr)
}

/// Returns the standard output of a command that must succeed.
pub(crate) fn run_successfully(directory: &Path, arguments: &[&str]) -> String {
    run_and_get_streams(directory, arguments).0
}

/// Returns the error of a command that must fail with one line.
pub(crate) fn run_and_get_error(directory: &Path, arguments: &[&str]) -> String {
    let Output { status, stderr, .. } = create_command(directory, arguments).output().unwrap();
    let line = decode_text(&stderr);
    assert!(
        matches!(status.code(), Some(1 | 2)) && line.lines().count() == 1,
        "{arguments:?}: {line}"
    );
    line
}

/// Runs `sql` on the tables in `directory`, and returns the results as CSV.
pub(crate) fn query_csv(directory: &Path, sql: &str) -> String {
    run_successfully(directory, &["run", "--data", ".", "--format", "csv", "-c", sql])
}
