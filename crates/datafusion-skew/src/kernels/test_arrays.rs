//! Key columns of every supported type, for the unit tests of the kernels.

use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayRef, Decimal128Array, Float64Array, Int64Array, ListArray, StringArray, UInt32Array,
    UInt64Array,
};
use datafusion::arrow::compute::{SortOptions, cast, take};
use datafusion::arrow::datatypes::{DataType, Int32Type, TimeUnit};

/// Every combination of sort direction and NULL placement.
pub(crate) const SORT_OPTIONS: [SortOptions; 4] = [
    SortOptions { descending: false, nulls_first: false },
    SortOptions { descending: false, nulls_first: true },
    SortOptions { descending: true, nulls_first: false },
    SortOptions { descending: true, nulls_first: true },
];

/// Returns two arrays of `row_count` rows for each type, one with NULLs and one without. They have
/// duplicates, extreme values and a nonzero offset.
pub(crate) fn generate_arrays(row_count: usize) -> Vec<ArrayRef> {
    let sample_rows = |values: &ArrayRef, has_nulls: bool| {
        let indices = (0..=row_count).map(|row| {
            let random = (row * row + 31 * row) % 1009;
            (!has_nulls || random % 7 != 3).then_some((random % values.len()) as u32)
        });
        take(values, &indices.collect::<UInt32Array>(), None).unwrap().slice(1, row_count)
    };
    let values = create_values();
    values.iter().flat_map(|values| [false, true].map(|nulls| sample_rows(values, nulls))).collect()
}

fn create_values() -> Vec<ArrayRef> {
    use DataType::*;
    let dictionary = |values| Dictionary(Box::new(Int32), Box::new(values));
    let floats = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0, 0.0, -1.5, 1.5, 1e-300];
    let decimals = [0, 1, -1, 1 << 63, (1 << 64) + 1, 1 << 100, -(1 << 100)];
    let strings = [
        "",
        "a",
        "a\0",
        "1234567",
        "12345678",
        "123456789012",
        "1234567890123",
        "a long string with suffix 1",
        "a long string with suffix 2",
        "\u{10FFFF}",
    ];
    let lists = [vec![], vec![None], vec![Some(1)], vec![Some(1), Some(2)]].map(Some);
    let sources: Vec<(ArrayRef, Vec<DataType>)> = vec![
        (
            Arc::new(Int64Array::from(vec![0, 1, 2, 100, 127])),
            vec![Boolean, UInt8, UInt16, UInt32, Decimal128(10, 2)],
        ),
        (
            Arc::new(Int64Array::from(vec![0, 1, -1, 127, -128])),
            vec![Int8, Int16, Int32, Date32, Decimal32(5, 1), Decimal64(12, 1), dictionary(Int64)],
        ),
        (
            Arc::new(Int64Array::from(vec![i64::MIN, -1, 0, 1, 1 << 32, i64::MAX])),
            vec![Timestamp(TimeUnit::Nanosecond, None), Duration(TimeUnit::Second)],
        ),
        (Arc::new(UInt64Array::from(vec![0, 1, 1 << 63, u64::MAX])), vec![]),
        (Arc::new(Float64Array::from(floats.to_vec())), vec![Float32, Float16]),
        (Arc::new(Decimal128Array::from(decimals.to_vec())), vec![Decimal256(60, 10)]),
        (
            Arc::new(StringArray::from(strings.to_vec())),
            vec![LargeUtf8, Utf8View, Binary, LargeBinary, BinaryView, dictionary(Utf8)],
        ),
        (Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(lists)), vec![]),
    ];
    let mut arrays = Vec::new();
    for (source, data_types) in sources {
        arrays.extend(data_types.iter().map(|data_type| cast(&source, data_type).unwrap()));
        arrays.push(source);
    }
    arrays
}
