//! Binary search of a large key's build rows, for inequality and band conditions.
//!
//! The rows of a key are sorted by the build operand of the first comparison. Each other comparison
//! is searched through a monotonic envelope of its build operand: the prefix maximum for a lower
//! bound, or the suffix minimum for an upper bound. The envelope is sorted even if the values are
//! not, and no row outside the resulting range can match. The residual still tests the rows inside.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, DynComparator, UInt32Array};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::compute::{SortOptions, cast};
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::common::{JoinSide, Result};
use datafusion::logical_expr::Operator;

use super::residual::{JoinComparison, ResidualFilter};
use super::{BUILD, PROBE};
use crate::kernels::byte_view::take;
use crate::kernels::{Chunk, make_comparator};
use crate::sort::{GroupedRowIndices, PrefixSorter};

/// For a key with fewer rows, testing all of them is cheaper than a search.
pub(super) const MIN_SEARCH_ROWS: usize = 16;

const NULLS_FIRST: SortOptions = SortOptions { descending: false, nulls_first: true };
const NULLS_LAST: SortOptions = SortOptions { descending: false, nulls_first: false };

/// The comparisons of a residual by which each key's build rows are sorted and searched.
#[derive(Debug, Clone)]
pub(super) struct RangeSearch {
    residual: ResidualFilter,
    comparisons: Vec<JoinComparison>,
}

impl RangeSearch {
    /// Returns `None` if `comparisons` is empty.
    pub(super) fn new(residual: &ResidualFilter, comparisons: Vec<JoinComparison>) -> Option<Self> {
        (!comparisons.is_empty()).then(|| Self { residual: residual.clone(), comparisons })
    }

    /// Sorts each key of `grouped_rows` that has at least [`MIN_SEARCH_ROWS`] rows, and returns one
    /// search column for each comparison, in the resulting row order. Returns `None` if a build
    /// operand cannot be evaluated.
    pub(super) fn sort_build_rows(
        &self,
        payload: &Chunk,
        grouped_rows: &mut GroupedRowIndices,
    ) -> Result<Option<Chunk>> {
        let Some(values) = self.evaluate_operands(BUILD, payload) else { return Ok(None) };
        PrefixSorter(vec![NULLS_FIRST]).sort_groups(&values, grouped_rows, MIN_SEARCH_ROWS)?;
        let columns = values.iter().zip(&self.comparisons).enumerate().map(
            |(index, (values, comparison))| {
                let mut rows = grouped_rows.row_indices.clone();
                if index > 0 {
                    let is_lower_bound = matches!(comparison.op, Operator::Gt | Operator::GtEq);
                    let compare = make_comparator(
                        values,
                        values,
                        if is_lower_bound { NULLS_FIRST } else { NULLS_LAST },
                    )?;
                    for range in
                        grouped_rows.group_ranges().filter(|range| range.len() >= MIN_SEARCH_ROWS)
                    {
                        match is_lower_bound {
                            true => replace_with_running_extreme(
                                rows[range].iter_mut(),
                                &compare,
                                Ordering::Greater,
                            ),
                            false => replace_with_running_extreme(
                                rows[range].iter_mut().rev(),
                                &compare,
                                Ordering::Less,
                            ),
                        }
                    }
                }
                take(values, &UInt32Array::from(rows))
            },
        );
        Ok(Some(Chunk::new(columns.collect::<Result<_>>()?, payload.row_count)))
    }

    /// Prepares to search `search_columns` for the rows of a probe `payload`. Returns `None` if a
    /// probe operand cannot be evaluated.
    pub(super) fn create_searcher(
        &self,
        search_columns: &Chunk,
        payload: &Chunk,
    ) -> Result<Option<BatchRangeSearcher>> {
        let Some(values) = self.evaluate_operands(PROBE, payload) else { return Ok(None) };
        let mut searcher = BatchRangeSearcher {
            comparators: Vec::new(),
            build_nulls: search_columns.columns[0].logical_nulls(),
            probe_nulls: None,
        };
        for ((build, probe), JoinComparison { op, .. }) in
            search_columns.columns.iter().zip(values).zip(&self.comparisons)
        {
            let is_lower_bound = matches!(op, Operator::Gt | Operator::GtEq);
            let options = if is_lower_bound { NULLS_FIRST } else { NULLS_LAST };
            searcher.comparators.push((*op, make_comparator(build, &probe, options)?));
            searcher.probe_nulls =
                NullBuffer::union(searcher.probe_nulls.as_ref(), probe.logical_nulls().as_ref());
        }
        Ok(Some(searcher))
    }

