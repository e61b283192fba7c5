//! The statistics that an operator collects about one input during execution.

use std::fmt;
use std::ops::AddAssign;

/// The size of some data, in rows and in bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct DataSize {
    /// The number of rows.
    pub row_count: u64,
    /// The number of bytes in memory.
    pub byte_count: u64,
}

impl DataSize {
    /// Returns the processing cost in rows. A wide row counts as several, because it may contain a
    /// list of many values.
    pub(crate) fn get_weight(self) -> u64 {
        const NOMINAL_ROW_BYTES: u64 = 64;
        self.row_count.max(self.byte_count / NOMINAL_ROW_BYTES)
    }
}

impl AddAssign for DataSize {
    fn add_assign(&mut self, other: Self) {
        self.row_count += other.row_count;
        self.byte_count += other.byte_count;
    }
}

impl std::iter::Sum for DataSize {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        let mut total = Self::default();
        sizes.for_each(|size| total += size);
        total
    }
}

/// A key that causes much of an operator's work.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct HeavyKey {
    /// The key's hash.
    pub hash: u64,
    /// Its estimated share of [`RuntimeStatistics::total_work`], from 0 to 1.
    pub share: f64,
}

/// The statistics of one input of one operator.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct RuntimeStatistics {
    /// Exact rows and bytes of each input partition.
    pub partition_sizes: Vec<DataSize>,
    /// The number of rows or, on a join's probe side, of candidate pairs that those rows form.
    pub total_work: u64,
    /// The heaviest keys, heaviest first.
    pub heavy_keys: Vec<HeavyKey>,
    /// The share of rows with a NULL in the key.
    pub null_share: f64,
    /// The expected number of rows that have the key of a randomly chosen row. It is `None` unless
    /// the input is buffered.
    pub duplicates_per_key: Option<f64>,
}

impl RuntimeStatistics {
    /// Returns the total size of all partitions.
    pub fn get_total_size(&self) -> DataSize {
        self.partition_sizes.iter().copied().sum()
    }

    /// Returns the heaviest key's share of the work, or 0 if there is no key.
    pub(crate) fn get_top_key_share(&self) -> f64 {
        self.heavy_keys.first().map_or(0.0, |key| key.share)
    }

    /// Estimates the statistics from a uniform sample of `sample_size` rows.
    ///
    /// `key_counts` has the hash and the sampled row count of each key that the operator processes.
    /// `null_count` of the sampled rows have a NULL in their key.
    pub fn from_sample(
        partition_sizes: Vec<DataSize>,
        mut key_counts: Vec<(u64, usize)>,
        sample_size: usize,
        null_count: usize,
    ) -> Self {
        let row_count: u64 = partition_sizes.iter().map(|partition| partition.row_count).sum();
        let denominator = sample_size.max(1) as f64;
        let equal_pairs: f64 =
            key_counts.iter().map(|&(_, count)| (count * (count - 1)) as f64).sum();
        let collision_probability = equal_pairs / (denominator * (denominator - 1.0)).max(1.0);
        key_counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        let heaviest = key_counts.iter().take(MAX_HEAVY_KEYS);
        Self {
            partition_sizes,
            total_work: row_count,
            heavy_keys: heaviest
                .map(|&(hash, count)| HeavyKey { hash, share: count as f64 / denominator })
                .collect(),
            null_share: null_count as f64 / denominator,
            duplicates_per_key: Some(
                1.0 + collision_probability * row_count.saturating_sub(1) as f64,
            ),
        }
    }
}

/// The maximum number of heavy keys kept: more than can be hot at the default skew factor on 64
/// partitions.
pub(crate) const MAX_HEAVY_KEYS: usize = 128;

impl fmt::Display for RuntimeStatistics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let DataSize { row_count, byte_count } = self.get_total_size();
        let max_partition_rows =
            self.partition_sizes.iter().map(|partition| partition.row_count).max();
        write!(
            f,
            "rows={row_count}, bytes={byte_count}, max_partition_rows={}",
            max_partition_rows.unwrap_or(0)
        )?;
        write!(f, ", top_key={:.1}%", self.get_top_key_share() * 100.0)?;
        write!(f, ", nulls={:.1}%", self.null_share * 100.0)?;
        match self.duplicates_per_key {
            Some(duplicates) => write!(f, ", duplicates_per_key={duplicates:.1}"),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn complete_sample_gives_exact_statistics() {
        let partition_sizes = vec![DataSize { row_count: 10, byte_count: 80 }];
        let statistics =
            RuntimeStatistics::from_sample(partition_sizes, vec![(1, 2), (7, 8)], 10, 2);
        assert_eq!(statistics.heavy_keys[0], HeavyKey { hash: 7, share: 0.8 });
        assert_eq!(statistics.null_share, 0.2);
        assert!((statistics.duplicates_per_key.unwrap() - 6.8).abs() < 1e-9);
    }

    #[test]
    fn empty_input_gives_finite_statistics() {
        let statistics = RuntimeStatistics::from_sample(vec![], vec![], 0, 0);
        assert_eq!((statistics.null_share, statistics.duplicates_per_key), (0.0, Some(1.0)));
    }
}
