//! Matching the column names of a table's files.

use std::collections::HashMap;

use datafusion::common::{Result, plan_err};
use object_store::ObjectMeta;

/// Counts the files that have each column.
#[derive(Debug, Default)]
pub(super) struct ColumnNames {
    file_count: usize,
    file_counts_by_name: HashMap<String, usize>,
}

impl ColumnNames {
    /// Adds the unique column `names` of `file`. Fails if it spells an earlier file's column with
    /// other case or padding, which would split that column in two.
    pub(super) fn add_file(&mut self, file: &ObjectMeta, names: &[&str]) -> Result<()> {
        let normalize_name = |name: &str| name.trim().to_lowercase();
        for &name in names {
            if let Some(file_count) = self.file_counts_by_name.get_mut(name) {
                *file_count += 1;
                continue;
            }
            let is_name_variant = |existing_name: &&String| {
                normalize_name(existing_name) == normalize_name(name)
                    && !names.contains(&existing_name.as_str())
            };
            if self.file_count > 0
                && let Some(existing_name) = self.file_counts_by_name.keys().find(is_name_variant)
            {
                return plan_err!(
                    "/{} has the column {name:?} where another file has {existing_name:?}; rename one",
                    file.location
                );
            }
            self.file_counts_by_name.insert(name.into(), 1);
        }
        self.file_count += 1;
        Ok(())
    }

    /// Returns the names that every file has.
    pub(super) fn into_common_names(self) -> Vec<String> {
        let entries = self.file_counts_by_name.into_iter();
        entries.filter(|&(_, count)| count == self.file_count).map(|(name, _)| name).collect()
    }
}
