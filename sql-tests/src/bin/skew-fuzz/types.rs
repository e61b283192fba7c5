//! Every Arrow type, with values that include its extremes.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayData, ArrayRef, FixedSizeBinaryArray, FixedSizeListArray, Float64Array, Int64Array,
    IntervalDayTimeArray, IntervalMonthDayNanoArray, ListArray, MapArray, NullArray, StringArray,
    StructArray, UnionArray, make_array,
};
use datafusion::arrow::buffer::{Buffer, OffsetBuffer};
use datafusion::arrow::compute::{cast, nullif};
use datafusion::arrow::datatypes::{
    DataType, Field, Fields, IntervalDayTime, IntervalMonthDayNano, IntervalUnit, TimeUnit,
    UnionFields, UnionMode, i256,
};
use datafusion::common::Result;
use datafusion::common::float_semantics::has_float_leaf;

/// The number of values that a column is drawn from. It fits a dictionary with 8-bit keys.
pub(crate) const DOMAIN_SIZE: u32 = 120;

/// Returns one type of each kind, with each unit, index width and layout. CI runs 64 seeds, so there
/// must be no more.
pub(crate) fn list_types() -> Vec<DataType> {
    use DataType::*;
    use TimeUnit::*;
    let dictionary = |keys, values| Dictionary(Box::new(keys), Box::new(values));
    let item = |data_type| Arc::new(Field::new_list_field(data_type, true));
    let run_ends = |data_type| Arc::new(Field::new("run_ends", data_type, false));
    let run_values = |data_type| Arc::new(Field::new("values", data_type, true));
    let pair = |first| vec![Field::new("n", first, true), Field::new("s", Utf8, true)];
    let entries = vec![Field::new("key", Utf8, false), Field::new("value", Int64, true)];
    let entries = Arc::new(Field::new("entries", Struct(entries.into()), false));
    let variants = UnionFields::from_fields(pair(Int64));
    let mut types = vec![Int64, Utf8, Float64, Utf8View, Null, Boolean, Float16, Float32];
    types.extend([Int8, Int16, Int32, UInt8, UInt16, UInt32, UInt64]);
    types.extend([Decimal32(7, 2), Decimal64(15, 3), Decimal128(30, 4), Decimal128(38, 0)]);
    types.extend([Decimal256(60, 30), Date32, Date64, Time32(Second), Time32(Millisecond)]);
    types.extend([Time64(Microsecond), Time64(Nanosecond), Timestamp(Second, None)]);
    types.extend([Timestamp(Millisecond, Some("+02:00".into())), Timestamp(Microsecond, None)]);
    types.push(Timestamp(Nanosecond, Some("Europe/Paris".into())));
    types.extend([Second, Millisecond, Microsecond, Nanosecond].map(Duration));
    types.extend([IntervalUnit::YearMonth, IntervalUnit::DayTime].map(Interval));
    types.extend([Interval(IntervalUnit::MonthDayNano), LargeUtf8, Binary, LargeBinary]);
    types.extend([BinaryView, FixedSizeBinary(3), List(item(Int64)), List(item(Float64))]);
    types.extend([LargeList(item(Utf8)), ListView(item(Int32)), LargeListView(item(Utf8View))]);
    types.extend([FixedSizeList(item(Int64), 2), List(item(dictionary(Int8, Utf8)))]);
    types.extend([Struct(pair(Int64).into()), Struct(pair(Float64).into()), Map(entries, false)]);
    types.extend([UnionMode::Sparse, UnionMode::Dense].map(|mode| Union(variants.clone(), mode)));
    types.extend([dictionary(Int8, Utf8), dictionary(UInt16, Utf8), dictionary(Int32, Utf8)]);
    types.extend([dictionary(UInt8, Int64), dictionary(Int16, Float64)]);
    types.extend([dictionary(Int8, Utf8View), dictionary(UInt64, Binary)]);
    types.push(RunEndEncoded(run_ends(Int16), run_values(Utf8)));
    types.push(RunEndEncoded(run_ends(Int32), run_values(Int64)));
    types
}

