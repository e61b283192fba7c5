//! Looks up probe keys in the build table, with a cache of hot keys and a Bloom filter in front.

use std::sync::{Arc, OnceLock};

use datafusion_skew_core::{Decision, HotKeys, Strategy};
use itertools::Itertools;
use parking_lot::Mutex;

use crate::execution::OperatorContext;
use crate::hash_table::{BloomFilter, HashedKeys, KeyHashTable, NOT_FOUND, mask_found};
use crate::kernels::{Chunk, get_set_indices};
use crate::memory::Reservation;
use crate::physical_plan::join::BuildTable;
use crate::shuffle::HotKeyDetector;

/// The hot-key cache is searched first if it contains the keys of this share of recent rows.
const HOT_TABLE_HIT_RATE_THRESHOLD: f64 = 0.25;
/// A Bloom filter is tested first if this share of recent rows has no match.
const BLOOM_FILTER_MISS_RATE_THRESHOLD: f64 = 0.6;

/// Looks up probe batches, and samples them to detect keys that become hot.
///
/// Hot keys are copied to a small cache that every partition searches first. That leaves only cold
/// rows for the build table, so that more of their cache misses overlap. Both give a key the same
/// id, so it is harmless when partitions disagree about which keys are hot.
#[derive(Debug)]
pub(super) struct KeyLookup {
    context: OperatorContext,
    table: Arc<BuildTable>,
    statistics: Mutex<ProbeKeyStatistics>,
    /// Built at most once. It holds `None` if the table needs no filter or memory was insufficient.
    bloom_filter: OnceLock<Option<(BloomFilter, Reservation)>>,
}

/// What has been observed of the probe keys, over all partitions.
#[derive(Debug)]
struct ProbeKeyStatistics {
    detector: HotKeyDetector,
    /// The hashes of hot keys that will be cached when they are next sampled, since the sketch does
    /// not store key values.
    pending_hashes: Vec<u64>,
    /// The hashes of hot keys that were not cached because of `skew.broadcast_bytes`.
    oversized_hashes: Vec<u64>,
    hot_table: Arc<HotKeyCache>,
    /// The share of recent rows whose key is in `hot_table`.
    hot_hit_rate: f64,
    /// The share of recent rows that have no match.
    miss_rate: f64,
    row_count: usize,
    /// Whether a partition has started to build the Bloom filter.
    is_filter_started: bool,
}

/// A small hash table that maps the hot probe keys to their ids in the build table.
#[derive(Debug, Clone, Default)]
struct HotKeyCache {
    keys: KeyHashTable,
    hashes: Vec<u64>,
    /// Each key's id in the build table, or [`NOT_FOUND`].
    key_ids: Vec<u32>,
    /// The estimated size of these keys' build rows.
    build_bytes: u64,
}

impl KeyLookup {
    pub(super) fn new(context: OperatorContext, table: Arc<BuildTable>) -> Self {
        let statistics = ProbeKeyStatistics {
            detector: HotKeyDetector::new(&context.policy),
            pending_hashes: Vec::new(),
            oversized_hashes: Vec::new(),
            hot_table: Arc::default(),
            hot_hit_rate: 0.0,
            miss_rate: 0.0,
            row_count: 0,
            is_filter_started: false,
        };
        Self { context, table, statistics: Mutex::new(statistics), bloom_filter: OnceLock::new() }
    }

