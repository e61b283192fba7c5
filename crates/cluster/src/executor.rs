//! `dfskew-cluster executor`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use ballista_core::utils::{default_config_producer, default_session_builder};
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use datafusion_skew::SkewConfig;
use tokio::sync::oneshot;
use url::Url;

use crate::address::{self, Address};

const HEARTBEAT_SECONDS: u64 = 2;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// The scheduler to join.
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:50050", value_parser = address::parse_scheduler_url)]
    scheduler: Url,
    #[command(flatten)]
    address: Address,
    /// The port for shuffles and results. With 0, any free port is used.
    #[arg(long, default_value_t = 0)]
    port: u16,
    /// The port for tasks. With 0, any free port is used.
    #[arg(long, value_name = "PORT", default_value_t = 0)]
    grpc_port: u16,
    /// The number of concurrent tasks. [default: the number of cores]
    #[arg(long, value_name = "N")]
    cores: Option<NonZeroUsize>,
    /// The memory limit for all tasks together, such as 4G. [default: 70% of the machine's]
    #[arg(long, value_name = "SIZE", value_parser = dfskew::parse_size)]
    memory_limit: Option<usize>,
    /// The directory for shuffle and spill files. [default: TMPDIR]
    #[arg(long, value_name = "DIR")]
    work_dir: Option<PathBuf>,
    /// Omit key values from reports.
    #[arg(long)]
    redact_keys: bool,
    /// Use this executor id, and exit when standard input is closed.
    #[arg(long, value_name = "NAME", hide = true)]
    child: Option<String>,
}

pub(crate) async fn execute(arguments: Arguments) -> Result<()> {
    let Arguments { scheduler, address, child, .. } = &arguments;
    let parent = arguments.work_dir.clone().unwrap_or_else(std::env::temp_dir);
    let work_directory = (tempfile::Builder::new().prefix("dfskew-").tempdir_in(&parent))
        .with_context(|| format!("cannot write to {}", parent.display()))?;
    let spill_directory = work_directory.path().to_owned();
    let mut skew = SkewConfig::default();
    skew.reveal_keys = !arguments.redact_keys;
    // Ballista advertises its ports before it binds them, so it cannot be given port 0.
    let listeners = (address.listen(arguments.port)?, address.listen(arguments.grpc_port)?);
    let stock = ExecutorProcessConfig::default();
    let mut config = ExecutorProcessConfig {
        executor_id: child.clone().unwrap_or(stock.executor_id.clone()),
        bind_host: address.format_bind_host(),
        external_host: Some(address.get_external_host()?),
        port: listeners.0.local_addr()?.port(),
        grpc_port: listeners.1.local_addr()?.port(),
        scheduler_host: scheduler.host_str().unwrap_or_default().into(),
        scheduler_port: scheduler.port().unwrap_or_default(),
        vcores: arguments.cores.map_or(stock.vcores, NonZeroUsize::get),
        memory_pool_size: arguments.memory_limit.map(|bytes| bytes as u64),
        work_dir: Some(work_directory.path().to_str().context("--work-dir is not UTF-8")?.into()),
        executor_heartbeat_interval_seconds: HEARTBEAT_SECONDS,
        // Ballista's default registry lacks the list and struct functions.
        override_function_registry: Some(Arc::new(
            (&default_session_builder(default_config_producer())?).into(),
        )),
        override_config_producer: Some(Arc::new(move || {
            default_config_producer().with_option_extension(skew.clone())
        })),
        override_runtime_producer: Some(Arc::new(move |_| {
            dfskew::create_runtime_builder().with_temp_file_path(&spill_directory).build_arc()
        })),
        ..stock
    };
    datafusion_skew_ballista::install_executor(&mut config);
    drop(listeners);

    let (stdin_open, stdin_closed) = oneshot::channel::<()>();
    if child.is_some() {
        std::thread::spawn(move || {
            let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
            drop(stdin_open);
        });
    }
    tokio::select! {
        result = start_executor_process(Arc::new(config)) => {
            result.with_context(|| format!("cannot run an executor for the scheduler at {scheduler}"))
        }
        _ = stdin_closed, if child.is_some() => Ok(()),
    }
}
