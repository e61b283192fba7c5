//! One module for each subcommand.

mod compare;
mod demo;
mod generate;
mod keys;
pub mod run;
mod test;

use clap::Parser;

/// Apache DataFusion, fast on skewed data.
#[derive(Debug, Parser)]
#[command(name = "dfskew", version)]
pub struct Command {
    #[command(subcommand)]
    subcommand: Subcommand,
}

#[derive(Debug, clap::Subcommand)]
enum Subcommand {
    /// Run SQL, and print its rows.
    Run(run::Arguments),
    /// Run SQL on stock DataFusion and with the extension, check the rows, and show times and plans.
    Compare(compare::Arguments),
    /// Show the top keys, the NULL share and the shape of some columns, from a sample.
    Keys(keys::Arguments),
    /// Run SQL logic test files in every mode.
    Test(test::Arguments),
    /// Write skewed Parquet tables: events, users, orders and clicks.
    Generate(generate::Arguments),
    /// Generate tables, and compare stock DataFusion with the extension on them.
    Demo(demo::Arguments),
}

impl Command {
    /// Runs the subcommand.
    pub async fn execute(self) -> anyhow::Result<()> {
        match self.subcommand {
            Subcommand::Run(arguments) => run::execute(arguments, None).await,
            Subcommand::Compare(arguments) => compare::execute(arguments).await,
            Subcommand::Keys(arguments) => keys::execute(arguments).await,
            Subcommand::Test(arguments) => test::execute(arguments).await,
            Subcommand::Generate(arguments) => generate::execute(&arguments),
            Subcommand::Demo(arguments) => demo::execute(arguments).await,
        }
    }
}
