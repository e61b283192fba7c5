//! Derives findings from a report's stages and key profiles.
//!
//! Each stage's lost time is attributed to a cause. An operator's losses are summed over its
//! stages, and a sum that passes the [`Thresholds`] becomes a finding. So do hot keys that an
//! operator has mitigated, however little they still cost.

use std::cmp::Reverse;

use itertools::Itertools;

use crate::{
    AdaptiveRead, Balance, Cause, CriticalPath, Finding, KeyProfile, KeyUse, Metrics, Report,
    Shape, Stage, StageBalance,
};

/// Partitions are uneven if the largest is this many times their mean.
const IMBALANCE_THRESHOLD: f64 = 1.25;
/// The same threshold for scans. It is higher because work stealing alone varies their sizes.
const SCAN_IMBALANCE_THRESHOLD: f64 = 1.6;
/// A join key fans out if it produces at least this many pairs for each of its rows.
const FAN_OUT_THRESHOLD: u64 = 4;
/// Keys count as uniform if the largest has at most this many times the mean share.
const UNIFORM_KEYS_THRESHOLD: f64 = 1.5;
const NANOS_PER_MILLI: u64 = 1_000_000;

/// The thresholds for findings and alerts.
#[derive(Debug, Clone, PartialEq)]
pub struct Thresholds {
    /// The minimum time lost for a finding, as a share of the query's time.
    pub lost_share: f64,
    /// The minimum time lost, in milliseconds, for a finding that no hot key explains.
    pub lost_millis: u64,
    /// An aggregate's hot groups count only if a task reads at least this many bytes of state.
    pub state_bytes: u64,
    /// An alert needs a stage's largest partition to exceed this many times the median.
    pub alert_ratio: f64,
    /// An alert also needs that partition to exceed this many bytes.
    pub alert_bytes: u64,
}

/// The time that one stage lost to one cause.
#[derive(Debug, Clone, Copy)]
struct TimeLoss {
    cause: Cause,
    stage_id: usize,
    /// The index of the responsible operator's profile in [`Report::keys`].
    profile_index: Option<usize>,
    nanos: u64,
}

impl Report {
    /// Assigns stage ids and grades, and computes the critical path and the findings.
    #[must_use]
    pub fn diagnosed(mut self, thresholds: &Thresholds) -> Self {
        let total_cpu_time = self.total(|task| task.executor_cpu_time);
        self.critical_path = CriticalPath {
            cpu_time: self.stages.iter().map(|stage| stage.slowest_task_cpu_time).sum(),
            balanced_cpu_time: total_cpu_time / self.partitions.max(1) as u64,
            total_cpu_time,
        };
        for (id, stage) in self.stages.iter_mut().enumerate() {
            let partitioning_keys = get_profile_indices(stage)
                .map(|profile_index| &self.keys[profile_index])
                .filter(|keys| {
                    keys.routed && keys.used_for != KeyUse::Aggregate && stage.strategy == "stock"
                });
            stage.balance = StageBalance::from_stage(
                stage,
                partitioning_keys.max_by_key(|keys| keys.work),
                thresholds,
            );
            stage.adaptive_read = AdaptiveRead::from_stage(stage, self.partitions);
            stage.stage_id = id;
        }
        self.findings = self.compute_findings(thresholds);
        self
    }