/// Whether all of stock DataFusion's operators agree on which values of `data_type` are equal, and
/// on their order. They do not for −0.0, or for NULLs inside a nested value.
pub(crate) fn has_exact_equality(data_type: &DataType) -> bool {
    !has_float_leaf(data_type) && !data_type.is_nested()
}

/// Returns [`DOMAIN_SIZE`] values of `data_type`. The extreme ones come first, and are the likeliest to be
/// hot.
pub(crate) fn create_domain(data_type: &DataType) -> Result<ArrayRef> {
    use DataType::*;
    let length = DOMAIN_SIZE as usize;
    let create_offsets = || OffsetBuffer::from_lengths((0..length).map(|n| n % 3));
    let create_children = |fields: &Fields| -> Result<Vec<_>> {
        fields.iter().map(|field| create_child(field)).collect()
    };
    let values: ArrayRef = match data_type {
        Null => Arc::new(NullArray::new(length)),
        Boolean => create_integers(&[0, 1, 0], 1),
        Float16 | Float32 | Float64 => create_floats(data_type),
        Time32(_) => cast(&create_integers(&[0, 86_399], 60), &Int32)?,
        Time64(_) => create_integers(&[0, 86_399_999_999], 60),
        Date64 => create_integers(&[0, -86_400_000], 86_400_000),
        Interval(IntervalUnit::DayTime) => {
            let create = |n| IntervalDayTime::new(n, 7 - 3 * n);
            Arc::new(IntervalDayTimeArray::from_iter_values(list_interval_fields().map(create)))
        }
        Interval(IntervalUnit::MonthDayNano) => {
            let create = |n| IntervalMonthDayNano::new(n % 5, n, 7 - 3 * i64::from(n));
            Arc::new(IntervalMonthDayNanoArray::from_iter_values(
                list_interval_fields().map(create),
            ))
        }
        fixed_width if fixed_width.is_primitive() => create_fixed_width(fixed_width)?,
        FixedSizeBinary(_) => Arc::new(FixedSizeBinaryArray::try_from_iter(
            (0..DOMAIN_SIZE as u8).map(|n| [n % 2, 0, n]),
        )?),
        List(item) | LargeList(item) | ListView(item) | LargeListView(item) => {
            let items = create_child(item)?;
            Arc::new(ListArray::try_new(Arc::clone(item), create_offsets(), items, None)?)
        }
        FixedSizeList(item, size) => {
            let items = create_child(item)?;
            let items = datafusion::arrow::compute::concat(&vec![items.as_ref(); *size as usize])?;
            Arc::new(FixedSizeListArray::try_new(Arc::clone(item), *size, items, None)?)
        }
        Struct(fields) => {
            Arc::new(StructArray::try_new(fields.clone(), create_children(fields)?, None)?)
        }
        Map(entries, _) => {
            let pairs = StructArray::from(create_domain(entries.data_type())?.to_data());
            Arc::new(MapArray::try_new(Arc::clone(entries), create_offsets(), pairs, None, false)?)
        }
        Union(variants, mode) => {
            let fields = variants.iter().map(|(_, field)| Arc::clone(field)).collect();
            let type_ids = (0..length).map(|n| (n % 2) as i8).collect();
            let offsets = (*mode == UnionMode::Dense).then(|| (0..length as i32).collect());
            let children = create_children(&fields)?;
            Arc::new(UnionArray::try_new(variants.clone(), type_ids, offsets, children)?)
        }
        Dictionary(_, values) => create_domain(values)?,
        RunEndEncoded(_, values) => create_domain(values.data_type())?,
        _ => create_strings(),
    };
    Ok(cast(&values, data_type)?)
}

