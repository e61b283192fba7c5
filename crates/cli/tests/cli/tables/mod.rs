//! Files and directories as tables.

mod csv;
mod json;
mod listing;
mod parquet;
mod partitions;
mod writes;

use tempfile::TempDir;

use crate::fixtures::create_directory;
use crate::process::{run_and_get_error, run_and_get_streams};

/// A temporary directory that is passed to `--data`.
struct Database {
    directory: TempDir,
    flags: Vec<&'static str>,
}

impl Database {
    fn new(files: &[(&str, &[u8])]) -> Self {
        Self { directory: create_directory(files), flags: Vec::new() }
    }

    fn from_file(name: &str, contents: impl AsRef<[u8]>) -> Self {
        Self::new(&[(name, contents.as_ref())])
    }

    fn with_flags(self, flags: &[&'static str]) -> Self {
        Self { flags: flags.into(), ..self }
    }

    fn get_arguments<'a>(&self, sql: &'a str) -> Vec<&'a str> {
        [&["run", "--data", ".", "--format", "csv", "-c", sql], &self.flags[..]].concat()
    }

    /// Returns standard output and standard error.
    fn execute(&self, sql: &str) -> (String, String) {
        run_and_get_streams(self.directory.path(), &self.get_arguments(sql))
    }

    /// Writes the rows of `query` to `path`, in the format and the compression of its extension.
    fn write_file(&self, path: &str, query: &str) {
        let options = match path.strip_suffix(".gz").and_then(|name| name.rsplit_once('.')) {
            Some((_, format)) => {
                format!("STORED AS {format} OPTIONS ('format.compression' 'gzip')")
            }
            None => String::new(),
        };
        self.execute(&format!("COPY ({query}) TO '{path}' {options}"));
    }

    /// Asserts the CSV rows that follow the first header, and that there is no warning.
    #[track_caller]
    fn assert_rows(&self, sql: &str, expected: &[&str]) {
        let (stdout, stderr) = self.execute(sql);
        assert_eq!(stdout.lines().skip(1).collect::<Vec<_>>(), expected, "{sql}");
        assert!(!stderr.contains("warning:"), "{sql}: {stderr}");
    }

    #[track_caller]
    fn assert_warning(&self, sql: &str, expected: &str) {
        let (_, stderr) = self.execute(sql);
        assert!(stderr.contains("warning:") && stderr.contains(expected), "{expected}: {stderr}");
    }

    #[track_caller]
    fn assert_error(&self, sql: &str, expected: &str) {
        let error = run_and_get_error(self.directory.path(), &self.get_arguments(sql));
        assert!(error.contains(expected), "no {expected} in {error}");
    }
}

fn encode_utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}