    /// Evaluates the operand on `side` of each comparison. For a band condition, the probe operand
    /// is offset by the band width plus a margin for rounding, so that no match is excluded.
    fn evaluate_operands(&self, side: JoinSide, payload: &Chunk) -> Option<Vec<ArrayRef>> {
        let values =
            self.comparisons.iter().map(|JoinComparison { build, op, probe, band_width }| {
                let values = self.residual.evaluate_operand(
                    if side == BUILD { build } else { probe },
                    side,
                    payload,
                )?;
                match band_width {
                    None => Some(values),
                    Some(_) if side == BUILD => cast_to_float64(&values),
                    Some(band_width) => {
                        let relative_error =
                            if *values.data_type() == DataType::Float32 { 1e-6 } else { 1e-14 };
                        let direction = if *op == Operator::GtEq { -1.0 } else { 1.0 };
                        let compute_bound = |value: f64| {
                            value
                                + direction
                                    * (band_width
                                        + relative_error * (value.abs() + band_width.abs()))
                        };
                        Some(Arc::new(
                            cast_to_float64(&values)?
                                .as_primitive::<Float64Type>()
                                .unary::<_, Float64Type>(compute_bound),
                        ) as _)
                    }
                }
            });
        values.collect()
    }
}

/// Casts `numbers` to `Float64`. Returns `None` if they are integers so large that their difference
/// could wrap around.
fn cast_to_float64(numbers: &ArrayRef) -> Option<ArrayRef> {
    let floats = cast(numbers, &DataType::Float64).ok()?;
    if numbers.data_type().is_integer() {
        let limit = 2f64.powi(8 * numbers.data_type().primitive_width()? as i32 - 2);
        if floats.as_primitive::<Float64Type>().iter().flatten().any(|value| value.abs() >= limit) {
            return None;
        }
    }
    Some(floats)
}

/// Replaces each of `rows` by the row with the running maximum, if `extreme` is `Greater`, or the
/// running minimum, if it is `Less`.
fn replace_with_running_extreme<'a>(
    rows: impl Iterator<Item = &'a mut u32>,
    compare: &DynComparator,
    extreme: Ordering,
) {
    let mut extreme_row: Option<u32> = None;
    for row in rows {
        *row = extreme_row
            .filter(|&extreme_row| compare(extreme_row as usize, *row as usize) == extreme)
            .unwrap_or(*row);
        extreme_row = Some(*row);
    }
}

/// Narrows a key's range of build rows for each row of one probe batch.
pub(super) struct BatchRangeSearcher {
    /// Each comparison's operator, and a comparator of a build row with a probe row.
    comparators: Vec<(Operator, DynComparator)>,
    build_nulls: Option<NullBuffer>,
    probe_nulls: Option<NullBuffer>,
}

impl BatchRangeSearcher {
    /// Returns the subranges of `build_rows`, the sorted rows of one key, that can match
    /// `probe_row`. The second is empty unless the operator is `<>`.
    pub(super) fn narrow_range(
        &self,
        probe_row: usize,
        mut build_rows: Range<u32>,
    ) -> [Range<u32>; 2] {
        let mut second_range = 0..0;
        if self.probe_nulls.as_ref().is_some_and(|nulls| nulls.is_null(probe_row)) {
            return [0..0, second_range];
        }
        if let Some(nulls) = &self.build_nulls {
            build_rows.start = find_partition_point(&build_rows, |row| nulls.is_valid(row));
        }
        for (op, compare) in &self.comparators {
            let find_lower_bound = |build_rows: &Range<u32>| {
                find_partition_point(build_rows, |row| compare(row, probe_row).is_ge())
            };
            let find_upper_bound = |build_rows: &Range<u32>| {
                find_partition_point(build_rows, |row| compare(row, probe_row).is_gt())
            };
            match op {
                Operator::GtEq => build_rows.start = find_lower_bound(&build_rows),
                Operator::Gt => build_rows.start = find_upper_bound(&build_rows),
                Operator::LtEq => build_rows.end = find_upper_bound(&build_rows),
                Operator::Lt => build_rows.end = find_lower_bound(&build_rows),
                _ => {
                    (second_range, build_rows.end) = (
                        find_upper_bound(&build_rows)..build_rows.end,
                        find_lower_bound(&build_rows),
                    )
                }
            }
        }
        [build_rows, second_range]
    }
}

