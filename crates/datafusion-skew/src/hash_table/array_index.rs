//! A direct-addressed cache of key ids, for keys that are small integers.
//!
//! It is consulted before the hash index, which still contains every key. Codes, dates and dense
//! ids then cost one array read.

use super::{HashedKeys, NOT_FOUND};
use crate::kernels::collect_bitmask;

/// The array may have `SLOTS_PER_KEY * (key_count + BASE_KEY_COUNT)` slots.
const SLOTS_PER_KEY: usize = 8;
const BASE_KEY_COUNT: usize = 4096;
/// A larger array would miss the cache as often as the hash index does.
const MAX_SLOT_COUNT: usize = 1 << 19;

/// Key ids indexed by key value. A slot is [`NOT_FOUND`] until its key is inserted.
#[derive(Debug, Clone, Default)]
pub(super) struct ArrayIndex(Vec<u32>);

/// Returns the exclusive upper bound on the keys that are cached for a table of `key_count` keys.
fn get_slot_limit(key_count: usize) -> u64 {
    (SLOTS_PER_KEY * (key_count + BASE_KEY_COUNT)).min(MAX_SLOT_COUNT) as u64
}

impl ArrayIndex {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn get_memory_size(&self) -> usize {
        4 * self.0.capacity()
    }

    /// Returns each row's key id, and the indices of the rows whose id is [`NOT_FOUND`].
    ///
    /// Returns `None` unless `keys` are single words without NULLs, of which the first and the last
    /// are below the slot limit for `key_count`.
    pub(super) fn find_ids(
        &self,
        keys: &HashedKeys,
        key_count: usize,
    ) -> Option<(Vec<u32>, Vec<u32>)> {
        let (words, slot_limit) = (keys.words(), get_slot_limit(key_count));
        if keys.nulls().is_some() || *words.first()?.max(words.last()?) >= slot_limit {
            return None;
        }
        let get_id =
            |&word: &u64| usize::try_from(word).ok().and_then(|slot| self.0.get(slot).copied());
        let ids: Vec<_> = words.iter().map(|word| get_id(word).unwrap_or(NOT_FOUND)).collect();
        let missed_rows =
            collect_bitmask(ids.iter().map(|&id| id == NOT_FOUND)).set_indices_u32().collect();
        Some((ids, missed_rows))
    }

    /// Caches `ids[row]` for each of `rows` whose key is below the slot limit for `key_count`.
    pub(super) fn insert_rows(
        &mut self,
        keys: &HashedKeys,
        rows: &[u32],
        ids: &[u32],
        key_count: usize,
    ) {
        let slot_limit = get_slot_limit(key_count);
        let entries = rows.iter().map(|&row| (keys.words()[row as usize], ids[row as usize]));
        let entries = entries.filter(|&(word, _)| word < slot_limit);
        let slot_count = entries.clone().map(|(word, _)| word as usize + 1).max().unwrap_or(0);
        self.0.resize(slot_count.max(self.0.len()), NOT_FOUND);
        entries.for_each(|(word, id)| self.0[word as usize] = id);
    }
}
