//! Prepares a stage whose inputs are complete.

use std::sync::Arc;

use ballista_core::error::Result;
use ballista_scheduler::state::execution_graph::ExecutionGraph;
use ballista_scheduler::state::execution_stage::{ExecutionStage, PendingPartitions, RunningStage};
use datafusion_skew::SkewConfig;
use datafusion_skew_core::StageLayout;

use super::inputs;
use super::reader_requirement::ReaderRequirement;
use super::recovery::{self, ValidOutputs};
use super::stage_state::StageState;
use crate::task_directive::TaskDirective;

/// Prepares every stage of the job that has tasks to start.
pub(super) fn prepare_stages(graph: &mut dyn ExecutionGraph) -> Result<()> {
    let config = SkewConfig::of(graph.session_config().options());
    if !config.mode.rewrites() {
        return Ok(());
    }
    recovery::restart_awaited_stages(graph)?;
    graph.revive();
    for id in graph.running_stages() {
        let Some(ExecutionStage::Running(stage)) = graph.stages().get(&id) else { continue };
        let attempt = StageState::get_prepared_attempt(&stage.session_config);
        // A stage that reruns only its lost tasks keeps the others' outputs, so its layout must not
        // change.
        let is_new = stage.task_infos.is_empty() && attempt != Some(stage.stage_attempt_num);
        let preparation = is_new.then(|| {
            (
                ValidOutputs::from_input_stages(graph, stage),
                ReaderRequirement::for_stage(graph, stage),
            )
        });
        let check_result = recovery::check_no_stale_results(graph, stage);

        // Ballista's only mutable access is to the first running stage that is not in a given list.
        let other_stage_ids: Vec<_> =
            graph.running_stages().into_iter().filter(|&other| other != id).collect();
        let Some(stage) = graph.fetch_running_stage(&other_stage_ids) else { continue };
        let directive = check_result.and_then(|()| {
            preparation
                .map(|(outputs, requirement)| prepare_stage(stage, outputs, requirement, &config))
                .transpose()
        });
        if let Some(directive) =
            directive.unwrap_or_else(|error| Some(TaskDirective::Fail(error.to_string())))
        {
            Arc::make_mut(&mut stage.session_config).options_mut().extensions.insert(directive);
        }
    }
    Ok(())
}

/// Removes the outputs of earlier attempts, and reassigns the shuffle blocks to tasks if
/// `requirement` allows it.
fn prepare_stage(
    stage: &mut RunningStage,
    outputs: ValidOutputs,
    requirement: ReaderRequirement,
    config: &SkewConfig,
) -> Result<TaskDirective> {
    let state = StageState::get_or_insert(Arc::make_mut(&mut stage.session_config));
    let state = &mut *state.lock();
    state.last_prepared_attempt = Some(stage.stage_attempt_num);
    recovery::reserve_task_ids(stage, state.started_tasks.len());
    outputs.remove_stale_blocks(stage)?;

    let can_repartition = requirement < ReaderRequirement::Partitioning && stage.partitions > 1;
    if let Some(shuffles) = inputs::find_shuffles(&stage.plan, config).filter(|_| can_repartition) {
        let (policy, sizes) = (config.policy(stage.partitions), shuffles.sizes());
        let layout = StageLayout::new(&policy, sizes, config.broadcast_bytes, config.coalesce);
        stage.plan = shuffles.apply_layout(&stage.plan, &layout)?;
        stage.partitions = layout.tasks.len();
        stage.pending = PendingPartitions::new(stage.partitions);
        state.decision = Some(layout.decision);
    }
    Ok(TaskDirective::Rewrite { ordered: requirement > ReaderRequirement::Rows })
}
