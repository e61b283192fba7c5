//! Finding the hot keys of a stream.

use datafusion_skew_core::{DataSize, HeavyHitterSketch, HotKeys, Policy, RuntimeStatistics};

use crate::hash_table::HashedKeys;

/// Samples each batch of a stream into a heavy-hitter sketch, and tracks which keys are hot.
///
/// It keeps running, because in time-ordered input a key can become hot late. Input that is buffered
/// whole is sampled evenly by [`RowSample`](super::RowSample) instead.
#[derive(Debug)]
pub(crate) struct HotKeyDetector {
    policy: Policy,
    sketch: HeavyHitterSketch,
    /// The hashes of the keys that were hot at the last refresh.
    hot_hashes: Vec<u64>,
}

impl HotKeyDetector {
    pub(crate) fn new(policy: &Policy) -> Self {
        Self {
            policy: policy.clone(),
            sketch: HeavyHitterSketch::default(),
            hot_hashes: Vec::new(),
        }
    }

    /// Counts a batch of `size` from `partition`, in which each row is one unit of work. Returns the
    /// indices of the rows that were sampled.
    pub(crate) fn add_batch(
        &mut self,
        partition: usize,
        size: DataSize,
        keys: &HashedKeys,
    ) -> Vec<usize> {
        self.add_weighted_batch(partition, size, keys.null_count(), |row| {
            (Some(keys.get_hash(row)), 1)
        })
    }

    /// Like [`Self::add_batch`]. `describe_row` returns a sampled row's key hash, if that key can be
    /// hot, and the work that the row causes.
    pub(crate) fn add_weighted_batch(
        &mut self,
        partition: usize,
        size: DataSize,
        null_count: usize,
        describe_row: impl Fn(usize) -> (Option<u64>, usize),
    ) -> Vec<usize> {
        let sampled_rows = self.sketch.add_batch(partition, size, null_count, describe_row);
        if self.was_refreshed() {
            self.hot_hashes = self.select_hot_keys().keys.iter().map(|key| key.hash).collect();
        }
        sampled_rows
    }

    /// Whether the last batch has refreshed [`Self::hot_hashes`].
    pub(crate) fn was_refreshed(&self) -> bool {
        self.sketch.is_refresh_due()
    }

    pub(crate) fn hot_hashes(&self) -> &[u64] {
        &self.hot_hashes
    }

    /// Applies the policy to all rows counted so far.
    pub(crate) fn select_hot_keys(&self) -> HotKeys {
        self.policy.select_hot_keys(&self.compute_statistics())
    }

    pub(crate) fn compute_statistics(&self) -> RuntimeStatistics {
        self.sketch.compute_statistics()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use datafusion::arrow::array::{ArrayRef, Int64Array};
    use datafusion::arrow::datatypes::DataType;

    use super::*;
    use crate::hash_table::{FloatNormalization, KeyEncoder};

    #[test]
    fn a_key_that_becomes_hot_late_is_found() {
        const BATCH_ROWS: usize = 8192;
        let encoder = KeyEncoder::new([&DataType::Int64], FloatNormalization::Disabled).unwrap();
        let encode = |first: i64, step: i64| {
            let values = (0..BATCH_ROWS as i64).map(|row| first + row * step);
            let column: ArrayRef = Arc::new(Int64Array::from_iter_values(values));
            encoder.encode(&[column], BATCH_ROWS).unwrap()
        };
        let size = DataSize { row_count: BATCH_ROWS as u64, byte_count: 0 };
        let mut detector = HotKeyDetector::new(&Policy::default());
        for batch in 0..100 {
            detector.add_batch(0, size, &encode(batch * BATCH_ROWS as i64, 1));
        }
        assert_eq!(detector.hot_hashes(), [0; 0]);
        let hot_keys = encode(-1, 0);
        (0..100).for_each(|_| _ = detector.add_batch(0, size, &hot_keys));
        assert_eq!(detector.hot_hashes(), [hot_keys.get_hash(0)]);
    }
}
