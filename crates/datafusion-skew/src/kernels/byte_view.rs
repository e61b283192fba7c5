//! Kernels for string and binary view arrays, whose cost is independent of the data buffer count.
//!
//! A join's build side has thousands of data buffers, and each output batch lists them all.
//! Arrow copies that list in every `take`, `cast` and `concat`. Here arrays share it.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BinaryViewArray, ByteView, MAX_INLINE_VIEW_LEN, NullBufferBuilder,
    StringViewArray,
};
use datafusion::arrow::buffer::{Buffer, NullBuffer, ScalarBuffer};
use datafusion::arrow::compute;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;

use super::prefetch::prefetch;
use super::widen::retry_widened;

/// The bit offset of the buffer index in an out-of-line view.
const BUFFER_INDEX_SHIFT: u32 = 64;
/// Strings are prefetched only if an array has more data buffers than this. A batch from a scan has
/// no more, and its strings are in row order.
const PREFETCH_THRESHOLD_BUFFERS: usize = 4;

/// Returns the views and the data buffers of `array`, or `None` if it is not a view array.
pub(crate) fn get_view_parts(array: &dyn Array) -> Option<(ScalarBuffer<u128>, Arc<[Buffer]>)> {
    let (views, buffers, _) = match array.data_type() {
        DataType::Utf8View => array.as_string_view().clone().into_parts(),
        DataType::BinaryView => array.as_binary_view().clone().into_parts(),
        _ => return None,
    };
    Some((views, buffers))
}

/// Builds a view array without validation. Validation reads every string, which takes several times
/// as long as copying the views.
///
/// # Safety
///
/// Each view must be 0, or come from an array of `data_type` and refer in `buffers` to the same
/// data as it did in that array.
unsafe fn build_view_array_unchecked(
    data_type: &DataType,
    views: ScalarBuffer<u128>,
    buffers: Arc<[Buffer]>,
    nulls: Option<NullBuffer>,
) -> ArrayRef {
    // SAFETY: the caller guarantees that the views and their data buffers are valid.
    unsafe {
        match data_type {
            DataType::Utf8View => Arc::new(StringViewArray::new_unchecked(views, buffers, nulls)),
            _ => Arc::new(BinaryViewArray::new_unchecked(views, buffers, nulls)),
        }
    }
}

/// Like [`compute::cast`], but returns `array` itself if it already has `data_type`.
pub(crate) fn cast(array: &ArrayRef, data_type: &DataType) -> Result<ArrayRef> {
    Ok(if array.data_type() == data_type {
        Arc::clone(array)
    } else {
        compute::cast(array, data_type)?
    })
}

/// Converts a string or binary `array` to binary views, without copying its data buffers.
pub(crate) fn to_binary_view(array: &ArrayRef) -> Result<BinaryViewArray> {
    Ok(if array.data_type().is_string() {
        cast(array, &DataType::Utf8View)?.as_string_view().clone().to_binary_view()
    } else {
        cast(array, &DataType::BinaryView)?.as_binary_view().clone()
    })
}

/// Arrow's `take`, for a result that may overflow the type of `array`.
pub(crate) fn take(array: &dyn Array, indices: &dyn Array) -> Result<ArrayRef> {
    retry_widened(&[array], |arrays| Ok(compute::take(arrays[0], indices, None)?))
}

/// Like [`compute::concat`], but a list of data buffers that several `arrays` share is added once.
pub(crate) fn concat(arrays: &[&dyn Array]) -> Result<ArrayRef> {
    retry_widened(arrays, concat_sharing_buffers)
}

fn concat_sharing_buffers(arrays: &[&dyn Array]) -> Result<ArrayRef> {
    let data_type = match arrays {
        [first, _, ..] if arrays.iter().all(|a| a.data_type() == first.data_type()) => {
            first.data_type()
        }
        _ => return Ok(compute::concat(arrays)?),
    };
    let Some(view_parts) =
        arrays.iter().map(|&array| get_view_parts(array)).collect::<Option<Vec<_>>>()
    else {
        return Ok(compute::concat(arrays)?);
    };
    let row_count = arrays.iter().map(|array| array.len()).sum();
    let (mut all_views, mut buffer_set) = (Vec::with_capacity(row_count), DataBufferSet::default());
    for (views, buffers) in &view_parts {
        all_views.extend(shift_buffer_indices(views, buffer_set.add_buffers(buffers)));
    }
    // SAFETY: the views come from arrays of `data_type`, and their buffer indices were shifted to
    // the positions of the same buffers in `buffer_set`.
    Ok(unsafe {
        build_view_array_unchecked(
            data_type,
            all_views.into(),
            buffer_set.buffers.into(),
            concat_nulls(arrays),
        )
    })
}

