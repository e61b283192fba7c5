//! Compacts arrays, so that they do not retain the unused data of the arrays they were taken from.

use std::sync::Arc;

use arrow_select::dictionary::garbage_collect_any_dictionary;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, make_array};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;

use crate::kernels::byte_view;

/// Copies the strings of a view `array` to new data buffers, so that it neither retains nor lists
/// the old ones. Any other array is returned unchanged.
pub(crate) fn compact_views(array: &ArrayRef) -> ArrayRef {
    byte_view::prefetch_strings(array);
    match array.data_type() {
        DataType::Utf8View if !array.as_string_view().data_buffers().is_empty() => {
            Arc::new(array.as_string_view().gc())
        }
        DataType::BinaryView => Arc::new(array.as_binary_view().gc()),
        _ => Arc::clone(array),
    }
}

/// Like [`compact_views`] at every nesting level. It also drops unused dictionary values, which a
/// spill would otherwise write with every batch.
pub(crate) fn compact_array(array: &ArrayRef) -> Result<ArrayRef> {
    let data = match array.data_type() {
        DataType::Dictionary(..) => {
            garbage_collect_any_dictionary(array.as_any_dictionary())?.to_data()
        }
        nested if nested.is_nested() => array.to_data(),
        _ => return Ok(compact_views(array)),
    };
    let children = (data.child_data().iter())
        .map(|child| Ok(compact_array(&make_array(child.clone()))?.to_data()));
    let children = children.collect::<Result<_>>()?;
    Ok(make_array(data.into_builder().child_data(children).build()?))
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::{StringViewArray, StructArray};
    use datafusion::arrow::compute::cast;

    use super::*;
    use crate::kernels::test_arrays::generate_arrays;

    #[test]
    fn compaction_preserves_the_values_of_every_type() {
        for array in generate_arrays(50) {
            assert_eq!(&compact_array(&array).unwrap(), &array);
        }
    }

    #[test]
    fn compaction_drops_unused_strings_at_every_nesting_level() {
        let strings = (0..100).map(|row| format!("{row:01000}"));
        let views: ArrayRef = Arc::new(StringViewArray::from_iter_values(strings));
        let dictionary_type = DataType::Dictionary(DataType::Int32.into(), DataType::Utf8.into());
        let dictionary = cast(&views, &dictionary_type).unwrap();
        let fields = vec![("views", Arc::clone(&views)), ("dictionary", Arc::clone(&dictionary))];
        let nested: ArrayRef = Arc::new(StructArray::try_from(fields).unwrap());
        for array in [views, dictionary, nested].map(|array| array.slice(40, 2)) {
            let compacted = compact_array(&array).unwrap();
            assert_eq!(&compacted, &array);
            assert!(compacted.get_buffer_memory_size() < 10_000, "{}", array.data_type());
        }
    }
}
