//! A Bloom filter that rejects most absent keys without a hash table lookup.

use datafusion::arrow::buffer::BooleanBuffer;

use super::{HashedKeys, KeyHashTable};
use crate::kernels::collect_bitmask;

/// With at least this many bits per key, the false positive rate is at most 6%.
const BITS_PER_KEY: usize = 16;

/// A Bloom filter that sets one bit per key. It is a tenth of the size of the hash tables that it
/// covers, and so misses the cache less often.
#[derive(Debug)]
pub(crate) struct BloomFilter(Vec<u32>);

impl BloomFilter {
    /// Builds a filter over all keys of `tables`.
    pub(crate) fn new(tables: &[KeyHashTable]) -> Self {
        let key_count: usize = tables.iter().map(KeyHashTable::len).sum();
        let mut filter = Self(vec![0; (key_count * BITS_PER_KEY / 32).next_power_of_two()]);
        for hash in tables.iter().flat_map(KeyHashTable::iter_hashes) {
            let (word_index, bit_mask) = filter.locate_bit(hash);
            filter.0[word_index] |= bit_mask;
        }
        filter
    }

    pub(crate) fn get_memory_size(&self) -> usize {
        size_of_val(self.0.as_slice())
    }

    /// Returns the word index and the bit mask for `hash`.
    #[inline]
    fn locate_bit(&self, hash: u64) -> (usize, u32) {
        ((hash >> 5) as usize & (self.0.len() - 1), 1 << (hash & 31))
    }

    /// Returns a bitmask of the rows whose key may be in the tables. It has no false negatives.
    pub(crate) fn may_contain(&self, keys: &HashedKeys) -> BooleanBuffer {
        let locations = keys.hashes().iter().map(|&hash| self.locate_bit(hash));
        collect_bitmask(locations.map(|(word_index, bit_mask)| self.0[word_index] & bit_mask != 0))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use datafusion::arrow::array::{ArrayRef, Int64Array};

    use super::*;
    use crate::hash_table::{FloatNormalization, KeyEncoder};
    use crate::kernels::test_arrays::generate_arrays;

    fn encode_column(column: ArrayRef) -> HashedKeys {
        let encoder = KeyEncoder::new([column.data_type()], FloatNormalization::Enabled).unwrap();
        encoder.encode(std::slice::from_ref(&column), column.len()).unwrap()
    }

    fn build_table(keys: &HashedKeys) -> KeyHashTable {
        let mut table = KeyHashTable::default();
        table.intern(keys);
        table
    }

    #[test]
    fn has_no_false_negatives_for_any_type() {
        for column in generate_arrays(100) {
            let keys = encode_column(Arc::clone(&column));
            let filter = BloomFilter::new(&[KeyHashTable::default(), build_table(&keys)]);
            assert_eq!(filter.may_contain(&keys).count_set_bits(), 100, "{}", column.data_type());
        }
    }

    #[test]
    fn false_positive_rate_is_below_seven_percent() {
        let encode_range =
            |start| encode_column(Arc::new(Int64Array::from_iter_values(start..start + 10_000)));
        let filter = BloomFilter::new(&[build_table(&encode_range(0))]);
        let counts =
            [0, 10_000].map(|start| filter.may_contain(&encode_range(start)).count_set_bits());
        assert!(matches!(counts, [10_000, ..700]), "{counts:?}");
    }

    #[test]
    fn empty_filter_rejects_every_key() {
        let keys = encode_column(Arc::new(Int64Array::from(vec![Some(0), None])));
        assert_eq!(BloomFilter::new(&[]).may_contain(&keys).count_set_bits(), 0);
    }
}
