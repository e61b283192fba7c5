//! The report's fields, as they are saved in JSON.

use datafusion_skew_core::{DataSize, Decision, RuntimeStatistics, Strategy};
use serde::de::Error as _;
use serde::{Deserialize, Serialize};

use crate::{
    AdaptiveRead, Balance, Exchange, Finding, KeyProfile, Metrics, StageBalance, Task, TaskSummary,
};

/// The version of the JSON form that this release writes.
pub const FORMAT_VERSION: u32 = 1;

/// What one query did, stage by stage. CPU times are nanoseconds of thread CPU time.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    /// See [`FORMAT_VERSION`].
    pub format_version: u32,
    /// The query's status when the report was built.
    pub status: Status,
    /// The start of the first task, in milliseconds since the Unix epoch.
    pub start_time: u64,
    /// The session's target partitions, or the maximum task count of any stage if that is larger.
    pub partitions: usize,
    /// Ranked by time lost. It is empty when no skew exceeds the thresholds.
    pub findings: Vec<Finding>,
    /// The keys of each join, aggregate, window, write and explicit repartitioning.
    pub keys: Vec<KeyProfile>,
    /// The plan, with a line for each node.
    pub plan: String,
    /// The stages in topological order: inputs first.
    pub stages: Vec<Stage>,
    /// A model of the query's time on a machine with a core for each partition.
    pub critical_path: CriticalPath,
    /// The process's CPU time that no task covers. Known only where the process ran nothing else.
    pub unattributed_cpu_time: Option<u64>,
}

/// The state of a query.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// It has not ended, and may not have started.
    Running,
    /// All output rows were read.
    Succeeded,
    /// A partition returned an error.
    Failed,
    /// A stream was dropped before it ended.
    Cancelled,
}

impl Status {
    /// All variants.
    pub const ALL: [Self; 4] = [Self::Running, Self::Succeeded, Self::Failed, Self::Cancelled];
}

crate::display_as_json!(Status);

/// The modelled time of a query with one core for each partition. It is not a measurement: see
/// [`Stage::slowest_task_cpu_time`].
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CriticalPath {
    /// The sum over all stages of the slowest task's CPU time.
    pub cpu_time: u64,
    /// `total_cpu_time` divided by the number of partitions.
    pub balanced_cpu_time: u64,
    /// All tasks' CPU time.
    pub total_cpu_time: u64,
}

/// The work between two exchanges or barriers.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Stage {
    /// The stage's index in [`Report::stages`].
    pub stage_id: usize,
    /// What the stage does.
    pub name: String,
    /// The most specialised strategy among the stage's operators.
    pub strategy: String,
    /// The reason for that strategy.
    pub reason: String,
    /// The decision of each join, aggregate and window that runs in this stage.
    pub operators: Vec<Operator>,
    /// One for each partition.
    pub tasks: Vec<Task>,
    /// Quantiles over the tasks.
    pub task_summary: TaskSummary,
    /// How evenly the work was distributed over the tasks.
    pub balance: StageBalance,
    /// The totals of what it read from earlier stages and wrote for later ones.
    pub exchange: Exchange,
    /// How its input partitions were split and coalesced.
    pub adaptive_read: AdaptiveRead,
    /// The slowest task's CPU time, after the work that any task could run is assigned to the least
    /// loaded tasks.
    pub slowest_task_cpu_time: u64,
}

/// One operator's decision.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Operator {
    /// The name of the plan node.
    pub name: String,
    /// The strategy that it ran with.
    pub strategy: String,
    /// Why that strategy was chosen.
    pub reason: String,
    /// The number of keys that were split.
    pub split_keys: usize,
    /// The total number of splits of those keys.
    pub splits: usize,
    /// The index of its key profile in [`Report::keys`].
    pub key_profile: Option<usize>,
    /// Other rewrites that ran.
    pub rewrites: Vec<Rewrite>,
    /// The run-time statistics that the decision is based on.
    pub statistics: Vec<InputStatistics>,
    /// For a write, the size of each file.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<Size>,
}

