//! Keeps results correct when a stage is retried.
//!
//! When an executor is lost, Ballista restarts every stage that read from it, from task 0. It
//! leaves the earlier attempt's outputs registered with their readers, which would then read rows
//! twice.

use std::collections::{HashMap, HashSet};

use ballista_core::error::{BallistaError, Result};
use ballista_core::serde::protobuf::failed_task::FailedReason;
use ballista_core::serde::protobuf::task_status::Status;
use ballista_core::serde::protobuf::{FailedTask, ResultLost};
use ballista_scheduler::planner::{
    find_unresolved_shuffles, remove_unresolved_shuffles, rollback_resolved_shuffles,
};
use ballista_scheduler::state::execution_graph::{ExecutionGraph, create_task_info};
use ballista_scheduler::state::execution_stage::{ExecutionStage, RunningStage, TaskInfo};

/// Marks the `started_count` tasks of earlier attempts as lost. New tasks then get new ids, so
/// their files and outputs cannot be confused with those of an old task that is still running.
pub(super) fn reserve_task_ids(stage: &mut RunningStage, started_count: usize) {
    let make_lost_task = |task_id| TaskInfo {
        task_status: Status::Failed(FailedTask {
            error: "its stage was restarted".into(),
            failed_reason: Some(FailedReason::ResultLost(ResultLost {})),
            ..FailedTask::default()
        }),
        // A late failure that names the task would otherwise run these partitions again.
        global_input_partition_ids: Vec::new(),
        ..create_task_info(String::new(), task_id)
    };
    stage.task_infos = (0..started_count).map(make_lost_task).collect();
}

/// The valid outputs of a stage's inputs: a set of (task id, partition) for each input stage id.
pub(super) struct ValidOutputs(HashMap<usize, HashSet<(usize, usize)>>);

/// Returns the task id and partition of each output of the successful `tasks`.
fn collect_successful_outputs(tasks: &[TaskInfo]) -> HashSet<(usize, usize)> {
    let written = tasks.iter().filter_map(|task| match &task.task_status {
        Status::Successful(success) => Some((task.task_id, &success.partitions)),
        _ => None,
    });
    written
        .flat_map(|(task_id, partitions)| {
            partitions.iter().map(move |p| (task_id, p.partition_id as usize))
        })
        .collect()
}

fn make_executor_lost_error(consequence: &str) -> BallistaError {
    BallistaError::General(format!("an executor was lost, and {consequence}; run the query again"))
}

impl ValidOutputs {
    pub(super) fn from_input_stages(graph: &dyn ExecutionGraph, stage: &RunningStage) -> Self {
        let get_tasks = |id| graph.stages().get(id).and_then(|input| input.task_infos());
        Self(
            stage
                .inputs
                .keys()
                .map(|id| (*id, collect_successful_outputs(get_tasks(id).unwrap_or_default())))
                .collect(),
        )
    }

    /// Makes `stage` read each valid output exactly once, and no other block. Fails if a valid
    /// output is missing, or if a stale one has already been used.
    pub(super) fn remove_stale_blocks(mut self, stage: &mut RunningStage) -> Result<()> {
        let mut stale = HashSet::new();
        for (id, input) in &mut stage.inputs {
            let mut unread = self.0.remove(id).unwrap_or_default();
            for (partition, blocks) in &mut input.partition_locations {
                let original_count = blocks.len();
                blocks.retain(|block| unread.remove(&(block.map_partition_id, *partition)));
                stale.extend((blocks.len() < original_count).then_some(*id));
            }
            if !unread.is_empty() {
                return Err(make_executor_lost_error(&format!("rows of stage {id} are missing")));
            }
        }
        if stale.is_empty() {
            return Ok(());
        }
        let plan = rollback_resolved_shuffles(stage.plan.clone())?;
        // Ballista answers a `count(*)` from the outputs' statistics, and removes their reader.
        find_unresolved_shuffles(&plan)?.iter().for_each(|read| _ = stale.remove(&read.stage_id));
        if !stale.is_empty() {
            return Err(make_executor_lost_error("some rows were counted twice"));
        }
        let blocks =
            stage.inputs.iter().map(|(id, input)| (*id, input.partition_locations.clone()));
        stage.plan = remove_unresolved_shuffles(plan, &blocks.collect())?;
        Ok(())
    }
}

/// Fails if `stage` is the last stage and the job's result has output from a task that is no longer
/// successful. That output cannot be retracted, so rerunning the task would duplicate rows.
pub(super) fn check_no_stale_results(
    graph: &dyn ExecutionGraph,
    stage: &RunningStage,
) -> Result<()> {
    let is_successful = |task_id: usize| {
        stage
            .task_infos
            .get(task_id)
            .is_some_and(|t| matches!(t.task_status, Status::Successful(_)))
    };
    let is_last = stage.output_links.is_empty();
    match is_last
        && !graph.output_locations().iter().all(|location| is_successful(location.map_partition_id))
    {
        true => Err(make_executor_lost_error("a part of the result was already written")),
        false => Ok(()),
    }
}

