//! Input files for tests.

use std::fs;

use tempfile::TempDir;

pub(crate) const DATA_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../data");

/// A Parquet file with 16 rows of `carrier` and `name`.
pub(crate) const AIRLINES: &[u8] = include_bytes!("../../../../data/airlines.parquet");

/// Creates a temporary directory with each `(path, contents)` of `files`.
pub(crate) fn create_directory(files: &[(&str, &[u8])]) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    for (name, contents) in files {
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }
    directory
}
