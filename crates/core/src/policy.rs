//! The policy shared by all operators: pure functions from statistics and settings to decisions.

use crate::sample::generate_random_bits;
use crate::{HeavyKey, RuntimeStatistics};

/// A key's share is compared with that of one of at least this many partitions, which is Spark's
/// default. Real partition sizes are uninformative when there are few: with two, the largest is
/// never five times the median.
pub const MIN_VIRTUAL_PARTITION_COUNT: usize = 200;
/// The number of virtual partitions for each real one. With many cores, a key must be split well
/// before it fills one partition.
const VIRTUAL_PARTITIONS_PER_PARTITION: usize = 8;
/// The number of keys that [`Policy::force`] makes hot when none would be otherwise.
const FORCED_HOT_KEY_COUNT: usize = 3;
/// A partition is skewed only if it has more than this many times the median row count.
const SKEWED_PARTITION_FACTOR: f64 = 1.5;
/// The number of cluster tasks that a key with [`Policy::min_rows`] rows fills. It sets the minimum
/// task size, because starting a task takes a millisecond.
const TASKS_PER_HOT_KEY: u64 = 8;
/// The factor by which the salt count is raised, because splits are uneven.
const SALT_HEADROOM: f64 = 1.25;

/// The thresholds of one query.
#[derive(Debug, Clone, PartialEq)]
pub struct Policy {
    /// The number of partitions that share the work.
    pub partition_count: usize,
    /// A key is hot from this many times a virtual partition's share of the work.
    pub skew_factor: f64,
    /// A key is hot only if it causes at least this many rows or pairs.
    pub min_rows: u64,
    /// The number of duplicates per key from which a join's inputs are pre-aggregated.
    pub fan_out_threshold: f64,
    /// Under a memory limit, the maximum bytes that one task processes at once. A larger key is
    /// hot, and is divided into splits of this size.
    pub max_morsel_bytes: Option<u64>,
    /// A fixed number of salts for each hot key.
    pub fixed_salt_count: Option<usize>,
    /// Treat some keys as hot, and every join as having a high fan-out, however small the input.
    pub force: bool,
    /// For testing: ignore the statistics, and decide pseudo-randomly from this seed.
    pub scramble_seed: Option<u64>,
}

/// The keys to split, and why.
#[derive(Debug, Clone, PartialEq)]
pub struct HotKeys {
    /// Heaviest first.
    pub keys: Vec<HeavyKey>,
    /// Why these keys are hot, or why none is.
    pub reason: String,
}

impl HotKeys {
    /// Creates an empty set of hot keys.
    pub fn none(reason: impl Into<String>) -> Self {
        Self { keys: Vec::new(), reason: reason.into() }
    }
}

/// The defaults of the `skew.*` settings, for one partition.
impl Default for Policy {
    fn default() -> Self {
        Self {
            partition_count: 1,
            skew_factor: 5.0,
            min_rows: 100_000,
            fan_out_threshold: 16.0,
            max_morsel_bytes: None,
            fixed_salt_count: None,
            force: false,
            scramble_seed: None,
        }
    }
}

impl Policy {
    /// The maximum number of salts for one key.
    pub const MAX_SALTS: usize = 1024;

    /// Returns the share of the work from which a key is hot.
    fn get_hot_share_threshold(&self) -> f64 {
        self.skew_factor
            / MIN_VIRTUAL_PARTITION_COUNT
                .max(VIRTUAL_PARTITIONS_PER_PARTITION * self.partition_count) as f64
    }

    /// Whether a key with `share` of `total_work` rows or pairs unbalances the partitions.
    pub fn is_hot(&self, share: f64, total_work: u64) -> bool {
        share >= self.get_hot_share_threshold() && share * total_work as f64 >= self.min_rows as f64
    }