    /// Returns the findings that pass `thresholds`, in descending order of time lost.
    fn compute_findings(&self, thresholds: &Thresholds) -> Vec<Finding> {
        let mut losses = Vec::new();
        for stage in &self.stages {
            losses.extend(self.estimate_wait_loss(stage));
            losses.extend(estimate_spill_loss(stage));
            losses.extend(
                self.estimate_key_loss(stage, thresholds)
                    .or_else(|| estimate_imbalance_loss(stage)),
            );
        }
        let waits = losses.iter().filter(|loss| loss.cause == Cause::SlowInput);
        let query_nanos = self.critical_path.cpu_time + waits.map(|loss| loss.nanos).sum::<u64>();
        let min_lost_nanos = (thresholds.lost_share * query_nanos as f64) as u64;
        losses.extend(
            (0..self.keys.len()).filter_map(|profile_index| self.get_mitigated_loss(profile_index)),
        );

        losses.sort_by_key(|loss| Reverse(loss.nanos));
        let is_same_finding = |a: &TimeLoss, b: &TimeLoss| {
            a.cause == b.cause
                && a.profile_index == b.profile_index
                && (a.profile_index.is_some() || a.stage_id == b.stage_id)
        };
        let mut sums: Vec<TimeLoss> = Vec::new();
        for loss in losses {
            match sums.iter_mut().find(|sum| is_same_finding(sum, &loss)) {
                Some(sum) => sum.nanos += loss.nanos,
                None => sums.push(loss),
            }
        }
        let is_significant = |finding: &Finding| match finding.cause.is_in_the_keys() {
            true => finding.time_lost >= min_lost_nanos || finding.done.is_some(),
            false => {
                finding.time_lost
                    >= min_lost_nanos.max(thresholds.lost_millis.saturating_mul(NANOS_PER_MILLI))
            }
        };
        let findings = sums.into_iter().map(|loss| self.build_finding(loss)).filter(is_significant);
        findings.sorted_by_key(|finding| Reverse(finding.time_lost)).collect()
    }

    fn build_finding(
        &self,
        TimeLoss { cause, stage_id: stage, profile_index: profile, nanos: time }: TimeLoss,
    ) -> Finding {
        let keys = profile.map(|profile| &self.keys[profile]);
        let (used_for, skewed_keys) =
            (keys.map(|keys| keys.used_for), keys.filter(|_| cause.is_in_the_keys()));
        let mitigations = profile
            .filter(|_| skewed_keys.is_some())
            .map(|profile| self.collect_mitigations(profile));
        let mitigation_text = mitigations
            .into_iter()
            .flatten()
            .map(|(name, reason)| format!("{name} ({reason})"))
            .join("; ");
        Finding {
            cause,
            grade: skewed_keys.map_or(self.stages[stage].balance.grade, |keys| keys.grade),
            stage_id: stage,
            key_profile: profile,
            columns: keys.map(|keys| keys.columns.clone()).unwrap_or_default(),
            hot_keys: skewed_keys.into_iter().flat_map(KeyProfile::hot_keys).cloned().collect(),
            time_lost: time,
            done: (!mitigation_text.is_empty()).then_some(mitigation_text),
            advice: cause.get_advice(used_for).into(),
            salting_helps: cause.salting_helps(used_for),
        }
    }

    /// Returns the stages that run the operator with the key profile at `profile_index`.
    fn get_operator_stages(&self, profile_index: usize) -> impl Iterator<Item = &Stage> {
        self.stages.iter().filter(move |stage| get_profile_indices(stage).contains(&profile_index))
    }

    /// Returns the stage with the most CPU time among [`Self::get_operator_stages`].
    pub(crate) fn find_busiest_stage(&self, profile_index: usize) -> Option<&Stage> {
        self.get_operator_stages(profile_index).max_by_key(|stage| stage.cpu_time())
    }

    /// Returns the name and reason of each strategy or rewrite that the operator applied to its hot
    /// keys.
    fn collect_mitigations(&self, profile_index: usize) -> Vec<(&str, &str)> {
        let operators = self.stages.iter().flat_map(|stage| &stage.operators);
        let matching = operators.filter(|operator| operator.key_profile == Some(profile_index));
        matching
            .flat_map(|operator| operator.get_mitigations())
            .unique_by(|(name, _)| *name)
            .collect()
    }

    /// Returns a loss of zero time if the operator mitigated skew, so that it is still reported.
    /// Uniform keys that fill the partitions may be split for cache locality, but are not skew.
    fn get_mitigated_loss(&self, profile_index: usize) -> Option<TimeLoss> {
        let keys = &self.keys[profile_index];
        let cause = classify_key_skew(keys)
            .filter(|_| !self.collect_mitigations(profile_index).is_empty())?;
        let stage = self.find_busiest_stage(profile_index)?.stage_id;
        (keys.shape != Shape::Flat || cause == Cause::TooFewKeys).then_some(TimeLoss {
            cause,
            stage_id: stage,
            profile_index: Some(profile_index),
            nanos: 0,
        })
    }

