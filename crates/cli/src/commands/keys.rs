//! `dfskew keys`.

use anyhow::{Result, bail};
use datafusion::common::{Column, TableReference};
use datafusion::prelude::{DataFrame, Expr};
use itertools::Itertools;

use crate::output::print_to_stdout;
use crate::progress;
use crate::session::Options;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// The table's name, without quotes.
    table: String,

    /// The columns of the key.
    #[arg(required = true, value_name = "COLUMN")]
    columns: Vec<String>,

    #[command(flatten)]
    options: Options,

    /// How many keys to show, up to 50.
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u8).range(1..=50))]
    top: u8,

    /// The output format.
    #[arg(long, value_enum, default_value = "table", ignore_case = true)]
    format: ProfileFormat,
}

/// The output format of the key profile.
#[derive(Debug, Clone, Copy, clap::ValueEnum)]
enum ProfileFormat {
    /// A summary and aligned columns.
    Table,
    /// An entry of a report's keys.
    Json,
}

pub(crate) async fn execute(arguments: Arguments) -> Result<()> {
    let session = arguments.options.create_session(None).await?;
    let table = session.table(TableReference::bare(arguments.table)).await?;
    let key: Vec<_> =
        arguments.columns.iter().map(|name| resolve_column(&table, name)).try_collect()?;
    let spinner = progress::create_spinner().with_message("sampling");
    spinner.enable_steady_tick(progress::TICK_INTERVAL);
    let mut profile =
        datafusion_skew::profile_keys(table.select(key.into_iter().unique())?).await?;
    drop(spinner);
    profile.top.truncate(arguments.top.into());
    match arguments.format {
        ProfileFormat::Table => print_to_stdout(format!("{profile}\n")),
        ProfileFormat::Json => print_to_stdout(serde_json::to_string_pretty(&profile)? + "\n"),
    }
}

/// Returns the column `name` of `table`, or else the only case-insensitive match.
fn resolve_column(table: &DataFrame, name: &str) -> Result<Expr> {
    let names = table.schema().fields().iter().map(|field| field.name());
    let find_ignoring_case = || {
        names.clone().filter(|candidate| candidate.eq_ignore_ascii_case(name)).exactly_one().ok()
    };
    match names.clone().find(|candidate| *candidate == name).or_else(find_ignoring_case) {
        Some(name) => Ok(Column::from_name(name).into()),
        None => bail!("the table has no column {name:?}; it has {}", names.format(", ")),
    }
}
