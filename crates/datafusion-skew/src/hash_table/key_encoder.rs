//! Encodes key columns of any type as the two that the hash table compares: 64-bit words and bytes.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, UInt64Array};
use datafusion::arrow::buffer::{NullBuffer, ScalarBuffer};
use datafusion::arrow::datatypes::{ArrowNativeType, DataType};
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::common::Result;
use datafusion::common::float_semantics::normalize_floats;

use super::duplicate_keys::DuplicateKeyMap;
use super::hashed_keys::{HashedKeys, KeyColumn, get_single_word_values};
use crate::kernels::byte_view::{cast, to_binary_view};
use crate::kernels::decode_type;

/// Whether floats are normalized so that −0.0 and 0.0 are one key. DataFusion treats them as equal
/// in joins and `GROUP BY`, but as different in a `DISTINCT` aggregate.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum FloatNormalization {
    Enabled,
    Disabled,
}

/// Converts the key columns of a batch to [`HashedKeys`]. The column types are fixed at creation.
#[derive(Debug, Clone)]
pub(crate) struct KeyEncoder {
    /// Each column's form, and the type that it is cast to first.
    encodings: Arc<[(ColumnEncoding, DataType)]>,
    float_normalization: FloatNormalization,
}

/// How one input column is encoded.
#[derive(Debug)]
enum ColumnEncoding {
    /// A fixed-width value, as one or more 64-bit words.
    Words,
    /// A string or binary value, as a view.
    Bytes,
    /// Any other value, as bytes in Arrow's row format.
    Row(RowConverter),
}

impl KeyEncoder {
    pub(crate) fn new<'a>(
        data_types: impl IntoIterator<Item = &'a DataType>,
        float_normalization: FloatNormalization,
    ) -> Result<Self> {
        let choose_encoding = |data_type: &DataType| {
            let decoded_type = decode_type(data_type);
            let encoding = match &decoded_type {
                value_type if value_type.is_primitive() || *value_type == DataType::Boolean => {
                    ColumnEncoding::Words
                }
                DataType::Utf8View | DataType::BinaryView => ColumnEncoding::Bytes,
                value_type => ColumnEncoding::Row(RowConverter::new(vec![SortField::new(
                    value_type.clone(),
                )])?),
            };
            Ok((encoding, decoded_type))
        };
        let encodings = data_types.into_iter().map(choose_encoding).collect::<Result<_>>()?;
        Ok(Self { encodings, float_normalization })
    }

    /// Returns the number of key columns.
    pub(crate) fn column_count(&self) -> usize {
        self.encodings.len()
    }

    /// Encodes the first [`Self::column_count`] of `columns`, which have `row_count` rows.
    pub(crate) fn encode(&self, columns: &[ArrayRef], row_count: usize) -> Result<HashedKeys> {
        let (key_columns, nulls) = self.encode_columns(columns)?;
        HashedKeys::new(key_columns, self.column_count(), nulls, row_count)
    }

    /// Returns the unhashed values and the NULLs of a single-word key. The values are empty for any
    /// other key.
    pub(crate) fn encode_single_word(
        &self,
        columns: &[ArrayRef],
    ) -> Result<(ScalarBuffer<u64>, Option<NullBuffer>)> {
        let (key_columns, nulls) = self.encode_columns(columns)?;
        Ok((get_single_word_values(&key_columns).unwrap_or_default(), nulls))
    }

    /// Returns a map to representative rows if most rows duplicate another row's key. Keys that need
    /// the row format are not examined, because converting them is too expensive.
    pub(crate) fn find_duplicates(
        &self,
        columns: &[ArrayRef],
        row_count: usize,
    ) -> Result<Option<DuplicateKeyMap>> {
        if self.encodings.iter().any(|(encoding, _)| matches!(encoding, ColumnEncoding::Row(_))) {
            return Ok(None);
        }
        Ok(DuplicateKeyMap::detect(&self.encode_columns(columns)?.0, row_count))
    }

    /// Encodes the composite keys `(group_ids[row], key of row)`.
    pub(crate) fn encode_with_group_ids(
        &self,
        group_ids: &[u32],
        columns: &[ArrayRef],
    ) -> Result<HashedKeys> {
        let (mut key_columns, nulls) = self.encode_columns(columns)?;
        key_columns.insert(
            0,
            KeyColumn::Words(UInt64Array::from_iter_values(group_ids.iter().map(|&id| id.into()))),
        );
        HashedKeys::new(key_columns, self.column_count() + 1, nulls, group_ids.len())
    }

    /// Returns the encoded columns and the union of their NULLs. There is one encoded column per
    /// input column, followed by the higher words of the types that are wider than 64 bits.
    fn encode_columns(&self, columns: &[ArrayRef]) -> Result<(Vec<KeyColumn>, Option<NullBuffer>)> {
        let (mut key_columns, mut higher_words, mut null_union) = (Vec::new(), Vec::new(), None);
        for ((encoding, decoded_type), column) in self.encodings.iter().zip(columns) {
            let column = match self.float_normalization {
                FloatNormalization::Enabled => normalize_floats(column),
                FloatNormalization::Disabled => Arc::clone(column),
            };
            let column = cast(&column, decoded_type)?;
            let nulls = column.logical_nulls().filter(|nulls| nulls.null_count() > 0);
            match encoding {
                ColumnEncoding::Words => {
                    let to_key_column =
                        |words| KeyColumn::Words(UInt64Array::new(words, nulls.clone()));
                    let mut word_columns = encode_words(&column).into_iter().map(to_key_column);
                    key_columns.extend(word_columns.next());
                    higher_words.extend(word_columns);
                }
                ColumnEncoding::Bytes => {
                    key_columns.push(KeyColumn::Bytes(to_binary_view(&column)?))
                }
                ColumnEncoding::Row(converter) => {
                    let rows: ArrayRef =
                        Arc::new(converter.convert_columns(&[column])?.try_into_binary()?);
                    key_columns.push(KeyColumn::Bytes(to_binary_view(&rows)?));
                }
            }
            null_union = NullBuffer::union(null_union.as_ref(), nulls.as_ref());
        }
        key_columns.append(&mut higher_words);
        Ok((key_columns, null_union))
    }
}

