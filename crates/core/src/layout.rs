//! Assigns the shuffle blocks that a cluster stage reads to the stage's tasks.
//!
//! ```text
//!              events                  users          task 0: events 0a 0b   users 0
//! partition 0  0a 0b 0c 0d (skewed)    0        ─►    task 1: events 0c 0d   users 0
//! partition 1  1a 1b 1c 1d             1              task 2: events 1* 2*   users 1 2
//! partition 2  2a 2b 2c 2d             2
//! ```
//!
//! The largest input of a skewed partition is split at block boundaries, and its other inputs are
//! replicated for each split, as in Spark's skew join. Splits and unsplit partitions are then
//! assigned to tasks by size.

use crate::{DataSize, Decision, Policy, RuntimeStatistics, Strategy, assign_longest_first};

/// Identifies what one task of the previous stage wrote for one partition: the partition index, and
/// the block's index within the partition.
pub type ShuffleBlockId = (usize, usize);

/// One of the shuffles that a stage reads. All of a stage's inputs are co-partitioned.
#[derive(Debug, Clone)]
pub struct ShuffleInput {
    /// The size of each block of each partition.
    pub block_sizes: Vec<Vec<DataSize>>,
    /// Why its partitions must not be split, if that would change the stage's rows.
    pub unsplittable_reason: Option<String>,
}

/// The shuffle blocks that each task of a stage reads.
#[derive(Debug, Clone)]
pub struct StageLayout {
    /// For each task and each input, the blocks to read. There is at least one task.
    pub tasks: Vec<Vec<Vec<ShuffleBlockId>>>,
    /// Which partitions were split or coalesced, and why.
    pub decision: Decision,
}

/// The unit that is assigned to a task: a partition, or one split of a skewed partition.
struct WorkItem {
    /// The processing cost, in rows.
    weight: u64,
    /// The blocks to read from each input.
    blocks: Vec<Vec<ShuffleBlockId>>,
}

impl ShuffleInput {
    /// Returns the total size of the blocks of `partition`.
    fn get_partition_size(&self, partition: usize) -> DataSize {
        self.block_sizes[partition].iter().copied().sum()
    }
}

impl StageLayout {
    /// Assigns the [`Policy::partition_count`] partitions of `inputs` to tasks.
    ///
    /// A partition is split only if at most `max_replicated_bytes` of it must be replicated. With
    /// `coalesce`, a small stage gets fewer tasks than it has partitions.
    pub fn new(
        policy: &Policy,
        inputs: &[ShuffleInput],
        max_replicated_bytes: u64,
        coalesce: bool,
    ) -> Self {
        let get_size =
            |partition| inputs.iter().map(|input| input.get_partition_size(partition)).sum();
        let partition_sizes = (0..policy.partition_count).map(get_size).collect();
        let mut statistics = RuntimeStatistics { partition_sizes, ..RuntimeStatistics::default() };
        statistics.total_work = statistics.get_total_size().row_count;

        let mut work_items: Vec<_> = (0..policy.partition_count)
            .map(|partition| vec![create_unsplit_item(inputs, partition)])
            .collect();
        let mut decision = split_skewed_partitions(
            policy,
            inputs,
            &statistics,
            max_replicated_bytes,
            &mut work_items,
        );

        let task_count =
            if coalesce { policy.choose_task_count(&statistics) } else { policy.partition_count };
        let tasks = assign_blocks_to_tasks(
            work_items.into_iter().flatten().collect(),
            task_count,
            inputs.len(),
        );
        if tasks.len() < policy.partition_count {
            let reason = format!("{} of {} tasks are started", tasks.len(), policy.partition_count);
            decision.rewrites.push(("coalesce", reason));
        }
        Self { tasks, decision: decision.with_statistics("shuffle", statistics) }
    }
}

