//! Property tests: random queries over random skewed tables must give stock DataFusion's rows.

mod case;
mod fault_injection;
mod queries;
mod round_trip;
mod tables;
mod typed_queries;
mod types;

use std::collections::BTreeMap;
use std::process::ExitCode;

use clap::Parser;
use futures::{StreamExt, stream};

use crate::case::{Outcome, TestCase};

/// Compares random queries with stock DataFusion. Each seed draws its own tables and settings.
#[derive(Debug, Clone, Copy, Parser)]
struct Arguments {
    /// The first seed.
    #[arg(long, default_value_t = 0)]
    seed: u64,

    /// How many seeds to run.
    #[arg(long, default_value_t = 100)]
    seeds: u64,

    /// Queries for each seed.
    #[arg(long, default_value_t = 20)]
    queries: usize,

    /// Feed the operators deliberately wrong statistics for every seed, not just for some.
    #[arg(long)]
    scramble: bool,

    /// Run under a tiny memory limit, and run each query once more into an error, a panic or a cancellation.
    #[arg(long)]
    adverse: bool,

    /// Run every query that reads the column of varying type, in mode `force`, in place of random ones.
    #[arg(long)]
    typed: bool,

    /// Use a table above the default thresholds, with default settings.
    #[arg(long, conflicts_with_all = ["typed", "adverse", "scramble"])]
    large: bool,

    /// Encode each plan with datafusion-proto, decode it, and rewrite it again.
    #[arg(long, conflicts_with = "adverse")]
    round_trip: bool,

    /// Also print each query that stock DataFusion fails on.
    #[arg(long)]
    verbose: bool,
}

/// In `force`, at least this share of the rewritten queries must split a key.
const MIN_SPLIT_SHARE: f64 = 0.8;

/// Query counts over all seeds, by outcome and by strategy.
#[derive(Debug, Default)]
struct OutcomeCounts {
    equal: usize,
    different: usize,
    stock_failed: usize,
    spilled: usize,
    split: usize,
    forced: usize,
    forced_and_split: usize,
    strategies: BTreeMap<String, usize>,
}

#[tokio::main]
async fn main() -> datafusion::common::Result<ExitCode> {
    let arguments = Arguments::parse();
    let Arguments { seed, seeds, adverse, large, verbose, .. } = arguments;
    let run = |seed| tokio::spawn(async move { TestCase::generate(seed, &arguments)?.run().await });
    let mut cases = stream::iter(seed..seed + seeds)
        .map(run)
        .buffer_unordered(std::thread::available_parallelism()?.get() + 1);
    let mut counts = OutcomeCounts::default();
    while let Some(outcomes) = cases.next().await {
        for outcome in
            outcomes.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))?
        {
            match outcome {
                Outcome::Equal { forced, observed } => {
                    counts.equal += 1;
                    counts.split += usize::from(observed.split_keys > 0);
                    counts.spilled += usize::from(observed.spilled);
                    counts.forced += usize::from(forced && observed.rewritten);
                    counts.forced_and_split += usize::from(forced && observed.split_keys > 0);
                    for name in observed.strategies {
                        *counts.strategies.entry(name).or_default() += 1;
                    }
                }
                Outcome::StockFailed(details) => {
                    counts.stock_failed += 1;
                    if verbose {
                        println!("stock failed: {details}\n");
                    }
                }
                Outcome::Different(details) => {
                    counts.different += 1;
                    println!("DIFFERENT: {details}\n");
                }
            }
        }
    }

    let OutcomeCounts {
        equal,
        different,
        stock_failed,
        spilled,
        split,
        forced,
        forced_and_split,
        strategies,
    } = counts;
    let split_share = forced_and_split as f64 / forced.max(1) as f64;
    println!("{equal} equal, {different} different; stock failed on {stock_failed} more");
    println!("in force, {:.1}% of {forced} rewritten queries split a key", split_share * 100.0);
    println!("{split} queries split a key, and {spilled} spilled");
    println!("queries by strategy: {strategies:?}");
    let passed = different == 0
        && equal > stock_failed
        && if adverse {
            4 * spilled >= equal
        } else if large {
            split > 0
        } else {
            forced < 100 || split_share >= MIN_SPLIT_SHARE
        };
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
