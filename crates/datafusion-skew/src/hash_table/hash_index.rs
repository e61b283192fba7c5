//! A map from hashes to key ids, in which a lookup usually reads one cache line.

use std::hint::select_unpredictable;

use super::NOT_FOUND;
use crate::kernels::prefetch;

/// The number of entries that fit in one 64-byte cache line.
const BUCKET_CAPACITY: usize = 5;
/// The load, in entries per ten buckets, for which an index is sized.
const DEFAULT_LOAD: usize = 25;
/// The load, in entries per ten buckets, at which the bucket count doubles.
const MAX_LOAD: usize = 32;
/// Below this bucket count, an index has one bucket per entry. It fits in cache anyway, so its main
/// cost is the mispredicted branch on a bucket that has overflowed.
const SPARSE_BUCKET_THRESHOLD: usize = 2048;

/// One cache line of `(hash, key id)` entries.
#[derive(Debug, Clone, Copy)]
#[repr(C, align(64))]
struct HashBucket {
    hashes: [u64; BUCKET_CAPACITY],
    ids: [u32; BUCKET_CAPACITY],
    entry_count: u16,
    /// Whether an insertion found this bucket full and continued with the next one.
    has_overflowed: bool,
}

const EMPTY_BUCKET: HashBucket = HashBucket {
    hashes: [0; BUCKET_CAPACITY],
    ids: [NOT_FOUND; BUCKET_CAPACITY],
    entry_count: 0,
    has_overflowed: false,
};

impl HashBucket {
    /// Returns the key id for `hash`, or [`NOT_FOUND`]. It compares all entries, which is cheaper
    /// than a branch that may be mispredicted.
    #[inline(always)]
    fn get(&self, hash: u64) -> u32 {
        (0..BUCKET_CAPACITY).rev().fold(NOT_FOUND, |id, slot| {
            select_unpredictable(self.hashes[slot] == hash, self.ids[slot], id)
        })
    }
}

/// An open-addressing map from 64-bit hashes to key ids, with linear probing over buckets.
#[derive(Debug, Clone)]
pub(super) struct HashIndex(Vec<HashBucket>);

impl HashIndex {
    pub(super) fn with_capacity(entry_count: usize) -> Self {
        Self(vec![
            EMPTY_BUCKET;
            (entry_count * 10 / DEFAULT_LOAD)
                .max(entry_count.clamp(8, SPARSE_BUCKET_THRESHOLD))
        ])
    }

    pub(super) fn get_memory_size(&self) -> usize {
        size_of_val(self.0.as_slice())
    }

    pub(super) fn iter_hashes(&self) -> impl Iterator<Item = u64> {
        self.0.iter().flat_map(|bucket| &bucket.hashes[..usize::from(bucket.entry_count)]).copied()
    }

    /// Returns the first bucket to probe for `hash`. It uses the low 32 bits, because the high 32
    /// bits have already selected the hash partition.
    #[inline(always)]
    fn get_bucket_index(&self, hash: u64) -> usize {
        ((u64::from(hash as u32) * self.0.len() as u64) >> 32) as usize
    }

    #[inline(always)]
    fn get_next_bucket_index(&self, index: usize) -> usize {
        if index + 1 == self.0.len() { 0 } else { index + 1 }
    }

    /// Prefetches the first bucket to probe for `hash`.
    #[inline(always)]
    pub(super) fn prefetch(&self, hash: u64) {
        prefetch(&self.0[self.get_bucket_index(hash)]);
    }

    /// Returns the key id for `hash`, or [`NOT_FOUND`].
    #[inline(always)]
    pub(super) fn get(&self, hash: u64) -> u32 {
        let mut index = self.get_bucket_index(hash);
        loop {
            let bucket = &self.0[index];
            let id = bucket.get(hash);
            // One test covers both a hit and a miss without overflow, so that a mix of hits and
            // misses causes no branch mispredictions.
            if id & u32::from(bucket.has_overflowed).wrapping_neg() != NOT_FOUND {
                return id;
            }
            index = self.get_next_bucket_index(index);
        }
    }

    /// Maps `hash`, which must be absent, to `id`. The load is computed from `id`, so it must be at
    /// least the number of entries.
    #[inline]
    pub(super) fn insert(&mut self, hash: u64, id: u32) {
        let max_load = if self.0.len() < SPARSE_BUCKET_THRESHOLD { 10 } else { MAX_LOAD };
        if id as usize * 10 >= self.0.len() * max_load {
            self.grow();
        }
        self.insert_without_growing(hash, id);
    }

    #[inline(always)]
    fn insert_without_growing(&mut self, hash: u64, id: u32) {
        let mut index = self.get_bucket_index(hash);
        while usize::from(self.0[index].entry_count) >= BUCKET_CAPACITY {
            self.0[index].has_overflowed = true;
            index = self.get_next_bucket_index(index);
        }
        let bucket = &mut self.0[index];
        let slot = usize::from(bucket.entry_count);
        (bucket.hashes[slot], bucket.ids[slot]) = (hash, id);
        bucket.entry_count += 1;
    }

    /// Doubles the bucket count and reinserts every entry.
    #[cold]
    fn grow(&mut self) {
        let new_buckets = vec![EMPTY_BUCKET; 2 * self.0.len()];
        for bucket in std::mem::replace(&mut self.0, new_buckets) {
            (0..usize::from(bucket.entry_count)).for_each(|slot| {
                self.insert_without_growing(bucket.hashes[slot], bucket.ids[slot])
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    fn assert_maps_exactly(hashes: &[u64], absent_hash: u64) {
        let mut index = HashIndex::with_capacity(0);
        (0..).zip(hashes).for_each(|(id, &hash)| index.insert(hash, id));
        assert!((0..).zip(hashes).all(|(id, &hash)| index.get(hash) == id));
        assert_eq!(index.get(absent_hash), NOT_FOUND);
        assert!(index.iter_hashes().sorted().eq(hashes.iter().copied().sorted()));
    }

    #[test]
    fn entries_survive_growth() {
        let hashes = (1..30_000u64).map(|n| n.wrapping_mul(0x9E37_79B9_7F4A_7C15)).collect_vec();
        // An empty slot also has the hash 0.
        assert_maps_exactly(&hashes, 0);
    }

    #[test]
    fn overflow_of_the_last_bucket_wraps_around() {
        let hashes = (0..100).map(|n| n << 32 | u64::from(u32::MAX)).chain([0]).collect_vec();
        assert_maps_exactly(&hashes, u64::MAX);
    }
}
