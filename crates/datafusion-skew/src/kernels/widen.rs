//! Wide types for columns that overflow their own.
//!
//! Operators combine the rows of many batches in one array. A type that suits each batch may not
//! suit that array: it can have more values than a dictionary's 8-bit keys can index, or more bytes
//! than the 32-bit offsets of `Utf8` can address. A kernel that overflows is run again on the
//! column's wide type, and [`Chunk::narrow`](super::Chunk::narrow) restores the declared type
//! for expressions, accumulators and the output. A column that fits is never converted.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, DynComparator, new_empty_array};
use datafusion::arrow::compute::{self, SortOptions};
use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::Result;

/// Returns a type for the same values that does not overflow, where Arrow can cast both ways.
pub(crate) fn widen_type(data_type: &DataType) -> DataType {
    use DataType::*;
    let widen_field = |field: &FieldRef| {
        Arc::new(field.as_ref().clone().with_data_type(widen_type(field.data_type())))
    };
    match data_type {
        Utf8 | LargeUtf8 => Utf8View,
        Binary | LargeBinary => BinaryView,
        Dictionary(_, values) if can_encode(values, data_type) => widen_type(values),
        RunEndEncoded(_, values) if can_encode(values.data_type(), data_type) => {
            widen_type(values.data_type())
        }
        List(item) | LargeList(item) => LargeList(widen_field(item)),
        ListView(item) | LargeListView(item) => LargeListView(widen_field(item)),
        FixedSizeList(item, length) => FixedSizeList(widen_field(item), *length),
        Map(entries, is_sorted) => Map(widen_field(entries), *is_sorted),
        Struct(fields) => Struct(fields.iter().map(widen_field).collect()),
        other => other.clone(),
    }
}

/// Returns the wide type of the values, so that a key is encoded identically in every representation.
pub(crate) fn decode_type(data_type: &DataType) -> DataType {
    match data_type {
        DataType::Dictionary(_, values) => decode_type(values),
        DataType::RunEndEncoded(_, values) => decode_type(values.data_type()),
        other => widen_type(other),
    }
}

/// Whether Arrow can cast plain values to `encoded_type`. `can_cast_types` is also true for value
/// types for which the cast is not implemented.
fn can_encode(value_type: &DataType, encoded_type: &DataType) -> bool {
    compute::cast(&new_empty_array(value_type), encoded_type).is_ok()
}

/// Whether `data_type` has dictionary keys or run ends of under 32 bits, at any depth.
pub(crate) fn has_narrow_index(data_type: &DataType) -> bool {
    contains_type(data_type, |nested| match nested {
        DataType::Dictionary(keys, _) => is_narrow_index(keys),
        DataType::RunEndEncoded(run_ends, _) => is_narrow_index(run_ends.data_type()),
        _ => false,
    })
}

/// Whether `data_type` has a narrow dictionary whose values Arrow's `concat` appends instead of
/// merging. Once its batches no longer share one dictionary, a stock operator above overflows it.
pub(crate) fn has_unmergeable_dictionary(data_type: &DataType) -> bool {
    use DataType::*;
    contains_type(data_type, |nested| {
        let Dictionary(keys, values) = nested else { return false };
        let is_bytes = matches!(**values, Utf8 | LargeUtf8 | Binary | LargeBinary);
        is_narrow_index(keys) && !is_bytes && !values.is_primitive()
    })
}

fn is_narrow_index(index_type: &DataType) -> bool {
    index_type.primitive_width() < Some(size_of::<i32>())
}

/// Whether `data_type`, or a type nested in it, satisfies `predicate`.
fn contains_type(data_type: &DataType, predicate: fn(&DataType) -> bool) -> bool {
    use DataType::*;
    let is_in_field = |field: &FieldRef| contains_type(field.data_type(), predicate);
    predicate(data_type)
        || match data_type {
            Dictionary(_, values) => contains_type(values, predicate),
            List(item) | LargeList(item) | ListView(item) | LargeListView(item) => {
                is_in_field(item)
            }
            FixedSizeList(item, _) | Map(item, _) | RunEndEncoded(_, item) => is_in_field(item),
            Struct(fields) => fields.iter().any(is_in_field),
            Union(fields, _) => fields.iter().any(|(_, field)| is_in_field(field)),
            _ => false,
        }
}

/// Whether `actual` and `declared` are different representations of the same values.
pub(crate) fn needs_narrowing(actual: &DataType, declared: &DataType) -> bool {
    actual != declared && widen_type(actual) == widen_type(declared)
}

