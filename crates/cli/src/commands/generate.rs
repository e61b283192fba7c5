//! `dfskew generate`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use datafusion_skew_datagen::{
    count_total_rows, estimate_tpch_rows, generate_skewed_tables, generate_tpch,
};

use crate::progress;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// The directory to write the tables to.
    #[arg(value_name = "DIR")]
    output_directory: PathBuf,

    /// The row count of events. The other tables have an eighth or a quarter as many.
    #[arg(long, value_name = "N", default_value_t = 16_000_000)]
    rows: usize,

    /// The same rows and seed give the same tables.
    #[arg(long, value_name = "S", default_value_t = 1)]
    seed: u64,
    /// Write the tables of TPC-H at this scale factor instead.
    #[arg(long, value_name = "SCALE", conflicts_with_all = ["rows", "seed"])]
    tpch: Option<f64>,
}

pub(crate) fn execute(
    Arguments { output_directory, rows: row_count, seed, tpch }: &Arguments,
) -> Result<()> {
    let Some(scale) = *tpch else {
        return write_skewed_tables(output_directory, *row_count, *seed);
    };
    let bar = progress::create_bar("generating", estimate_tpch_rows(scale) as u64);
    generate_tpch(output_directory, scale, |written_row_count| bar.inc(written_row_count as u64))
        .with_context(|| format!("cannot generate tables in {}", output_directory.display()))
}

/// Generates the skewed tables with a progress bar. `events` gets `row_count` rows.
pub(crate) fn write_skewed_tables(
    output_directory: &Path,
    row_count: usize,
    seed: u64,
) -> Result<()> {
    let bar = progress::create_bar(
        "generating",
        count_total_rows(row_count.min(datafusion_skew_datagen::MAX_ROWS)) as u64,
    );
    generate_skewed_tables(output_directory, row_count, seed, |written_row_count| {
        bar.inc(written_row_count as u64)
    })
    .with_context(|| format!("cannot generate tables in {}", output_directory.display()))
}
