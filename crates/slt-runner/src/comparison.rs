//! Compares query results as multisets of rows.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch, new_null_array};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::arrow::row::{RowConverter, Rows, SortField};
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::{Result, internal_err};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::{ExecutionPlan, collect};
use itertools::Itertools;

/// Floats within this relative error are equal: a sum's rounding depends on the order of its terms.
const RELATIVE_TOLERANCE: f64 = 1e-9;

/// Executes `plan` and collects its batches. The first batch is empty and has the plan's schema,
/// which [`find_difference`] requires.
pub async fn collect_with_schema(
    plan: Arc<dyn ExecutionPlan>,
    context: Arc<TaskContext>,
) -> Result<Vec<RecordBatch>> {
    let mut batches = vec![RecordBatch::new_empty(plan.schema())];
    batches.extend(collect(plan, context).await?);
    Ok(batches)
}

/// Describes the first difference between `expected` and `actual`, ignoring row order, or returns
/// `None` if they are equal. Each must have at least one batch, so that the schemas of empty
/// results are compared too.
pub fn find_difference(expected: &[RecordBatch], actual: &[RecordBatch]) -> Result<Option<String>> {
    let (Some(expected_batch), Some(actual_batch)) = (expected.first(), actual.first()) else {
        return internal_err!("`expected` and `actual` must each have a batch, for its schema");
    };
    if expected_batch.schema() != actual_batch.schema() {
        let (expected, actual) = (expected_batch.schema(), actual_batch.schema());
        return Ok(Some(format!("the columns {actual} where {expected} were expected")));
    }
    let count_rows =
        |batches: &[RecordBatch]| batches.iter().map(RecordBatch::num_rows).sum::<usize>();
    if count_rows(expected) != count_rows(actual) {
        return Ok(Some(format!(
            "{} rows where {} were expected",
            count_rows(actual),
            count_rows(expected)
        )));
    }
    let (expected, actual) = (SortedRows::new(expected)?, SortedRows::new(actual)?);
    for (&left, &right) in expected.sorted_indices.iter().zip(&actual.sorted_indices) {
        let mut float_columns = expected.float_columns.iter().zip(&actual.float_columns);
        let are_floats_equal =
            float_columns.all(|(a, b)| are_approximately_equal(a[left], b[right]));
        if !are_floats_equal
            || expected.non_float_rows.row(left) != actual.non_float_rows.row(right)
        {
            return Ok(Some(format!(
                "the row ({}) where ({}) was expected",
                actual.format_row(right)?,
                expected.format_row(left)?
            )));
        }
    }
    Ok(None)
}

/// Compares with [`RELATIVE_TOLERANCE`]. NULL equals NULL and NaN equals NaN, but −0.0 differs from
/// 0.0.
fn are_approximately_equal(a: Option<f64>, b: Option<f64>) -> bool {
    let Some((a, b)) = a.zip(b) else { return a.is_none() && b.is_none() };
    let scale = a.abs().min(b.abs());
    if a == b {
        return a.is_sign_negative() == b.is_sign_negative();
    }
    (a.is_nan() && b.is_nan())
        || (scale.is_finite() && (a - b).abs() <= RELATIVE_TOLERANCE * scale.max(1e-3))
}

/// A query result with a row order that rounding errors rarely change. Its batches are not
/// concatenated, because that could overflow offsets or dictionary keys.
struct SortedRows<'a> {
    batches: &'a [RecordBatch],
    /// The columns that are not floats, in Arrow's row format.
    non_float_rows: Rows,
    /// The values of each float column.
    float_columns: Vec<Vec<Option<f64>>>,
    /// Row indices, counted across all batches, in sorted order.
    sorted_indices: Vec<usize>,
}