/// A rewrite that an operator applied in addition to its strategy.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Rewrite {
    /// The `skew.*` setting that turns it off.
    pub name: String,
    /// Why it ran.
    pub reason: String,
}

/// The run-time statistics of one input.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InputStatistics {
    /// Which input, such as `build` or `probe`.
    pub input: String,
    /// The size of each partition.
    pub partitions: Vec<Size>,
    /// The heaviest keys' estimated shares of the work.
    pub heavy_key_shares: Vec<f64>,
    /// The share of rows with a NULL in the key.
    pub null_share: f64,
    /// The mean number of rows that share a row's key. Known only if the input was buffered.
    pub duplicates_per_key: Option<f64>,
}

/// The size of one partition or file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Size {
    /// Rows.
    pub rows: u64,
    /// Bytes: a partition's in memory, and a file's in its store.
    pub bytes: u64,
}

/// The report of a query that was not measured.
impl Default for Report {
    fn default() -> Self {
        Self {
            format_version: FORMAT_VERSION,
            status: Status::Running,
            start_time: 0,
            partitions: 1,
            findings: Vec::new(),
            keys: Vec::new(),
            plan: String::new(),
            stages: Vec::new(),
            critical_path: CriticalPath::default(),
            unattributed_cpu_time: None,
        }
    }
}

impl Report {
    /// Returns the milliseconds from the start of the first task to the end of the last.
    pub fn duration(&self) -> u64 {
        self.stages.iter().map(|stage| stage.get_time_range().end).max().unwrap_or(0)
    }

    /// Returns the sum of `metric` over all tasks.
    pub fn total(&self, metric: impl Fn(&Metrics<u64>) -> u64) -> u64 {
        self.stages.iter().map(|stage| stage.total(&metric)).sum()
    }

    /// Sets [`Self::unattributed_cpu_time`] from the CPU time that the process spent on the query.
    pub fn with_process_cpu_time(mut self, time: std::time::Duration) -> Self {
        let attributed = self.critical_path.total_cpu_time;
        self.unattributed_cpu_time = Some((time.as_nanos() as u64).saturating_sub(attributed));
        self
    }

    /// Serializes the report as JSON.
    pub fn to_json(&self) -> serde_json::Result<String> {
        serde_json::to_string_pretty(self)
    }

    /// Parses a saved report. Fails if its format version is not [`FORMAT_VERSION`].
    pub fn from_json(json: &str) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Header {
            format_version: u32,
        }
        match serde_json::from_str::<Header>(json)?.format_version {
            FORMAT_VERSION => serde_json::from_str(json),
            other => Err(serde_json::Error::custom(format!(
                "the report has format version {other}, and this release reads {FORMAT_VERSION}"
            ))),
        }
    }
}

impl Stage {
    /// Creates a stage with the strategy of its most specialised operator, the last one on a tie.
    /// [`Report::diagnosed`] sets its id and its grade.
    pub fn new(
        name: String,
        operators: Vec<Operator>,
        tasks: Vec<Task>,
        slowest_task_cpu_time: u64,
    ) -> Self {
        let most_specialised = operators.iter().max_by_key(|operator| operator.rank());
        Self {
            stage_id: 0,
            name,
            strategy: most_specialised.map_or("stock", |operator| &operator.strategy).into(),
            reason: most_specialised
                .map_or("nothing to rewrite", |operator| &operator.reason)
                .into(),
            task_summary: TaskSummary::from_tasks(&tasks),
            balance: StageBalance::default(),
            exchange: Exchange::from_tasks(&tasks),
            adaptive_read: AdaptiveRead::default(),
            operators,
            tasks,
            slowest_task_cpu_time,
        }
    }

    /// Returns the total CPU nanoseconds of its tasks.
    pub fn cpu_time(&self) -> u64 {
        self.total(|task| task.executor_cpu_time)
    }

    /// Returns the sum of `metric` over its tasks.
    pub fn total(&self, metric: impl Fn(&Metrics<u64>) -> u64) -> u64 {
        self.collect_metric(metric).iter().sum()
    }

