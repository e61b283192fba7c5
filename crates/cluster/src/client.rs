//! The client of `dfskew-cluster run`.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use ballista_core::execution_plans::DistributedQueryExec;
use ballista_core::extension::{SessionConfigExt, SessionStateExt};
use ballista_core::serde::protobuf::scheduler_grpc_client::SchedulerGrpcClient;
use ballista_core::serde::protobuf::{CancelJobParams, GetJobStatusParams, job_status};
use datafusion::execution::SessionState;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionConfig;
use datafusion_proto::protobuf::LogicalPlanNode;
use datafusion_skew::report::Report;
use url::Url;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// The scheduler stores a job just after it tells the client that the job has ended, so the report
/// request is retried with exponential backoff.
const MAX_REPORT_ATTEMPTS: u32 = 8;

/// Submits queries to a scheduler, and fetches their reports.
pub(crate) struct ClusterClient {
    scheduler_url: Url,
    http: reqwest::Client,
    /// False for a scheduler that `dfskew-cluster` did not start.
    serves_reports: bool,
}

impl ClusterClient {
    pub(crate) async fn connect(scheduler: Url) -> Result<Self> {
        let http = reqwest::Client::builder().no_proxy().timeout(REQUEST_TIMEOUT).build()?;
        let mut client = Self { scheduler_url: scheduler, http, serves_reports: false };
        let executor_count = client.fetch_text("skew/executors").await?;
        // Without an executor, Ballista would let the job wait indefinitely.
        ensure!(
            executor_count.as_deref() != Some("0"),
            "the scheduler at {} has no executor",
            client.scheduler_url
        );
        client.serves_reports = executor_count.is_some();
        if !client.serves_reports {
            dfskew::print_to_stderr("this scheduler serves no reports");
        }
        Ok(client)
    }

    /// Sends `GET path` to the scheduler. Returns the body, or `None` for an unsuccessful status.
    async fn fetch_text(&self, path: &str) -> Result<Option<String>> {
        let response = self.http.get(self.scheduler_url.join(path)?).send().await;
        let response = response
            .with_context(|| format!("cannot reach the scheduler at {}", self.scheduler_url))?;
        Ok(if response.status().is_success() { Some(response.text().await?) } else { None })
    }

    async fn cancel_if_running(&self, job_id: String) -> Result<()> {
        let mut scheduler = SchedulerGrpcClient::connect(self.scheduler_url.to_string()).await?;
        let job = scheduler.get_job_status(GetJobStatusParams { job_id: job_id.clone() }).await?;
        let status = job.into_inner().status.and_then(|job| job.status);
        if matches!(status, Some(job_status::Status::Queued(_) | job_status::Status::Running(_))) {
            scheduler.cancel_job(CancelJobParams { job_id }).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl dfskew::Cluster for ClusterClient {
    fn create_config(&self) -> SessionConfig {
        SessionConfig::new_with_ballista()
    }

    fn upgrade_session(&self, state: SessionState) -> Result<SessionState> {
        Ok(state.upgrade_for_ballista(self.scheduler_url.to_string())?)
    }

    async fn finish_query(
        &self,
        plan: &Arc<dyn ExecutionPlan>,
        redact: bool,
    ) -> Result<Option<Report>> {
        // `EXPLAIN ANALYZE` has the query as its input.
        let mut nodes = [plan].into_iter().chain(plan.children());
        let query =
            nodes.find_map(|node| node.downcast_ref::<DistributedQueryExec<LogicalPlanNode>>());
        let Some(job) = query.and_then(DistributedQueryExec::job_id) else { return Ok(None) };
        self.cancel_if_running(job.to_string()).await?;
        let path = format!("skew/reports/{job}{}", if redact { "" } else { "?reveal-keys" });
        for attempt in (0..MAX_REPORT_ATTEMPTS).filter(|_| self.serves_reports) {
            match self.fetch_text(&path).await? {
                Some(json) => return Ok(Some(Report::from_json(&json)?)),
                None => tokio::time::sleep(Duration::from_millis(1 << attempt)).await,
            }
        }
        Ok(None)
    }
}
