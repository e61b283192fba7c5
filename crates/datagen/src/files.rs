//! Writes each table as a directory of Parquet files.

use std::fs::{self, File};
use std::io::{Error, ErrorKind, Result};
use std::path::Path;
use std::thread;

use arrow::array::RecordBatch;
use arrow::error::ArrowError;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::metadata::ParquetMetaDataReader;
use parquet::file::properties::WriterProperties;
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::tables::{FILES_PER_TABLE, SkewedTable, TableGenerator};

/// The minimum row count of `events`, which gives every file of every table at least one row.
pub const MIN_ROWS: usize = 64;
/// The maximum row count of `events`. Generation needs about 6 bytes of memory per row.
pub const MAX_ROWS: usize = 2_000_000_000;

/// The number of rows in a batch, and so in a row group.
pub(crate) const ROW_GROUP_SIZE: usize = 131_072;
/// The Parquet `created_by` value, which marks the files that may be overwritten.
const CREATED_BY: &str = "datafusion-skew-datagen";

/// Returns the total row count of all tables when `events` has `event_count` rows.
pub fn count_total_rows(event_count: usize) -> usize {
    SkewedTable::ALL.iter().map(|table| table.row_count(event_count)).sum()
}

/// Writes the tables into `output_directory`, with `event_count` rows in `events`. Calls
/// `on_progress` with the row count of each batch that is written.
///
/// The same `event_count` and `seed` give the same tables. It overwrites tables that it generated
/// earlier, and fails if a table's directory contains any other file.
pub fn generate_skewed_tables(
    output_directory: &Path,
    event_count: usize,
    seed: u64,
    on_progress: impl Fn(usize) + Sync,
) -> Result<()> {
    if !(MIN_ROWS..=MAX_ROWS).contains(&event_count) {
        let message =
            format!("the row count must be from {MIN_ROWS} to {MAX_ROWS}, not {event_count}");
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    SkewedTable::ALL
        .iter()
        .try_for_each(|table| check_replaceable(&output_directory.join(table.name())))?;
    let generator = TableGenerator::new(event_count, seed).map_err(Error::other)?;
    write_parts_in_parallel(|part_index| {
        for table in SkewedTable::ALL {
            let [start, end] = [part_index, part_index + 1]
                .map(|part_index| part_index * table.row_count(event_count) / FILES_PER_TABLE);
            let mut seeds = StdRng::seed_from_u64(
                seed ^ ((table as usize * FILES_PER_TABLE + part_index + 1) as u64) << 56,
            );
            let batches = (start..end).step_by(ROW_GROUP_SIZE).map(|start| {
                let row_range = start..end.min(start + ROW_GROUP_SIZE);
                generator.generate_batch(table, row_range, StdRng::from_rng(&mut seeds))
            });
            write_part(&output_directory.join(table.name()), part_index, batches, &on_progress)?;
        }
        Ok(())
    })
}

/// Calls `write` with each part index in `0..FILES_PER_TABLE`, each on its own thread.
pub(crate) fn write_parts_in_parallel(write: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    thread::scope(|scope| {
        let write = &write;
        let threads: Vec<_> =
            (0..FILES_PER_TABLE).map(|part_index| scope.spawn(move || write(part_index))).collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|p| std::panic::resume_unwind(p)))
    })
}

/// Writes one file of a table, with a row group for each of `batches`. Writes no file if there are
/// no batches.
pub(crate) fn write_part(
    table_directory: &Path,
    part_index: usize,
    batches: impl Iterator<Item = std::result::Result<RecordBatch, ArrowError>>,
    on_progress: impl Fn(usize),
) -> Result<()> {
    let mut batches = batches.map(|batch| batch.map_err(Error::other));
    let Some(first) = batches.next().transpose()? else { return Ok(()) };

    // The file gets its final name only when it is complete.
    let temporary_path = table_directory.join(format!(".part-{part_index}.tmp"));
    let properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_created_by(CREATED_BY.into());
    fs::create_dir_all(table_directory)?;
    let mut writer = ArrowWriter::try_new(
        File::create(&temporary_path)?,
        first.schema(),
        Some(properties.build()),
    )?;
    for batch in [Ok(first)].into_iter().chain(batches) {
        let batch = batch?;
        writer.write(&batch)?;
        writer.flush()?;
        on_progress(batch.num_rows());
    }
    writer.close()?;
    fs::rename(temporary_path, table_directory.join(format!("part-{part_index}.parquet")))
}

/// Fails if `directory` contains anything but generated files and `.tmp` files.
pub(crate) fn check_replaceable(directory: &Path) -> Result<()> {
    if !directory.exists() {
        return Ok(());
    }
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        let metadata = ParquetMetaDataReader::new().parse_and_finish(&File::open(&path)?);
        let is_generated = metadata
            .is_ok_and(|metadata| metadata.file_metadata().created_by() == Some(CREATED_BY));
        if !is_generated && path.extension().is_none_or(|extension| extension != "tmp") {
            let message = format!("{} was not generated here, and is not replaced", path.display());
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
    }
    Ok(())
}
