//! Value functions, which return another row's value: `lag`, `lead`, `first_value`, `last_value`
//! and `nth_value`.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, BooleanArray, UInt32Array};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::filter;
use datafusion::arrow::datatypes::UInt32Type;
use datafusion::common::Result;
use itertools::Itertools;

use super::sorted_range::SortedRangeList;
use crate::kernels::interleave;

/// A range index, and an index into that range's values. The range index after the last selects the
/// default value.
pub(super) type ValueIndex = (usize, usize);

/// For `IGNORE NULLS`: returns the non-NULL `values`, and the number of them before each row.
///
/// Like DataFusion, it reads only the validity bitmap, so it keeps a NULL inside a union or a run.
pub(super) fn remove_nulls(values: &ArrayRef) -> Result<(ArrayRef, UInt32Array)> {
    let validity = values.nulls().map(|nulls| nulls.inner().clone());
    let is_valid =
        BooleanArray::from(validity.unwrap_or_else(|| BooleanBuffer::new_set(values.len())));
    let accumulate = |valid_count: &mut u32, is_valid| {
        Some(std::mem::replace(valid_count, *valid_count + u32::from(is_valid)))
    };
    let prefix_counts = UInt32Array::from_iter_values(is_valid.values().iter().scan(0, accumulate));
    Ok((filter(values, &is_valid)?, prefix_counts))
}

/// Locates the one-based `nth` value of each of `frames`, counted from the end if negative.
/// `frames` are those of the rows in the range at `range_index`.
pub(super) fn locate_nth_values(
    ranges: &SortedRangeList,
    range_index: usize,
    call_index: usize,
    nth: i64,
    mut frames: [Vec<usize>; 2],
) -> Result<Vec<ValueIndex>> {
    // From here on, positions index values instead of rows. They differ under `IGNORE NULLS`.
    let counts = ranges
        .ranges()
        .iter()
        .map(|range| range.call_inputs[call_index].values.row_count() as usize);
    let ends = counts.scan(0, |end, count| {
        *end += count;
        Some(*end)
    });
    let value_offsets = [0].into_iter().chain(ends).collect_vec();
    if ranges.get_range(range_index).call_inputs[call_index].non_null_prefix_counts.row_count() > 0
    {
        frames.iter_mut().try_for_each(|bounds| {
            convert_to_non_null_positions(ranges, call_index, &value_offsets, bounds)
        })?;
    }

    let (mut likely_range, [starts, ends]) = (range_index, frames);
    let locate_value = |(start, end): (usize, usize)| {
        let position = match nth > 0 {
            true => start.checked_add(nth as usize - 1),
            false => end.checked_sub(nth.unsigned_abs() as usize),
        };
        let Some(position) = position.filter(|position| (start..end).contains(position)) else {
            return (ranges.ranges().len(), 0);
        };
        if !(value_offsets[likely_range]..value_offsets[likely_range + 1]).contains(&position) {
            likely_range = value_offsets.partition_point(|&offset| offset <= position) - 1;
        }
        (likely_range, position - value_offsets[likely_range])
    };
    Ok(starts.into_iter().zip(ends).map(locate_value).collect())
}

/// Replaces each of the ascending row positions in `bounds` by the number of non-NULL values before
/// it. `value_offsets` has that number for the start of each range.
fn convert_to_non_null_positions(
    ranges: &SortedRangeList,
    call_index: usize,
    value_offsets: &[usize],
    mut bounds: &mut [usize],
) -> Result<()> {
    while let Some(&bound) = bounds.first() {
        let (range_index, _) = ranges.locate_position(bound, 0);
        let Some(buffer) = ranges
            .ranges()
            .get(range_index)
            .map(|range| &range.call_inputs[call_index].non_null_prefix_counts)
        else {
            bounds.fill(value_offsets[range_index]);
            break;
        };
        let (rows, prefix_counts) = (ranges.get_positions(range_index), buffer.to_chunk()?);
        let prefix_counts = prefix_counts.columns[0].as_primitive::<UInt32Type>().values();
        let (in_range, rest) =
            bounds.split_at_mut(bounds.partition_point(|&bound| bound < rows.end));
        in_range.iter_mut().for_each(|bound| {
            *bound = value_offsets[range_index] + prefix_counts[*bound - rows.start] as usize
        });
        bounds = rest;
    }
    Ok(())
}

/// Returns the values at `value_indices`. Loads only the ranges that they refer to.
pub(super) fn gather_values(
    ranges: &SortedRangeList,
    call_index: usize,
    value_indices: &[ValueIndex],
    default: &ArrayRef,
) -> Result<ArrayRef> {
    let mut sources = vec![Arc::clone(default); ranges.ranges().len() + 1];
    let mut is_used = vec![false; sources.len()];
    value_indices.iter().for_each(|&(range_index, _)| is_used[range_index] = true);
    for (index, range) in ranges.ranges().iter().enumerate().filter(|(index, _)| is_used[*index]) {
        sources[index] = range.call_inputs[call_index].values.to_chunk()?.columns.remove(0);
    }
    interleave(&sources.iter().map(AsRef::as_ref).collect_vec(), value_indices)
}
