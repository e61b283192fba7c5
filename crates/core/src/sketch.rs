//! Finds the heavy hitters of a stream without buffering it.

use hashbrown::HashMap;

use crate::statistics::MAX_HEAVY_KEYS;
use crate::{DataSize, HeavyKey, RuntimeStatistics, sample_stratified_indices};

/// The number of counters kept by a purge. A key's share is underestimated by at most the inverse
/// of this.
const COUNTER_COUNT: usize = 256;
/// The number of rows sampled from each batch.
const SAMPLED_ROWS_PER_BATCH: usize = 32;
/// The maximum number of batches between two refreshes of the statistics.
const MAX_REFRESH_INTERVAL_BATCHES: u64 = 32;

/// A weighted Misra-Gries summary of sampled key hashes, with exact row and byte totals.
///
/// It is updated for the whole stream, so it also finds a key that becomes hot late.
#[derive(Debug, Default)]
pub struct HeavyHitterSketch {
    /// The estimated work of each tracked key, by hash.
    counters: HashMap<u64, f64>,
    total_work: f64,
    null_row_count: u64,
    batch_count: u64,
    partition_sizes: Vec<DataSize>,
}

impl HeavyHitterSketch {
    /// Records a batch of `size` that `partition` read, and returns the indices of the sampled
    /// rows.
    ///
    /// `get_key` returns a row's key hash and the work that the row causes. The hash is `None` for
    /// a row that cannot match.
    pub fn add_batch(
        &mut self,
        partition: usize,
        size: DataSize,
        null_row_count: usize,
        get_key: impl Fn(usize) -> (Option<u64>, usize),
    ) -> Vec<usize> {
        if self.partition_sizes.len() <= partition {
            self.partition_sizes.resize(partition + 1, DataSize::default());
        }
        self.partition_sizes[partition] += size;
        self.null_row_count += null_row_count as u64;
        self.batch_count += 1;
        let sampled_rows: Vec<_> = sample_stratified_indices(
            size.row_count as usize,
            SAMPLED_ROWS_PER_BATCH,
            self.batch_count,
        )
        .collect();
        for &row in &sampled_rows {
            let (hash, work) = get_key(row);
            self.add_key(hash, work as f64 * size.row_count as f64 / sampled_rows.len() as f64);
        }
        sampled_rows
    }

    /// Whether the caller should call [`Self::compute_statistics`] again. The interval doubles
    /// until it reaches `MAX_REFRESH_INTERVAL_BATCHES`.
    pub fn is_refresh_due(&self) -> bool {
        self.batch_count.is_power_of_two()
            || self.batch_count.is_multiple_of(MAX_REFRESH_INTERVAL_BATCHES)
    }

    /// Adds `work` to the counter of `hash`. If there are too many counters, subtracts the median
    /// from all of them and removes those that are no longer positive.
    fn add_key(&mut self, hash: Option<u64>, work: f64) {
        self.total_work += work;
        let Some(hash) = hash else { return };
        *self.counters.entry(hash).or_default() += work;
        if self.counters.len() > 2 * COUNTER_COUNT {
            let mut counts: Vec<f64> = self.counters.values().copied().collect();
            let median = *counts.select_nth_unstable_by(COUNTER_COUNT, f64::total_cmp).1;
            self.counters.retain(|_, count| {
                *count -= median;
                *count > 0.0
            });
        }
    }

    /// Returns the statistics of the batches recorded so far.
    pub fn compute_statistics(&self) -> RuntimeStatistics {
        let mut heavy_keys: Vec<_> = (self.counters.iter())
            .map(|(&hash, count)| HeavyKey { hash, share: count / self.total_work })
            .collect();
        heavy_keys.sort_unstable_by(|a, b| b.share.total_cmp(&a.share).then(a.hash.cmp(&b.hash)));
        heavy_keys.truncate(MAX_HEAVY_KEYS);
        let row_count: u64 = self.partition_sizes.iter().map(|partition| partition.row_count).sum();
        RuntimeStatistics {
            partition_sizes: self.partition_sizes.clone(),
            total_work: self.total_work as u64,
            heavy_keys,
            null_share: self.null_row_count as f64 / row_count.max(1) as f64,
            duplicates_per_key: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_a_key_that_becomes_hot_late() {
        let mut sketch = HeavyHitterSketch::default();
        for row in 0..100_000 {
            let is_hot = row > 80_000 && row % 2 == 0;
            sketch.add_key(Some(if is_hot { 7 } else { row + 100 }), 1.0);
        }
        let top_key = sketch.compute_statistics().heavy_keys[0];
        assert_eq!(top_key.hash, 7);
        assert!((0.095..=0.1).contains(&top_key.share), "{top_key:?}");
        assert!(sketch.counters.len() <= 2 * COUNTER_COUNT);
    }

    #[test]
    fn weighs_keys_by_their_work() {
        let mut sketch = HeavyHitterSketch::default();
        (0..900).for_each(|_| sketch.add_key(Some(1), 1.0));
        sketch.add_key(Some(2), 9000.0);
        sketch.add_key(None, 100.0);
        assert_eq!(sketch.compute_statistics().heavy_keys[0], HeavyKey { hash: 2, share: 0.9 });
    }
}
