//! `dfskew test`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use datafusion_skew_slt_runner::{Variant, complete_file, run_file};

use crate::output::print_to_stdout;
use crate::progress;
use crate::session::Options;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// SQL logic test files. Each runs in off, auto and force, at 1, 2, 7 and 16 partitions, with
    /// default and with tiny batches. --mode and --partitions narrow that.
    #[arg(required = true, value_name = "FILE.slt")]
    files: Vec<PathBuf>,

    #[command(flatten)]
    options: Options,

    /// First write the rows of stock DataFusion into the files, as the expected ones.
    #[arg(long)]
    complete: bool,

    /// The number of rows in a tiny batch. Raise it for large tables.
    #[arg(long, value_name = "N", default_value_t = NonZeroUsize::new(Variant::TINY_BATCH_SIZE).unwrap_or(NonZeroUsize::MIN))]
    tiny_batch_size: NonZeroUsize,
}

pub(crate) async fn execute(
    Arguments { files, options, complete, tiny_batch_size }: Arguments,
) -> Result<()> {
    let modes = options.mode.map_or(Variant::MODES.to_vec(), |mode| vec![mode]);
    let partitions =
        options.partitions.map_or(Variant::PARTITION_COUNTS.to_vec(), |count| vec![count.get()]);
    let variants = Variant::create_matrix(&modes, &partitions, tiny_batch_size.get());
    let mut failed_count = 0;
    for file in &files {
        let name = file.display();
        std::fs::metadata(file).with_context(|| format!("cannot read {name}"))?;
        if complete {
            complete_file(file, &options.create_session(None).await?)
                .await
                .with_context(|| format!("cannot complete {name}"))?;
        }
        let (spinner, mut outcome) =
            (progress::create_spinner(), format!("ok      {name} ({} runs)\n", variants.len()));
        spinner.enable_steady_tick(progress::TICK_INTERVAL);
        for &variant in &variants {
            spinner.set_message(format!("{name}: {variant}"));
            if let Err(error) = run_file(file, &options.create_session(None).await?, variant).await
            {
                outcome = format!("FAILED  {name} ({variant})\n{}\n", error.message());
                failed_count += 1;
                break;
            }
        }
        drop(spinner);
        print_to_stdout(outcome)?;
    }
    print_to_stdout(format!("{} passed, {failed_count} failed\n", files.len() - failed_count))?;
    ensure!(failed_count == 0, "{failed_count} of {} files failed", files.len());
    Ok(())
}
