//! Parses an `.slt` file and the files that it includes.
//!
//! The `sqllogictest` crate's own reader panics on a file that is not text, misreads a byte-order
//! mark, and overflows its stack on a file that includes itself.

use std::fs;
use std::path::{Path, PathBuf};

use datafusion::common::{Result, exec_datafusion_err, exec_err};
use itertools::Itertools;
use sqllogictest::{DefaultColumnType, Record};

const BYTE_ORDER_MARK: char = '\u{feff}';

/// The maximum nesting depth of `include` records.
const MAX_INCLUDE_DEPTH: usize = 32;

/// The records of an `.slt` file, with each `include` expanded.
#[derive(Default)]
pub(crate) struct Script {
    pub records: Vec<Record<DefaultColumnType>>,
    /// The path and unmodified text of every file that was read.
    files: Vec<(PathBuf, String)>,
}

impl Script {
    pub(crate) fn read(file: &Path) -> Result<Self> {
        let mut script = Self::default();
        script.append_file(file, 0)?;
        Ok(script)
    }

    fn append_file(&mut self, file: &Path, depth: usize) -> Result<()> {
        let name = file.display();
        if depth > MAX_INCLUDE_DEPTH {
            return exec_err!(
                "{name} includes itself, or exceeds the include depth of {MAX_INCLUDE_DEPTH}"
            );
        }
        let text = fs::read_to_string(file).map_err(|e| exec_datafusion_err!("{name}: {e}"))?;
        let text_without_bom = text.trim_start_matches(BYTE_ORDER_MARK);
        let records = sqllogictest::parse_with_name(text_without_bom, name.to_string())
            .map_err(|error| exec_datafusion_err!("{error}"))?;
        self.files.push((file.into(), text));
        for record in records {
            match record {
                Record::Include { filename, .. } => {
                    for included in expand_glob(&file.with_file_name(filename))? {
                        self.append_file(&included, depth + 1)?;
                    }
                }
                record => self.records.push(record),
            }
        }
        Ok(())
    }

    pub(crate) fn has_sql(&self) -> bool {
        let is_sql =
            |record: &Record<_>| matches!(record, Record::Statement { .. } | Record::Query { .. });
        self.records.iter().any(is_sql)
    }

    /// Removes byte-order marks and rejects files that are too short, because `sqllogictest`'s
    /// updater reads the files again with its own parser.
    pub(crate) fn prepare_for_update(&self) -> Result<()> {
        /// The updater panics on a file that is shorter.
        const MIN_FILE_BYTES: usize = 8;

        for (file, text) in &self.files {
            let text_without_bom = text.trim_start_matches(BYTE_ORDER_MARK);
            if text_without_bom.trim().len() < MIN_FILE_BYTES {
                return exec_err!(
                    "cannot complete {}, which is shorter than {MIN_FILE_BYTES} bytes",
                    file.display()
                );
            } else if text_without_bom != text {
                fs::write(file, text_without_bom)?;
            }
        }
        Ok(())
    }
}

/// Returns the files that match the `pattern` of an `include`, or an error if there are none.
fn expand_glob(pattern: &Path) -> Result<Vec<PathBuf>> {
    let pattern = pattern.to_string_lossy();
    let paths = glob::glob(&pattern).map_err(|e| exec_datafusion_err!("{pattern}: {e}"))?;
    let files: Vec<_> = paths.try_collect().map_err(|e| exec_datafusion_err!("{e}"))?;
    if files.is_empty() {
        return exec_err!("no file matches the included {pattern}");
    }
    Ok(files)
}
