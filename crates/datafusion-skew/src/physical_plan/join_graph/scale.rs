//! Scales partial aggregate states by multiplicities.

use std::sync::Arc;

use datafusion::arrow::array::downcast_primitive_array;
use datafusion::arrow::array::{
    Array, ArrayRef, ArrowNativeTypeOp, ArrowPrimitiveType, AsArray, Int64Array, PrimitiveArray,
};
use datafusion::arrow::buffer::ScalarBuffer;
use datafusion::arrow::datatypes::{
    ArrowNativeType, DataType, Int64Type, IntervalDayTime, IntervalDayTimeType,
    IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit,
};
use datafusion::common::{Result, internal_err};

use crate::aggregation::AlgebraicAggregate;

/// Returns one `state` column as if the input of row `i` had been aggregated `multiplicities[i]`
/// times.
///
/// The multiplication wraps around exactly as DataFusion's repeated additions would, so it neither
/// fails nor changes type where the plain sum does not.
pub(super) fn scale_state(
    kind: AlgebraicAggregate,
    state: &ArrayRef,
    multiplicities: &[i64],
) -> Result<ArrayRef> {
    Ok(match kind {
        AlgebraicAggregate::Min | AlgebraicAggregate::Max => Arc::clone(state),
        AlgebraicAggregate::Count => Arc::new(Int64Array::new(
            multiply_counts(&fill_null_counts(state, 0), multiplicities),
            None,
        )),
        AlgebraicAggregate::Sum | AlgebraicAggregate::Avg => match state.data_type() {
            // An interval's arithmetic is field by field, so each field needs the factor.
            DataType::Interval(IntervalUnit::DayTime) => {
                let to_factor = |count| IntervalDayTime::new(count as i32, count as i32);
                scale_sums(state.as_primitive::<IntervalDayTimeType>(), multiplicities, to_factor)
            }
            DataType::Interval(IntervalUnit::MonthDayNano) => {
                let to_factor =
                    |count| IntervalMonthDayNano::new(count as i32, count as i32, count);
                scale_sums(
                    state.as_primitive::<IntervalMonthDayNanoType>(),
                    multiplicities,
                    to_factor,
                )
            }
            _ => downcast_primitive_array!(
                state => scale_sums(state, multiplicities, |count| ArrowNativeType::usize_as(count as usize)),
                other => return internal_err!("cannot scale a sum state of type {other}"),
            ),
        },
    })
}

/// Whether [`scale_state`] is known to be exact for a state column of `data_type`.
pub(super) fn can_scale(kind: AlgebraicAggregate, data_type: &DataType) -> bool {
    use DataType::*;
    match kind {
        AlgebraicAggregate::Min | AlgebraicAggregate::Max => true,
        AlgebraicAggregate::Count => *data_type == Int64,
        AlgebraicAggregate::Sum | AlgebraicAggregate::Avg => {
            matches!(data_type, Int64 | UInt64 | Float64 | Duration(_) | Interval(_))
                || data_type.is_decimal()
        }
    }
}

/// Multiplies `sums` by `multiplicities` with wrapping, and preserves NULLs and the data type.
fn scale_sums<T: ArrowPrimitiveType>(
    sums: &PrimitiveArray<T>,
    multiplicities: &[i64],
    to_factor: impl Fn(i64) -> T::Native,
) -> ArrayRef {
    let values = sums
        .values()
        .iter()
        .zip(multiplicities)
        .map(|(sum, &count)| sum.mul_wrapping(to_factor(count)));
    let scaled = PrimitiveArray::<T>::new(values.collect(), sums.nulls().cloned());
    Arc::new(scaled.with_data_type(sums.data_type().clone()))
}

/// Returns the number of rows that each partial group represents. A NULL in `counts` is the padding
/// of an outer join, which is one row.
pub(super) fn get_multiplicity(counts: &ArrayRef) -> ScalarBuffer<i64> {
    fill_null_counts(counts, 1)
}

/// Returns the values of `counts`, with `default` in place of NULL.
fn fill_null_counts(counts: &ArrayRef, default: i64) -> ScalarBuffer<i64> {
    let counts = counts.as_primitive::<Int64Type>();
    match counts.null_count() {
        0 => counts.values().clone(),
        _ => counts.iter().map(|count| count.unwrap_or(default)).collect(),
    }
}

/// Returns the element-wise wrapping product of `left` and `right`.
pub(super) fn multiply_counts(left: &[i64], right: &[i64]) -> ScalarBuffer<i64> {
    left.iter().zip(right).map(|(left, right)| left.wrapping_mul(*right)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scaled_sum_matches_repeated_wrapping_addition() {
        let (sums, multiplicities) = ([Some(-7), None, Some(i64::MAX)], [3i64, 2, 5]);
        let state: ArrayRef = Arc::new(Int64Array::from(sums.to_vec()));
        let expected = sums.into_iter().zip(multiplicities).map(|(sum, count)| {
            sum.map(|sum| (0..count).fold(0i64, |total, _| total.wrapping_add(sum)))
        });
        let actual = scale_state(AlgebraicAggregate::Sum, &state, &multiplicities).unwrap();
        assert_eq!(actual.as_primitive::<Int64Type>(), &Int64Array::from_iter(expected));
    }

    #[test]
    fn outer_join_padding_has_count_zero_and_multiplicity_one() {
        let counts: ArrayRef = Arc::new(Int64Array::from(vec![Some(4), None]));
        let actual = scale_state(AlgebraicAggregate::Count, &counts, &[3, 3]).unwrap();
        assert_eq!(actual.as_primitive::<Int64Type>(), &Int64Array::from(vec![12, 0]));
        assert_eq!(get_multiplicity(&counts).to_vec(), [4, 1]);
    }
}