    /// Returns the key id, or [`NOT_FOUND`], of each row of `batch`, which was read from
    /// `partition` and has the encoded `keys`.
    pub(super) fn find_key_ids(
        &self,
        partition: usize,
        batch: &Chunk,
        keys: &HashedKeys,
    ) -> Vec<u32> {
        let (hot_table, hot_hit_rate, use_filter, should_build_filter) = {
            let statistics = &mut *self.statistics.lock();
            // After this many rows, the lookups have cost more than building the filter will.
            let use_filter = statistics.miss_rate >= BLOOM_FILTER_MISS_RATE_THRESHOLD
                && 2 * statistics.row_count >= self.table.key_count();
            let should_build_filter =
                use_filter && !std::mem::replace(&mut statistics.is_filter_started, true);
            (
                Arc::clone(&statistics.hot_table),
                statistics.hot_hit_rate,
                use_filter,
                should_build_filter,
            )
        };
        if should_build_filter {
            self.bloom_filter.get_or_init(|| self.try_build_bloom_filter());
        }
        let bloom_filter = self
            .bloom_filter
            .get()
            .and_then(Option::as_ref)
            .filter(|_| use_filter)
            .map(|entry| &entry.0);
        let key_ids = match hot_hit_rate >= HOT_TABLE_HIT_RATE_THRESHOLD
            && keys.representative_rows().is_none()
            && self.table.exceeds_cache(&self.context.memory)
        {
            true => self.find_key_ids_hot_first(&hot_table, bloom_filter, keys),
            false => self.table.find_key_ids_with_filter(bloom_filter, keys),
        };
        self.update_statistics(partition, batch, keys, &key_ids);
        key_ids
    }

    /// Builds the Bloom filter, or returns `None` if it is not useful or does not fit in memory.
    fn try_build_bloom_filter(&self) -> Option<(BloomFilter, Reservation)> {
        let (bloom_filter, mut reservation) =
            (self.table.build_bloom_filter()?, self.context.memory.new_reservation());
        reservation
            .try_grow_buffered(bloom_filter.get_memory_size())
            .then_some((bloom_filter, reservation))
    }

    /// Looks up `keys` in `hot_table`, and only the misses in the build table.
    fn find_key_ids_hot_first(
        &self,
        hot_table: &HotKeyCache,
        bloom_filter: Option<&BloomFilter>,
        keys: &HashedKeys,
    ) -> Vec<u32> {
        let mut key_ids = hot_table.keys.find_ids(keys);
        let mut cold_mask = !&mask_found(&key_ids);
        if let Some(matchable) = self.table.get_matchable_mask(bloom_filter, keys) {
            cold_mask = &cold_mask & &matchable;
        }
        // Cold rows are clamped to the last entry, which is `NOT_FOUND`.
        let build_key_ids = [hot_table.key_ids.as_slice(), &[NOT_FOUND]].concat();
        key_ids.iter_mut().for_each(|key_id| {
            *key_id = build_key_ids[hot_table.key_ids.len().min(*key_id as usize)]
        });
        self.table.find_key_ids_for_rows(
            keys,
            get_set_indices(&cold_mask).iter().copied(),
            &mut key_ids,
        );
        key_ids
    }

    /// Samples a batch to update the sketch and the hit rates, and caches newly detected hot keys.
    fn update_statistics(
        &self,
        partition: usize,
        batch: &Chunk,
        keys: &HashedKeys,
        key_ids: &[u32],
    ) {
        let can_match = |row: usize| self.table.join.null_equals_null || !keys.has_null(row);
        let size = batch.estimate_size();
        let statistics = &mut *self.statistics.lock();
        let sampled_rows =
            statistics.detector.add_weighted_batch(partition, size, keys.null_count(), |row| {
                (
                    can_match(row).then(|| keys.get_hash(row)),
                    self.table.get_row_range(key_ids[row]).len().max(1),
                )
            });
        let hit_count = sampled_rows
            .iter()
            .filter(|&&row| statistics.hot_table.hashes.contains(&keys.get_hash(row)))
            .count();
        statistics.hot_hit_rate =
            statistics.hot_hit_rate.midpoint(hit_count as f64 / sampled_rows.len() as f64);
        let miss_count =
            sampled_rows.iter().filter(|&&row| key_ids[row] == NOT_FOUND && can_match(row)).count();
        statistics.miss_rate =
            statistics.miss_rate.midpoint(miss_count as f64 / sampled_rows.len() as f64);
        statistics.row_count += batch.row_count;
        let is_refresh_due = statistics.detector.was_refreshed();
        if is_refresh_due && self.context.config.split_broadcast {
            statistics.pending_hashes = statistics.detector.hot_hashes().to_vec();
            statistics.pending_hashes.retain(|hash| {
                !statistics.hot_table.hashes.contains(hash)
                    && !statistics.oversized_hashes.contains(hash)
            });
        }
        for row in sampled_rows.into_iter().filter(|&row| can_match(row)) {
            if let Some(index) =
                statistics.pending_hashes.iter().position(|&hash| hash == keys.get_hash(row))
            {
                statistics.pending_hashes.swap_remove(index);
                self.cache_hot_key(statistics, keys, row, key_ids[row]);
            }
        }
        if is_refresh_due {
            self.record_decision(statistics);
        }
    }

