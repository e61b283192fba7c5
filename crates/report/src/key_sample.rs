//! Estimates an operator's key distribution from a uniform sample.

use datafusion_skew_core::{MIN_VIRTUAL_PARTITION_COUNT, Policy};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{Balance, Grade, Key, KeyProfile, KeyUse, Shape};

/// The maximum length of [`KeyProfile::top`].
pub(crate) const MAX_TOP_KEYS: usize = 50;
/// The z-score of a two-sided 95% confidence interval.
const Z_SCORE: f64 = 1.96;
/// A drop in frequency by this factor between nearby ranks separates the hot keys from the rest.
const FREQUENCY_GAP_RATIO: f64 = 10.0;
/// With more keys than this above the gap, the shape is bimodal.
const MAX_SUPER_HOT_KEYS: usize = 10;

/// A sample of an operator's inputs. A join's two inputs must be sampled independently.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KeySample {
    /// See [`KeyProfile::used_for`].
    pub used_for: KeyUse,
    /// See [`KeyProfile::columns`].
    pub columns: Vec<String>,
    /// See [`KeyProfile::routed`].
    pub routed: bool,
    /// Whether a key with a NULL can match in a join.
    pub nulls_match: bool,
    /// The size of each input. The second is empty except for a join.
    pub inputs: [SampledInput; 2],
    /// Each distinct key in the sample.
    pub keys: Vec<SampledKey>,
}

/// The size of one input and of its sample.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct SampledInput {
    /// The number of input rows.
    pub rows: u64,
    /// The number of sampled rows.
    pub sampled: u64,
}

/// One key of a [`KeySample`].
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct SampledKey {
    /// The hash by which DataFusion partitions it.
    pub hash: u64,
    /// Whether any of its columns is NULL.
    pub is_null: bool,
    /// The number of sampled rows with this key in each input.
    pub hits: [u32; 2],
}

impl SampledInput {
    /// Estimates the row count of a key that was sampled `hits` times. The first hit is not scaled
    /// up, which corrects for selection bias: otherwise every sampled key would appear frequent.
    fn estimate_rows(self, hits: u32) -> f64 {
        match hits {
            0 | 1 => hits.into(),
            _ => 1.0 + f64::from(hits - 1) * (self.rows - 1) as f64 / (self.sampled - 1) as f64,
        }
    }

    /// Returns the half-width of the estimate's 95% confidence interval. The second term covers
    /// keys with few hits.
    fn compute_error_margin(self, hits: u32) -> f64 {
        if self.sampled == 0 {
            return 0.0;
        }
        let (sampled, hits) = (self.sampled as f64, f64::from(hits));
        let (weight, unsampled) = (self.rows as f64 / sampled, 1.0 - sampled / self.rows as f64);
        Z_SCORE
            * weight
            * ((hits * (1.0 - hits / sampled) * unsampled).sqrt() + Z_SCORE * unsampled)
    }
}

impl KeySample {
    /// Builds the profile of this sample. `format_key` returns the text of the key at an index in
    /// [`Self::keys`], or `None` if it must be hidden.
    pub fn profile(
        self,
        policy: &Policy,
        format_key: impl Fn(usize) -> Option<String>,
    ) -> KeyProfile {
        let Self { inputs, keys, .. } = &self;
        let estimates = keys.iter().map(|key| {
            let [left, right] = [0, 1].map(|side| inputs[side].estimate_rows(key.hits[side]));
            (left + right, if key.is_null && !self.nulls_match { 0.0 } else { left * right })
        });
        let (row_estimates, pair_estimates): (Vec<f64>, Vec<f64>) = estimates.unzip();
        let get_work = |key: usize| row_estimates[key] + pair_estimates[key];
        let rows = inputs[0].rows + inputs[1].rows;
        let work = rows as f64 + pair_estimates.iter().sum::<f64>();

        // The rows of keys that the sample missed are assumed to be uniform over the partitions.
        let unsampled_rows = (rows as f64 - row_estimates.iter().sum::<f64>()).max(0.0);
        let simulate_hash_partitioning = |partition_count: usize| {
            let mut loads = vec![unsampled_rows / partition_count as f64; partition_count];
            for (index, key) in keys.iter().enumerate() {
                loads[(key.hash % partition_count as u64) as usize] += get_work(index);
            }
            loads.into_iter().map(|load| load.round() as u64).collect_vec()
        };
        let build_key = |index: usize| {
            let SampledKey { hash, is_null, hits } = keys[index];
            let share = get_work(index) / work;
            let hot = policy.is_hot(share, work as u64);
            Key {
                key: format_key(index),
                is_null,
                rows: row_estimates[index].round() as u64,
                rows_error: (inputs[0].compute_error_margin(hits[0])
                    + inputs[1].compute_error_margin(hits[1]))
                .ceil() as u64,
                pairs: pair_estimates[index].round() as u64,
                share,
                hot,
                salts: if hot { policy.choose_salt_count_for_balance(share) } else { 1 },
                partition: (hash % policy.partition_count as u64) as usize,
            }
        };
        let top = (0..keys.len())
            .k_smallest_by(MAX_TOP_KEYS, |&a, &b| get_work(b).total_cmp(&get_work(a)));
        let null_rows =
            keys.iter().zip(&row_estimates).filter(|(key, _)| key.is_null).map(|(_, rows)| rows);
        let rows_by_rank =
            row_estimates.iter().map(|&rows| rows as u64).sorted_unstable().rev().collect_vec();
        let ranks = std::iter::successors(Some(1), |rank| Some(rank + 1 + rank / 16));
        let hits = keys.iter().map(|key| key.hits[0] + key.hits[1]).collect_vec();
        let virtual_partitions =
            Balance::of(&simulate_hash_partitioning(MIN_VIRTUAL_PARTITION_COUNT));
        KeyProfile {
            used_for: self.used_for,
            routed: self.routed,
            rows,
            sampled_rows: inputs[0].sampled + inputs[1].sampled,
            work: work as u64,
            null_share: null_rows.fold(0.0, |sum, rows| sum + rows) / rows.max(1) as f64,
            distinct_keys: (unsampled_rows < 1.0
                || keys.iter().all(|key| key.hits[0].max(key.hits[1]) > 1))
            .then_some(keys.len()),
            top: top.map(build_key).collect(),
            frequencies: ranks
                .map_while(|rank| Some((rank, *rows_by_rank.get(rank - 1)?)))
                .collect(),
            shape: classify_shape(hits),
            hashed_work: simulate_hash_partitioning(policy.partition_count),
            grade: Grade::from_sizes(&virtual_partitions),
            virtual_partitions,
            columns: self.columns,
        }
    }
}

