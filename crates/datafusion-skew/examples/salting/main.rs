//! Salting a plain sum balances its partitions and gains nothing else. `auto` does not salt here,
//! because partial aggregation has already reduced the hot key to one row per partition.
//!
//! ```sh
//! cargo run --release --example salting
//! ```

mod experiment;

use datafusion::arrow::util::pretty::pretty_format_batches;
use datafusion::common::Result;

#[tokio::main]
async fn main() -> Result<()> {
    for mode in ["force", "auto"] {
        let (batches, report) = experiment::run_query(mode).await?;
        println!("== {mode} ==\n{}\n{report}", pretty_format_batches(&[batches[0].slice(0, 3)])?);
        if let Some((output_row_count, input_row_counts)) =
            experiment::get_salted_stage_row_counts(&report)
        {
            println!(
                "rows read by each task: {input_row_counts:?}\nrows after the first stage: {output_row_count}"
            );
        }
    }
    Ok(())
}
