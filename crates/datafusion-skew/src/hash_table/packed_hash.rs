//! Hashes keys of two to four words, whose values are usually small.
//!
//! Each column's low bits are packed into an equal share of one 64-bit word, and its remaining high
//! bits are mixed in separately. If all high bits are 0, the hash is injective, and keys with equal
//! hashes need no comparison.

use datafusion::arrow::array::Array;

use super::hashed_keys::{KeyColumn, NULL_HASH, mix_bits};

const MAX_WORD_COUNT: usize = 4;

/// Writes each row's hash to `hashes`, which must be zeroed, and returns whether all hashes are
/// exact (no key had high bits). Returns `None` unless the key has 2 to `MAX_WORD_COUNT` words and
/// no variable-length column.
///
/// The first `input_column_count` of `columns` have the lowest word of each input column, and the
/// others have the higher words of wide types.
pub(super) fn hash_packed_words(
    columns: &[KeyColumn],
    input_column_count: usize,
    hashes: &mut [u64],
) -> Option<bool> {
    let word_arrays = columns.iter().map(|column| match column {
        KeyColumn::Words(words) => Some(words),
        KeyColumn::Bytes(_) => None,
    });
    let word_arrays: Vec<_> = word_arrays.collect::<Option<_>>()?;
    let bits_per_column = (2..=MAX_WORD_COUNT)
        .contains(&word_arrays.len())
        .then(|| 64 / input_column_count as u32)?;
    // Stays empty until a value exceeds its share of the bits.
    let mut high_hashes: Vec<u64> = Vec::new();
    for (index, array) in word_arrays.into_iter().enumerate() {
        let null_filled: Option<Vec<_>> = (array.null_count() > 0)
            .then(|| array.iter().map(|word| word.unwrap_or(NULL_HASH)).collect());
        let words = null_filled.as_deref().unwrap_or(array.values());
        let bit_count = if index < input_column_count { bits_per_column } else { 0 };
        for (low, word) in hashes.iter_mut().zip(words) {
            *low = low.unbounded_shl(bit_count) | word & !u64::MAX.unbounded_shl(bit_count);
        }
        if words.iter().fold(0, |set_bits, word| set_bits | word).unbounded_shr(bit_count) != 0 {
            high_hashes.resize(words.len(), 0);
        }
        for (high, word) in high_hashes.iter_mut().zip(words) {
            *high = (high.rotate_left(29) ^ word.unbounded_shr(bit_count))
                .wrapping_mul(0x9E37_79B9_7F4A_7C15);
        }
    }
    hashes.iter_mut().zip(&high_hashes).for_each(|(low, high)| *low ^= high.rotate_left(32));
    hashes.iter_mut().for_each(|hash| *hash = mix_bits(*hash));
    Some(high_hashes.is_empty())
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    fn hash_pairs(pairs: &[[u64; 2]]) -> (Option<bool>, Vec<u64>) {
        let columns =
            [0, 1].map(|index| KeyColumn::Words(pairs.iter().map(|p| p[index]).collect()));
        let mut hashes = vec![0; pairs.len()];
        (hash_packed_words(&columns, 2, &mut hashes), hashes)
    }

    #[test]
    fn exact_hashes_are_distinct() {
        let values = [0, 1, 2, 1 << 31, u64::from(u32::MAX)];
        let pairs = itertools::iproduct!(values, values).map(<[_; 2]>::from).collect_vec();
        let (is_exact, hashes) = hash_pairs(&pairs);
        assert_eq!(is_exact, Some(true));
        assert!(hashes.iter().all_unique());
    }

    #[test]
    fn hash_does_not_depend_on_other_rows() {
        for wide_pair in [[1 << 32, 2], [1, 1 << 32]] {
            let (is_exact, hashes) = hash_pairs(&[[1, 2], wide_pair]);
            assert_eq!(is_exact, Some(false));
            assert_eq!(hashes, [hash_pairs(&[[1, 2]]).1[0], hash_pairs(&[wide_pair]).1[0]]);
        }
    }
}