/// Restarts each stage that has succeeded while its reader still waits for it. That happens when a
/// lost executor stored only outputs of an earlier attempt, so that Ballista reruns no task.
pub(super) fn restart_awaited_stages(graph: &mut dyn ExecutionGraph) -> Result<()> {
    let mut awaited_stage_ids = Vec::new();
    for stage in graph.stages().values() {
        if let ExecutionStage::UnResolved(reader) = stage {
            awaited_stage_ids.extend(
                reader.inputs.iter().filter(|(_, input)| !input.complete).map(|(id, _)| *id),
            );
        }
    }
    awaited_stage_ids
        .retain(|id| matches!(graph.stages().get(id), Some(ExecutionStage::Successful(_))));
    for id in awaited_stage_ids {
        graph.rerun_successful_stage(id);
        graph.rollback_running_stage(id, HashSet::new())?;
        graph.resolve_stage(id)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use ballista_core::JobId;
    use ballista_core::execution_plans::ShuffleReaderExec;
    use ballista_core::serde::protobuf::{ShuffleWritePartition, SuccessfulTask};
    use ballista_core::serde::scheduler::{ExecutorEndpoint, PartitionId, PartitionLocation};
    use ballista_scheduler::state::execution_stage::StageOutput;
    use datafusion::arrow::datatypes::Schema;
    use datafusion::physical_plan::Partitioning;
    use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
    use datafusion::physical_plan::empty::EmptyExec;

    use super::*;

    /// The id of the stage that is read. It has one partition.
    const INPUT_STAGE_ID: usize = 1;

    fn make_block(task_id: usize) -> PartitionLocation {
        PartitionLocation {
            map_partition_id: task_id,
            partition_id: PartitionId::new(&JobId::new("job"), INPUT_STAGE_ID, 0),
            executor_meta: Arc::new(ExecutorEndpoint {
                id: String::new(),
                host: String::new(),
                port: 0,
            }),
            partition_stats: Default::default(),
            file_id: None,
            is_sort_shuffle: false,
        }
    }

    /// Creates a stage that reads the outputs of `task_ids` of its input stage.
    fn make_reader_stage(task_ids: &[usize]) -> RunningStage {
        let blocks: Vec<_> = task_ids.iter().copied().map(make_block).collect();
        let input =
            StageOutput { partition_locations: [(0, blocks.clone())].into(), complete: true };
        let (schema, partitioning) =
            (Arc::new(Schema::empty()), Partitioning::UnknownPartitioning(1));
        let reader =
            ShuffleReaderExec::try_new(INPUT_STAGE_ID, vec![blocks], schema, partitioning).unwrap();
        let plan = Arc::new(CoalescePartitionsExec::new(Arc::new(reader)));
        RunningStage::new(
            2,
            0,
            plan,
            1,
            Vec::new(),
            [(INPUT_STAGE_ID, input)].into(),
            Arc::default(),
        )
    }

    fn get_read_task_ids(stage: &RunningStage) -> Vec<usize> {
        let reader = stage.plan.children()[0].downcast_ref::<ShuffleReaderExec>().unwrap();
        reader.partition[0].iter().map(|block| block.map_partition_id).collect()
    }

    /// Returns the valid outputs of an input stage whose first attempt started tasks 0 and 1, and
    /// whose second attempt finished tasks 2 and 3.
    fn make_second_attempt_outputs() -> ValidOutputs {
        let mut input = make_reader_stage(&[]);
        reserve_task_ids(&mut input, 2);
        for _ in 0..2 {
            let partitions = vec![ShuffleWritePartition::default()];
            let success = SuccessfulTask { partitions, ..SuccessfulTask::default() };
            // Ballista assigns task ids in the same way.
            let started = create_task_info(String::new(), input.task_infos.len());
            input.task_infos.push(TaskInfo { task_status: Status::Successful(success), ..started });
        }
        ValidOutputs([(INPUT_STAGE_ID, collect_successful_outputs(&input.task_infos))].into())
    }

    #[test]
    fn each_output_of_the_last_attempt_is_read_once() {
        for task_ids in [&[2, 3][..], &[0, 2, 3], &[2, 1, 3, 0], &[2, 2, 3]] {
            let mut stage = make_reader_stage(task_ids);
            make_second_attempt_outputs().remove_stale_blocks(&mut stage).unwrap();
            assert_eq!(get_read_task_ids(&stage), [2, 3], "{task_ids:?}");
        }
    }

    #[test]
    fn stale_output_does_not_replace_a_missing_one() {
        let error = make_second_attempt_outputs()
            .remove_stale_blocks(&mut make_reader_stage(&[1, 2]))
            .unwrap_err();
        assert!(error.to_string().contains("rows of stage 1 are missing"), "{error}");
    }

    #[test]
    fn count_that_included_stale_outputs_is_an_error() {
        let mut stage = make_reader_stage(&[0, 2, 3]);
        stage.plan = Arc::new(EmptyExec::new(stage.plan.schema()));
        let error = make_second_attempt_outputs().remove_stale_blocks(&mut stage).unwrap_err();
        assert!(error.to_string().contains("counted twice"), "{error}");
    }
}