    /// Whether the stage ran on a cluster. Only cluster tasks have an attempt count.
    pub(crate) fn is_distributed(&self) -> bool {
        self.tasks.iter().any(|task| task.attempts.is_some())
    }

    /// Computes the dispersion of `metric` over its tasks.
    pub(crate) fn compute_balance(&self, metric: impl Fn(&Metrics<u64>) -> u64) -> Balance {
        Balance::of(&self.collect_metric(metric))
    }

    /// Returns the value of `metric` for each task.
    pub(crate) fn collect_metric(&self, metric: impl Fn(&Metrics<u64>) -> u64) -> Vec<u64> {
        self.tasks.iter().map(|task| metric(&task.metrics)).collect()
    }

    /// Returns the range from its first task's start to its last task's end, in milliseconds since
    /// the query's start.
    pub(crate) fn get_time_range(&self) -> std::ops::Range<u64> {
        let start = self.tasks.iter().map(|task| task.launch_offset).min();
        let end = self.tasks.iter().map(|task| task.launch_offset + task.metrics.duration).max();
        start.unwrap_or(0)..end.unwrap_or(0)
    }
}

fn to_report_sizes(data_sizes: &[DataSize]) -> Vec<Size> {
    data_sizes.iter().map(|size| Size { rows: size.row_count, bytes: size.byte_count }).collect()
}

impl InputStatistics {
    fn new(input: &str, statistics: &RuntimeStatistics) -> Self {
        const MAX_HEAVY_KEYS: usize = 10;
        let heaviest = statistics.heavy_keys.iter().take(MAX_HEAVY_KEYS);
        Self {
            input: input.into(),
            partitions: to_report_sizes(&statistics.partition_sizes),
            heavy_key_shares: heaviest.map(|key| key.share).collect(),
            null_share: statistics.null_share,
            duplicates_per_key: statistics.duplicates_per_key,
        }
    }
}

impl Operator {
    /// Creates the record of a `decision` by the plan node `name`.
    pub fn new(name: &str, decision: &Decision, key_profile: Option<usize>) -> Self {
        Self {
            name: name.into(),
            strategy: decision.strategy.to_string(),
            reason: decision.reason.clone(),
            split_keys: decision.split_key_count,
            splits: decision.split_count,
            key_profile,
            rewrites: (decision.rewrites.iter())
                .map(|(name, reason)| Rewrite { name: (*name).into(), reason: reason.clone() })
                .collect(),
            statistics: (decision.statistics.iter())
                .map(|(input, statistics)| InputStatistics::new(input, statistics))
                .collect(),
            files: to_report_sizes(&decision.files),
        }
    }

    /// Parses its strategy, which orders operators from the least to the most specialised.
    pub fn rank(&self) -> Option<Strategy> {
        Strategy::ALL.into_iter().find(|strategy| strategy.to_string() == self.strategy)
    }

    /// Returns the name and reason of its strategy and of each rewrite, except those that do not
    /// act on hot keys.
    pub(crate) fn get_mitigations(&self) -> impl Iterator<Item = (&str, &str)> {
        let rewrites = self.rewrites.iter().map(|rewrite| (&*rewrite.name, &*rewrite.reason));
        let all = [(&*self.strategy, &*self.reason)].into_iter().chain(rewrites);
        all.filter(|(name, _)| !matches!(*name, "stock" | "plain" | "coalesce" | "swap_sides"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_report_round_trips() {
        let saved = include_str!("../fixtures/version-1.json");
        let parse_json = |json: &str| serde_json::from_str::<serde_json::Value>(json).unwrap();
        let report = Report::from_json(saved).unwrap();
        assert_eq!(parse_json(&report.to_json().unwrap()), parse_json(saved));
    }

    #[test]
    fn later_format_version_is_rejected_with_its_number() {
        let error = Report::from_json(r#"{"formatVersion": 99}"#).unwrap_err();
        assert!(error.to_string().contains("format version 99"), "{error}");
    }
}