/// Classifies the rank-frequency distribution of keys that have these `hits`.
fn classify_shape(mut hits: Vec<u32>) -> Shape {
    hits.sort_unstable_by(|a, b| b.cmp(a));
    let (max_hits, median_hits) = match hits[..] {
        [] => return Shape::Flat,
        [hits] => return if hits > 1 { Shape::SuperHot } else { Shape::Flat },
        _ => (f64::from(hits[0]), f64::from(hits[hits.len() / 2])),
    };
    // The most frequent of many equal keys is several deviations above the others by chance.
    if max_hits <= 2.0 * median_hits + 5.0 * median_hits.sqrt() + 3.0 {
        return Shape::Flat;
    }
    // The drop is measured across two ranks, to allow for one key inside the gap.
    let get_hits_below = |rank: usize| f64::from(hits[(rank + 2).min(hits.len() - 1)]);
    match (0..hits.len())
        .find(|&rank| f64::from(hits[rank]) >= FREQUENCY_GAP_RATIO * get_hits_below(rank))
    {
        Some(rank) if rank < MAX_SUPER_HOT_KEYS => Shape::SuperHot,
        Some(_) => Shape::Bimodal,
        None => Shape::LongTail,
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// Creates the profile of a 1% sample, in which each key's hash is its index in `hits`.
    pub(crate) fn make_profile(
        used_for: KeyUse,
        partitions: usize,
        hits: &[[u32; 2]],
    ) -> KeyProfile {
        let input = |side: usize| {
            let sampled = hits.iter().map(|hits| u64::from(hits[side])).sum();
            SampledInput { rows: 100 * sampled, sampled }
        };
        let keys = (0..).zip(hits).map(|(hash, &hits)| SampledKey { hash, is_null: false, hits });
        let policy = Policy { partition_count: partitions, min_rows: 1000, ..Policy::default() };
        let sample = KeySample {
            used_for,
            columns: vec!["k".into()],
            routed: true,
            nulls_match: false,
            inputs: [input(0), input(1)],
            keys: keys.collect(),
        };
        sample.profile(&policy, |key| Some(format!("key-{key}")))
    }

    #[test]
    fn keys_rank_by_pairs_and_not_by_rows() {
        let hits = [&[[0, 500], [20, 20]][..], &[[1, 0]; 500]].concat();
        let top = make_profile(KeyUse::Join, 2, &hits).top;
        assert_eq!(top[0].key.as_deref(), Some("key-1"));
        assert!((3_500_000..4_000_000).contains(&top[0].pairs), "{top:?}");
        assert!(top[1].rows.abs_diff(50_000) <= top[1].rows_error && top[1].pairs == 0);
    }

    #[test]
    fn keys_sampled_once_on_each_side_are_not_fan_out() {
        let profile = make_profile(KeyUse::Join, 16, &[[1, 1]; 1000]);
        assert_eq!((profile.hot_keys().count(), profile.grade), (0, Grade::Normal));
        assert_eq!((profile.top[0].pairs, profile.distinct_keys), (1, None));
    }

    #[test]
    fn shapes_are_classified() {
        let classify_with_cold_keys = |hot: &[u32]| classify_shape([hot, &[1; 3000]].concat());
        assert_eq!(classify_with_cold_keys(&[4, 3, 3, 2]), Shape::Flat);
        assert_eq!(classify_shape((90..110).collect()), Shape::Flat);
        assert_eq!(classify_with_cold_keys(&[5000, 900]), Shape::SuperHot);
        assert_eq!(classify_with_cold_keys(&[100; 40]), Shape::Bimodal);
        assert_eq!(
            classify_with_cold_keys(&(1..500).map(|rank| 1000 / rank).collect_vec()),
            Shape::LongTail
        );
    }
}
