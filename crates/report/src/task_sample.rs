//! Key samples that a cluster's tasks draw independently, and their merge into one profile.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use datafusion_skew_core::Policy;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::key_sample::MAX_TOP_KEYS;
use crate::{KeyProfile, KeySample, KeyUse, SampledInput, SampledKey};

/// The maximum number of sampled rows that a task sends for each input. It limits the message to
/// tens of kilobytes.
const MAX_SENT_ROWS: f64 = 512.0;

/// One task's sample of an operator's keys, small enough to send.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TaskSample {
    sample: KeySample,
    /// The text of the most frequent keys, by their hash.
    names: BTreeMap<u64, String>,
}

impl TaskSample {
    /// Downsamples `sample` for sending. `format_key` returns the text of the key at an index in
    /// `sample`, or `None` if it must be hidden.
    pub fn new(mut sample: KeySample, format_key: impl Fn(usize) -> Option<String>) -> Self {
        downsample(&mut sample, |_, input| MAX_SENT_ROWS / input.rows as f64);
        let keys = sample.keys.iter().enumerate();
        let top =
            keys.k_smallest_by_key(MAX_TOP_KEYS, |(_, key)| Reverse(key.hits[0] + key.hits[1]));
        let names = top.filter_map(|(index, key)| Some((key.hash, format_key(index)?))).collect();
        sample.keys.retain(|key| key.hits != [0, 0]);
        Self { sample, names }
    }

    /// Returns the keys' SQL columns or expressions.
    pub fn columns(&self) -> &[String] {
        &self.sample.columns
    }

    /// Merges the samples of `tasks` into one profile, or returns `None` if there are none. Key
    /// values are included only with `reveal_keys`.
    pub fn pooled(mut tasks: Vec<Self>, policy: &Policy, reveal_keys: bool) -> Option<KeyProfile> {
        let mut merged = KeySample {
            inputs: Default::default(),
            keys: Vec::new(),
            ..tasks.first()?.sample.clone()
        };
        let is_join = merged.used_for == KeyUse::Join;
        if is_join && !merged.routed {
            // Every task has read all of the broadcast side.
            for Self { sample, .. } in &mut tasks[1..] {
                sample.inputs[0] = SampledInput::default();
                sample.keys.iter_mut().for_each(|key| key.hits[0] = 0);
            }
        }
        let min_rates = [0, 1].map(|side| {
            let inputs = tasks.iter().map(|task| task.sample.inputs[side]);
            inputs.filter(|input| input.rows > 0).map(get_sampling_rate).fold(1.0, f64::min)
        });
        let (mut keys, mut names) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        for mut task in tasks {
            downsample(&mut task.sample, |side, _| min_rates[side]);
            for (merged_input, input) in merged.inputs.iter_mut().zip(task.sample.inputs) {
                merged_input.rows += input.rows;
                merged_input.sampled += input.sampled;
            }
            task.sample.keys.iter().for_each(|key| keys.entry(key.hash).or_default().push(*key));
            names.append(&mut task.names);
        }
        let keys = keys
            .into_values()
            .map(|task_keys| merge_key_hits(&task_keys, is_join && merged.routed));
        merged.keys = keys.filter(|key| key.hits != [0, 0]).collect();
        let hashes = merged.keys.iter().map(|key| key.hash).collect_vec();
        Some(merged.profile(policy, |key| names.get(&hashes[key]).filter(|_| reveal_keys).cloned()))
    }
}

fn get_sampling_rate(input: SampledInput) -> f64 {
    input.sampled as f64 / input.rows as f64
}

/// Drops hits by systematic sampling, until each input's sampling rate is at most
/// `get_target_rate(side, input)`.
fn downsample(sample: &mut KeySample, get_target_rate: impl Fn(usize, SampledInput) -> f64) {
    for (side, input) in sample.inputs.iter_mut().enumerate() {
        let kept_share = (get_target_rate(side, *input) / get_sampling_rate(*input)).min(1.0);
        let mut cumulative_hits = 0;
        input.sampled = 0;
        for key in &mut sample.keys {
            cumulative_hits += key.hits[side];
            let kept = (f64::from(cumulative_hits) * kept_share).round() as u64;
            key.hits[side] = (kept - input.sampled) as u32;
            input.sampled = kept;
        }
    }
}

/// Sums one key's hits over all tasks. If `is_partitioned_join`, a key is in several tasks only
/// when one side was split and the smaller side replicated, so the smaller side is counted once.
fn merge_key_hits(task_keys: &[SampledKey], is_partitioned_join: bool) -> SampledKey {
    let get_hits = |side: usize| task_keys.iter().map(move |key| key.hits[side]);
    let mut hits = [get_hits(0).sum(), get_hits(1).sum()];
    if is_partitioned_join {
        let replicated_side = usize::from(hits[1] < hits[0]);
        hits[replicated_side] = get_hits(replicated_side).max().unwrap_or(0);
    }
    SampledKey { hits, ..task_keys[0] }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Creates the sample of a task that read `rows` rows. Of its 1000 sampled rows, `hot_hits`
    /// have key 0.
    fn make_task_sample(task_index: u64, rows: u64, hot_hits: u32) -> TaskSample {
        let key = |hash, hits| SampledKey { hash, is_null: false, hits: [hits, 0] };
        let cold = (u64::from(hot_hits)..1000).map(|n| key(1 + 1000 * task_index + n, 1));
        let sample = KeySample {
            used_for: KeyUse::Window,
            columns: vec!["k".into()],
            routed: true,
            nulls_match: false,
            inputs: [SampledInput { rows, sampled: 1000 }, SampledInput::default()],
            keys: [key(0, hot_hits)].into_iter().chain(cold).collect(),
        };
        TaskSample::new(sample, |key| Some(format!("key {key}")))
    }

    #[test]
    fn samples_are_weighted_by_task_row_count() {
        let tasks =
            || vec![make_task_sample(0, 9_000_000, 1000), make_task_sample(1, 1_000_000, 0)];
        let profile = TaskSample::pooled(tasks(), &Policy::default(), true).unwrap();
        assert_eq!(profile.rows, 10_000_000);
        assert_eq!(profile.top[0].key.as_deref(), Some("key 0"));
        assert!((profile.top[0].share - 0.9).abs() < 0.01, "{:?}", profile.top[0]);
        assert_eq!(
            TaskSample::pooled(tasks(), &Policy::default(), false).unwrap().top[0].key,
            None
        );
    }
}
