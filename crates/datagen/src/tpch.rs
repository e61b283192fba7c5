//! The tables of TPC-H, which have no skew.

use std::io::{Error, ErrorKind, Result};
use std::ops::RangeInclusive;
use std::path::Path;

use arrow::array::RecordBatchReader;
use tpchgen::generators as rows;
use tpchgen_arrow as batches;

use crate::files::{ROW_GROUP_SIZE, check_replaceable, write_part, write_parts_in_parallel};
use crate::tables::FILES_PER_TABLE;

/// Below the lower bound, a part has too few suppliers.
const SCALE_FACTOR_RANGE: RangeInclusive<f64> = 0.01..=1000.0;

/// A table's name, its file count, and a function from (scale factor, part number, part count) to
/// that file's batches.
type TpchTable = (&'static str, usize, fn(f64, i32, i32) -> Box<dyn RecordBatchReader>);

macro_rules! table {
    ($name:literal, $files:expr, $rows:ident, $batches:ident) => {
        ($name, $files, |scale, part, parts| {
            let rows = rows::$rows::new(scale, part, parts);
            Box::new(batches::$batches::new(rows).with_batch_size(ROW_GROUP_SIZE))
        })
    };
}

const TABLES: [TpchTable; 8] = [
    table!("region", 1, RegionGenerator, RegionArrow),
    table!("nation", 1, NationGenerator, NationArrow),
    table!("supplier", 1, SupplierGenerator, SupplierArrow),
    table!("customer", FILES_PER_TABLE, CustomerGenerator, CustomerArrow),
    table!("part", FILES_PER_TABLE, PartGenerator, PartArrow),
    table!("partsupp", FILES_PER_TABLE, PartSuppGenerator, PartSuppArrow),
    table!("orders", FILES_PER_TABLE, OrderGenerator, OrderArrow),
    table!("lineitem", FILES_PER_TABLE, LineItemGenerator, LineItemArrow),
];

/// Returns the approximate total row count of all tables at the scale factor `scale`.
pub fn estimate_tpch_rows(scale: f64) -> usize {
    (scale * 8_661_000.0) as usize
}

/// Like [`generate_skewed_tables`](crate::generate_skewed_tables), for the TPC-H tables at the
/// scale factor `scale`.
pub fn generate_tpch(
    output_directory: &Path,
    scale: f64,
    on_progress: impl Fn(usize) + Sync,
) -> Result<()> {
    if !SCALE_FACTOR_RANGE.contains(&scale) {
        let (min, max) = SCALE_FACTOR_RANGE.into_inner();
        let message = format!("the scale factor must be from {min} to {max}, not {scale}");
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    TABLES.iter().try_for_each(|(name, ..)| check_replaceable(&output_directory.join(name)))?;
    write_parts_in_parallel(|part_index| {
        TABLES.iter().filter(|(_, file_count, _)| part_index < *file_count).try_for_each(
            |(name, file_count, batches)| {
                let batches = batches(scale, part_index as i32 + 1, *file_count as i32);
                write_part(&output_directory.join(name), part_index, batches, &on_progress)
            },
        )
    })
}
