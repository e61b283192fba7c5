//! Quantiles of a stage's tasks, in the shape of Spark's `taskSummary`.

use serde::{Deserialize, Serialize};

use crate::{InputMetrics, Metrics, OutputMetrics, ShuffleReadMetrics, ShuffleWriteMetrics, Task};

const QUANTILES: [f64; 5] = [0.0, 0.25, 0.5, 0.75, 1.0];

/// For each task metric, its value at each of `quantiles`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TaskSummary {
    /// 0, 0.25, 0.5, 0.75 and 1.
    pub quantiles: Vec<f64>,
    /// One array for each metric.
    #[serde(flatten)]
    pub metrics: Metrics<Vec<u64>>,
}

impl TaskSummary {
    /// Summarises `tasks`. As in Spark, a quantile is one task's value, never an interpolation.
    pub(crate) fn from_tasks(tasks: &[Task]) -> Self {
        let compute_quantiles = |field: fn(&Metrics<u64>) -> u64| {
            let mut sorted: Vec<u64> = tasks.iter().map(|task| field(&task.metrics)).collect();
            sorted.sort_unstable();
            let get_quantile = |quantile: f64| {
                sorted.get((quantile * sorted.len() as f64) as usize).or(sorted.last())
            };
            QUANTILES.iter().map(|&quantile| get_quantile(quantile).copied().unwrap_or(0)).collect()
        };
        let metrics = Metrics {
            duration: compute_quantiles(|m| m.duration),
            executor_run_time: compute_quantiles(|m| m.executor_run_time),
            executor_cpu_time: compute_quantiles(|m| m.executor_cpu_time),
            peak_execution_memory: compute_quantiles(|m| m.peak_execution_memory),
            memory_bytes_spilled: compute_quantiles(|m| m.memory_bytes_spilled),
            disk_bytes_spilled: compute_quantiles(|m| m.disk_bytes_spilled),
            input_metrics: InputMetrics {
                bytes_read: compute_quantiles(|m| m.input_metrics.bytes_read),
                records_read: compute_quantiles(|m| m.input_metrics.records_read),
                wait_time: compute_quantiles(|m| m.input_metrics.wait_time),
            },
            output_metrics: OutputMetrics {
                bytes_written: compute_quantiles(|m| m.output_metrics.bytes_written),
                records_written: compute_quantiles(|m| m.output_metrics.records_written),
            },
            shuffle_read_metrics: ShuffleReadMetrics {
                read_bytes: compute_quantiles(|m| m.shuffle_read_metrics.read_bytes),
                read_records: compute_quantiles(|m| m.shuffle_read_metrics.read_records),
                fetch_wait_time: compute_quantiles(|m| m.shuffle_read_metrics.fetch_wait_time),
            },
            shuffle_write_metrics: ShuffleWriteMetrics {
                write_bytes: compute_quantiles(|m| m.shuffle_write_metrics.write_bytes),
                write_records: compute_quantiles(|m| m.shuffle_write_metrics.write_records),
                write_time: compute_quantiles(|m| m.shuffle_write_metrics.write_time),
            },
        };
        Self { quantiles: QUANTILES.to_vec(), metrics }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_match_spark() {
        let task = |duration| Task {
            metrics: Metrics { duration, ..Default::default() },
            ..Default::default()
        };
        let summary = TaskSummary::from_tasks(&[40, 10, 30, 20].map(task));
        assert_eq!(summary.metrics.duration, [10, 20, 30, 40, 40]);
        assert_eq!(TaskSummary::from_tasks(&[]).metrics.duration, [0; 5]);
    }
}
