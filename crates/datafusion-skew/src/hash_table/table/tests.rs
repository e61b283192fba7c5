//! Tests of the hash table, against a `HashMap` over Arrow's row format.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Decimal128Array, Int64Array, StringArray, UInt32Array};
use datafusion::arrow::compute::take;
use datafusion::arrow::row::{RowConverter, SortField};
use itertools::Itertools;

use super::*;
use crate::hash_table::{FloatNormalization, KeyEncoder};
use crate::kernels::test_arrays::generate_arrays;

const ROW_COUNT: usize = 200;

fn encode_columns(columns: &[ArrayRef]) -> HashedKeys {
    let data_types = columns.iter().map(|column| column.data_type());
    let encoder = KeyEncoder::new(data_types, FloatNormalization::Disabled).unwrap();
    encoder.encode(columns, columns[0].len()).unwrap()
}

/// Returns each row in Arrow's row format, in which equal keys have equal bytes.
fn encode_reference(columns: &[ArrayRef]) -> Vec<Vec<u8>> {
    let fields = columns.iter().map(|column| SortField::new(column.data_type().clone()));
    let rows = RowConverter::new(fields.collect()).unwrap().convert_columns(columns).unwrap();
    rows.iter().map(|row| row.data().to_vec()).collect()
}

/// Returns keys of one, two and five columns, in which every type occurs.
fn generate_keys() -> Vec<Vec<ArrayRef>> {
    let arrays = generate_arrays(ROW_COUNT);
    let select_columns = |(first, column_count): (usize, usize)| {
        (0..column_count).map(|n| Arc::clone(&arrays[(first + 7 * n) % arrays.len()])).collect()
    };
    itertools::iproduct!(0..arrays.len(), [1, 2, 5]).map(select_columns).collect()
}

/// Looks up and then interns several batches of `columns`: a short one, one with a dominant key, one
/// with runs, and all rows. `encode` may replace their hashes.
fn assert_matches_reference(columns: &[ArrayRef], encode: impl Fn(&[ArrayRef]) -> HashedKeys) {
    let data_types = columns.iter().map(|column| column.data_type()).join(", ");
    let batches: [UInt32Array; 4] = [
        (0..3).collect(),
        (0..100).map(|row| if row % 20 == 0 { row } else { 4 }).collect(),
        (0..400).map(|row| row / 80).collect(),
        (0..ROW_COUNT as u32).collect(),
    ];
    let (mut table, mut expected_ids) = (KeyHashTable::default(), HashMap::new());
    for indices in batches {
        let batch =
            columns.iter().map(|column| take(column, &indices, None).unwrap()).collect_vec();
        let (keys, rows) = (encode(&batch), encode_reference(&batch));
        let lookup_rows = |ids: &HashMap<Vec<u8>, u32>| {
            rows.iter().map(|row| ids.get(row).copied().unwrap_or(NOT_FOUND)).collect_vec()
        };
        assert_eq!(table.find_ids(&keys), lookup_rows(&expected_ids), "{data_types}");

        let (ids, new_key_rows) = table.intern(&keys);
        for row in new_key_rows {
            let id = expected_ids.len() as u32;
            assert_eq!(expected_ids.insert(rows[row as usize].clone(), id), None, "{data_types}");
        }
        assert_eq!(ids, lookup_rows(&expected_ids), "{data_types}");
        assert_eq!(table.find_ids(&keys), ids, "{data_types}");
        assert_eq!(table.len(), expected_ids.len(), "{data_types}");
    }
}

#[test]
fn ids_match_the_reference_for_every_type() {
    generate_keys().iter().for_each(|columns| assert_matches_reference(columns, encode_columns));
}

#[test]
fn ids_match_the_reference_when_all_hashes_collide() {
    let encode_colliding = |columns: &[ArrayRef]| {
        let keys = encode_columns(columns);
        if keys.columns.is_empty() {
            return keys;
        }
        let mut colliding = keys.into_colliding(42);
        colliding.has_exact_hashes = false;
        colliding
    };
    generate_keys().iter().for_each(|columns| assert_matches_reference(columns, encode_colliding));
}

#[test]
fn sharded_lookup_finds_each_key_in_its_shard() {
    for columns in generate_keys() {
        let keys = encode_columns(&columns);
        let (mut shards, mut expected) =
            (vec![KeyHashTable::default(); 3], vec![NOT_FOUND; ROW_COUNT]);
        for (index, shard) in shards.iter_mut().enumerate() {
            let is_in_shard =
                |&row: &u32| get_hash_partition(keys.get_hash(row as usize), 3) == index;
            shard.intern_rows(&keys, (0..ROW_COUNT as u32).filter(is_in_shard), &mut expected);
        }
        let mut ids = vec![NOT_FOUND; ROW_COUNT];
        KeyHashTable::find_ids_in_shards(&shards, &keys, 0..ROW_COUNT as u32, &mut ids);
        assert_eq!(mask_found(&ids).count_set_bits(), ROW_COUNT);
        assert_eq!(ids, expected, "{}", columns[0].data_type());
    }
}

