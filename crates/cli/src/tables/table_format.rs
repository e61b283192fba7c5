//! Rejecting Delta Lake, Iceberg and Hudi tables.
//!
//! Their directories also hold the files of deleted and overwritten rows, which only their
//! metadata distinguishes from live files.

use std::path::Path;

use datafusion::common::{Result, plan_err};
use datafusion::datasource::listing::ListingTableUrl;
use object_store::ObjectMeta;

const METADATA_DIRECTORIES: [&str; 3] = ["_delta_log", ".hoodie", "metadata"];

pub(super) fn is_metadata_directory(name: &str) -> bool {
    METADATA_DIRECTORIES.contains(&name)
}

/// Fails if one of `files`, which are below `url`, is the metadata of a table format.
pub(super) fn check_files(url: &ListingTableUrl, files: &[ObjectMeta]) -> Result<()> {
    for file in files {
        let file_name = file.location.filename().unwrap_or_default();
        for directory in url.strip_prefix(&file.location).into_iter().flatten() {
            check_metadata_file(directory, file_name)?;
        }
    }
    Ok(())
}

/// Fails if `url` is a local partition directory or `data` directory of a table format.
pub(super) fn check_parent_directories(url: &ListingTableUrl) -> Result<()> {
    let Some(path) = url.get_url().to_file_path().ok().filter(|_| url.scheme() == "file") else {
        return Ok(());
    };
    let is_table_subdirectory = |path: &&Path| {
        path.file_name().is_some_and(|name| name == "data" || name.to_string_lossy().contains('='))
    };
    for parent in path.ancestors().take_while(is_table_subdirectory).filter_map(Path::parent) {
        for directory in METADATA_DIRECTORIES {
            for entry in std::fs::read_dir(parent.join(directory)).into_iter().flatten().flatten() {
                check_metadata_file(directory, &entry.file_name().to_string_lossy())?;
            }
        }
    }
    Ok(())
}

fn check_metadata_file(directory: &str, file_name: &str) -> Result<()> {
    let table_format = match directory {
        "_delta_log" => "Delta Lake",
        ".hoodie" => "Hudi",
        "metadata" if file_name.contains(".metadata.json") => "Iceberg",
        _ => return Ok(()),
    };
    plan_err!(
        "{table_format} tables are not supported, and their data files may hold deleted rows; \
         export the table to plain Parquet with a {table_format} reader"
    )
}
