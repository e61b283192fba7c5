//! Measures of how evenly work is distributed, and their combined grade.

use serde::{Deserialize, Serialize};

use crate::{KeyProfile, Metrics, Stage, Thresholds};

/// The coefficient of variation (CV) of two tasks when one takes twice as long as the other.
const UNEVEN_TIME_CV: f64 = 1.0 / 3.0;
/// Sizes are uneven when their standard deviation exceeds their mean.
const UNEVEN_SIZE_CV: f64 = 1.0;

/// The dispersion of one metric over tasks or partitions.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Balance {
    /// The maximum.
    pub max: u64,
    /// The mean.
    pub mean: f64,
    /// The standard deviation.
    pub deviation: f64,
    /// The coefficient of variation: the standard deviation divided by the mean.
    pub cv: f64,
    /// The maximum divided by the mean. It cannot exceed the number of values.
    pub peak_over_mean: f64,
    /// The maximum divided by the median. As in Spark, a median of 0 counts as 1.
    pub max_over_median: f64,
}

impl Balance {
    /// Computes the dispersion of `values`. If all values are 0, so are all ratios.
    pub fn of(values: &[u64]) -> Self {
        let mut sorted = values.to_vec();
        sorted.sort_unstable();
        let Some(&max @ 1..) = sorted.last() else { return Self::default() };
        let count = sorted.len();
        let mean = sorted.iter().map(|&value| value as f64).sum::<f64>() / count as f64;
        let sum_of_squares: f64 = sorted.iter().map(|&value| (value as f64 - mean).powi(2)).sum();
        let deviation = (sum_of_squares / count as f64).sqrt();
        let median = sorted[count / 2].midpoint(sorted[(count - 1) / 2]).max(1);
        Self {
            max,
            mean,
            deviation,
            cv: deviation / mean,
            peak_over_mean: max as f64 / mean,
            max_over_median: max as f64 / median as f64,
        }
    }
}

/// The severity of an imbalance.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Grade {
    /// No measure exceeds its threshold.
    #[default]
    Normal,
    /// Some, but not all, of task time CV, partition size CV and peak/mean exceed their thresholds.
    Hint,
    /// Peak/mean is from 2 to 5.
    Mild,
    /// Peak/mean is from 5 to 10.
    Moderate,
    /// Peak/mean is above 10.
    Severe,
}

crate::display_as_json!(Grade);

impl Grade {
    /// Grades partition sizes by their peak/mean alone.
    pub(crate) fn from_sizes(sizes: &Balance) -> Self {
        match sizes.peak_over_mean {
            ..=2.0 => Self::Normal,
            ..=5.0 => Self::Mild,
            ..=10.0 => Self::Moderate,
            _ => Self::Severe,
        }
    }

    /// Returns the grade of `sizes` if all three measures exceed their thresholds, `Normal` if none
    /// does, and otherwise `Hint`.
    fn from_times_and_sizes(times: &Balance, sizes: &Balance) -> Self {
        let size_grade = Self::from_sizes(sizes);
        match [times.cv > UNEVEN_TIME_CV, sizes.cv > UNEVEN_SIZE_CV, size_grade > Self::Normal] {
            [true, true, true] => size_grade,
            [false, false, false] => Self::Normal,
            _ => Self::Hint,
        }
    }
}

/// How evenly a stage's work was distributed over its tasks.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StageBalance {
    /// The dispersion of the tasks' CPU nanoseconds.
    pub task_time: Balance,
    /// The dispersion of the bytes that tasks read from tables and earlier stages.
    pub partition_size: Balance,
    /// The dispersion of the bytes that tasks read from earlier stages.
    pub shuffle_read: Balance,
    /// Whether the largest partition exceeds both `skew.alert_ratio` and `skew.alert_bytes`.
    pub alert: bool,
    /// The combined grade of task times and partition sizes.
    pub grade: Grade,
}

impl StageBalance {
    /// Computes the balance of `stage`. If `keys` partition its rows, their virtual partitions are
    /// graded instead of the measured sizes, whose ratios say little at a low partition count.
    pub(crate) fn from_stage(
        stage: &Stage,
        keys: Option<&KeyProfile>,
        thresholds: &Thresholds,
    ) -> Self {
        let task_time = stage.compute_balance(|task| task.executor_cpu_time);
        let partition_size = stage.compute_balance(Metrics::bytes_read);
        let sizes = keys.map_or(&partition_size, |keys| &keys.virtual_partitions);
        Self {
            grade: Grade::from_times_and_sizes(&task_time, sizes),
            alert: partition_size.max_over_median > thresholds.alert_ratio
                && partition_size.max > thresholds.alert_bytes,
            shuffle_read: stage.compute_balance(|task| task.shuffle_read_metrics.read_bytes),
            task_time,
            partition_size,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn measures_follow_their_definitions() {
        let balance = Balance::of(&[2, 4, 4, 4, 5, 5, 7, 9]);
        assert_eq!((balance.mean, balance.deviation, balance.cv), (5.0, 2.0, 0.4));
        assert_eq!((balance.peak_over_mean, balance.max_over_median), (1.8, 2.25));
        assert_eq!(Balance::of(&[0, 0]), Balance::of(&[]));
    }

    #[test]
    fn grade_above_hint_needs_all_three_measures() {
        let make_balance_with_peak = |peak| Balance::of(&[&[peak][..], &[1; 19]].concat());
        let even = make_balance_with_peak(1);
        assert_eq!(Grade::from_times_and_sizes(&even, &even), Grade::Normal);
        assert_eq!(Grade::from_times_and_sizes(&even, &make_balance_with_peak(100)), Grade::Hint);
        assert_eq!(Grade::from_times_and_sizes(&make_balance_with_peak(100), &even), Grade::Hint);
        assert_eq!(
            Grade::from_times_and_sizes(&make_balance_with_peak(100), &make_balance_with_peak(12)),
            Grade::Moderate
        );
        assert_eq!(
            Grade::from_times_and_sizes(&make_balance_with_peak(100), &make_balance_with_peak(100)),
            Grade::Severe
        );
    }
}
