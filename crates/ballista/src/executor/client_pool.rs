//! A pool of connections to other executors. Ballista's own pool is available only to its default
//! execution engine.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use ballista_core::client::BallistaClient;
use ballista_core::client_pool::{BallistaClientPool, PooledClient};
use ballista_core::error::Result;
use ballista_core::extension::BallistaConfigGrpcEndpoint;
use ballista_core::utils::GrpcClientConfig;
use parking_lot::Mutex;

/// The idle clients of each address, each with the time of its last use.
type IdleClients = HashMap<(String, u16, GrpcClientConfig), Vec<(Instant, BallistaClient)>>;

/// Reuses clients, and closes those that have been idle for `idle_timeout`.
pub(super) struct ClientPool {
    idle_clients: Arc<Mutex<IdleClients>>,
    idle_timeout: Duration,
}

impl ClientPool {
    pub(super) fn new(idle_timeout: Duration) -> Self {
        Self { idle_clients: Arc::default(), idle_timeout }
    }
}

impl fmt::Debug for ClientPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ClientPool")
    }
}

#[async_trait]
impl BallistaClientPool for ClientPool {
    async fn acquire(
        &self,
        host: &str,
        port: u16,
        config: &GrpcClientConfig,
        endpoint: Option<Arc<BallistaConfigGrpcEndpoint>>,
    ) -> Result<PooledClient> {
        self.evict_idle().await;
        let (address, idle_clients) =
            ((host.to_string(), port, config.clone()), Arc::clone(&self.idle_clients));
        let reused = idle_clients.lock().get_mut(&address).and_then(Vec::pop);
        let client = match reused {
            Some((_, client)) => client,
            None => {
                BallistaClient::try_new(
                    host,
                    port,
                    config.max_message_size,
                    config.use_tls,
                    endpoint,
                    config.io_retries_times,
                    config.io_retry_wait_time_ms,
                    config.initial_connection_window_size,
                    config.initial_stream_window_size,
                )
                .await?
            }
        };
        let return_to_pool = move |client| {
            idle_clients.lock().entry(address).or_default().push((Instant::now(), client))
        };
        Ok(PooledClient::new(client, Box::new(return_to_pool)))
    }

    async fn evict_idle(&self) {
        self.idle_clients.lock().retain(|_, clients| {
            clients.retain(|(last_used, _)| last_used.elapsed() < self.idle_timeout);
            !clients.is_empty()
        });
    }
}