fn widen_array(array: &dyn Array) -> Result<ArrayRef> {
    Ok(compute::cast(array, &widen_type(array.data_type()))?)
}

/// Runs `kernel` on `arrays`, and again on their wide type if it fails. It does so if the result
/// overflows, or if only some of the arrays have been widened.
pub(crate) fn retry_widened<T>(
    arrays: &[&dyn Array],
    kernel: impl Fn(&[&dyn Array]) -> Result<T>,
) -> Result<T> {
    let run_widened = || {
        let widened = arrays.iter().map(|&array| widen_array(array)).collect::<Result<Vec<_>>>()?;
        kernel(&widened.iter().map(AsRef::as_ref).collect::<Vec<_>>())
    };
    // Arrow's `concat` panics where a list's offsets overflow.
    let lists = arrays.iter().filter_map(|array| array.as_list_opt::<i32>());
    let item_count: i64 =
        lists.map(|list| i64::from(list.offsets().last() - list.offsets()[0])).sum();
    if item_count > i32::MAX.into() {
        return run_widened();
    }
    kernel(arrays).or_else(|_| run_widened())
}

/// Arrow's `interleave`, for arrays that may overflow or be widened.
pub(crate) fn interleave(arrays: &[&dyn Array], indices: &[(usize, usize)]) -> Result<ArrayRef> {
    retry_widened(arrays, |arrays| Ok(compute::interleave(arrays, indices)?))
}

/// Arrow's `make_comparator`, for arrays of which only one may be widened.
pub(crate) fn make_comparator(
    left: &dyn Array,
    right: &dyn Array,
    options: SortOptions,
) -> Result<DynComparator> {
    retry_widened(&[left, right], |arrays| {
        Ok(datafusion::arrow::array::make_comparator(arrays[0], arrays[1], options)?)
    })
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::StringArray;
    use itertools::Itertools;

    use super::*;
    use crate::kernels::chunk::Chunk;

    fn dictionary_type(value_type: DataType) -> DataType {
        DataType::Dictionary(Box::new(DataType::Int8), Box::new(value_type))
    }

    fn create_strings(numbers: std::ops::Range<u32>) -> ArrayRef {
        Arc::new(StringArray::from_iter_values(numbers.map(|number| number.to_string())))
    }

    fn create_chunk(numbers: std::ops::Range<u32>, data_type: &DataType) -> Chunk {
        let column = compute::cast(&create_strings(numbers.clone()), data_type).unwrap();
        Chunk::new(vec![column], numbers.len())
    }

    #[test]
    fn a_dictionary_that_fits_keeps_its_type() {
        let data_type = dictionary_type(DataType::Utf8);
        let chunks = [0..10, 5..15].map(|numbers| create_chunk(numbers, &data_type));
        assert_eq!(Chunk::concat(&chunks).unwrap().columns[0].data_type(), &data_type);
    }

    #[test]
    fn a_dictionary_that_overflows_is_widened_and_narrowed_in_slices() {
        let data_type = dictionary_type(DataType::Utf8);
        let chunks = [0..100, 100..200, 200..300].map(|numbers| create_chunk(numbers, &data_type));
        let widened = Chunk::concat(&chunks).unwrap();
        assert_eq!(widened.columns[0].data_type(), &DataType::Utf8View);

        let slices = widened.narrow([&data_type]).unwrap();
        assert!(slices.iter().all(|slice| slice.columns[0].data_type() == &data_type));
        let cast = |slice: &Chunk| compute::cast(&slice.columns[0], &DataType::Utf8).unwrap();
        let strings = slices.iter().map(cast).collect_vec();
        let strings = compute::concat(&strings.iter().map(AsRef::as_ref).collect_vec()).unwrap();
        assert_eq!(&strings, &create_strings(0..300));
    }

    #[test]
    fn a_narrow_dictionary_of_views_is_unmergeable() {
        let of_views = dictionary_type(DataType::Utf8View);
        assert!(has_unmergeable_dictionary(&DataType::new_list(of_views, true)));
        assert!(!has_unmergeable_dictionary(&dictionary_type(DataType::Utf8)));
    }

    #[test]
    fn a_dictionary_that_arrow_cannot_encode_stays_narrow() {
        let of_lists = dictionary_type(DataType::new_list(DataType::Int64, true));
        assert!(has_narrow_index(&widen_type(&of_lists)));
        let list_of = DataType::new_list(dictionary_type(DataType::Utf8), true);
        assert!(has_narrow_index(&list_of) && !has_narrow_index(&widen_type(&list_of)));
    }
}
