//! `dfskew-cluster scheduler`.

use std::sync::Arc;

use anyhow::Result;
use axum::extract::{Path, RawQuery, State};
use axum::http::StatusCode;
use axum::routing::get;
use ballista_core::serde::protobuf::scheduler_grpc_server::SchedulerGrpcServer;
use ballista_core::utils::default_session_builder;
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::SchedulerConfig;
use ballista_scheduler::scheduler_process::create_scheduler;
use datafusion::execution::SessionStateBuilder;
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};
use tokio::net::TcpListener;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use url::Url;

use crate::address::Address;

/// An executor that sends no heartbeat for this long is considered lost. Ballista's default is 180.
const EXECUTOR_TIMEOUT_SECONDS: u64 = 20;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    address: Address,
    /// The port for clients and executors. With 0, any free port is used.
    #[arg(long, default_value_t = 50050)]
    port: u16,
}

pub(crate) async fn execute(Arguments { address, port }: Arguments) -> Result<()> {
    let (url, _, server) = start_scheduler(&address, port, EXECUTOR_TIMEOUT_SECONDS).await?;
    dfskew::print_to_stderr(&format!("the scheduler is at {url}"));
    server.await
}

/// Binds a scheduler to `port`. Returns its URL, its cluster state and the future that serves it. A
/// job fails once there has been no executor for `grace_period_seconds`.
pub(crate) async fn start_scheduler(
    address: &Address,
    port: u16,
    grace_period_seconds: u64,
) -> Result<(Url, BallistaCluster, impl Future<Output = Result<()>> + use<>)> {
    let (host, listener) = (address.get_external_host()?, address.listen(port)?);
    listener.set_nonblocking(true)?;
    let port = listener.local_addr()?.port();
    let url = Url::parse(&format!("http://{host}:{port}"))?;
    let mut config = SchedulerConfig {
        external_host: host,
        bind_port: port,
        executor_timeout_seconds: EXECUTOR_TIMEOUT_SECONDS,
        expire_dead_executor_interval_seconds: 1,
        no_executors_grace_period_seconds: grace_period_seconds,
        override_session_builder: Some(Arc::new(|settings| {
            let state = SessionStateBuilder::new_from_existing(default_session_builder(settings)?);
            Ok(state.with_runtime_env(dfskew::create_runtime_builder().build_arc()?).build())
        })),
        ..SchedulerConfig::default()
    };
    let cluster = datafusion_skew_ballista::install_scheduler(&mut config).await?;
    let max_message_size = config.grpc_server_max_decoding_message_size as usize;
    let scheduler =
        create_scheduler::<LogicalPlanNode, PhysicalPlanNode>(cluster.clone(), config.into())
            .await?;
    let scheduler = SchedulerGrpcServer::new(scheduler).max_decoding_message_size(max_message_size);

    let routes = axum::Router::new()
        .route("/skew/executors", get(get_executor_count))
        .route("/skew/reports/{job}", get(get_job_report))
        .with_state(cluster.clone());
    let connections = TcpIncoming::from(TcpListener::from_std(listener)?).with_nodelay(Some(true));
    let server = Server::builder()
        .accept_http1(true)
        .add_routes(Routes::from(routes).add_service(scheduler))
        .serve_with_incoming(connections);
    Ok((url, cluster, async { Ok(server.await?) }))
}

/// Handles `GET /skew/executors`.
async fn get_executor_count(State(cluster): State<BallistaCluster>) -> String {
    cluster.cluster_state().executor_heartbeats().len().to_string()
}

/// Handles `GET /skew/reports/{job}`. The query string `reveal-keys` includes key values.
async fn get_job_report(
    State(cluster): State<BallistaCluster>,
    Path(job): Path<String>,
    RawQuery(query): RawQuery,
) -> Result<String, (StatusCode, String)> {
    let to_server_error =
        |error: &dyn ToString| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string());
    let reveal_keys = query.as_deref() == Some("reveal-keys");
    match datafusion_skew_ballista::report(&cluster, &job.into(), reveal_keys).await {
        Ok(Some(report)) => report.to_json().map_err(|error| to_server_error(&error)),
        Ok(None) => Err((StatusCode::NOT_FOUND, "no such job has ended".into())),
        Err(error) => Err(to_server_error(&error)),
    }
}
