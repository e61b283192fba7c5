//! An Arrow Flight SQL service that embeds `datafusion-skew`, with Prometheus metrics at `/metrics`.
//!
//! ```sh
//! cargo run --release --workspace --bin query-service -- data
//! ```

mod flight;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow_flight::flight_service_server::FlightServiceServer;
use axum::routing::get;
use clap::Parser;
use datafusion::common::TableReference;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::{ParquetReadOptions, SessionConfig, SessionContext};
use datafusion_skew::{Mode, SessionStateBuilderExt, SkewCollector, SkewConfig};
use tokio::net::TcpListener;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Serves read-only queries over Parquet. It has no authentication.
#[derive(Debug, Parser)]
struct Arguments {
    /// A directory in which each subdirectory and each Parquet file is a table.
    data: PathBuf,

    /// The address for Flight SQL.
    #[arg(long, default_value = "127.0.0.1:50051")]
    listen: SocketAddr,

    /// The address for /metrics.
    #[arg(long, default_value = "127.0.0.1:9464")]
    metrics: SocketAddr,

    /// The memory pool that all queries share, in MiB.
    #[arg(long, default_value_t = 1024)]
    memory_mib: u32,

    /// off, observe, auto or force.
    #[arg(long, default_value = "auto")]
    mode: Mode,
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let collector = Arc::<SkewCollector>::default();
    let mut skew = SkewConfig::default();
    (skew.mode, skew.locked, skew.history) = (arguments.mode, true, 0);
    let config =
        SessionConfig::new().with_option_extension(skew).with_extension(Arc::clone(&collector));
    let pool = FairSpillPool::new((arguments.memory_mib as usize) << 20);
    let runtime = RuntimeEnvBuilder::new().with_memory_pool(Arc::new(pool)).build_arc()?;
    let state = SessionStateBuilder::new().with_config(config).with_runtime_env(runtime);
    let context = SessionContext::new_with_state(state.with_default_features().with_skew().build());
    let tables = register_tables(&context, &arguments.data).await;
    tables.with_context(|| format!("cannot open the tables in {}", arguments.data.display()))?;

    let bind = async |address| {
        TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
    };
    let (flight, metrics) = (bind(arguments.listen).await?, bind(arguments.metrics).await?);
    println!("grpc://{} http://{}/metrics", flight.local_addr()?, metrics.local_addr()?);

    let flight_service = FlightServiceServer::new(flight::QueryService(context.state()));
    let flight = TcpIncoming::from(flight).with_nodelay(Some(true));
    let scrape = async move || collector.render();
    tokio::select! {
        result = Server::builder().serve_with_incoming(flight_service, flight) => Ok(result?),
        result = axum::serve(metrics, axum::Router::new().route("/metrics", get(scrape))) => Ok(result?),
    }
}

async fn register_tables(context: &SessionContext, directory: &Path) -> Result<()> {
    for entry in directory.read_dir()? {
        let path = entry?.path();
        let is_table =
            path.is_dir() || path.extension().is_some_and(|extension| extension == "parquet");
        if let Some(name) = path.file_stem().filter(|_| is_table) {
            let name = TableReference::bare(name.to_string_lossy());
            context
                .register_parquet(name, path.to_string_lossy(), ParquetReadOptions::default())
                .await?;
        }
    }
    Ok(())
}