/// Replaces the single entry in `work_items` of each skewed partition by its splits, where
/// possible, and returns the decision that describes the result.
fn split_skewed_partitions(
    policy: &Policy,
    inputs: &[ShuffleInput],
    statistics: &RuntimeStatistics,
    max_replicated_bytes: u64,
    work_items: &mut [Vec<WorkItem>],
) -> Decision {
    let (mut split_partition_count, mut split_count, mut split_share, mut skip_reason) =
        (0, 0, 0.0, None);
    for (partition, share) in policy.find_skewed_partitions(statistics) {
        match split_partition(
            inputs,
            partition,
            policy.choose_salt_count_for_balance(share),
            max_replicated_bytes,
        ) {
            Ok(splits) => {
                split_partition_count += 1;
                split_count += splits.len();
                split_share += share;
                work_items[partition] = splits;
            }
            Err(reason) => {
                let percent = share * 100.0;
                skip_reason = Some(format!(
                    "a partition with {percent:.0}% of the rows is not split: {reason}"
                ));
            }
        }
    }
    let percent = split_share * 100.0;
    let summary = match split_partition_count {
        0 if skip_reason.is_none() => {
            return Decision::new(Strategy::Stock, "no partition is skewed");
        }
        0 => None,
        1 => Some(format!(
            "1 partition with {percent:.0}% of the rows is divided into {split_count} splits"
        )),
        _ => Some(format!(
            "{split_partition_count} partitions with {percent:.0}% of the rows are divided into {split_count} splits"
        )),
    };
    let reason = summary.into_iter().chain(skip_reason).collect::<Vec<_>>().join("; ");
    Decision {
        split_count,
        ..Decision::from_split_keys(Strategy::SplitBroadcast, split_partition_count, reason)
    }
}

/// Returns a work item with all blocks of `partition`.
fn create_unsplit_item(inputs: &[ShuffleInput], partition: usize) -> WorkItem {
    let list_blocks = |input: &ShuffleInput| {
        (0..input.block_sizes[partition].len()).map(|block| (partition, block)).collect()
    };
    WorkItem {
        weight: inputs.iter().map(|input| input.get_partition_size(partition).get_weight()).sum(),
        blocks: inputs.iter().map(list_blocks).collect(),
    }
}

/// Divides `partition` into at most `max_split_count` work items, or returns why it cannot be
/// split.
fn split_partition(
    inputs: &[ShuffleInput],
    partition: usize,
    max_split_count: usize,
    max_replicated_bytes: u64,
) -> Result<Vec<WorkItem>, String> {
    let sizes = inputs.iter().map(|input| input.get_partition_size(partition)).enumerate();
    let (largest_input, largest_size) =
        sizes.clone().max_by_key(|(_, size)| size.row_count).unwrap_or_default();
    let replicated_size: DataSize =
        sizes.filter(|(input, _)| *input != largest_input).map(|(_, size)| size).sum();
    let weights: Vec<_> = inputs[largest_input].block_sizes[partition]
        .iter()
        .map(|block| block.get_weight())
        .collect();
    if let Some(reason) = &inputs[largest_input].unsplittable_reason {
        return Err(reason.clone());
    } else if replicated_size.byte_count > max_replicated_bytes {
        return Err(format!(
            "its other side has {} bytes, more than skew.broadcast_bytes ({max_replicated_bytes})",
            replicated_size.byte_count
        ));
    } else if weights.len() < 2 {
        return Err("one task wrote all of it".into());
    }
    // With more splits, the replicated rows would outnumber the split rows.
    let useful_split_count =
        (largest_size.row_count / replicated_size.row_count.max(1)).max(2) as usize;
    let create_split = |block_indices: Vec<usize>| {
        let mut blocks = create_unsplit_item(inputs, partition).blocks;
        blocks[largest_input] = block_indices.iter().map(|&block| (partition, block)).collect();
        let weight = replicated_size.get_weight()
            + block_indices.iter().map(|&block| weights[block]).sum::<u64>();
        WorkItem { weight, blocks }
    };
    let assignments =
        assign_longest_first(&weights, max_split_count.min(useful_split_count)).into_iter();
    Ok(assignments.filter(|block_indices| !block_indices.is_empty()).map(create_split).collect())
}

