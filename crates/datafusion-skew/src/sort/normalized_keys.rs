//! Normalized keys: order-preserving 64-bit prefixes of values of any type.

use datafusion::arrow::array::{Array, ArrayRef, AsArray};
use datafusion::arrow::compute::{SortOptions, cast};
use datafusion::arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type, UInt64Type};
use datafusion::common::Result;

use crate::kernels::byte_view::to_binary_view;
use crate::kernels::decode_type;

const SIGN_BIT: u64 = 1 << 63;

/// One word per value of a column, such that a value with a smaller word sorts earlier.
pub(super) struct NormalizedKeys {
    pub(super) words: Vec<u64>,
    /// Whether equal words imply equal values. If not, ties need a full comparison.
    pub(super) is_exact: bool,
}

impl NormalizedKeys {
    /// Normalizes `column` for the order `options`. With `strip_common_prefix`, strings skip the
    /// prefix that they all share, and the words are comparable only within this array.
    pub(super) fn new(
        column: &ArrayRef,
        options: SortOptions,
        strip_common_prefix: bool,
    ) -> Result<Self> {
        let mut keys = Self::encode_ascending(column, strip_common_prefix)?;
        if options.descending {
            keys.words.iter_mut().for_each(|word| *word = !*word);
        }
        if let Some(nulls) = column.logical_nulls().filter(|nulls| nulls.null_count() > 0) {
            let null_word = if options.nulls_first { 0 } else { u64::MAX };
            keys.is_exact &= nulls.valid_indices().all(|row| keys.words[row] != null_word);
            (!nulls.inner()).set_indices().for_each(|row| keys.words[row] = null_word);
        }
        Ok(keys)
    }

    /// Normalizes `column` in ascending order, ignoring NULLs. An unsupported type gets equal,
    /// inexact words, which leaves every comparison to Arrow's comparators.
    fn encode_ascending(column: &ArrayRef, strip_common_prefix: bool) -> Result<Self> {
        use DataType::*;
        let from_exact_words = |words| Self { words, is_exact: true };
        Ok(match column.data_type() {
            UInt64 => from_exact_words(column.as_primitive::<UInt64Type>().values().to_vec()),
            Int64 => {
                let values = column.as_primitive::<Int64Type>().values();
                from_exact_words(values.iter().map(|&value| value as u64 ^ SIGN_BIT).collect())
            }
            Float64 => {
                let bits =
                    column.as_primitive::<Float64Type>().values().iter().map(|v| v.to_bits());
                from_exact_words(
                    bits.map(|bits| bits ^ ((bits as i64 >> 63) as u64 | SIGN_BIT)).collect(),
                )
            }
            Decimal128(..) => {
                let values = column.as_primitive::<Decimal128Type>().values();
                let clamp_to_i64 = |value: i128| value.clamp(i64::MIN.into(), i64::MAX.into());
                Self {
                    words: values
                        .iter()
                        .map(|&value| clamp_to_i64(value) as u64 ^ SIGN_BIT)
                        .collect(),
                    is_exact: values.iter().all(|&value| clamp_to_i64(value) == value),
                }
            }
            Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView => {
                Self::encode_strings(column, strip_common_prefix)?
            }
            encoded @ (Dictionary(..) | RunEndEncoded(..)) => {
                Self::encode_ascending(&cast(column, &decode_type(encoded))?, strip_common_prefix)?
            }
            Float16 | Float32 => {
                Self::encode_ascending(&cast(column, &Float64)?, strip_common_prefix)?
            }
            Boolean | Date32 | Date64 | Time32(_) | Time64(_) | Timestamp(..) | Duration(_) => {
                Self::encode_ascending(&cast(column, &Int64)?, strip_common_prefix)?
            }
            other if other.is_integer() => {
                Self::encode_ascending(&cast(column, &Int64)?, strip_common_prefix)?
            }
            _ => Self { words: vec![0; column.len()], is_exact: false },
        })
    }

    fn encode_strings(column: &ArrayRef, strip_common_prefix: bool) -> Result<Self> {
        let strings = to_binary_view(column)?;
        let candidates = strings.iter().flatten().filter(|_| strip_common_prefix);
        let common_prefix = candidates.reduce(|prefix, string| match string.starts_with(prefix) {
            true => prefix,
            false => &prefix[..prefix.iter().zip(string).take_while(|(a, b)| a == b).count()],
        });
        let prefix_length = common_prefix.map_or(0, <[u8]>::len);
        // A word has seven bytes and then the length, so it is exact for short strings.
        let encode_string = |string: &[u8]| {
            let suffix = string.get(prefix_length..).unwrap_or_default();
            let leading_bytes = (suffix.iter().take(7).zip((1..8).rev()))
                .fold(0, |word, (&byte, byte_index)| word | u64::from(byte) << (8 * byte_index));
            leading_bytes | suffix.len().min(8) as u64
        };
        Ok(Self {
            words: strings.bytes_iter().map(encode_string).collect(),
            is_exact: strings.lengths().all(|length| length as usize <= prefix_length + 7),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use datafusion::arrow::array::{StringArray, make_comparator};

    use super::*;
    use crate::kernels::test_arrays::{SORT_OPTIONS, generate_arrays};

    #[test]
    fn words_preserve_the_order_of_every_type() {
        for (column, options, strip_common_prefix) in
            itertools::iproduct!(generate_arrays(60), SORT_OPTIONS, [false, true])
        {
            let keys = NormalizedKeys::new(&column, options, strip_common_prefix).unwrap();
            let comparator = make_comparator(&column, &column, options).unwrap();
            for (a, b) in itertools::iproduct!(0..60, 0..60) {
                let actual = keys.words[a].cmp(&keys.words[b]);
                if actual.is_ne() || keys.is_exact {
                    assert_eq!(actual, comparator(a, b), "{} {options}", column.data_type());
                }
            }
        }
    }

    #[test]
    fn stripping_the_common_prefix_makes_long_strings_exact() {
        let column: ArrayRef = Arc::new(StringArray::from(vec!["customer-0012", "customer-0345"]));
        let is_exact =
            |strip| NormalizedKeys::new(&column, SortOptions::default(), strip).unwrap().is_exact;
        assert_eq!([is_exact(false), is_exact(true)], [false, true]);
    }
}
