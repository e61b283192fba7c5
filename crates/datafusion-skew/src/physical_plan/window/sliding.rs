//! Aggregates over window frames, by merging per-row states with the two-stacks algorithm.
//!
//! A frame may span several ranges of a hot partition. So a range is evaluated on a pre-aggregated
//! copy of the partition: the per-row states of each range in which one of its frames starts or
//! ends, and a single merged state for every other range.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, ArrowNativeTypeOp, ArrowPrimitiveType, PrimitiveArray, UInt32Array,
    downcast_primitive_array, make_comparator,
};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::compute::SortOptions;
use datafusion::common::{Result, internal_err};
use datafusion::physical_plan::aggregates::AggregateInputMode;
use itertools::Itertools;

use super::sorted_range::SortedRangeList;
use crate::aggregation::{AggregateCallList, AlgebraicAggregate, Moments};
use crate::kernels::byte_view::take;
use crate::kernels::{Chunk, collect_bitmask};

/// How the partial states of several rows are merged into one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum StateMerger {
    /// Each state column is merged independently: by sum, minimum or maximum.
    PerColumn(AlgebraicAggregate),
    /// The columns are a variance's count, mean and sum of squared deviations.
    Moments,
}

impl StateMerger {
    /// Merges the per-row `states` over each frame `starts[i]..ends[i]`.
    pub(super) fn merge_frames(
        self,
        states: &[ArrayRef],
        starts: &[usize],
        ends: &[usize],
    ) -> Result<Vec<ArrayRef>> {
        match self {
            Self::PerColumn(algebra) => {
                states.iter().map(|state| merge_column(algebra, state, starts, ends)).collect()
            }
            Self::Moments => {
                let get_state = Moments::read_columns(states);
                let merged = aggregate_two_stacks(
                    starts,
                    ends,
                    Moments::default(),
                    get_state,
                    Moments::merge,
                );
                Ok(Moments::build_columns(&merged))
            }
        }
    }
}

/// Returns the result of the aggregate at `call_index` for each of `frames`, which are the
/// `[starts, ends]` of positions in `ranges`.
pub(super) fn aggregate_frames(
    merger: StateMerger,
    calls: &AggregateCallList,
    ranges: &SortedRangeList,
    call_index: usize,
    mut frames: [Vec<usize>; 2],
) -> Result<ArrayRef> {
    let row_count = frames[0].len();
    let (mut state_chunks, mut chunk_offsets) = (Vec::new(), vec![0]);
    for (index, range) in ranges.ranges().iter().enumerate() {
        let (range_positions, call_input) =
            (ranges.get_positions(index), &range.call_inputs[call_index]);
        let contains_bound = frames.iter().any(|bounds| {
            bounds[0] < range_positions.end && bounds[row_count - 1] > range_positions.start
        });
        let range_states = match contains_bound || call_input.range_state.is_empty() {
            true => call_input.values.to_chunk()?,
            false => Chunk::new(call_input.range_state.clone(), 1),
        };
        chunk_offsets.push(chunk_offsets[index] + range_states.row_count);
        state_chunks.push(range_states);
    }
    for bounds in frames.iter_mut().filter(|_| ranges.get_range(0).partition_offsets.is_none()) {
        let likely_range =
            ranges.locate_position(bounds[row_count / 2], 0).0.min(state_chunks.len() - 1);
        for bound in bounds {
            let (index, row) = ranges.locate_position(*bound, likely_range);
            *bound = chunk_offsets[index] + row;
        }
    }

    let [starts, ends] = &frames;
    let mut states = merger.merge_frames(&Chunk::concat(&state_chunks)?.columns, starts, ends)?;
    if states.len() > 1 {
        let (mut accumulators, group_ids) =
            (calls.create_accumulators()?, (0..row_count as u32).collect_vec());
        accumulators.accumulate(
            &Chunk::new(states, row_count),
            AggregateInputMode::Partial,
            &group_ids,
            row_count,
        )?;
        states = accumulators.into_results()?;
    }
    Ok(states.swap_remove(0))
}

/// Merges one `state` column over each frame `starts[i]..ends[i]`.
fn merge_column(
    algebra: AlgebraicAggregate,
    state: &ArrayRef,
    starts: &[usize],
    ends: &[usize],
) -> Result<ArrayRef> {
    if let AlgebraicAggregate::Min | AlgebraicAggregate::Max = algebra {
        let compare = make_comparator(
            state,
            state,
            SortOptions { descending: algebra == AlgebraicAggregate::Max, nulls_first: false },
        )?;
        let select_extreme = |a: Option<u32>, b: Option<u32>| match a.zip(b) {
            Some((a, b)) => Some(if compare(a as usize, b as usize).is_le() { a } else { b }),
            None => a.or(b),
        };
        let extreme_rows =
            aggregate_two_stacks(starts, ends, None, |row| Some(row as u32), select_extreme);
        return take(state, &UInt32Array::from(extreme_rows));
    }
    downcast_primitive_array!(
        state => Ok(sum_frames(state, starts, ends, algebra == AlgebraicAggregate::Count)),
        other => internal_err!("cannot sum a state column of type {other}"),
    )
}

