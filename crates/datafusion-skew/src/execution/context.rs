//! The context of one execution of an operator.

use std::sync::Arc;

use datafusion::execution::TaskContext;
use datafusion_skew_core::{Decision, Policy};

use super::StageRunner;
use crate::SkewConfig;
use crate::memory::MemoryBudget;
use crate::metrics::OperatorMetrics;

/// What one execution of one operator works with. The operator passes each part of itself only the
/// fields that it uses. Clones share the memory and the metrics.
#[derive(Debug, Clone)]
pub(crate) struct OperatorContext {
    pub(crate) config: Arc<SkewConfig>,
    pub(crate) policy: Policy,
    /// The maximum number of rows in an output batch.
    pub(crate) batch_size: usize,
    pub(crate) memory: MemoryBudget,
    pub(crate) stages: StageRunner,
    task_context: Arc<TaskContext>,
}

impl OperatorContext {
    pub(crate) fn new(
        operator_name: &str,
        config: Arc<SkewConfig>,
        task_context: Arc<TaskContext>,
        metrics: Arc<OperatorMetrics>,
    ) -> Self {
        let task_count = task_context.session_config().target_partitions().max(1);
        let memory = MemoryBudget::new(operator_name, &task_context, metrics.spills.clone());
        let max_morsel_bytes = memory.task_budget().map(|_| memory.max_morsel_bytes());
        let decision_slot = metrics.add_decision_slot(operator_name);
        Self {
            policy: Policy { max_morsel_bytes, ..config.policy(task_count) },
            batch_size: task_context.session_config().batch_size().max(1),
            memory,
            stages: StageRunner { task_count, is_single_task: false, metrics, decision_slot },
            config,
            task_context,
        }
    }

    /// Returns the context of an operator that is fused into this one and records its own decision.
    pub(crate) fn create_child(&self, operator_name: &str) -> Self {
        let decision_slot = self.stages.metrics.add_decision_slot(operator_name);
        Self { stages: StageRunner { decision_slot, ..self.stages.clone() }, ..self.clone() }
    }

    /// Returns a context for work that has been sized to fit one task. Its stages run inline in
    /// that task, it does not spill, and its decisions are not recorded.
    pub(crate) fn to_single_task(&self) -> Self {
        Self {
            policy: Policy { partition_count: 1, max_morsel_bytes: None, ..self.policy.clone() },
            memory: self.memory.to_single_task(),
            stages: StageRunner { task_count: 1, is_single_task: true, ..self.stages.clone() },
            ..self.clone()
        }
    }

    pub(crate) fn is_single_task(&self) -> bool {
        self.stages.is_single_task
    }

    pub(crate) fn task_context(&self) -> &Arc<TaskContext> {
        &self.task_context
    }

    /// Records the operator's decision, replacing any earlier one.
    pub(crate) fn record_decision(&self, decision: Decision) {
        if !self.is_single_task() {
            *self.stages.decision_slot.decision.lock() = Some(decision);
        }
    }
}

#[cfg(test)]
impl OperatorContext {
    /// Returns a context with the default settings, no memory limit and two partitions.
    pub(crate) fn new_for_test(batch_size: usize) -> Self {
        let session_config = datafusion::prelude::SessionConfig::new()
            .with_batch_size(batch_size)
            .with_target_partitions(2);
        let task_context = TaskContext::default().with_session_config(session_config);
        Self::new("test", Arc::default(), Arc::new(task_context), OperatorMetrics::new(None))
    }
}