/// Assigns `work_items` to at most `task_count` tasks, and returns the blocks that each task reads
/// from each input.
fn assign_blocks_to_tasks(
    mut work_items: Vec<WorkItem>,
    task_count: usize,
    input_count: usize,
) -> Vec<Vec<Vec<ShuffleBlockId>>> {
    work_items.retain(|item| item.weight > 0);
    let weights: Vec<_> = work_items.iter().map(|item| item.weight).collect();
    let collect_blocks = |items: &[usize], input: usize| {
        let mut blocks: Vec<_> =
            items.iter().flat_map(|&item| work_items[item].blocks[input].iter().copied()).collect();
        // Two splits of one partition in the same task must read its replicated blocks only once.
        blocks.sort_unstable();
        blocks.dedup();
        blocks
    };
    let assignments = assign_longest_first(&weights, task_count.min(work_items.len()));
    assignments
        .iter()
        .map(|items| (0..input_count).map(|input| collect_blocks(items, input)).collect())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_input(partitions: &[&[u64]]) -> ShuffleInput {
        let to_block_sizes = |rows: &&[u64]| {
            rows.iter().map(|&rows| DataSize { row_count: rows, byte_count: rows }).collect()
        };
        ShuffleInput {
            block_sizes: partitions.iter().map(to_block_sizes).collect(),
            unsplittable_reason: None,
        }
    }

    fn create_layout(inputs: &[ShuffleInput], max_replicated_bytes: u64) -> StageLayout {
        let policy = Policy { partition_count: 3, min_rows: 800, ..Policy::default() };
        StageLayout::new(&policy, inputs, max_replicated_bytes, true)
    }

    fn create_skewed_inputs() -> [ShuffleInput; 2] {
        [create_input(&[&[10], &[10], &[10]]), create_input(&[&[900; 4], &[50; 4], &[50; 4]])]
    }

    #[test]
    fn each_block_pair_of_a_partition_is_read_by_one_task() {
        let StageLayout { tasks, decision } = create_layout(&create_skewed_inputs(), 100);
        assert_eq!((decision.strategy, decision.split_count), (Strategy::SplitBroadcast, 4));
        let mut pairs = Vec::new();
        for task in &tasks {
            for left in &task[0] {
                pairs.extend(task[1].iter().filter(|right| right.0 == left.0).map(|r| (*left, *r)));
            }
        }
        pairs.sort_unstable();
        let expected = (0..3)
            .flat_map(|partition| (0..4).map(move |block| ((partition, 0), (partition, block))));
        assert_eq!(pairs, expected.collect::<Vec<_>>());
        assert!(tasks.iter().all(|task| task[1].iter().any(|block| block.0 == 0)));
    }

    #[test]
    fn unsplit_skewed_partition_has_a_reason() {
        let mut inputs = create_skewed_inputs();
        assert!(create_layout(&inputs, 9).decision.reason.contains("skew.broadcast_bytes"));
        inputs[1].unsplittable_reason = Some("it is a full join".into());
        let StageLayout { tasks, decision } = create_layout(&inputs, 100);
        assert_eq!(decision.strategy, Strategy::Plain);
        assert!(decision.reason.ends_with("is not split: it is a full join"));
        assert_eq!(tasks[0], [vec![(0, 0)], vec![(0, 0), (0, 1), (0, 2), (0, 3)]]);
    }

    #[test]
    fn small_partitions_are_coalesced() {
        assert_eq!(
            create_layout(&[create_input(&[&[5], &[], &[7]])], 0).tasks,
            [[[(0, 0), (2, 0)]]]
        );
        assert_eq!(create_layout(&[create_input(&[&[], &[], &[]])], 0).tasks, [[[]]]);
    }
}
