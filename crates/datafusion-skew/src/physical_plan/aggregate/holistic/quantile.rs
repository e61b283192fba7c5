//! Exact `median` and `percentile_cont`, by selection instead of sorting.
//!
//! A hot group is range-partitioned by value. The splits' row counts determine which splits contain
//! the target ranks, and selection runs only on those.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, ArrowNativeTypeOp, AsArray, PrimitiveArray};
use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{
    ArrowPrimitiveType, DataType, Decimal128Type, Float32Type, Float64Type,
};
use datafusion::common::Result;

use super::HolisticEvaluator;
use crate::kernels::Chunk;
use crate::shuffle::{DEFAULT_SPLIT_BATCHES, HotKeyPartitioning, PeerPolicy};
use crate::sort::{GroupedRowIndices, PrefixSorter};

/// DataFusion rounds an interpolation weight down to a multiple of `1 / WEIGHT_STEPS`.
const WEIGHT_STEPS: u32 = 1_000_000;

/// A fraction from 0 (the minimum) to 1 (the maximum).
#[derive(Debug, Clone, Copy)]
pub(crate) struct Quantile(pub(crate) f64);

impl Quantile {
    /// Whether [`create_evaluator`] handles values of `data_type`.
    pub(crate) fn supports_type(data_type: &DataType) -> bool {
        matches!(data_type, DataType::Float32 | DataType::Float64 | DataType::Decimal128(..))
    }

    /// Returns the zero-based rank of this quantile among `value_count` sorted values. A fractional
    /// rank lies between two values.
    fn get_fractional_rank(self, value_count: usize) -> f64 {
        self.0 * (value_count - 1) as f64
    }
}

/// Creates the evaluator of `quantiles` over one column. `data_type` must pass
/// [`Quantile::supports_type`].
pub(crate) fn create_evaluator(
    quantiles: Vec<Quantile>,
    data_type: DataType,
) -> Box<dyn HolisticEvaluator> {
    match data_type {
        DataType::Float32 => Box::new(QuantileEvaluator::<Float32Type> {
            quantiles,
            data_type,
            value_type: PhantomData,
        }),
        DataType::Float64 => Box::new(QuantileEvaluator::<Float64Type> {
            quantiles,
            data_type,
            value_type: PhantomData,
        }),
        _ => Box::new(QuantileEvaluator::<Decimal128Type> {
            quantiles,
            data_type,
            value_type: PhantomData,
        }),
    }
}

/// An Arrow type whose values can be interpolated linearly.
trait Interpolate: ArrowPrimitiveType + std::fmt::Debug {
    /// Returns `low + (high - low) * steps / WEIGHT_STEPS`, rounded as DataFusion rounds it.
    fn interpolate(low: Self::Native, high: Self::Native, steps: u32) -> Self::Native;
}

impl Interpolate for Float64Type {
    fn interpolate(low: f64, high: f64, steps: u32) -> f64 {
        low + (high - low) * (f64::from(steps) / f64::from(WEIGHT_STEPS))
    }
}

impl Interpolate for Float32Type {
    fn interpolate(low: f32, high: f32, steps: u32) -> f32 {
        Float64Type::interpolate(low.into(), high.into(), steps) as f32
    }
}

impl Interpolate for Decimal128Type {
    fn interpolate(low: i128, high: i128, steps: u32) -> i128 {
        let (steps, total_steps) = (i128::from(steps), i128::from(WEIGHT_STEPS));
        let scale = |value: i128, steps| {
            value / total_steps * steps + value % total_steps * steps / total_steps
        };
        match high.checked_sub(low) {
            Some(difference) => low + scale(difference, steps),
            None => scale(low, total_steps - steps) + scale(high, steps),
        }
    }
}

/// Evaluates several quantiles of one column of type `T`.
#[derive(Debug)]
struct QuantileEvaluator<T> {
    quantiles: Vec<Quantile>,
    data_type: DataType,
    value_type: PhantomData<fn(T)>,
}

