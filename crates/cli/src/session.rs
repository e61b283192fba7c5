//! Creating a session from the command-line options.

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::memory_pool::{FairSpillPool, TrackConsumersPool};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_skew::{Mode, SessionStateBuilderExt, SkewConfig};

use crate::tables::{OpenOptions, Tables};
use crate::{Cluster, stores};

/// Exceeds any machine's core count. The memory of DataFusion's exchanges is quadratic in the count.
const MAX_PARTITION_COUNT: usize = 4096;
const HAS_HEADER_KEY: &str = "datafusion.catalog.has_header";

#[derive(Debug, Default, clap::Args)]
pub(crate) struct Options {
    /// Each directory and each Parquet, CSV or JSON file in DIR is a table.
    #[arg(long, value_name = "DIR|URL")]
    pub(crate) data: Vec<String>,

    /// One table, from a file, a directory or a glob, on disk or at s3://BUCKET/PATH.
    #[arg(long, value_name = "NAME=PATH|URL", value_parser = parse_assignment)]
    table: Vec<(String, String)>,

    /// off, observe, auto or force. [default: auto]
    #[arg(long, value_parser = |text: &str| text.parse::<Mode>().map_err(|error| error.message().into_owned()))]
    pub(crate) mode: Option<Mode>,

    /// The number of partitions. [default: the number of cores, or 16 on a cluster]
    #[arg(long, value_name = "N")]
    pub(crate) partitions: Option<NonZeroUsize>,

    /// The size of the memory pool, such as 300M or 4G.
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub(crate) memory_limit: Option<usize>,

    /// Any skew.* or datafusion.* setting, and ballista.* on a cluster.
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_assignment)]
    set: Vec<(String, String)>,

    /// Show no key values, on the terminal or in any file.
    #[arg(long)]
    pub(crate) redact_keys: bool,
}

impl Options {
    /// A new session. `mode` overrides any that the options name.
    pub(crate) async fn create_session(&self, mode: Option<Mode>) -> Result<SessionContext> {
        self.create_session_on(None, mode).await
    }

    /// Like [`Self::create_session`], for queries that run on `cluster` if there is one.
    pub(crate) async fn create_session_on(
        &self,
        cluster: Option<&dyn Cluster>,
        mode: Option<Mode>,
    ) -> Result<SessionContext> {
        let mut skew = SkewConfig::default();
        skew.reveal_keys = !self.redact_keys;
        let mut config = cluster.map_or_else(SessionConfig::new, Cluster::create_config);
        config = config.with_information_schema(true).with_option_extension(skew);
        let flags = [
            mode.or(self.mode).map(|mode| ("skew.mode".into(), mode.to_string())),
            self.partitions
                .map(|count| ("datafusion.execution.target_partitions".into(), count.to_string())),
        ];
        for (key, value) in self.set.iter().chain(flags.iter().flatten()) {
            config.options_mut().set(key, value).with_context(|| format!("cannot set {key}"))?;
        }
        ensure!(
            config.target_partitions() <= MAX_PARTITION_COUNT,
            "there can be at most {MAX_PARTITION_COUNT} partitions"
        );

        let mut runtime = stores::create_runtime_builder();
        if let Some(limit) = self.memory_limit {
            let pool = TrackConsumersPool::new(FairSpillPool::new(limit), NonZeroUsize::MIN);
            runtime = runtime.with_memory_pool(Arc::new(pool));
        }
        let state =
            SessionStateBuilder::new().with_config(config).with_runtime_env(runtime.build_arc()?);
        let mut state = state.with_default_features();
        if cluster.is_none() {
            state = state.with_skew();
        }
        let state = cluster
            .into_iter()
            .try_fold(state.build(), |state, cluster| cluster.upgrade_session(state))?;
        let session = SessionContext::new_with_state(state);
        let open_options = OpenOptions {
            is_shared: cluster.is_some(),
            is_header_declared: self.set.iter().any(|(key, _)| key == HAS_HEADER_KEY),
        };
        Tables::register(&session, &self.data, &self.table, open_options).await?;
        Ok(session)
    }
}

fn parse_assignment(text: &str) -> Result<(String, String)> {
    let (name, value) =
        text.split_once('=').filter(|(name, _)| !name.is_empty()).context("expected NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

/// Parses a byte count with an optional unit, in powers of 1024.
pub fn parse_size(text: &str) -> Result<usize> {
    let upper = text.trim().to_uppercase();
    let (number, unit) = upper.split_at(upper.find(char::is_alphabetic).unwrap_or(upper.len()));
    let power = ["", "K", "M", "G", "T"]
        .iter()
        .position(|candidate| *candidate == unit.trim_end_matches(['I', 'B']));
    let bytes = number
        .trim()
        .parse::<f64>()
        .ok()
        .zip(power)
        .map(|(number, power)| number * 1024f64.powi(power as i32));
    bytes
        .filter(|&bytes| bytes >= 1.0)
        .map(|bytes| bytes as usize)
        .ok_or_else(|| anyhow!("expected a size such as 300M or 4G"))
}
