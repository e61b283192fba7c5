//! A batch whose key columns are stored without their duplicates.
//!
//! When one key fills most of a batch, its copies can be more than half of what an operator
//! buffers.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, UInt32Array};
use datafusion::common::Result;

use crate::hash_table::{DuplicateKeyMap, KeyEncoder};
use crate::kernels::byte_view::take;
use crate::kernels::{Chunk, estimate_data_size};

/// A chunk whose key columns store a dominant key, or each run of equal keys, only once.
#[derive(Debug)]
pub(super) struct KeyEncodedBatch {
    /// Each column, and whether it is a key column, which has only the representative rows of
    /// `duplicates`.
    columns: Vec<(ArrayRef, bool)>,
    duplicates: DuplicateKeyMap,
    /// The size in memory of the encoded batch.
    pub(super) byte_count: usize,
}

impl KeyEncodedBatch {
    /// Encodes `chunk`, or returns `None` if too few of its keys are duplicates.
    ///
    /// `encoder` must not normalize floats, or decoding could turn -0.0 into 0.0.
    pub(super) fn try_encode(chunk: &Chunk, encoder: &KeyEncoder) -> Result<Option<Self>> {
        let Some(duplicates) = encoder.find_duplicates(&chunk.columns, chunk.row_count)? else {
            return Ok(None);
        };
        let (keys, representative_rows) = (
            &chunk.columns[..encoder.column_count()],
            UInt32Array::from(duplicates.representative_rows.clone()),
        );
        let (mut columns, mut byte_count) = (Vec::new(), 4 * representative_rows.len());
        for column in &chunk.columns {
            let is_key = keys.iter().any(|key| Arc::ptr_eq(key, column));
            let column =
                if is_key { take(column, &representative_rows)? } else { Arc::clone(column) };
            byte_count +=
                estimate_data_size(std::slice::from_ref(&column), column.len()).byte_count as usize;
            columns.push((column, is_key));
        }
        Ok(Some(Self { columns, duplicates, byte_count }))
    }

    /// Returns the original chunk.
    pub(super) fn decode(&self) -> Result<Chunk> {
        let key_indices: Vec<u32> = (0..self.duplicates.representative_rows.len() as u32).collect();
        self.gather_columns(self.duplicates.expand(&key_indices).into(), |column| {
            Ok(Arc::clone(column))
        })
    }

    /// Returns the rows at `indices`, without decoding the others.
    pub(super) fn take(&self, indices: Vec<u32>) -> Result<Chunk> {
        let key_indices =
            indices.iter().map(|&row| self.duplicates.get_representative_index(row)).collect();
        let indices = UInt32Array::from(indices);
        self.gather_columns(key_indices, |column| take(column, &indices))
    }

    /// Builds a chunk from the key columns at `key_indices`, and from `gather_non_key` applied to
    /// each other column.
    fn gather_columns(
        &self,
        key_indices: UInt32Array,
        gather_non_key: impl Fn(&ArrayRef) -> Result<ArrayRef>,
    ) -> Result<Chunk> {
        let gather_column = |(column, is_key): &(ArrayRef, bool)| match is_key {
            true => take(column, &key_indices),
            false => gather_non_key(column),
        };
        Ok(Chunk::new(
            self.columns.iter().map(gather_column).collect::<Result<_>>()?,
            key_indices.len(),
        ))
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::Int64Array;
    use datafusion::arrow::datatypes::DataType;

    use super::*;
    use crate::hash_table::FloatNormalization;

    #[test]
    fn dominant_key_and_runs_are_compressed_and_round_trip() {
        let dominant_key: fn(i64) -> Option<i64> = |row| (row % 10 == 3).then_some(row);
        let run_length_key: fn(i64) -> Option<i64> = |row| Some(row / 100);
        let encoder = KeyEncoder::new([&DataType::Int64], FloatNormalization::Disabled).unwrap();
        for get_key in [dominant_key, run_length_key] {
            let columns = [get_key, Some]
                .map(|get_value| Arc::new(Int64Array::from_iter((0..1000).map(get_value))) as _);
            let chunk = Chunk::new(columns.to_vec(), 1000);
            let encoded = KeyEncodedBatch::try_encode(&chunk, &encoder).unwrap().unwrap();
            assert!(encoded.byte_count < 10_000);
            assert_eq!(encoded.decode().unwrap().columns, chunk.columns);
            assert_eq!(encoded.take((0..1000).collect()).unwrap().columns, chunk.columns);
        }
    }

    #[test]
    fn take_matches_take_on_the_original_chunk() {
        let encoder = KeyEncoder::new([&DataType::Int64], FloatNormalization::Disabled).unwrap();
        let keys: ArrayRef = Arc::new(Int64Array::from_iter_values((0..1000).map(|row| row / 100)));
        let values: ArrayRef = Arc::new(Int64Array::from_iter_values(0..1000));
        // The key array is also a payload column, as when an operator outputs its key.
        let chunk = Chunk::new(vec![Arc::clone(&keys), values, keys], 1000);
        let encoded = KeyEncodedBatch::try_encode(&chunk, &encoder).unwrap().unwrap();
        let indices = vec![999u32, 0, 99, 100, 100, 512];
        assert_eq!(
            encoded.take(indices.clone()).unwrap().columns,
            chunk.take(indices).unwrap().columns
        );
    }

    #[test]
    fn distinct_keys_are_not_encoded() {
        let encoder = KeyEncoder::new([&DataType::Int64], FloatNormalization::Disabled).unwrap();
        let chunk = Chunk::new(vec![Arc::new(Int64Array::from_iter_values(0..1000))], 1000);
        assert!(KeyEncodedBatch::try_encode(&chunk, &encoder).unwrap().is_none());
    }
}
