//! Skew handling for [Ballista](https://datafusion.apache.org/ballista/), with one call on the
//! scheduler and one on each executor.
//!
//! ```no_run
//! # use std::sync::Arc;
//! # use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
//! # use ballista_scheduler::{config::SchedulerConfig, scheduler_process::start_server};
//! # async fn scheduler() -> ballista_core::error::Result<()> {
//! let mut config = SchedulerConfig::default();
//! let cluster = datafusion_skew_ballista::install_scheduler(&mut config).await?;
//! start_server(cluster, ([127, 0, 0, 1], 50050).into(), Arc::new(config)).await
//! # }
//! # async fn executor() -> ballista_core::error::Result<()> {
//! let mut config = ExecutorProcessConfig::default();
//! datafusion_skew_ballista::install_executor(&mut config);
//! start_executor_process(Arc::new(config)).await
//! # }
//! ```
//!
//! Clients need no changes. A client that adds [`SkewConfig`] to its session can `SET skew.*`.
//!
//! The scheduler salts `DISTINCT` aggregates when it plans a job. Before each stage starts, it reads
//! the sizes of the stage's shuffles, splits a join's skewed partitions and merges small ones. Each
//! executor runs the adaptive operators inside its tasks, and measures them for [`report()`].

mod codec;
mod executor;
mod report;
mod scheduler;
mod task_directive;
mod task_report;

use std::sync::Arc;

use ballista_core::ConfigProducer;
use ballista_core::utils::default_config_producer;
use datafusion::physical_plan::ExecutionPlan;
use datafusion_skew::SkewConfig;

pub use executor::install_executor;
pub use report::report;
pub use scheduler::install_scheduler;

type Plan = Arc<dyn ExecutionPlan>;

/// Wraps `producer` so that its configuration always has a [`SkewConfig`]. Ballista drops the
/// settings of any extension that is missing from that configuration.
fn with_skew_settings(producer: Option<ConfigProducer>) -> ConfigProducer {
    let producer = producer.unwrap_or_else(|| Arc::new(default_config_producer));
    Arc::new(move || {
        let config = producer();
        let skew = SkewConfig::of(config.options());
        config.with_option_extension(skew)
    })
}
