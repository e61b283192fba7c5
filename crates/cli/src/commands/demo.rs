//! `dfskew demo`.

use std::num::NonZeroUsize;

use anyhow::Result;
use datafusion_skew::Mode;
use datafusion_skew::report::Report;

use super::compare::Comparison;
use super::generate;
use crate::output::print_to_stdout;
use crate::query::Query;
use crate::script;
use crate::session::Options;

const QUERIES: [(&str, &str); 2] = [
    (
        "A join where one user has 80% of the events",
        "SELECT u.country, count(*) AS n, sum(e.amount * u.score) AS total
FROM events e JOIN users u ON e.user_hot = u.user_id GROUP BY u.country",
    ),
    (
        "Distinct counts where one tenant has 90% of the events",
        "SELECT tenant, count(DISTINCT item_id) AS items, count(DISTINCT session_id) AS sessions
FROM events GROUP BY tenant",
    ),
];

/// Balance is shown at this many partitions, because two partitions can show little imbalance.
const BALANCE_PARTITIONS: usize = 8;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// The row count of the largest table.
    #[arg(long, value_name = "N", default_value_t = 8_000_000)]
    rows: usize,
}

pub(crate) async fn execute(Arguments { rows }: Arguments) -> Result<()> {
    let directory = tempfile::tempdir()?;
    generate::write_skewed_tables(directory.path(), rows, 1)?;
    let mut options = Options::default();
    options.data.push(directory.path().display().to_string());
    let (stock, skew_aware) = (
        options.create_session(Some(Mode::Off)).await?,
        options.create_session(Some(Mode::Auto)).await?,
    );
    options.partitions = NonZeroUsize::new(BALANCE_PARTITIONS);

    for (title, sql) in QUERIES {
        print_to_stdout(format!("== {title} ==\n{sql}\n\n"))?;
        let statement = script::parse_statements(sql, &stock)?.remove(0);
        let mut balance = Vec::new();
        for (mode, label) in [(Mode::Observe, "before (stock)"), (Mode::Auto, "after (skew-aware)")]
        {
            let query =
                Query::start(&options.create_session(Some(mode)).await?, statement.clone(), |_| {
                    Ok(())
                })
                .await?;
            let report = query.collect().await?.1.report;
            print_to_stdout(format!("Tasks {label}:\n{report}\n{}\n\n", report.verdict()))?;
            balance.push(format!("{:.2} {label}", compute_imbalance(&report)));
        }
        let summary =
            Comparison::run(&stock, &skew_aware, statement).await?.format_summary(Mode::Auto)?;
        print_to_stdout(format!(
            "{summary}\ntask balance, critical path over balanced: {}\n\n",
            balance.join(", ")
        ))?;
    }
    Ok(())
}

/// Returns the critical path divided by the time of a perfectly balanced run.
fn compute_imbalance(report: &Report) -> f64 {
    report.critical_path.cpu_time as f64 / report.critical_path.balanced_cpu_time.max(1) as f64
}
