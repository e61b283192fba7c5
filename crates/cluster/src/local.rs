//! A temporary cluster: a scheduler in this process, and executors in child processes.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use ballista_core::serde::protobuf::ExecutorStoppedParams;
use ballista_core::serde::protobuf::scheduler_grpc_client::SchedulerGrpcClient;
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tokio::sync::watch;
use tokio::task::JoinSet;
use url::Url;

use crate::address::Address;
use crate::scheduler;

const STARTUP_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct LocalCluster {
    pub(crate) url: Url,
    stop_signal: watch::Sender<()>,
    /// One task for each executor, which finishes after that process has exited.
    supervisors: JoinSet<()>,
    /// Holds the executors' files, and is deleted on drop.
    _work_directory: TempDir,
}

impl LocalCluster {
    /// Starts `executor_count` executors, and waits until all have registered. They share this
    /// machine's cores evenly, and each has `memory_limit` bytes.
    pub(crate) async fn start(executor_count: usize, memory_limit: Option<usize>) -> Result<Self> {
        let (url, cluster, server) = scheduler::start_scheduler(&Address::LOOPBACK, 0, 0).await?;
        tokio::spawn(server);
        let core_count = (std::thread::available_parallelism()?.get() / executor_count).max(1);
        let work_directory = TempDir::with_prefix("dfskew-").with_context(|| {
            format!("cannot create a directory in {}", std::env::temp_dir().display())
        })?;
        let (stop_signal, mut supervisors) = (watch::Sender::new(()), JoinSet::new());
        for executor_id in (0..executor_count).map(|index| format!("local-{index}")) {
            let mut command = Command::new(std::env::current_exe()?);
            command
                .args(["executor", "--scheduler", url.as_str(), "--child", &executor_id])
                .arg(format!("--cores={core_count}"))
                .args(memory_limit.map(|bytes| format!("--memory-limit={bytes}")))
                .arg("--work-dir")
                .arg(work_directory.path())
                .env("RUST_LOG", std::env::var_os("RUST_LOG").unwrap_or("off".into()))
                .stdin(Stdio::piped())
                .kill_on_drop(true);
            let child = command.spawn().context("cannot start an executor")?;
            supervisors.spawn(supervise_executor(
                child,
                executor_id,
                url.clone(),
                stop_signal.subscribe(),
            ));
        }
        let start_time = Instant::now();
        while cluster.cluster_state().executor_heartbeats().len() < executor_count {
            if supervisors.try_join_next().is_some() || start_time.elapsed() > STARTUP_TIMEOUT {
                bail!(
                    "an executor did not start: it exited, or did not register within {} s",
                    STARTUP_TIMEOUT.as_secs()
                );
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        Ok(Self { url, stop_signal, supervisors, _work_directory: work_directory })
    }

    pub(crate) async fn stop(self) {
        self.stop_signal.send_replace(());
        self.supervisors.join_all().await;
    }
}

/// Kills the executor process `child` on `stop_signal`. If it exits first, notifies the scheduler
/// immediately, so that the scheduler need not wait for a heartbeat timeout.
async fn supervise_executor(
    mut child: Child,
    executor_id: String,
    scheduler: Url,
    mut stop_signal: watch::Receiver<()>,
) {
    // `Child::wait` would close standard input, which makes the executor exit.
    let _stdin = child.stdin.take();
    tokio::select! {
        _ = stop_signal.changed() => drop(child.kill().await),
        _ = child.wait() => {
            if let Ok(mut scheduler) = SchedulerGrpcClient::connect(scheduler.to_string()).await {
                let reason = "its process ended".into();
                let stopped = ExecutorStoppedParams { executor_id, reason };
                let _ = scheduler.executor_stopped(stopped).await;
            }
        }
    }
}