    /// Returns the size of `key` as a multiple of [`Self::max_morsel_bytes`], or 0 without a memory
    /// limit.
    fn estimate_splits_for_memory(&self, key: &HeavyKey, statistics: &RuntimeStatistics) -> f64 {
        let key_bytes = key.share * statistics.get_total_size().byte_count as f64;
        self.max_morsel_bytes.map_or(0.0, |max_bytes| key_bytes / max_bytes as f64)
    }

    /// Selects the keys to split: those that unbalance the partitions or exceed a task's memory.
    pub fn select_hot_keys(&self, statistics: &RuntimeStatistics) -> HotKeys {
        let heavy_keys = statistics.heavy_keys.iter().copied();
        if let Some(seed) = self.scramble_seed {
            let scramble_key = |key: HeavyKey| {
                let random_value =
                    generate_random_bits(seed ^ statistics.total_work, key.hash) % 300;
                (random_value < 100)
                    .then_some(HeavyKey { share: random_value as f64 / 100.0, ..key })
            };
            let keys = heavy_keys.filter_map(scramble_key).take(2 * FORCED_HOT_KEY_COUNT).collect();
            return HotKeys { keys, reason: "the statistics are scrambled".into() };
        }

        let is_hot = |key: &HeavyKey| {
            self.is_hot(key.share, statistics.total_work)
                || self.estimate_splits_for_memory(key, statistics) > 1.0
        };
        let keys: Vec<_> = heavy_keys.clone().filter(is_hot).collect();
        let (top_percent, threshold_percent) =
            (statistics.get_top_key_share() * 100.0, self.get_hot_share_threshold() * 100.0);
        if !keys.is_empty() {
            let percent = keys.iter().map(|key| key.share).sum::<f64>() * 100.0;
            let reason = match keys.len() {
                1 => format!("1 hot key has {percent:.0}% of the work"),
                count => format!("{count} hot keys have {percent:.0}% of the work"),
            };
            HotKeys { keys, reason }
        } else if statistics.total_work == 0 {
            HotKeys::none("no rows")
        } else if self.force {
            HotKeys {
                keys: heavy_keys.take(FORCED_HOT_KEY_COUNT).collect(),
                reason: "forced".into(),
            }
        } else if top_percent >= threshold_percent {
            HotKeys::none(format!("no key causes {} rows of work", self.min_rows))
        } else {
            HotKeys::none(format!(
                "the top key has {top_percent:.1}% of the work, below {threshold_percent:.1}%"
            ))
        }
    }

    /// Returns the number of splits for a hot `key`: enough to occupy its share of the partitions,
    /// to fit each split in a task's memory, and to keep each near `target_split_rows`, which
    /// should fit a core's cache.
    pub fn choose_salt_count(
        &self,
        key: &HeavyKey,
        statistics: &RuntimeStatistics,
        target_split_rows: usize,
    ) -> usize {
        let for_cache = key.share * statistics.total_work as f64 / target_split_rows as f64;
        let for_speed =
            self.choose_salt_count_for_balance(key.share).max(round_up_to_power_of_two(for_cache));
        let for_memory = round_up_to_power_of_two(self.estimate_splits_for_memory(key, statistics));
        self.fixed_salt_count.unwrap_or(for_speed).max(for_memory).clamp(1, Self::MAX_SALTS)
    }

    /// Returns the number of salts with which a key that has `share` of the work occupies the same
    /// share of the partitions.
    pub fn choose_salt_count_for_balance(&self, share: f64) -> usize {
        round_up_to_power_of_two(share * self.partition_count as f64 * SALT_HEADROOM)
            .clamp(2, Self::MAX_SALTS)
    }