/// Returns the bits of a fixed-width `column`, as one buffer of words per eight bytes of its width.
fn encode_words(column: &ArrayRef) -> Vec<ScalarBuffer<u64>> {
    fn widen<T: ArrowNativeType + Into<u64>>(values: ScalarBuffer<T>) -> Vec<ScalarBuffer<u64>> {
        vec![values.iter().map(|&value| value.into()).collect()]
    }
    let Some(byte_width) = column.data_type().primitive_width() else {
        return vec![column.as_boolean().values().iter().map(u64::from).collect()];
    };
    let data = column.to_data();
    let values =
        data.buffers()[0].slice_with_length(data.offset() * byte_width, data.len() * byte_width);
    match byte_width {
        1 => widen::<u8>(values.into()),
        2 => widen::<u16>(values.into()),
        4 => widen::<u32>(values.into()),
        8 if values.as_ptr().cast::<u64>().is_aligned() => vec![values.into()],
        _ => {
            let (words, _) = values.as_chunks::<8>();
            let iter_nth_words = |n| {
                words.chunks_exact(byte_width / 8).map(move |value| u64::from_ne_bytes(value[n]))
            };
            (0..byte_width / 8).map(|n| iter_nth_words(n).collect()).collect()
        }
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::{Float64Array, Int64Array, StringArray};
    use itertools::Itertools;

    use super::*;
    use crate::kernels::test_arrays::generate_arrays;

    fn hash_column(column: &ArrayRef, float_normalization: FloatNormalization) -> Vec<u64> {
        let encoder = KeyEncoder::new([column.data_type()], float_normalization).unwrap();
        let keys = encoder.encode(std::slice::from_ref(column), column.len()).unwrap();
        assert_eq!(keys.null_count(), column.logical_null_count());
        assert!((0..keys.len()).all(|row| keys.get_hash(row) == keys.hashes()[row]));
        keys.hashes().to_vec()
    }

    #[test]
    fn hash_of_a_key_is_the_same_in_every_batch() {
        for column in generate_arrays(100) {
            let hash_row = |row| hash_column(&column.slice(row, 1), FloatNormalization::Enabled)[0];
            let expected = (0..100).map(hash_row).collect_vec();
            assert_eq!(
                hash_column(&column, FloatNormalization::Enabled),
                expected,
                "{}",
                column.data_type()
            );
        }
    }

    #[test]
    fn hash_of_a_string_is_the_same_in_every_representation() {
        let strings = vec![Some("short"), None, Some("longer than an inline view")];
        let column: ArrayRef = Arc::new(StringArray::from(strings));
        let dictionary = DataType::Dictionary(DataType::Int32.into(), DataType::Utf8.into());
        for data_type in [DataType::LargeUtf8, DataType::Utf8View, dictionary] {
            let actual =
                hash_column(&cast(&column, &data_type).unwrap(), FloatNormalization::Enabled);
            assert_eq!(actual, hash_column(&column, FloatNormalization::Enabled), "{data_type}");
        }
    }

    #[test]
    fn signed_zeros_are_one_key_only_when_normalized() {
        let column: ArrayRef = Arc::new(Float64Array::from(vec![0.0, -0.0]));
        assert!(hash_column(&column, FloatNormalization::Enabled).iter().all_equal());
        assert!(hash_column(&column, FloatNormalization::Disabled).iter().all_unique());
    }

    #[test]
    fn group_id_is_part_of_the_key() {
        let encoder = KeyEncoder::new([&DataType::Int64], FloatNormalization::Enabled).unwrap();
        let column: ArrayRef = Arc::new(Int64Array::from_value(7, 3));
        let keys = encoder.encode_with_group_ids(&[0, 1, 0], &[column]).unwrap();
        assert_eq!(keys.get_hash(0), keys.get_hash(2));
        assert_ne!(keys.get_hash(0), keys.get_hash(1));
    }
}