impl<'a> SortedRows<'a> {
    fn new(batches: &'a [RecordBatch]) -> Result<Self> {
        let schema = batches[0].schema();
        let get_type = |index: usize| schema.field(index).data_type();
        let (float_indices, non_float_indices): (Vec<_>, Vec<_>) =
            (0..schema.fields().len()).partition(|&index| get_type(index).is_floating());
        // The row format needs at least one column, so a placeholder column is appended.
        let types =
            non_float_indices.iter().map(|&index| get_type(index)).chain([&DataType::Boolean]);
        let converter = RowConverter::new(types.cloned().map(SortField::new).collect())?;
        let mut non_float_rows = converter.empty_rows(0, 0);
        let mut float_columns: Vec<Vec<Option<f64>>> = vec![Vec::new(); float_indices.len()];
        for batch in batches.iter().filter(|batch| batch.num_rows() > 0) {
            let columns = non_float_indices.iter().map(|&index| Arc::clone(batch.column(index)));
            let placeholder = new_null_array(&DataType::Boolean, batch.num_rows());
            converter.append(&mut non_float_rows, &columns.chain([placeholder]).collect_vec())?;
            for (values, &index) in float_columns.iter_mut().zip(&float_indices) {
                let column = cast(batch.column(index), &DataType::Float64)?;
                values.extend(column.as_primitive::<Float64Type>());
            }
        }
        let get_float_keys = |row: usize| {
            // All NaN bit patterns get the same sort key.
            let values = float_columns.iter().map(|values| values[row]);
            let values = values.map(|value| value.map(|x| if x.is_nan() { f64::NAN } else { x }));
            let rounded = values.clone().map(|value| value.map(|x| f64::from(x as f32) + 0.0));
            rounded.chain(values).map(|value| value.map(f64::to_bits)).collect_vec()
        };
        let sorted_indices = (0..non_float_rows.num_rows())
            .sorted_by_cached_key(|&row| (non_float_rows.row(row), get_float_keys(row)))
            .collect();
        Ok(Self { batches, non_float_rows, float_columns, sorted_indices })
    }

    fn format_row(&self, mut row: usize) -> Result<String> {
        let mut batches = self.batches;
        while row >= batches[0].num_rows() {
            row -= batches[0].num_rows();
            batches = &batches[1..];
        }
        let options = FormatOptions::default().with_null("NULL");
        let format_cell = |column: &ArrayRef| {
            Ok(format!("{:?}", ArrayFormatter::try_new(column, &options)?.value(row).to_string()))
        };
        Ok(batches[0].columns().iter().map(format_cell).collect::<Result<Vec<_>>>()?.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::{Float64Array, Int32Array};

    use super::*;

    fn are_different(expected: (Vec<i32>, Vec<f64>), actual: (Vec<i32>, Vec<f64>)) -> bool {
        let batch = |(keys, sums): (Vec<i32>, Vec<f64>)| {
            let (keys, sums) =
                (Arc::new(Int32Array::from(keys)), Arc::new(Float64Array::from(sums)));
            RecordBatch::try_from_iter([("key", keys as ArrayRef), ("sum", sums)]).unwrap()
        };
        find_difference(&[batch(expected)], &[batch(actual)]).unwrap().is_some()
    }

    #[test]
    fn row_order_and_rounding_errors_are_ignored() {
        assert!(!are_different(
            (vec![1, 2], vec![0.3, f64::NAN]),
            (vec![2, 1], vec![f64::NAN, 0.1 + 0.2])
        ));
    }

    #[test]
    fn duplicate_counts_and_values_are_compared() {
        assert!(are_different((vec![1, 1, 2], vec![0.0; 3]), (vec![1, 2, 2], vec![0.0; 3])));
        assert!(are_different((vec![1], vec![1.0]), (vec![1], vec![1.0001])));
        assert!(are_different((vec![1], vec![f64::INFINITY]), (vec![1], vec![1.0])));
        assert!(are_different((vec![1], vec![0.0]), (vec![1], vec![-0.0])));
    }

    #[test]
    fn schemas_of_empty_results_are_compared() {
        let create_empty = |data_type| {
            [RecordBatch::try_from_iter([("key", new_null_array(&data_type, 0))]).unwrap()]
        };
        let (integers, strings) = (create_empty(DataType::Int32), create_empty(DataType::Utf8));
        assert!(find_difference(&integers, &strings).unwrap().is_some());
        assert!(find_difference(&integers, &[]).is_err());
    }
}
