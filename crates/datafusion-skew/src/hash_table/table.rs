//! The hash table of every operator, which assigns dense ids to keys.
//!
//! A batch is first looked up by hash only, and then compared with the stored keys column by column.
//! If two keys have the same 64-bit hash, the later one is inserted under [`get_next_probe_hash`].

use datafusion::arrow::buffer::BooleanBuffer;

use super::array_index::ArrayIndex;
use super::hash_index::HashIndex;
use super::hashed_keys::{HashedKeys, NULL_HASH, get_hash_partition};
use super::stored_keys::{StoredKeyColumn, find_mismatches};
use crate::kernels::collect_bitmask;

/// The key id that a lookup returns for a key that is not in the table.
pub(crate) const NOT_FOUND: u32 = u32::MAX;

/// A hash index larger than this does not fit in a core's private caches, so lookups prefetch.
const PREFETCH_THRESHOLD_BYTES: usize = 1 << 20;
/// The number of rows by which prefetching runs ahead of the lookups.
const PREFETCH_DISTANCE: usize = 64;

/// Maps keys to the dense ids `0..len`, in insertion order. NULL is a key like any other.
#[derive(Debug, Clone)]
pub(crate) struct KeyHashTable {
    hash_index: HashIndex,
    len: usize,
    /// The keys, column by column. It is empty for single-word keys.
    stored_columns: Vec<StoredKeyColumn>,
    /// The id of NULL for single-word keys. It is not in `hash_index`, because every possible hash
    /// belongs to a non-NULL value.
    null_id: u32,
    array_index: ArrayIndex,
    /// Whether all inserted keys had [exact hashes](HashedKeys::has_exact_hashes).
    has_exact_hashes: bool,
}

impl Default for KeyHashTable {
    fn default() -> Self {
        Self::with_capacity(0)
    }
}