    /// Returns the input wait time that the query's own CPU time cannot explain, even on one core.
    fn estimate_wait_loss(&self, stage: &Stage) -> Option<TimeLoss> {
        let wait_millis = stage.compute_balance(|task| task.input_metrics.wait_time).max;
        let time =
            (wait_millis * NANOS_PER_MILLI).checked_sub(self.critical_path.total_cpu_time)?;
        (time > stage.slowest_task_cpu_time).then_some(TimeLoss {
            cause: Cause::SlowInput,
            stage_id: stage.stage_id,
            profile_index: None,
            nanos: time,
        })
    }

    /// Estimates the time that `stage` lost to the operator whose hot keys cause the most work.
    fn estimate_key_loss(&self, stage: &Stage, thresholds: &Thresholds) -> Option<TimeLoss> {
        let profile_index = get_profile_indices(stage)
            .max_by_key(|&profile_index| self.keys[profile_index].sum_hot_work())?;
        let (keys, slowest_task_nanos) = (&self.keys[profile_index], stage.slowest_task_cpu_time);
        let (cause, mitigations) =
            (classify_key_skew(keys)?, self.collect_mitigations(profile_index));
        let idle_nanos =
            slowest_task_nanos.saturating_sub(stage.cpu_time() / self.partitions as u64);
        let is_uneven = |metric: fn(&Metrics<u64>) -> u64| {
            let mean = stage.total(metric) as f64 / self.partitions as f64;
            stage.compute_balance(metric).max as f64 > IMBALANCE_THRESHOLD * mean
        };
        let time = match keys.used_for {
            // Splitting a key distributes its pairs over tasks, but they must all still be
            // produced.
            _ if cause == Cause::FanOut
                && mitigations.iter().all(|(name, _)| *name == "split_broadcast") =>
            {
                let work: f64 = get_profile_indices(stage)
                    .map(|profile_index| self.keys[profile_index].work as f64)
                    .sum();
                let is_busiest_stage = self
                    .get_operator_stages(profile_index)
                    .all(|other| other.cpu_time() <= stage.cpu_time());
                is_busiest_stage.then(|| {
                    idle_nanos
                        .max((slowest_task_nanos as f64 * keys.sum_hot_work() as f64 / work) as u64)
                })
            }
            _ if !mitigations.is_empty() => self
                .get_mitigated_loss(profile_index)
                .and(is_uneven(get_shuffle_read_rows).then_some(idle_nanos)),
            // A hot group's rows arrive as partial states, so only the states' size can show the
            // skew.
            KeyUse::Aggregate => {
                let has_large_state = stage.balance.shuffle_read.max >= thresholds.state_bytes;
                (has_large_state && is_uneven(|task| task.shuffle_read_metrics.read_bytes))
                    .then_some(idle_nanos)
            }
            // A shuffled join's hot build rows are read in another stage, and hashed in this one.
            KeyUse::Join => (keys.routed
                && (stage.strategy == "stock" || stage.is_distributed())
                && Balance::of(&keys.hashed_work).peak_over_mean > IMBALANCE_THRESHOLD)
                .then_some(idle_nanos),
            _ => (is_uneven(get_shuffle_read_rows) || stage.tasks.len() == 1).then_some(idle_nanos),
        };
        Some(TimeLoss {
            cause,
            stage_id: stage.stage_id,
            profile_index: Some(profile_index),
            nanos: time?,
        })
    }
}

fn get_shuffle_read_rows(task: &Metrics<u64>) -> u64 {
    task.shuffle_read_metrics.read_records
}

/// Returns the indices in [`Report::keys`] of the operators that run in `stage`.
fn get_profile_indices(stage: &Stage) -> impl Iterator<Item = usize> {
    stage.operators.iter().filter_map(|operator| operator.key_profile).unique()
}

/// Returns the kind of skew in `keys`, or `None` if no key is hot.
fn classify_key_skew(keys: &KeyProfile) -> Option<Cause> {
    let (top, partition_count) = (keys.hot_keys().next()?, keys.hashed_work.len());
    let busiest_partition = keys.hashed_work.iter().position_max()?;
    let are_few_and_uniform = |key_count| {
        key_count < partition_count && top.share * key_count as f64 <= UNIFORM_KEYS_THRESHOLD
    };
    Some(if top.pairs >= FAN_OUT_THRESHOLD * top.rows {
        Cause::FanOut
    } else if top.is_null {
        Cause::NullKey
    } else if keys.distinct_keys.is_some_and(are_few_and_uniform) {
        Cause::TooFewKeys
    } else if top.share * partition_count as f64 <= IMBALANCE_THRESHOLD
        && Balance::of(&keys.hashed_work).peak_over_mean > IMBALANCE_THRESHOLD
        && keys.hot_keys().filter(|key| key.partition == busiest_partition).count() > 1
    {
        Cause::Collision
    } else {
        Cause::HotKey
    })
}

