//! The interface through which `dfskew run` executes statements on a cluster.

use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use datafusion::execution::SessionState;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionConfig;
use datafusion_skew::report::Report;

/// A cluster that executes the statements of `run` instead of this process.
#[async_trait]
pub trait Cluster: Sync {
    /// Returns the default session configuration for this cluster.
    fn create_config(&self) -> SessionConfig;

    /// Returns `state` with a query planner that submits queries to the cluster.
    fn upgrade_session(&self, state: SessionState) -> Result<SessionState>;

    /// Cancels the query of `plan` if it is still running, and returns its report if it ran on the
    /// cluster. With `redact`, the report has no key values.
    async fn finish_query(
        &self,
        plan: &Arc<dyn ExecutionPlan>,
        redact: bool,
    ) -> Result<Option<Report>>;
}
