//! `dfskew-cluster`: a Ballista scheduler, executor and client with `datafusion-skew`.

mod address;
mod client;
mod executor;
mod local;
mod scheduler;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;
use url::Url;

use crate::client::ClusterClient;
use crate::local::LocalCluster;

/// Apache DataFusion Ballista, fast on skewed data.
#[derive(Debug, Parser)]
#[command(name = "dfskew-cluster", version)]
enum Command {
    /// Start a scheduler.
    Scheduler(scheduler::Arguments),
    /// Start an executor, which joins a scheduler.
    Executor(executor::Arguments),
    /// Run SQL on a cluster, and print its rows.
    Run {
        #[command(flatten)]
        target: ClusterTarget,
        #[command(flatten)]
        arguments: Box<dfskew::run::Arguments>,
    },
}

#[derive(Debug, clap::Args)]
#[group(required = true, multiple = false)]
struct ClusterTarget {
    /// Start N executor processes on this machine, and stop them afterwards.
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    local_executors: Option<u16>,
    /// Use a running scheduler, such as http://127.0.0.1:50050.
    #[arg(long, value_name = "URL", value_parser = address::parse_scheduler_url)]
    scheduler: Option<Url>,
}

/// Runs the SQL on the scheduler that `target` names, or on a temporary local cluster.
async fn run_on_cluster(target: ClusterTarget, arguments: dfskew::run::Arguments) -> Result<()> {
    let memory_limit = arguments.memory_limit();
    let run_on_scheduler = async |scheduler| {
        dfskew::run::execute(arguments, Some(&ClusterClient::connect(scheduler).await?)).await
    };
    if let Some(url) = target.scheduler {
        ensure!(memory_limit.is_none(), "with --scheduler, give --memory-limit to each executor");
        return run_on_scheduler(url).await;
    }
    let cluster =
        LocalCluster::start(target.local_executors.unwrap_or(1).into(), memory_limit).await?;
    let outcome = run_on_scheduler(cluster.url.clone()).await;
    cluster.stop().await;
    outcome
}

fn main() -> ExitCode {
    dfskew::main(async |command| {
        let is_server = !matches!(command, Command::Run { .. });
        let level = if is_server { "error" } else { "off" };
        env_logger::init_from_env(env_logger::Env::new().default_filter_or(level));
        match command {
            Command::Scheduler(arguments) => scheduler::execute(arguments).await,
            Command::Executor(arguments) => executor::execute(arguments).await,
            Command::Run { target, arguments } => run_on_cluster(target, *arguments).await,
        }
    })
}
