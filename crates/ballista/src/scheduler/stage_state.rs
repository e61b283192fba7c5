//! The extension's state for a stage, kept across the stage's attempts.

use std::sync::Arc;

use ballista_scheduler::state::execution_graph::TaskDescription;
use datafusion::prelude::SessionConfig;
use datafusion_skew_core::Decision;
use parking_lot::Mutex;

/// What the scheduler has done for one stage. It is stored in the stage's [`SessionConfig`], the
/// only part of a stage that survives a rollback.
#[derive(Debug, Default)]
pub(crate) struct StageState {
    /// The last attempt that was prepared.
    pub(super) last_prepared_attempt: Option<usize>,
    /// The partitions of each task that was started, in any attempt.
    pub(super) started_tasks: Vec<Vec<usize>>,
    pub(super) decision: Option<Decision>,
}

impl StageState {
    fn from_settings(settings: &SessionConfig) -> Option<Arc<Mutex<Self>>> {
        settings.get_extension()
    }

    /// Returns the state in `settings`, inserting a default one if there is none.
    pub(super) fn get_or_insert(settings: &mut SessionConfig) -> Arc<Mutex<Self>> {
        let state = Self::from_settings(settings).unwrap_or_default();
        settings.set_extension(Arc::clone(&state));
        state
    }

    pub(super) fn get_prepared_attempt(settings: &SessionConfig) -> Option<usize> {
        Self::from_settings(settings)?.lock().last_prepared_attempt
    }

    pub(super) fn record_task_start(task: &TaskDescription) {
        if let Some(state) = Self::from_settings(&task.session_config) {
            state.lock().started_tasks.push(task.global_input_partition_ids.clone());
        }
    }

    /// Returns the partitions of each task that was started, or `None` if the stage was not
    /// prepared.
    pub(crate) fn get_started_tasks(settings: &SessionConfig) -> Option<Vec<Vec<usize>>> {
        Some(Self::from_settings(settings)?.lock().started_tasks.clone())
    }

    /// Returns how the stage's shuffle blocks were assigned to its tasks, if they were reassigned.
    pub(crate) fn get_decision(settings: &SessionConfig) -> Option<Decision> {
        Self::from_settings(settings)?.lock().decision.clone()
    }
}