    /// Returns the index and the share of the rows of each partition of `shuffle` that should be
    /// split.
    ///
    /// A partition qualifies if its row count exceeds `SKEWED_PARTITION_FACTOR` times the median,
    /// and its rows in excess of the median, treated as one key, pass [`Self::is_hot`]. With
    /// `force`, the largest non-empty partitions always qualify.
    pub(crate) fn find_skewed_partitions(&self, shuffle: &RuntimeStatistics) -> Vec<(usize, f64)> {
        let mut row_counts: Vec<_> =
            shuffle.partition_sizes.iter().map(|size| size.row_count).collect();
        row_counts.sort_unstable();
        let (Some(&max_row_count @ 1..), total_row_count) =
            (row_counts.last(), shuffle.get_total_size().row_count)
        else {
            return Vec::new();
        };
        let (median, get_share) = (row_counts[(row_counts.len() - 1) / 2], |row_count| {
            row_count as f64 / total_row_count as f64
        });
        let is_skewed = |row_count: u64| {
            let exceeds_median = row_count as f64 > SKEWED_PARTITION_FACTOR * median as f64;
            (self.force && row_count == max_row_count)
                || (exceeds_median && self.is_hot(get_share(row_count - median), total_row_count))
        };
        let partitions = shuffle.partition_sizes.iter().map(|size| size.row_count).enumerate();
        partitions
            .filter(|&(_, row_count)| is_skewed(row_count))
            .map(|(index, row_count)| (index, get_share(row_count)))
            .collect()
    }

    /// Returns the number of tasks to start for `shuffle`: fewer for a small one, and at most one
    /// for each partition.
    pub(crate) fn choose_task_count(&self, shuffle: &RuntimeStatistics) -> usize {
        let min_task_weight =
            if self.force { 1 } else { (self.min_rows / TASKS_PER_HOT_KEY).max(1) };
        (shuffle.get_total_size().get_weight() / min_task_weight)
            .min(self.partition_count as u64)
            .max(1) as usize
    }

    /// Whether the `build` side of a join has enough duplicate keys to consider pre-aggregating the
    /// join's inputs.
    pub fn has_high_fan_out(&self, build: &RuntimeStatistics) -> bool {
        let duplicates = build.duplicates_per_key.unwrap_or(1.0);
        let self_join_pair_count = duplicates * build.total_work as f64;
        self.get_forced_decision(build).unwrap_or(
            duplicates >= self.fan_out_threshold && self_join_pair_count >= self.min_rows as f64,
        )
    }

    /// Whether pre-aggregation at least halves a join input. `partial_groups` are its statistics,
    /// keyed by the join key and all columns that are read after the join.
    pub fn should_pre_aggregate(&self, partial_groups: &RuntimeStatistics) -> bool {
        self.get_forced_decision(partial_groups).unwrap_or(
            partial_groups.duplicates_per_key.is_some_and(|duplicates| duplicates >= 2.0),
        )
    }

    /// Returns the outcome that [`Self::scramble_seed`] or [`Self::force`] imposes on a boolean
    /// decision, or `None` if the statistics decide.
    fn get_forced_decision(&self, statistics: &RuntimeStatistics) -> Option<bool> {
        let choose_randomly = |seed| {
            generate_random_bits(seed, statistics.get_top_key_share().to_bits()).is_multiple_of(2)
        };
        self.scramble_seed.map(choose_randomly).or(self.force.then_some(true))
    }
}

