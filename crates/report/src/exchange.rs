//! Spark's SQL metrics for an exchange and for an adaptive shuffle read.

use serde::{Deserialize, Serialize};

use crate::{Metrics, Stage, Task};

/// What a stage wrote for later stages, and read from earlier ones.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Exchange {
    /// The in-memory size of the rows written.
    pub data_size: u64,
    /// Equal to `data_size`: an in-process exchange is not serialised, and Ballista also counts
    /// in-memory bytes.
    pub shuffle_bytes_written: u64,
    /// The rows written.
    pub shuffle_records_written: u64,
    /// Nanoseconds spent copying the rows to their partitions.
    pub shuffle_write_time: u64,
    /// The rows read.
    pub records_read: u64,
    /// Milliseconds spent waiting for the rows read.
    pub fetch_wait_time: u64,
}

impl Exchange {
    pub(crate) fn from_tasks(tasks: &[Task]) -> Self {
        let sum = |metric: fn(&Metrics<u64>) -> u64| tasks.iter().map(|t| metric(&t.metrics)).sum();
        let bytes = sum(|task| task.shuffle_write_metrics.write_bytes);
        Self {
            data_size: bytes,
            shuffle_bytes_written: bytes,
            shuffle_records_written: sum(|task| task.shuffle_write_metrics.write_records),
            shuffle_write_time: sum(|task| task.shuffle_write_metrics.write_time),
            records_read: sum(|task| task.shuffle_read_metrics.read_records),
            fetch_wait_time: sum(|task| task.shuffle_read_metrics.fetch_wait_time),
        }
    }
}

/// How the rows that a stage read were divided among its tasks.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AdaptiveRead {
    /// The number of tasks.
    pub num_partitions: usize,
    /// The bytes that each task read.
    pub partition_data_size: Vec<u64>,
    /// The number of keys that the stage's operators split. Spark counts split partitions here.
    pub num_skewed_partitions: usize,
    /// The total number of splits of those keys.
    pub num_skewed_splits: usize,
    /// The number of tasks, if a small input was given fewer than there are partitions.
    pub num_coalesced_partitions: usize,
    /// The number of tasks that read no rows.
    pub num_empty_partitions: usize,
}

impl AdaptiveRead {
    pub(crate) fn from_stage(stage: &Stage, partition_count: usize) -> Self {
        let row_counts = stage.collect_metric(|task| {
            task.input_metrics.records_read + task.shuffle_read_metrics.read_records
        });
        let is_coalesced = stage.strategy != "stock" && row_counts.len() < partition_count;
        Self {
            num_partitions: row_counts.len(),
            partition_data_size: stage.collect_metric(Metrics::bytes_read),
            num_skewed_partitions: stage.operators.iter().map(|operator| operator.split_keys).sum(),
            num_skewed_splits: stage.operators.iter().map(|operator| operator.splits).sum(),
            num_coalesced_partitions: if is_coalesced { row_counts.len() } else { 0 },
            num_empty_partitions: row_counts.iter().filter(|&&row_count| row_count == 0).count(),
        }
    }
}