/// If `stage` spilled more than twice what it read, attributes the excess share of its slowest
/// task's time to large state.
fn estimate_spill_loss(stage: &Stage) -> Option<TimeLoss> {
    let read_bytes: u64 = stage.adaptive_read.partition_data_size.iter().sum();
    let spilled_bytes = stage.total(|task| task.memory_bytes_spilled);
    (spilled_bytes > 2 * read_bytes).then(|| TimeLoss {
        cause: Cause::LargeState,
        stage_id: stage.stage_id,
        profile_index: get_profile_indices(stage).next(),
        nanos: (stage.slowest_task_cpu_time as f64
            * (1.0 - read_bytes as f64 / spilled_bytes as f64)) as u64,
    })
}

/// Estimates the time lost to uneven tasks that no key explains: file layout or wide rows.
fn estimate_imbalance_loss(stage: &Stage) -> Option<TimeLoss> {
    let get_peak_over_mean =
        |metric: fn(&Metrics<u64>) -> u64| stage.compute_balance(metric).peak_over_mean;
    let (cause, profile) =
        if get_peak_over_mean(|task| task.input_metrics.bytes_read) > SCAN_IMBALANCE_THRESHOLD {
            (Cause::FileLayout, None)
        } else if stage.balance.shuffle_read.peak_over_mean
            > IMBALANCE_THRESHOLD * get_peak_over_mean(get_shuffle_read_rows)
        {
            (Cause::WideRows, get_profile_indices(stage).next())
        } else {
            return None;
        };
    let time = stage.slowest_task_cpu_time.saturating_sub(stage.balance.task_time.mean as u64);
    Some(TimeLoss { cause, stage_id: stage.stage_id, profile_index: profile, nanos: time })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::key_sample::tests::make_profile;
    use crate::{Operator, Task};

    /// Creates a stock stage with one task for each of `millis`, which reads one row per
    /// millisecond.
    fn make_stage(profile_index: usize, millis: &[u64]) -> Stage {
        let task = |&millis: &u64| {
            let mut task = Task::default();
            task.metrics.executor_cpu_time = millis * NANOS_PER_MILLI;
            task.metrics.shuffle_read_metrics.read_records = millis;
            task
        };
        let operator = Operator {
            name: "WindowAggExec".into(),
            strategy: "stock".into(),
            reason: String::new(),
            split_keys: 0,
            splits: 0,
            key_profile: Some(profile_index),
            rewrites: Vec::new(),
            statistics: Vec::new(),
            files: Vec::new(),
        };
        let slowest = Balance::of(millis).max * NANOS_PER_MILLI;
        Stage::new("window".into(), vec![operator], millis.iter().map(task).collect(), slowest)
    }

    #[test]
    fn findings_are_ranked_and_need_a_tenth_of_the_time() {
        let keys = make_profile(KeyUse::Window, 2, &[[900, 0], [50, 0], [50, 0]]);
        let stages =
            vec![make_stage(0, &[500, 100]), make_stage(1, &[900, 100]), make_stage(2, &[90, 10])];
        let thresholds = Thresholds {
            lost_share: 0.1,
            lost_millis: 100,
            state_bytes: 0,
            alert_ratio: 5.0,
            alert_bytes: 0,
        };
        let report = Report { stages, partitions: 2, keys: vec![keys; 3], ..Report::default() };
        let findings = report.diagnosed(&thresholds).findings;
        let lost = findings.iter().map(|found| (found.stage_id, found.time_lost / NANOS_PER_MILLI));
        assert_eq!(lost.collect_vec(), [(1, 400), (0, 200)]);
        assert_eq!((findings[0].cause, findings[0].salting_helps), (Cause::HotKey, false));
    }
}