    /// Returns the keys that are hot according to the sketch.
    fn select_hot_keys(&self, statistics: &ProbeKeyStatistics) -> HotKeys {
        match self.context.config.split_broadcast {
            true => statistics.detector.select_hot_keys(),
            false => HotKeys::none("skew.split_broadcast is off"),
        }
    }

    /// Adds the key of `row` to the hot-key cache, unless the cached keys' build rows would then
    /// exceed `skew.broadcast_bytes`.
    fn cache_hot_key(
        &self,
        statistics: &mut ProbeKeyStatistics,
        keys: &HashedKeys,
        row: usize,
        key_id: u32,
    ) {
        let build_bytes = statistics.hot_table.build_bytes
            + self.table.get_row_range(key_id).len() as u64 * self.table.bytes_per_row;
        if build_bytes > self.context.config.broadcast_bytes {
            return statistics.oversized_hashes.push(keys.get_hash(row));
        }
        let hot_table = Arc::make_mut(&mut statistics.hot_table);
        hot_table.keys.intern_rows(
            keys,
            std::iter::once(row as u32),
            &mut vec![NOT_FOUND; keys.len()],
        );
        hot_table.hashes.push(keys.get_hash(row));
        hot_table.key_ids.push(key_id);
        hot_table.build_bytes = build_bytes;
    }

    /// Records the decision for the probe rows seen so far.
    pub(super) fn publish_decision(&self) {
        self.record_decision(&self.statistics.lock());
    }

    /// Records a decision that combines the build side's hot keys with the probe side's.
    fn record_decision(&self, statistics: &ProbeKeyStatistics) {
        let build_decision = &self.table.decision;
        let split_key_count =
            statistics.hot_table.hashes.iter().chain(&self.table.hot_key_hashes).unique().count();
        let current_hot_keys = self.select_hot_keys(statistics);
        let mut probe_reason =
            match (current_hot_keys.keys.is_empty(), statistics.hot_table.hashes.len()) {
                (true, 1..) => "some keys were temporarily hot".into(),
                _ => current_hot_keys.reason,
            };
        if !statistics.oversized_hashes.is_empty() {
            probe_reason +=
                &format!("; {} over skew.broadcast_bytes", statistics.oversized_hashes.len());
        }
        let reason =
            match (self.table.hot_key_hashes.is_empty(), statistics.hot_table.hashes.is_empty()) {
                (true, false) => format!("probe: {probe_reason}"),
                (false, true) => format!("build: {}", build_decision.reason),
                _ => format!("build: {}; probe: {probe_reason}", build_decision.reason),
            };
        let decision = Decision {
            rewrites: build_decision.rewrites.clone(),
            statistics: build_decision.statistics.clone(),
            split_count: split_key_count * self.context.policy.partition_count,
            ..Decision::from_split_keys(Strategy::SplitBroadcast, split_key_count, reason)
        };
        self.context.record_decision(
            decision.with_statistics("probe", statistics.detector.compute_statistics()),
        );
    }
}
