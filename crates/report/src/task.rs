//! A task's metrics, under Spark's names.

use serde::{Deserialize, Serialize};

/// One partition's part of a stage.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Task {
    /// The partition.
    pub index: usize,
    /// Milliseconds from the start of the query's first task to the start of this one.
    pub launch_offset: u64,
    /// On a cluster, the number of times it was started. The metrics are of the attempt that
    /// succeeded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attempts: Option<usize>,
    /// Its times and sizes.
    #[serde(flatten)]
    pub metrics: Metrics<u64>,
}

/// Spark's task metrics: a number each for a task, and quantiles for a [`TaskSummary`].
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Metrics<T> {
    /// Milliseconds from the task's first poll to its last.
    pub duration: T,
    /// Milliseconds of wall time inside its polls.
    pub executor_run_time: T,
    /// Nanoseconds of thread CPU time inside its polls.
    pub executor_cpu_time: T,
    /// The maximum number of bytes that it had reserved from the memory pool.
    pub peak_execution_memory: T,
    /// The size in memory of what it spilled.
    pub memory_bytes_spilled: T,
    /// The size on disk of what it spilled.
    pub disk_bytes_spilled: T,
    /// Read from tables.
    pub input_metrics: InputMetrics<T>,
    /// Returned to the caller.
    pub output_metrics: OutputMetrics<T>,
    /// Read from an earlier stage.
    pub shuffle_read_metrics: ShuffleReadMetrics<T>,
    /// Written for a later stage.
    pub shuffle_write_metrics: ShuffleWriteMetrics<T>,
}

impl Metrics<u64> {
    /// Returns the bytes read from tables and from earlier stages.
    pub fn bytes_read(&self) -> u64 {
        self.input_metrics.bytes_read + self.shuffle_read_metrics.read_bytes
    }
}

/// What a task read from tables.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InputMetrics<T> {
    /// Decoded bytes.
    pub bytes_read: T,
    /// Rows.
    pub records_read: T,
    /// Milliseconds spent waiting for the table. Spark has no such metric.
    pub wait_time: T,
}

/// What a task returned to the caller.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OutputMetrics<T> {
    /// Bytes in memory.
    pub bytes_written: T,
    /// Rows.
    pub records_written: T,
}

/// What a task read from an earlier stage.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ShuffleReadMetrics<T> {
    /// Bytes in memory.
    pub read_bytes: T,
    /// Rows.
    pub read_records: T,
    /// Milliseconds spent waiting for the earlier stage.
    pub fetch_wait_time: T,
}

/// What a task wrote for a later stage.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ShuffleWriteMetrics<T> {
    /// Bytes in memory.
    pub write_bytes: T,
    /// Rows.
    pub write_records: T,
    /// Nanoseconds spent copying the rows to their partitions.
    pub write_time: T,
}
