//! Running an operator's stages as measured, parallel tasks.

use std::pin::pin;
use std::sync::Arc;

use datafusion::common::runtime::JoinSet;
use datafusion::common::{DataFusionError, Result};
use datafusion_skew_core::assign_longest_first;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use itertools::Itertools;

use crate::metrics::clock::{self, TaskClock};
use crate::metrics::{DecisionSlot, OperatorMetrics, StageMetrics, measure_compute_time};

/// Spawns the tasks of one operator's stages, and records their metrics.
#[derive(Debug, Clone)]
pub(crate) struct StageRunner {
    /// The maximum number of tasks among which a stage's morsels are divided.
    pub(super) task_count: usize,
    /// Whether stages run inline in the calling task, and are not recorded.
    pub(super) is_single_task: bool,
    pub(super) metrics: Arc<OperatorMetrics>,
    /// The decision that is reported with each stage.
    pub(super) decision_slot: Arc<DecisionSlot>,
}

impl StageRunner {
    /// Runs `tasks` in parallel as the stage `name`, and returns their results in order.
    ///
    /// The first error, or dropping the future, cancels all tasks.
    pub(crate) async fn run_stage<T: Send + 'static>(
        &self,
        name: &str,
        tasks: impl IntoIterator<Item = impl Future<Output = Result<T>> + Send + 'static>,
    ) -> Result<Vec<T>> {
        let tasks = tasks.into_iter().collect_vec();
        if self.is_single_task || tasks.is_empty() {
            return futures::future::try_join_all(tasks).await;
        }
        let mut join_set = JoinSet::new();
        {
            let stage = StageMetrics::new(name, tasks.len());
            stage.attach_decision(&self.decision_slot);
            for (index, task) in tasks.into_iter().enumerate() {
                let mut clock = TaskClock::new(&stage, index);
                let compute_time = self.metrics.stage_compute_time.clone();
                join_set.spawn(async move {
                    let mut task = pin!(task);
                    let measured = std::future::poll_fn(|cx| {
                        clock.measure_poll(|| {
                            measure_compute_time(&compute_time, || task.as_mut().poll(cx))
                        })
                    });
                    (index, measured.await)
                });
            }
            self.metrics.stages.lock().push(stage);
        }
        let mut results = Vec::new();
        while let Some(joined) = join_set.join_next().await {
            let (index, result) =
                joined.map_err(|error| DataFusionError::ExecutionJoin(error.into()))?;
            results.push((index, result?));
        }
        Ok(sort_by_index(results))
    }

    /// Applies `process` to each of `morsels` as the stage `name`, and returns the results in
    /// order.
    ///
    /// Each morsel is paired with its size, by which it is assigned to a task. There is at most one
    /// task for each partition and for each morsel.
    pub(crate) async fn map_parallel<P: Send + 'static, T: Send + 'static>(
        &self,
        name: &str,
        morsels: Vec<(u64, P)>,
        process: impl Fn(P) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        let process = Arc::new(process);
        let task_count = self.task_count.min(morsels.len());
        let indexed_morsels =
            morsels.into_iter().enumerate().map(|(index, (size, morsel))| (size, (index, morsel)));
        let assignments = assign_to_tasks(indexed_morsels.collect(), task_count)
            .into_iter()
            .filter(|assigned| !assigned.is_empty());
        let tasks = assignments.map(|assigned| {
            let process = Arc::clone(&process);
            async move {
                let mut results = Vec::new();
                for (index, morsel) in assigned {
                    results.push((index, process(morsel)?));
                    tokio::task::yield_now().await;
                }
                Ok(results)
            }
        });
        let tasks = tasks.collect_vec();
        Ok(sort_by_index(self.run_stage(name, tasks).await?.into_iter().flatten().collect()))
    }

    /// Returns an output stream that lazily applies `process` to each of `morsels`.
    pub(crate) fn map_to_output<P: Send + 'static, T: Send + 'static>(
        &self,
        morsels: Vec<P>,
        process: impl Fn(P) -> Result<Vec<T>> + Send + 'static,
    ) -> BoxStream<'static, Result<T>> {
        self.instrument_output(stream::iter(morsels.into_iter().map(process).flatten_ok()).boxed())
    }

    /// Wraps `stream` so that this operator's decision is reported with the stage that polls it.
    pub(crate) fn instrument_output<T: 'static>(
        &self,
        mut stream: BoxStream<'static, T>,
    ) -> BoxStream<'static, T> {
        let mut decision_slot = Some(Arc::clone(&self.decision_slot));
        Box::pin(futures::stream::poll_fn(move |cx| {
            if let Some(decision_slot) = decision_slot.take() {
                clock::attach_decision(&decision_slot);
            }
            stream.poll_next_unpin(cx)
        }))
    }
}

/// Assigns `work_items`, each paired with its size, to `task_count` tasks: largest first, each to
/// the task with the smallest total size.
pub(crate) fn assign_to_tasks<P>(work_items: Vec<(u64, P)>, task_count: usize) -> Vec<Vec<P>> {
    let (sizes, mut work_items): (Vec<_>, Vec<_>) =
        work_items.into_iter().map(|(size, item)| (size + 1, Some(item))).unzip();
    let take_items = |indices: Vec<usize>| {
        indices.into_iter().filter_map(|index| work_items[index].take()).collect()
    };
    assign_longest_first(&sizes, task_count).into_iter().map(take_items).collect()
}

/// Sorts `indexed_results` by index, and drops the indices.
fn sort_by_index<T>(mut indexed_results: Vec<(usize, T)>) -> Vec<T> {
    indexed_results.sort_by_key(|(index, _)| *index);
    indexed_results.into_iter().map(|(_, result)| result).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::execution::OperatorContext;

    #[tokio::test]
    async fn map_parallel_returns_results_in_input_order() {
        let context = OperatorContext::new_for_test(8);
        for context in [context.to_single_task(), context] {
            let morsels = (0..20u64).map(|value| (value * 7 % 5, value)).collect_vec();
            let actual =
                context.stages.map_parallel("test", morsels, |value| Ok(2 * value)).await.unwrap();
            assert_eq!(actual, (0..20u64).map(|value| 2 * value).collect_vec());
        }
    }

    #[test]
    fn empty_work_items_are_distributed_evenly() {
        assert_eq!(assign_to_tasks(vec![(0, 1), (0, 2), (0, 3), (0, 4)], 2), [[1, 3], [2, 4]]);
    }
}