/// Returns the wrapping sum of the non-NULL `values` in each frame. A frame without any gives NULL,
/// or zero if `never_null`.
fn sum_frames<T: ArrowPrimitiveType>(
    values: &PrimitiveArray<T>,
    starts: &[usize],
    ends: &[usize],
    never_null: bool,
) -> ArrayRef {
    let (zero, add, numbers) = (T::Native::ZERO, T::Native::add_wrapping, &values.values()[..]);
    let (totals, validity) = match values.nulls().filter(|nulls| nulls.null_count() > 0) {
        None => (
            aggregate_two_stacks(starts, ends, zero, |row| numbers[row], add),
            collect_bitmask(starts.iter().zip(ends).map(|(start, end)| start < end)),
        ),
        Some(nulls) => (
            aggregate_two_stacks(
                starts,
                ends,
                zero,
                |row| if nulls.is_valid(row) { numbers[row] } else { zero },
                add,
            ),
            collect_bitmask(
                aggregate_two_stacks(starts, ends, false, |row| nulls.is_valid(row), |a, b| a | b)
                    .into_iter(),
            ),
        ),
    };
    let nulls =
        Some(NullBuffer::new(validity)).filter(|nulls| !never_null && nulls.null_count() > 0);
    Arc::new(
        PrimitiveArray::<T>::new(totals.into(), nulls).with_data_type(values.data_type().clone()),
    )
}

/// Two-stacks sliding-window aggregation: combines the values of each frame `starts[i]..ends[i]` in
/// amortized constant time. `starts` and `ends` must be non-decreasing, and `combine` associative.
/// No value is ever subtracted, so a float that leaves the frame leaves no rounding error.
///
/// The frame is split at `middle`. `front` has the aggregate from each earlier row up to `middle`,
/// and `back` the aggregate from `middle` on. When a start passes `middle`, `front` is rebuilt with
/// `middle` at that frame's end.
fn aggregate_two_stacks<T: Copy>(
    starts: &[usize],
    ends: &[usize],
    identity: T,
    get_value: impl Fn(usize) -> T,
    combine: impl Fn(T, T) -> T,
) -> Vec<T> {
    let (mut front, mut back, mut middle, mut back_end) = (vec![identity], identity, 0, 0);
    let aggregate_frame = |(&start, &end): (&usize, &usize)| {
        if start > middle {
            front.truncate(1);
            (start..end)
                .rev()
                .for_each(|row| front.push(combine(get_value(row), front[front.len() - 1])));
            (back, middle, back_end) = (identity, end, end);
        }
        back = (back_end..end).fold(back, |total, row| combine(total, get_value(row)));
        back_end = end;
        combine(front[middle - start], back)
    };
    starts.iter().zip(ends).map(aggregate_frame).collect()
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::Int64Array;
    use datafusion::arrow::datatypes::Int64Type;

    use datafusion::arrow::array::{AsArray, Float64Array, UInt64Array};
    use datafusion::arrow::datatypes::Float64Type;

    use super::*;

    /// Frames over 10 rows that are empty, overlap, and skip rows.
    const STARTS: [usize; 8] = [0, 0, 1, 2, 2, 7, 7, 8];
    const ENDS: [usize; 8] = [0, 3, 3, 4, 6, 7, 10, 10];

    #[test]
    fn two_stacks_combines_each_frame_in_row_order() {
        // Concatenating digits is associative but not commutative.
        let concat = |a: (u64, u64), b: (u64, u64)| (a.0 * b.1 + b.0, a.1 * b.1);
        let get_digit = |row: usize| (row as u64 + 1, 10_u64);
        let frames = (0..=5_usize).flat_map(|start| (start..=5).map(move |end| (start, end)));
        for sequence in frames.combinations_with_replacement(4) {
            let (starts, ends): (Vec<usize>, Vec<usize>) = sequence.iter().copied().unzip();
            if !ends.is_sorted() {
                continue;
            }
            let expected = sequence
                .iter()
                .map(|&(start, end)| (start..end).map(get_digit).fold((0, 1), concat))
                .collect_vec();
            assert_eq!(
                aggregate_two_stacks(&starts, &ends, (0, 1), get_digit, concat),
                expected,
                "{sequence:?}"
            );
        }
    }

    #[test]
    fn sum_min_and_max_skip_nulls() -> Result<()> {
        let values =
            [Some(5_i64), None, None, None, Some(-2), Some(9), None, Some(1), Some(1), None];
        let state: ArrayRef = Arc::new(Int64Array::from(values.to_vec()));
        let check = |algebra: AlgebraicAggregate, combine: fn(i64, i64) -> i64| -> Result<()> {
            let expected = (STARTS.into_iter().zip(ENDS))
                .map(|(start, end)| values[start..end].iter().flatten().copied().reduce(combine))
                .collect_vec();
            let merged = merge_column(algebra, &state, &STARTS, &ENDS)?;
            assert_eq!(merged.as_primitive::<Int64Type>().iter().collect_vec(), expected);
            Ok(())
        };
        check(AlgebraicAggregate::Sum, i64::wrapping_add)?;
        check(AlgebraicAggregate::Min, i64::min)?;
        check(AlgebraicAggregate::Max, i64::max)
    }

    #[test]
    fn merged_moments_match_the_two_pass_formula() {
        let values = (0..10_u32).map(|row| f64::from(row * row % 7)).collect_vec();
        let states: [ArrayRef; 3] = [
            Arc::new(UInt64Array::from_value(1, 10)),
            Arc::new(Float64Array::from(values.clone())),
            Arc::new(Float64Array::from_value(0.0, 10)),
        ];
        let merged = StateMerger::Moments.merge_frames(&states, &STARTS, &ENDS).unwrap();
        for (index, (start, end)) in STARTS.into_iter().zip(ENDS).enumerate() {
            let frame = &values[start..end];
            let mean = frame.iter().sum::<f64>() / frame.len() as f64;
            let expected: f64 = frame.iter().map(|value| (value - mean).powi(2)).sum();
            let actual = merged[2].as_primitive::<Float64Type>().value(index);
            assert!((actual - expected).abs() < 1e-9, "{start}..{end}: {actual} != {expected}");
        }
    }
}