/// Returns the first of `rows` that satisfies `predicate`, or `rows.end`. The predicate must also
/// hold for every later row.
fn find_partition_point(rows: &Range<u32>, predicate: impl Fn(usize) -> bool) -> u32 {
    let Range { start: mut low, end: mut high } = *rows;
    while low < high {
        let middle = low.midpoint(high);
        (low, high) = if predicate(middle as usize) { (low, middle) } else { (middle + 1, high) };
    }
    low
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::Int64Array;
    use datafusion::arrow::datatypes::{Field, Schema};
    use datafusion::physical_expr::expressions::{binary, col};
    use datafusion::physical_expr::{PhysicalExprRef, conjunction};
    use datafusion::physical_plan::joins::utils::ColumnIndex;

    use super::*;

    /// Returns the conjunction of `column operator probe` over the build columns `low` and `high`.
    fn create_residual(conditions: &[(&str, Operator)]) -> ResidualFilter {
        let fields = ["low", "high", "probe"].map(|name| Field::new(name, DataType::Int64, true));
        let schema = Arc::new(Schema::new(fields.to_vec()));
        let create_comparison = |&(name, operator): &(&str, Operator)| -> PhysicalExprRef {
            let [build, probe] = [name, "probe"].map(|name| col(name, &schema).unwrap());
            binary(build, operator, probe, &schema).unwrap()
        };
        let expression = conjunction(conditions.iter().map(create_comparison));
        let columns =
            [(0, BUILD), (1, BUILD), (0, PROBE)].map(|(index, side)| ColumnIndex { index, side });
        ResidualFilter::new(expression, schema, columns.to_vec())
    }

    /// Returns, for each probe value, the build rows that the search keeps and those that match.
    fn search_and_scan(conditions: &[(&str, Operator)]) -> Vec<[Vec<u32>; 2]> {
        let low = (0..50).map(|row| (row % 7 != 0).then_some(row * 13 % 20));
        let high = (0..50).map(|row| (row % 9 != 0).then_some(row * 13 % 20 + row % 4));
        let build = Chunk::new(
            vec![Arc::new(Int64Array::from_iter(low)), Arc::new(Int64Array::from_iter(high))],
            50,
        );
        let probe_values = Int64Array::from_iter((-1..25).map(Some).chain([None]));
        let probe = Chunk::new(vec![Arc::new(probe_values)], 27);

        let residual = create_residual(conditions);
        let comparisons = match residual.to_single_comparison() {
            Some(comparison) => vec![comparison],
            None => residual.extract_range_conditions(),
        };
        let search = RangeSearch::new(&residual, comparisons).unwrap();
        let mut grouped_rows = GroupedRowIndices::from_single_group(build.row_count);
        let search_columns = search.sort_build_rows(&build, &mut grouped_rows).unwrap().unwrap();
        let sorted = build.take(grouped_rows.row_indices).unwrap();
        let searcher = search.create_searcher(&search_columns, &probe).unwrap().unwrap();
        let find_rows = |row: usize| -> [Vec<u32>; 2] {
            let pairs =
                sorted.clone().append_columns(probe.take(vec![row as u32; 50]).unwrap().columns);
            let matches = crate::kernels::get_set_indices(&residual.evaluate_pairs(pairs).unwrap());
            [searcher.narrow_range(row, 0..50).into_iter().flatten().collect(), matches]
        };
        (0..probe.row_count).map(find_rows).collect()
    }

    #[test]
    fn single_comparison_finds_exactly_the_matches() {
        for operator in
            [Operator::Lt, Operator::LtEq, Operator::Gt, Operator::GtEq, Operator::NotEq]
        {
            for [actual, expected] in search_and_scan(&[("low", operator)]) {
                assert_eq!(actual, expected, "operator={operator}");
            }
        }
    }

    #[test]
    fn envelopes_exclude_no_match() {
        let [low, high] = [("low", Operator::LtEq), ("high", Operator::Gt)];
        for conditions in [[low, high], [high, low]] {
            for [candidates, matches] in search_and_scan(&conditions) {
                assert!(matches.iter().all(|row| candidates.contains(row)), "{conditions:?}");
                assert!(candidates.len() < 50, "{conditions:?}");
            }
        }
    }
}