impl<T: Interpolate> QuantileEvaluator<T> {
    /// Overwrites `ranks` with the distinct ranks that the quantiles of `value_count` values read,
    /// in ascending order.
    fn collect_ranks(&self, value_count: usize, ranks: &mut Vec<usize>) {
        let positions =
            self.quantiles.iter().map(|quantile| quantile.get_fractional_rank(value_count));
        ranks.clear();
        ranks.extend(
            positions.flat_map(|position| [position.floor() as usize, position.ceil() as usize]),
        );
        ranks.sort_unstable();
        ranks.dedup();
    }

    /// Computes `quantile` of `value_count` values. `get_value` returns the value at a rank.
    fn compute_quantile(
        quantile: Quantile,
        value_count: usize,
        get_value: impl Fn(usize) -> T::Native,
    ) -> T::Native {
        let position = quantile.get_fractional_rank(value_count);
        let (low, high) =
            (get_value(position.floor() as usize), get_value(position.ceil() as usize));
        match position.fract() {
            0.0 => low,
            weight => T::interpolate(low, high, (weight * f64::from(WEIGHT_STEPS)) as u32),
        }
    }

    /// Builds an array of `data_type`, which keeps a decimal's precision and scale.
    fn build_array(&self, values: impl IntoIterator<Item = Option<T::Native>>) -> ArrayRef {
        Arc::new(PrimitiveArray::<T>::from_iter(values).with_data_type(self.data_type.clone()))
    }
}

/// Quickselect for several `ranks`, which must be strictly ascending: reorders `values` so that
/// each rank has the value that a full sort would put there.
fn select_ranks<N: ArrowNativeTypeOp>(values: &mut [N], ranks: &[usize]) {
    let mut start = 0;
    for &rank in ranks {
        values[start..].select_nth_unstable_by(rank - start, |a, b| a.compare(*b));
        start = rank + 1;
    }
}

impl<T: Interpolate> HolisticEvaluator for QuantileEvaluator<T> {
    fn hot_key_partitioning(&self) -> HotKeyPartitioning {
        HotKeyPartitioning::Range(
            PrefixSorter(vec![SortOptions::default()]),
            PeerPolicy::AllowSplit,
        )
    }

    /// Few splits contain a target rank, so splits can be large. Partitioning into fewer is faster.
    fn batches_per_split(&self) -> usize {
        8 * DEFAULT_SPLIT_BATCHES
    }

    fn evaluate_groups(
        &self,
        values: &Chunk,
        group_ids: &[u32],
        group_count: usize,
    ) -> Result<Vec<ArrayRef>> {
        let (values, grouped_rows) = (
            values.columns[0].as_primitive::<T>().values(),
            GroupedRowIndices::new(group_ids, group_count),
        );
        let mut values: Vec<_> =
            grouped_rows.row_indices.iter().map(|&row| values[row as usize]).collect();
        let mut ranks = Vec::new();
        for range in grouped_rows.group_ranges().filter(|range| range.len() > 1) {
            self.collect_ranks(range.len(), &mut ranks);
            select_ranks(&mut values[range], &ranks);
        }
        let build_column = |&quantile| {
            self.build_array(grouped_rows.group_ranges().map(|range| {
                (!range.is_empty()).then(|| {
                    Self::compute_quantile(quantile, range.len(), |rank| values[range.start + rank])
                })
            }))
        };
        Ok(self.quantiles.iter().map(build_column).collect())
    }

