//! The scheduler's extension point: Ballista calls [`ClusterState::bind_schedulable_tasks`]
//! whenever a task may have become ready.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use async_trait::async_trait;
use ballista_core::JobId;
use ballista_core::error::Result;
use ballista_core::serde::protobuf::ExecutorHeartbeat;
use ballista_core::serde::scheduler::{ExecutorData, ExecutorMetadata};
use ballista_scheduler::cluster::{BoundTask, ClusterState, ClusterStateEventStream, ExecutorSlot};
use ballista_scheduler::config::TaskDistributionPolicy;
use ballista_scheduler::state::task_manager::JobInfoCache;
use parking_lot::Mutex;

use super::{StageState, stage};

/// A [`ClusterState`] that prepares each stage before `stock` binds its first task.
pub(super) struct TaskBinder {
    stock: Arc<dyn ClusterState>,
    /// The number of cores that `stock` counts as allocated, by executor id.
    allocated_cores: Mutex<HashMap<String, u32>>,
}

impl TaskBinder {
    pub(super) fn new(stock: Arc<dyn ClusterState>) -> Self {
        Self { stock, allocated_cores: Mutex::default() }
    }

    /// Deallocates and returns the cores that no running task uses, according to `busy_cores`.
    ///
    /// Ballista leaks the cores of a stage that it rolls back, and a job then waits for them
    /// indefinitely.
    fn reclaim_idle_cores(&self, busy_cores: &HashMap<String, u32>) -> Vec<ExecutorSlot> {
        let reclaim = |(executor, allocated): (&String, &mut u32)| {
            let idle = allocated.saturating_sub(busy_cores.get(executor).copied().unwrap_or(0));
            *allocated -= idle;
            (executor.clone(), idle)
        };
        self.allocated_cores.lock().iter_mut().map(reclaim).collect()
    }
}

#[async_trait]
impl ClusterState for TaskBinder {
    async fn bind_schedulable_tasks(
        &self,
        distribution: TaskDistributionPolicy,
        jobs: Arc<HashMap<JobId, JobInfoCache>>,
        executors: Option<HashSet<String>>,
    ) -> Result<Vec<BoundTask>> {
        // This runs in the event loop that also handles task results, so no stage can become ready
        // concurrently.
        let mut busy_cores = HashMap::new();
        for job in jobs.values() {
            let mut graph = job.execution_graph.write().await;
            stage::prepare_stages(graph.as_mut())?;
            for task in graph.running_tasks() {
                let cores = graph.task_vcores(task.stage_id, task.task_id).unwrap_or(0);
                *busy_cores.entry(task.executor_id).or_default() += cores;
            }
        }
        self.stock.unbind_tasks(self.reclaim_idle_cores(&busy_cores)).await?;

        let tasks = self.stock.bind_schedulable_tasks(distribution, jobs, executors).await?;
        for (executor, task) in &tasks {
            *self.allocated_cores.lock().entry(executor.clone()).or_default() +=
                task.vcores_consumed;
            StageState::record_task_start(task);
        }
        Ok(tasks)
    }

    /// Does nothing: cores are released by [`Self::reclaim_idle_cores`].
    async fn unbind_tasks(&self, _: Vec<ExecutorSlot>) -> Result<()> {
        Ok(())
    }

    async fn remove_executor(&self, id: &str) -> Result<()> {
        self.allocated_cores.lock().remove(id);
        self.stock.remove_executor(id).await
    }

    async fn init(&self) -> Result<()> {
        self.stock.init().await
    }

    async fn register_executor(
        &self,
        metadata: ExecutorMetadata,
        data: ExecutorData,
    ) -> Result<()> {
        self.stock.register_executor(metadata, data).await
    }

    async fn save_executor_metadata(&self, metadata: ExecutorMetadata) -> Result<()> {
        self.stock.save_executor_metadata(metadata).await
    }

    async fn get_executor_metadata(&self, id: &str) -> Result<ExecutorMetadata> {
        self.stock.get_executor_metadata(id).await
    }

    async fn registered_executor_metadata(&self) -> Vec<ExecutorMetadata> {
        self.stock.registered_executor_metadata().await
    }

    async fn save_executor_heartbeat(&self, heartbeat: ExecutorHeartbeat) -> Result<()> {
        self.stock.save_executor_heartbeat(heartbeat).await
    }

    fn executor_heartbeats(&self) -> HashMap<String, ExecutorHeartbeat> {
        self.stock.executor_heartbeats()
    }

    fn get_executor_heartbeat(&self, id: &str) -> Option<ExecutorHeartbeat> {
        self.stock.get_executor_heartbeat(id)
    }

    async fn cluster_state_events(&self) -> Result<ClusterStateEventStream> {
        self.stock.cluster_state_events().await
    }
}
