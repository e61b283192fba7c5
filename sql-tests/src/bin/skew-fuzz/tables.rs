//! Random tables, with hot keys, NULLs and edge-case values.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, Float64Array, Int64Array, RecordBatch, UInt32Array,
};
use datafusion::arrow::compute::{cast, take};
use datafusion::arrow::datatypes::DataType;
use datafusion::catalog::TableProvider;
use datafusion::common::Result;
use datafusion::datasource::MemTable;
use rand::RngExt;
use rand::rngs::StdRng;

use crate::types::{DOMAIN_SIZE, create_domain, create_integers};

/// The row count of a table whose hot key passes the default `skew.min_rows`.
pub(crate) const LARGE_ROW_COUNT: usize = 200_000;

/// The types of the two columns whose type varies.
#[derive(Debug, Clone)]
pub(crate) struct ColumnTypes {
    /// The type of column `k`.
    pub(crate) key: DataType,
    /// The type of column `x`, which is used as a payload and as a function argument.
    pub(crate) value: DataType,
}

fn choose_one<T: Copy>(rng: &mut StdRng, choices: &[T]) -> T {
    choices[rng.random_range(0..choices.len())]
}

/// Generates `row_count` nullable indices into a column's domain. One index may be hot, in all rows
/// or only in the second half. The others are uniform.
fn generate_indices(rng: &mut StdRng, row_count: usize) -> UInt32Array {
    let (hot_index, hot_share) = (rng.random_range(0..6), choose_one(rng, &[0.0, 0.3, 0.6, 0.9]));
    let first_hot_row = choose_one(rng, &[0, 0, row_count / 2]);
    let (null_share, distinct_count) =
        (choose_one(rng, &[0.0, 0.0, 0.0, 0.1, 0.1, 0.7]), choose_one(rng, &[4, 20, DOMAIN_SIZE]));
    let mut generate_index = |row| match row >= first_hot_row && rng.random_bool(hot_share) {
        _ if rng.random_bool(null_share) => None,
        true => Some(hot_index),
        false => Some(rng.random_range(0..distinct_count)),
    };
    (0..row_count).map(&mut generate_index).collect()
}

/// Returns a random row count for a small table.
pub(crate) fn generate_row_count(rng: &mut StdRng) -> usize {
    if rng.random_bool(0.03) { 0 } else { choose_one(rng, &[3, 20, 50, 50, 90, 90, 200]) }
}

/// Generates a table with a unique `id`, the key `k`, and the values `j`, `n`, `t`, `f`, `d`, `s`
/// and `x`. With `has_hot_key`, most rows have the first key of the domain.
pub(crate) fn generate_table(
    rng: &mut StdRng,
    types: &ColumnTypes,
    row_count: usize,
    has_hot_key: bool,
) -> Result<Arc<dyn TableProvider>> {
    let create_small_integers = || create_integers(&[0, -1, 1], 1);
    let eighths =
        Float64Array::from_iter_values((0..DOMAIN_SIZE).map(|n| f64::from(n) / 8.0 - 1.0));
    let remainders = Int64Array::from_iter_values((0..DOMAIN_SIZE).map(|n| i64::from(n % 3)));
    let extremes = create_integers(&[5, i64::MAX - 2, i64::MIN + 2], 1);
    let domains = [
        ("k", create_domain(&types.key)?),
        ("j", cast(&remainders, &DataType::Int32)?),
        ("n", if rng.random_bool(0.2) { extremes } else { create_small_integers() }),
        ("t", create_small_integers()),
        ("f", Arc::new(eighths)),
        ("d", cast(&create_small_integers(), &DataType::Decimal128(12, 2))?),
        ("s", create_domain(choose_one(rng, &[&DataType::Utf8, &DataType::Utf8View]))?),
        ("x", create_domain(&types.value)?),
    ];
    let domains = domains.map(|(name, values)| {
        let mut indices = generate_indices(rng, row_count);
        if has_hot_key && name == "k" {
            let make_hot = |index| if rng.random_bool(0.6) { Some(0) } else { index };
            indices = indices.iter().map(make_hot).collect();
        }
        (name, values, indices)
    });

    // A prime modulus keeps the ids unique.
    let (modulus, batch_size) = if row_count <= 200 {
        (211, choose_one(rng, &[2, 7, 40, 1000]))
    } else {
        (1_000_003, 8192)
    };
    let create_batch = |start: usize| -> Result<RecordBatch> {
        let length = batch_size.min(row_count - start);
        let ids = (start..start + length).map(|n| n as i64 * 37 % modulus);
        let mut columns =
            vec![("id", Arc::new(Int64Array::from_iter_values(ids)) as ArrayRef, false)];
        for (name, values, indices) in &domains {
            let mut column = take(values, &indices.slice(start, length), None)?;
            // As in a file, each batch has a dictionary of its own.
            if let DataType::Dictionary(_, value_type) = values.data_type() {
                column = cast(&cast(&column, value_type)?, values.data_type())?;
            }
            columns.push((*name, column, indices.null_count() + values.logical_null_count() > 0));
        }
        Ok(RecordBatch::try_from_iter_with_nullable(columns)?)
    };
    let mut partitions = vec![Vec::new(); choose_one(rng, &[1, 2, 5])];
    for start in (0..row_count).step_by(batch_size) {
        let partition = rng.random_range(0..partitions.len());
        partitions[partition].push(create_batch(start)?);
    }
    Ok(Arc::new(MemTable::try_new(create_batch(0)?.schema(), partitions)?))
}
