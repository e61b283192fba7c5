//! Assigns work items to tasks by longest-processing-time-first (LPT) scheduling.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Assigns work items with the given `sizes` to `task_count` tasks: largest first, each to the task
/// with the smallest total size.
///
/// Returns, for each task, the indices of its items in `sizes`.
pub fn assign_longest_first(sizes: &[u64], task_count: usize) -> Vec<Vec<usize>> {
    assign_with_initial_loads(&vec![0; task_count.max(1)], sizes)
}

/// Returns the load of the most loaded task, when each task starts with its entry of
/// `initial_loads` and the work items of `sizes` are assigned largest first.
pub fn estimate_makespan(initial_loads: &[u64], sizes: &[u64]) -> u64 {
    let assignments = assign_with_initial_loads(initial_loads, sizes);
    let loads = (assignments.iter().zip(initial_loads)).map(|(items, initial_load)| {
        initial_load + items.iter().map(|&item_index| sizes[item_index]).sum::<u64>()
    });
    loads.max().unwrap_or(0)
}

/// Like [`assign_longest_first`], with one task for each entry of `initial_loads`.
fn assign_with_initial_loads(initial_loads: &[u64], sizes: &[u64]) -> Vec<Vec<usize>> {
    let mut largest_first: Vec<usize> = (0..sizes.len()).collect();
    largest_first.sort_by_key(|&item_index| Reverse(sizes[item_index]));
    let mut assignments = vec![Vec::new(); initial_loads.len()];
    let mut tasks: BinaryHeap<_> = initial_loads.iter().copied().zip(0..).map(Reverse).collect();
    for item_index in largest_first {
        if let Some(mut least_loaded) = tasks.peek_mut() {
            let (load, task_index) = &mut least_loaded.0;
            *load += sizes[item_index];
            assignments[*task_index].push(item_index);
        }
    }
    assignments
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn largest_item_is_assigned_its_own_task() {
        assert_eq!(assign_longest_first(&[1, 6, 2, 3], 2), [vec![1], vec![3, 2, 0]]);
    }

    #[test]
    fn makespan_accounts_for_initial_loads() {
        assert_eq!(estimate_makespan(&[10, 0], &[4, 4]), 10);
        assert_eq!(estimate_makespan(&[10, 0], &[4, 4, 4, 4]), 14);
        assert_eq!(estimate_makespan(&[], &[]), 0);
    }
}