    fn evaluate_split(
        &self,
        values: &[Chunk],
        row_range: Range<usize>,
        group_row_count: usize,
    ) -> Result<Chunk> {
        let (mut ranks, mut split_values) = (Vec::new(), Vec::new());
        self.collect_ranks(group_row_count, &mut ranks);
        let ranks: Vec<_> = ranks
            .iter()
            .filter(|rank| row_range.contains(rank))
            .map(|rank| rank - row_range.start)
            .collect();
        for chunk in values.iter().filter(|_| !ranks.is_empty()) {
            split_values.extend_from_slice(chunk.columns[0].as_primitive::<T>().values());
        }
        select_ranks(&mut split_values, &ranks);
        Ok(Chunk::new(
            vec![self.build_array(ranks.iter().map(|&rank| Some(split_values[rank])))],
            ranks.len(),
        ))
    }

    fn merge_splits(&self, split_results: &Chunk, group_row_count: usize) -> Result<Vec<ArrayRef>> {
        let (selected_values, mut ranks) = (&split_results.columns[0], Vec::new());
        self.collect_ranks(group_row_count, &mut ranks);
        let get_value = |rank| {
            selected_values.as_primitive::<T>().value(ranks.partition_point(|&other| other < rank))
        };
        Ok(self
            .quantiles
            .iter()
            .map(|&quantile| {
                self.build_array([Some(Self::compute_quantile(
                    quantile,
                    group_row_count,
                    get_value,
                ))])
            })
            .collect())
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::Float64Array;

    use super::*;

    /// Returns `count` unsorted values, with duplicates if `count` exceeds 23.
    fn generate_values(count: u32) -> Vec<f64> {
        (0..count).map(|index| f64::from(index * 17 % 23)).collect()
    }

    fn sort_values(values: &[f64]) -> Vec<f64> {
        let mut sorted = values.to_vec();
        sorted.sort_by(f64::total_cmp);
        sorted
    }

    fn create_chunk(values: &[f64]) -> Chunk {
        let column: ArrayRef = Arc::new(Float64Array::from(values.to_vec()));
        Chunk::new(vec![column], values.len())
    }

    #[test]
    fn selection_matches_sorting() {
        let mut values = generate_values(50);
        let (sorted, ranks) = (sort_values(&values), [0, 1, 24, 25, 49]);
        select_ranks(&mut values, &ranks);
        assert_eq!(ranks.map(|rank| values[rank]), ranks.map(|rank| sorted[rank]));
    }

    #[test]
    fn cold_and_split_groups_match_sorting() -> Result<()> {
        let fractions = [0.0, 0.25, 0.5, 1.0];
        let evaluator = create_evaluator(fractions.map(Quantile).to_vec(), DataType::Float64);
        let get_first = |column: &ArrayRef| column.as_primitive::<Float64Type>().value(0);
        for count in 1..40 {
            let values = generate_values(count);
            let (sorted, row_count) = (sort_values(&values), values.len());
            let expected = fractions.map(|fraction| {
                let rank = fraction * (row_count - 1) as f64;
                let (low, high) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
                low + (high - low) * rank.fract()
            });

            let cold = evaluator.evaluate_groups(&create_chunk(&values), &vec![0; row_count], 1)?;
            assert_eq!(cold.iter().map(get_first).collect::<Vec<_>>(), expected);

            let mut split_results = Vec::new();
            for (index, split) in sorted.chunks(3).enumerate() {
                let reversed: Vec<_> = split.iter().rev().copied().collect();
                let row_range = 3 * index..3 * index + split.len();
                let chunks = [create_chunk(&reversed)];
                split_results.push(evaluator.evaluate_split(&chunks, row_range, row_count)?);
            }
            let hot = evaluator.merge_splits(&Chunk::concat(&split_results)?, row_count)?;
            assert_eq!(hot.iter().map(get_first).collect::<Vec<_>>(), expected);
        }
        Ok(())
    }

    #[test]
    fn decimal_interpolation_does_not_overflow() {
        let max = 10_i128.pow(38) - 1;
        assert_eq!(Decimal128Type::interpolate(-max, max, WEIGHT_STEPS / 2), 0);
        assert_eq!(Decimal128Type::interpolate(0, max, WEIGHT_STEPS / 2), max / 2);
    }
}
