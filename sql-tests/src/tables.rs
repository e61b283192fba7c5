//! Registers the tables in a directory.

use std::path::Path;

use datafusion::common::Result;
use datafusion::prelude::{ParquetReadOptions, SessionContext};

/// Registers each subdirectory and Parquet file in `directory` as a table, with DataFusion's own
/// reader.
pub async fn register_tables(session: &SessionContext, directory: &Path) -> Result<()> {
    for entry in directory.canonicalize()?.read_dir()? {
        let path = entry?.path();
        let is_table =
            path.is_dir() || path.extension().is_some_and(|extension| extension == "parquet");
        if let Some(name) = path.file_stem().filter(|_| is_table) {
            let (name, path) = (name.to_string_lossy(), path.to_string_lossy());
            session.register_parquet(&*name, path, ParquetReadOptions::default()).await?;
        }
    }
    Ok(())
}