/// Returns the values of a nested field. One of them is NULL, if the field allows that.
fn create_child(field: &Field) -> Result<ArrayRef> {
    let is_null = (0..DOMAIN_SIZE).map(|n| Some(field.is_nullable() && n == 4)).collect();
    Ok(nullif(&create_domain(field.data_type())?, &is_null)?)
}

/// Returns `first`, and then multiples of `step`.
pub(crate) fn create_integers(first: &[i64], step: i64) -> ArrayRef {
    let multiples = (first.len() as i64..DOMAIN_SIZE.into()).map(|n| n * step);
    Arc::new(Int64Array::from_iter_values(first.iter().copied().chain(multiples)))
}

fn list_interval_fields() -> impl Iterator<Item = i32> {
    [1, i32::MAX / 4, i32::MIN / 4, -1].into_iter().chain(4..DOMAIN_SIZE as i32)
}

/// Returns values of a type that is stored as an integer, including its minimum and maximum.
fn create_fixed_width(data_type: &DataType) -> Result<ArrayRef> {
    use DataType::*;
    let width = data_type.primitive_width().unwrap_or_default();
    let (min, max) = match *data_type {
        Decimal32(digits, _)
        | Decimal64(digits, _)
        | Decimal128(digits, _)
        | Decimal256(digits, _) => {
            let max = i256::from_i128(10).wrapping_pow(digits.into()) - i256::ONE;
            (-max, max)
        }
        _ => (
            i256::MINUS_ONE << (8 * width as u8 - 1),
            (i256::ONE << (8 * width as u8 - 1)) - i256::ONE,
        ),
    };
    // Small values alternate with large ones, so that keys are neither all dense nor all sparse.
    let large_step = max / i256::from(DOMAIN_SIZE as i32);
    let rest = (4..DOMAIN_SIZE as i32)
        .map(|n| i256::from(n) * if n % 4 == 0 { large_step } else { i256::ONE });
    let values = [i256::ZERO, min, max, i256::MINUS_ONE].into_iter().chain(rest);
    let bytes = values.flat_map(|value| value.to_le_bytes().into_iter().take(width));
    let data = ArrayData::builder(data_type.clone()).len(DOMAIN_SIZE as usize).align_buffers(true);
    Ok(make_array(data.add_buffer(Buffer::from_iter(bytes)).build()?))
}

/// Returns floats, starting with the special values. The largest finite value is positive and
/// cannot overflow in a sum, so that no sum depends on the order of its terms.
fn create_floats(data_type: &DataType) -> ArrayRef {
    let (small, large) = match data_type {
        DataType::Float16 => (6e-8, 65_504.0),
        DataType::Float32 => (f32::MIN_POSITIVE.into(), f32::MAX.into()),
        _ => (f64::MIN_POSITIVE, 1e300),
    };
    let first = [0.0, -0.0, f64::NAN, f64::INFINITY, f64::NEG_INFINITY, small, large];
    let rest = (first.len() as u32..DOMAIN_SIZE).map(|n| f64::from(n) / 8.0);
    Arc::new(Float64Array::from_iter_values(first.into_iter().chain(rest)))
}

/// Returns short and long strings with shared prefixes, including some that resemble a NULL or a
/// salted key.
fn create_strings() -> ArrayRef {
    let first =
        ["", "a key that is too long to be inline", "NULL", "k6_0", "\0", "ü"].map(String::from);
    let rest = (6..DOMAIN_SIZE).map(|n| {
        if n % 2 == 0 { format!("k{n}") } else { format!("a key that is too long, no. {n}") }
    });
    Arc::new(StringArray::from_iter_values(first.into_iter().chain(rest)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_type_has_a_full_domain_within_the_seeds_of_ci() {
        assert!(list_types().len() <= 64);
        for data_type in list_types() {
            let values = create_domain(&data_type).unwrap();
            assert_eq!((values.data_type(), values.len()), (&data_type, DOMAIN_SIZE as usize));
        }
    }
}