#[test]
fn colliding_strings_get_ids_in_row_order() {
    let encode_colliding = |values: Vec<Option<&str>>| {
        encode_columns(&[Arc::new(StringArray::from(values))]).into_colliding(42)
    };
    let (first, second) = (Some("a long string, no. 1"), Some("a long string, no. 2"));
    let mut table = KeyHashTable::default();
    let keys = encode_colliding(vec![first, Some(""), None, second, Some(""), first]);
    assert_eq!(table.intern(&keys), (vec![0, 1, 2, 3, 1, 0], vec![0, 1, 2, 3]));
    assert_eq!(table.find_ids(&encode_colliding(vec![second, Some("x"), None])), [3, NOT_FOUND, 2]);
}

#[test]
fn null_differs_from_the_value_with_the_same_hash() {
    let keys = encode_columns(&[Arc::new(Int64Array::from(vec![None, Some(5), None]))]);
    let (keys, mut table) = (keys.into_colliding(NULL_HASH), KeyHashTable::default());
    assert_eq!(table.intern(&keys), (vec![1, 0, 1], vec![1, 0]));
    assert_eq!(table.find_ids(&keys), [1, 0, 1]);
}

#[test]
fn array_index_and_hash_index_agree_on_ids() {
    let encode_integers =
        |values: &[Option<i64>]| encode_columns(&[Arc::new(Int64Array::from(values.to_vec()))]);
    let mut table = KeyHashTable::default();
    assert_eq!(table.intern(&encode_integers(&[Some(-1), Some(7), None])).0, [0, 1, 2]);
    assert!(!table.has_array_index());
    let mixed = encode_integers(&[Some(3), Some(-1), Some(1 << 40), Some(7), Some(3)]);
    assert_eq!(table.intern(&mixed), (vec![3, 0, 4, 1, 3], vec![0, 2]));
    assert!(table.has_array_index());
    assert_eq!(
        table.find_ids(&encode_integers(&[Some(7), Some(1 << 40), Some(0)])),
        [1, 4, NOT_FOUND]
    );
}

#[test]
fn exact_and_inexact_keys_with_the_same_hash_are_compared() {
    let encode_pair = |values: [Option<i64>; 2]| {
        encode_columns(&values.map(|value| Arc::new(Int64Array::from(vec![value])) as ArrayRef))
    };
    let narrow = encode_pair([Some(1), Some(2)]);
    let wide = encode_pair([Some(1), Some(2 + (1 << 32))]).into_colliding(narrow.get_hash(0));
    assert!(
        narrow.has_exact_hashes
            && !wide.has_exact_hashes
            && !encode_pair([Some(1), None]).has_exact_hashes
    );
    for batches in [[&narrow, &wide], [&wide, &narrow]] {
        let mut table = KeyHashTable::default();
        assert_eq!(batches.map(|keys| table.intern(keys).0), [[0], [1]]);
    }
}

#[test]
fn decimals_that_fit_one_word_have_exact_hashes() {
    let encode_decimals =
        |values: &[i128]| encode_columns(&[Arc::new(Decimal128Array::from(values.to_vec()))]);
    let (narrow, wide) = (encode_decimals(&[7, 1 << 63]), encode_decimals(&[7 + (1 << 64), -7, 7]));
    assert!(narrow.has_exact_hashes && !wide.has_exact_hashes);
    let mut table = KeyHashTable::default();
    assert_eq!([table.intern(&narrow).0, table.intern(&wide).0], [vec![0, 1], vec![2, 3, 0]]);
}

#[test]
fn ids_survive_growth_past_the_prefetch_threshold() {
    for stride in [1, 1 << 20] {
        let values = (0..200_000).map(|value| value * stride);
        let keys = encode_columns(&[Arc::new(Int64Array::from_iter_values(values))]);
        let mut table = KeyHashTable::default();
        let (ids, _) = table.intern(&keys);
        assert!(table.hash_index.get_memory_size() > PREFETCH_THRESHOLD_BYTES);
        assert_eq!(ids, (0..200_000).collect_vec());
        assert_eq!(table.find_ids(&keys), ids);
    }
}