/// Drops the data buffers of a view `array` whose strings are all inline. Buffers from the Parquet
/// reader would otherwise keep their pages allocated.
pub(crate) fn drop_unused_buffers(array: ArrayRef) -> ArrayRef {
    match get_view_parts(&array) {
        Some((views, buffers))
            if !buffers.is_empty() && !views.iter().any(|&v| is_out_of_line(v)) =>
        {
            // SAFETY: the views are those of `array`, and none of them refers to a buffer.
            unsafe {
                build_view_array_unchecked(
                    array.data_type(),
                    views,
                    Arc::default(),
                    array.nulls().cloned(),
                )
            }
        }
        _ => array,
    }
}

/// Returns whether the string is stored in a data buffer, because it is too long for its `view`.
fn is_out_of_line(view: u128) -> bool {
    view as u32 > MAX_INLINE_VIEW_LEN
}

/// Prefetches the out-of-line strings of `array` if they may be scattered in memory. These cache
/// misses overlap, unlike those of hashing or copying one string after another.
pub(crate) fn prefetch_strings(array: &dyn Array) {
    if let Some((views, buffers)) =
        get_view_parts(array).filter(|(_, list)| list.len() > PREFETCH_THRESHOLD_BUFFERS)
    {
        views.iter().copied().filter(|&view| is_out_of_line(view)).map(ByteView::from).for_each(
            |view| {
                let string = &buffers[view.buffer_index as usize][view.offset as usize..];
                prefetch(&string[0]);
                prefetch(&string[view.length as usize - 1]);
            },
        );
    }
}

/// Concatenates the physical null buffers of `arrays`.
pub(crate) fn concat_nulls(arrays: &[&dyn Array]) -> Option<NullBuffer> {
    let mut nulls = NullBufferBuilder::new(arrays.iter().map(|array| array.len()).sum());
    for array in arrays {
        match array.nulls() {
            Some(array_nulls) => nulls.append_buffer(array_nulls),
            None => nulls.append_n_non_nulls(array.len()),
        }
    }
    nulls.finish()
}

/// The data buffers of several view arrays, in which a shared list of buffers occurs once.
#[derive(Default)]
pub(crate) struct DataBufferSet {
    pub(crate) buffers: Vec<Buffer>,
    /// Maps a list's address to the index of its first buffer in `buffers`. The entry also holds the
    /// list, so that its address cannot be reused.
    lists_by_address: HashMap<usize, (u32, Arc<[Buffer]>)>,
}

impl DataBufferSet {
    /// Adds one array's `list` of data buffers, and returns the index of the first in `buffers`.
    pub(crate) fn add_buffers(&mut self, list: &Arc<[Buffer]>) -> u32 {
        if list.is_empty() {
            return 0;
        }
        let append = || {
            self.buffers.extend_from_slice(list);
            ((self.buffers.len() - list.len()) as u32, Arc::clone(list))
        };
        self.lists_by_address.entry(list.as_ptr().addr()).or_insert_with(append).0
    }
}

/// Adds `offset` to the buffer index of each out-of-line view.
pub(crate) fn shift_buffer_indices(views: &[u128], offset: u32) -> impl Iterator<Item = u128> {
    let increment = u128::from(offset) << BUFFER_INDEX_SHIFT;
    views.iter().map(move |&view| view + if is_out_of_line(view) { increment } else { 0 })
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::UInt32Array;

    use super::*;
    use crate::kernels::test_arrays::generate_arrays;

    #[test]
    fn concat_matches_arrow_for_every_type() {
        for (first, second) in generate_arrays(40).iter().zip(generate_arrays(9)) {
            let arrays = [first, &second, &first.slice(3, 0), &first.slice(5, 20)];
            let arrays = arrays.map(AsRef::as_ref);
            let actual = concat(&arrays).unwrap();
            actual.to_data().validate_full().unwrap();
            assert_eq!(&actual, &compute::concat(&arrays).unwrap());
        }
    }

    #[test]
    fn buffers_are_dropped_only_if_all_strings_are_inline() {
        let array = StringViewArray::from(vec!["twelve bytes", "thirteen bytes"]);
        for (len, expected_buffer_count) in [(1, 0), (2, 1)] {
            let actual = drop_unused_buffers(Arc::new(array.slice(0, len)));
            assert_eq!(actual.as_string_view(), &array.slice(0, len));
            assert_eq!(actual.as_string_view().data_buffers().len(), expected_buffer_count);
        }
    }

    #[test]
    fn concat_lists_shared_buffers_once() {
        let create_array = |name| {
            StringViewArray::from(vec![
                Some(format!("a long string of {name}")),
                None,
                Some("b".into()),
            ])
        };
        let (one, other) = (create_array("one"), create_array("another"));
        let rows = UInt32Array::from(vec![Some(2), None, Some(0), Some(1)]);
        let taken = [&one, &other, &one, &other].map(|source| take(source, &rows).unwrap());
        assert_eq!(&taken[0], &compute::take(&one, &rows, None).unwrap());

        let taken = taken.each_ref().map(AsRef::as_ref);
        let actual = concat(&taken).unwrap();
        actual.to_data().validate_full().unwrap();
        assert_eq!(&actual, &compute::concat(&taken).unwrap());
        assert_eq!(actual.as_string_view().data_buffers().len(), 2);
    }
}