/// Returns the smallest power of two that is at least `value`.
fn round_up_to_power_of_two(value: f64) -> usize {
    (value.ceil() as usize).next_power_of_two()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_policy(partition_count: usize) -> Policy {
        Policy { partition_count, min_rows: 1000, ..Policy::default() }
    }

    fn create_statistics(total_work: u64, shares: &[f64]) -> RuntimeStatistics {
        let heavy_keys = (0..).zip(shares).map(|(hash, &share)| HeavyKey { hash, share }).collect();
        RuntimeStatistics { total_work, heavy_keys, ..Default::default() }
    }

    fn create_shuffle(rows: &[u64]) -> RuntimeStatistics {
        let partition_sizes =
            rows.iter().map(|&rows| crate::DataSize { row_count: rows, byte_count: 0 }).collect();
        RuntimeStatistics { partition_sizes, ..Default::default() }
    }

    #[test]
    fn partition_is_skewed_by_its_excess_over_the_median() {
        assert_eq!(
            create_policy(2).find_skewed_partitions(&create_shuffle(&[1000, 9000])),
            [(1, 0.9)]
        );
        assert_eq!(create_policy(2).find_skewed_partitions(&create_shuffle(&[100, 900])), []);
        assert_eq!(
            create_policy(3).find_skewed_partitions(&create_shuffle(&[9000, 9000, 12_000])),
            []
        );
        assert_eq!(create_policy(2).find_skewed_partitions(&create_shuffle(&[0, 0])), []);
    }

    #[test]
    fn a_small_shuffle_gets_few_tasks() {
        let count_tasks =
            |row_count| create_policy(16).choose_task_count(&create_shuffle(&[row_count]));
        assert_eq!([count_tasks(0), count_tasks(500), count_tasks(1_000_000)], [1, 4, 16]);
    }

    #[test]
    fn a_hot_key_is_found_at_two_partitions() {
        let hot =
            create_policy(2).select_hot_keys(&create_statistics(1_000_000, &[0.8, 0.03, 0.01]));
        assert_eq!(hot.keys.len(), 2);
        assert_eq!(hot.reason, "2 hot keys have 83% of the work");
    }

    #[test]
    fn hot_share_threshold_decreases_with_many_partitions() {
        assert_eq!(
            create_policy(64).select_hot_keys(&create_statistics(1_000_000, &[0.01])).keys.len(),
            1
        );
    }

    #[test]
    fn uniform_and_small_inputs_have_no_hot_keys_unless_forced() {
        for statistics in [create_statistics(1_000_000, &[0.001]), create_statistics(100, &[0.9])] {
            assert_eq!(create_policy(2).select_hot_keys(&statistics).keys, []);
            assert_eq!(
                Policy { force: true, ..create_policy(2) }.select_hot_keys(&statistics).keys.len(),
                1
            );
        }
    }

    #[test]
    fn salt_count_depends_on_key_size_unless_fixed() {
        let statistics = create_statistics(100_000, &[0.9, 0.05]);
        let [large_key, small_key] = statistics.heavy_keys[..] else { unreachable!() };
        assert_eq!(create_policy(16).choose_salt_count(&large_key, &statistics, 50_000), 32);
        assert_eq!(create_policy(16).choose_salt_count(&small_key, &statistics, 50_000), 2);
        assert_eq!(create_policy(2).choose_salt_count(&large_key, &statistics, 1000), 128);
        assert_eq!(
            Policy { fixed_salt_count: Some(7), ..create_policy(16) }.choose_salt_count(
                &large_key,
                &statistics,
                1000
            ),
            7
        );
    }

    #[test]
    fn key_larger_than_max_morsel_bytes_is_split_to_fit() {
        let partition_sizes =
            vec![crate::DataSize { row_count: 1_000_000, byte_count: 100_000_000 }];
        let statistics =
            RuntimeStatistics { partition_sizes, ..create_statistics(1_000_000, &[0.01, 0.0005]) };
        let limited = Policy {
            max_morsel_bytes: Some(100_000),
            fixed_salt_count: Some(2),
            ..create_policy(2)
        };
        let hot_keys = limited.select_hot_keys(&statistics).keys;
        assert_eq!(
            (hot_keys.len(), limited.choose_salt_count(&hot_keys[0], &statistics, 50_000)),
            (1, 16)
        );
    }

    #[test]
    fn fan_out_needs_duplicates() {
        let with_duplicates = |count| RuntimeStatistics {
            duplicates_per_key: Some(count),
            ..create_statistics(10_000, &[])
        };
        assert!(create_policy(2).has_high_fan_out(&with_duplicates(200.0)));
        assert!(!create_policy(2).has_high_fan_out(&with_duplicates(2.0)));
    }
}