impl KeyHashTable {
    pub(crate) fn with_capacity(key_count: usize) -> Self {
        Self {
            hash_index: HashIndex::with_capacity(key_count),
            len: 0,
            stored_columns: Vec::new(),
            null_id: NOT_FOUND,
            array_index: ArrayIndex::default(),
            has_exact_hashes: true,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Returns the allocated size in bytes.
    pub(crate) fn get_memory_size(&self) -> usize {
        self.hash_index.get_memory_size()
            + self.array_index.get_memory_size()
            + self.stored_columns.iter().map(StoredKeyColumn::get_memory_size).sum::<usize>()
    }

    /// Returns whether some keys are looked up by value, at a cost that is independent of `len`.
    pub(crate) fn has_array_index(&self) -> bool {
        !self.array_index.is_empty()
    }

    /// Returns the hash of every key. After a collision it also returns the extra probe hashes.
    pub(super) fn iter_hashes(&self) -> impl Iterator<Item = u64> {
        self.hash_index.iter_hashes().chain((self.null_id != NOT_FOUND).then_some(NULL_HASH))
    }

    /// Inserts the absent keys of `keys`. Returns each row's key id, and the index of one row per new
    /// key, in the order of their ids.
    pub(crate) fn intern(&mut self, keys: &HashedKeys) -> (Vec<u32>, Vec<u32>) {
        let mut new_key_rows = Vec::new();
        let ids = keys.lookup_deduplicated(|keys| {
            if let Some((mut ids, missed_rows)) = self.array_index.find_ids(keys, self.len) {
                if !missed_rows.is_empty() {
                    new_key_rows = self.intern_rows(keys, missed_rows.iter().copied(), &mut ids);
                    self.array_index.insert_rows(keys, &missed_rows, &ids, self.len);
                }
                return ids;
            }
            let mut ids = vec![NOT_FOUND; keys.len()];
            new_key_rows = self.intern_rows(keys, 0..keys.len() as u32, &mut ids);
            ids
        });
        if let Some(representative_rows) = keys.representative_rows() {
            new_key_rows.iter_mut().for_each(|row| *row = representative_rows[*row as usize]);
        }
        (ids, new_key_rows)
    }

    /// Like [`Self::intern`] for a subset of `rows`. Writes each key id to `ids[row]`, and returns the
    /// index of one row per new key.
    pub(crate) fn intern_rows(
        &mut self,
        keys: &HashedKeys,
        rows: impl Iterator<Item = u32> + Clone,
        ids: &mut [u32],
    ) -> Vec<u32> {
        self.has_exact_hashes &= keys.has_exact_hashes;
        self.stored_columns.resize_with(keys.columns.len(), StoredKeyColumn::default);
        let mut new_key_rows = Vec::new();
        let Some(nulls) = keys.nulls.as_ref().filter(|_| keys.columns.is_empty()) else {
            self.insert_rows(keys, rows, ids, &mut new_key_rows);
            return new_key_rows;
        };
        let (valid_rows, null_rows): (Vec<_>, Vec<_>) =
            rows.partition(|&row| nulls.is_valid(row as usize));
        self.insert_rows(keys, valid_rows.into_iter(), ids, &mut new_key_rows);
        if let (Some(&first_row), NOT_FOUND) = (null_rows.first(), self.null_id) {
            self.null_id = self.len as u32;
            self.len += 1;
            new_key_rows.push(first_row);
        }
        null_rows.into_iter().for_each(|row| ids[row as usize] = self.null_id);
        new_key_rows
    }

    /// Interns `rows` through the hash index, and then resolves collisions by probing further hashes.
    fn insert_rows(
        &mut self,
        keys: &HashedKeys,
        rows: impl Iterator<Item = u32> + Clone,
        ids: &mut [u32],
        new_key_rows: &mut Vec<u32>,
    ) {
        let hashes = keys.hashes();
        // The threshold is lower than for lookups: a table that is being built is often one of many,
        // and so is not in cache at its first use.
        if self.hash_index.get_memory_size() > PREFETCH_THRESHOLD_BYTES / 4 {
            let mut prefetch_rows = rows.clone().skip(PREFETCH_DISTANCE);
            for row in rows.clone() {
                prefetch_rows
                    .next()
                    .into_iter()
                    .for_each(|row| self.hash_index.prefetch(hashes[row as usize]));
                ids[row as usize] = self.get_or_insert_id(hashes[row as usize], row, new_key_rows);
            }
        } else {
            rows.clone().for_each(|row| {
                ids[row as usize] = self.get_or_insert_id(hashes[row as usize], row, new_key_rows)
            });
        }
        self.store_keys(keys, new_key_rows);

        for row in find_collisions(std::slice::from_ref(self), keys, rows, ids) {
            let mut hash = hashes[row as usize];
            while !self.is_key_equal(ids[row as usize], keys, row) {
                hash = get_next_probe_hash(hash);
                let stored_count = new_key_rows.len();
                ids[row as usize] = self.get_or_insert_id(hash, row, new_key_rows);
                self.store_keys(keys, &new_key_rows[stored_count..]);
            }
        }
    }

    /// Returns the key id for `hash`. If it is absent, assigns the next id and appends `row` to
    /// `new_key_rows`.
    #[inline(always)]
    fn get_or_insert_id(&mut self, hash: u64, row: u32, new_key_rows: &mut Vec<u32>) -> u32 {
        let mut id = self.hash_index.get(hash);
        if id == NOT_FOUND {
            id = self.len as u32;
            self.hash_index.insert(hash, id);
            self.len += 1;
            new_key_rows.push(row);
        }
        id
    }

    /// Copies the keys of `rows`, which must have the most recently assigned ids.
    fn store_keys(&mut self, keys: &HashedKeys, rows: &[u32]) {
        for (stored, column) in self.stored_columns.iter_mut().zip(&keys.columns) {
            stored.extend(self.len - rows.len(), column, rows);
        }
    }

    /// Returns whether the stored key `id` equals the key of `row`.
    fn is_key_equal(&self, id: u32, keys: &HashedKeys, row: u32) -> bool {
        let mut columns = self.stored_columns.iter().zip(&keys.columns);
        columns.all(|(stored, column)| stored.equals(id as usize, column, row as usize))
    }

    /// Returns each row's key id, or [`NOT_FOUND`].
    pub(crate) fn find_ids(&self, keys: &HashedKeys) -> Vec<u32> {
        keys.lookup_deduplicated(|keys| {
            let shards = std::slice::from_ref(self);
            let array_lookup =
                self.has_array_index().then(|| self.array_index.find_ids(keys, self.len));
            if let Some((mut ids, missed_rows)) = array_lookup.flatten() {
                Self::find_ids_in_shards(shards, keys, missed_rows.iter().copied(), &mut ids);
                return ids;
            }
            let mut ids = vec![NOT_FOUND; keys.len()];
            Self::find_ids_in_shards(shards, keys, 0..keys.len() as u32, &mut ids);
            ids
        })
    }

    /// For each of `rows`, writes to `ids[row]` the id of its key within its shard, or [`NOT_FOUND`].
    ///
    /// [`get_hash_partition`] selects a key's shard.
    pub(crate) fn find_ids_in_shards(
        shards: &[Self],
        keys: &HashedKeys,
        rows: impl Iterator<Item = u32> + Clone,
        ids: &mut [u32],
    ) {
        let (hashes, get_shard) =
            (keys.hashes(), |hash| &shards[get_hash_partition(hash, shards.len())]);
        match shards {
            [table] if table.hash_index.get_memory_size() <= PREFETCH_THRESHOLD_BYTES => {
                rows.clone()
                    .for_each(|row| ids[row as usize] = table.hash_index.get(hashes[row as usize]));
            }
            _ => {
                let mut prefetch_hashes = rows.clone().map(|row| hashes[row as usize]);
                prefetch_hashes
                    .by_ref()
                    .take(PREFETCH_DISTANCE)
                    .for_each(|hash| get_shard(hash).hash_index.prefetch(hash));
                for row in rows.clone() {
                    prefetch_hashes
                        .next()
                        .into_iter()
                        .for_each(|hash| get_shard(hash).hash_index.prefetch(hash));
                    let hash = hashes[row as usize];
                    ids[row as usize] = get_shard(hash).hash_index.get(hash);
                }
            }
        }

        if let Some(nulls) = keys.nulls.as_ref().filter(|_| keys.columns.is_empty()) {
            for row in rows.clone().map(|row| row as usize) {
                let null_id = get_shard(hashes[row]).null_id;
                ids[row] = std::hint::select_unpredictable(nulls.is_null(row), null_id, ids[row]);
            }
        }
        for row in find_collisions(shards, keys, rows, ids) {
            let (mut hash, id) = (hashes[row as usize], &mut ids[row as usize]);
            let table = get_shard(hash);
            while *id != NOT_FOUND && !table.is_key_equal(*id, keys, row) {
                hash = get_next_probe_hash(hash);
                *id = table.hash_index.get(hash);
            }
        }
    }
}

/// Returns a bitmask of the `ids` that are not [`NOT_FOUND`].
pub(crate) fn mask_found(ids: &[u32]) -> BooleanBuffer {
    collect_bitmask(ids.iter().map(|&id| id != NOT_FOUND))
}

/// Returns the `rows` for which `ids[row]` is a different key with the same hash. A row occurs once
/// per column in which it differs.
fn find_collisions(
    shards: &[KeyHashTable],
    keys: &HashedKeys,
    rows: impl Iterator<Item = u32> + Clone,
    ids: &[u32],
) -> Vec<u32> {
    let mut collided_rows = Vec::new();
    if keys.has_exact_hashes && shards.iter().all(|shard| shard.has_exact_hashes) {
        return collided_rows;
    }
    let hashes = keys.hashes();
    for (index, column) in keys.columns.iter().enumerate() {
        let mut stored = shards.iter().filter_map(|shard| shard.stored_columns.get(index));
        let get_stored_column = |row: usize| {
            &shards[get_hash_partition(hashes[row], shards.len())].stored_columns[index]
        };
        match stored.next() {
            Some(first)
                if shards.len() == 1 && first.are_all_identical(column, rows.clone(), ids) => {}
            Some(first) if shards.len() == 1 => {
                find_mismatches(column, rows.clone(), ids, &mut collided_rows, |_| first)
            }
            _ => find_mismatches(column, rows.clone(), ids, &mut collided_rows, get_stored_column),
        }
    }
    collided_rows
}

/// Returns the hash to probe after a collision on `hash`. Only the low 32 bits change, so the key
/// stays in its hash partition.
fn get_next_probe_hash(hash: u64) -> u64 {
    hash & !u64::from(u32::MAX) | u64::from((hash as u32).wrapping_add(1))
}

#[cfg(test)]
mod tests;
