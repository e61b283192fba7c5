//! The scheduler hooks, which prepare each stage before its tasks start.

mod binder;
mod inputs;
mod reader_requirement;
mod recovery;
mod stage;
mod stage_state;

use std::sync::Arc;

use ballista_core::config::{
    BALLISTA_SCHEDULER_MAX_PARTITIONS_PER_TASK, BALLISTA_SHUFFLE_COLLECT_DISTINCT_COUNTS,
    ExecutionMode,
};
use ballista_core::error::{BallistaError, Result};
use ballista_core::extension::SessionConfigExt;
use ballista_core::utils::default_session_builder;
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::SchedulerConfig;
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::SessionConfig;
use datafusion_skew::distributed::{ClusterRule, WindowFilterRule};
use datafusion_skew::{Mode, SkewConfig};

use self::binder::TaskBinder;
pub(crate) use self::stage_state::StageState;

/// Adds the extension to a scheduler's `config`, and returns the cluster to start it with.
///
/// It replaces [`BallistaCluster::new_from_config`]. Call it after setting your own overrides,
/// which it keeps.
pub async fn install_scheduler(config: &mut SchedulerConfig) -> Result<BallistaCluster> {
    if !config.is_push_staged_scheduling() {
        let message = "datafusion-skew needs Ballista's push-staged scheduling";
        return Err(BallistaError::Configuration(message.into()));
    }
    let build_session = config.override_session_builder.take();
    let build_session = build_session.unwrap_or_else(|| Arc::new(default_session_builder));
    config.override_session_builder = Some(Arc::new(move |settings| {
        let state = build_session(override_incompatible_settings(settings))?;
        let id = state.session_id().to_string();
        let builder = SessionStateBuilder::new_from_existing(state).with_session_id(id);
        Ok(builder
            .with_analyzer_rule(Arc::new(WindowFilterRule))
            .with_physical_optimizer_rule(Arc::new(ClusterRule::default()))
            .build())
    }));
    config.override_config_producer =
        Some(crate::with_skew_settings(config.override_config_producer.take()));
    config.override_physical_codec =
        Some(crate::codec::extend_codec(config.override_physical_codec.take()));

    let stock = BallistaCluster::new_from_config(config).await?;
    Ok(BallistaCluster::new(Arc::new(TaskBinder::new(stock.cluster_state())), stock.job_state()))
}

/// Overrides the settings that the extension cannot work with.
fn override_incompatible_settings(settings: SessionConfig) -> SessionConfig {
    // `TaskBinder` allocates cores to one task at a time, so a pipelined job would never start.
    let settings = settings.with_ballista_execution_mode(ExecutionMode::Staged);
    // Two splits of a partition must not share a task's hash table, and reports are per partition.
    let limit_to_one_partition_per_task =
        |config: SessionConfig| config.set_usize(BALLISTA_SCHEDULER_MAX_PARTITIONS_PER_TASK, 1);
    match SkewConfig::of(settings.options()).mode {
        Mode::Off => settings,
        Mode::Observe => limit_to_one_partition_per_task(settings),
        // Ballista's adaptive planner drops physical rules, and cannot recover from a lost executor.
        // It prefers sort-merge joins because they spill, which the adaptive join does too.
        Mode::Auto | Mode::Force => limit_to_one_partition_per_task(settings)
            .with_ballista_adaptive_query_planner(false)
            // Only that planner reads these sketches.
            .set_bool(BALLISTA_SHUFFLE_COLLECT_DISTINCT_COUNTS, false)
            .set_bool("datafusion.optimizer.prefer_hash_join", true),
    }
}
