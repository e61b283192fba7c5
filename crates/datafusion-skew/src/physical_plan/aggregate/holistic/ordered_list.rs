//! `array_agg` and `string_agg` with an `ORDER BY`.
//!
//! A hot group is range-partitioned by the sort key. Each split is sorted independently, and the
//! splits are concatenated.

use std::fmt::Write;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, LargeStringBuilder, ListArray};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::{Result, exec_err};

use super::HolisticEvaluator;
use crate::kernels::Chunk;
use crate::shuffle::{HotKeyPartitioning, PeerPolicy};
use crate::sort::{GroupedRowIndices, PrefixSorter};

/// The result that a call builds from its sorted values.
#[derive(Debug, Clone)]
pub(crate) enum ListOutput {
    /// For `array_agg`: a list with this item field.
    List(FieldRef),
    /// For `string_agg`: the non-NULL values, joined by this delimiter.
    JoinedString(String),
}

/// Evaluates the list calls that share an `ORDER BY`. The value columns start with the sort keys.
#[derive(Debug)]
pub(crate) struct OrderedListEvaluator {
    pub(crate) sorter: PrefixSorter,
    /// For each call, the index of its value column and the kind of its result.
    pub(crate) calls: Vec<(usize, ListOutput)>,
}

impl OrderedListEvaluator {
    /// Sorts each group of `grouped_rows`, and returns each call's value column in that order. It
    /// consumes the row indices of `grouped_rows`, and leaves its offsets.
    fn sort_values(&self, values: &Chunk, grouped_rows: &mut GroupedRowIndices) -> Result<Chunk> {
        self.sorter.sort_groups(&values.columns, grouped_rows, 2)?;
        let call_columns =
            self.calls.iter().map(|(column, _)| Arc::clone(&values.columns[*column]));
        Chunk::new(call_columns.collect(), values.row_count)
            .take(std::mem::take(&mut grouped_rows.row_indices))
    }

    /// Builds each call's result from its column of `sorted`, with one row for each range in
    /// `groups`.
    fn build_results(
        &self,
        sorted: Chunk,
        groups: impl Iterator<Item = Range<usize>> + Clone,
    ) -> Result<Vec<ArrayRef>> {
        let build_result = |(values, (_, output)): (ArrayRef, &(usize, ListOutput))| match output {
            ListOutput::List(item) => build_list_array(values, item, groups.clone()),
            ListOutput::JoinedString(delimiter) => join_strings(&values, delimiter, groups.clone()),
        };
        sorted.columns.into_iter().zip(&self.calls).map(build_result).collect()
    }
}

/// Returns one list for each of the consecutive ranges in `groups`, or NULL if the range is empty.
fn build_list_array(
    values: ArrayRef,
    item: &FieldRef,
    groups: impl Iterator<Item = Range<usize>> + Clone,
) -> Result<ArrayRef> {
    if i32::try_from(values.len()).is_err() {
        return exec_err!(
            "array_agg has {} values; a list holds at most {}",
            values.len(),
            i32::MAX
        );
    }
    let offsets = OffsetBuffer::from_lengths(groups.clone().map(|group| group.len()));
    let nulls = NullBuffer::from_iter(groups.map(|group| !group.is_empty()));
    // The values may have been widened.
    let item = item.as_ref().clone().with_data_type(values.data_type().clone());
    Ok(Arc::new(ListArray::try_new(Arc::new(item), offsets, values, Some(nulls))?))
}

/// Joins the non-NULL `values` in each of the consecutive ranges in `groups`. A range without any
/// gives NULL.
fn join_strings(
    values: &ArrayRef,
    delimiter: &str,
    groups: impl Iterator<Item = Range<usize>>,
) -> Result<ArrayRef> {
    let values = cast(values, &DataType::Utf8View)?;
    let (mut values, mut builder) = (values.as_string_view().iter(), LargeStringBuilder::new());
    for group in groups {
        let mut separator = None;
        for value in values.by_ref().take(group.len()).flatten() {
            builder.write_str(separator.replace(delimiter).unwrap_or_default())?;
            builder.write_str(value)?;
        }
        builder.append_option(separator.map(|_| ""));
    }
    Ok(Arc::new(builder.finish()))
}

impl HolisticEvaluator for OrderedListEvaluator {
    fn hot_key_partitioning(&self) -> HotKeyPartitioning {
        HotKeyPartitioning::Range(self.sorter.clone(), PeerPolicy::AllowSplit)
    }

    fn evaluate_groups(
        &self,
        values: &Chunk,
        group_ids: &[u32],
        group_count: usize,
    ) -> Result<Vec<ArrayRef>> {
        let mut grouped_rows = GroupedRowIndices::new(group_ids, group_count);
        self.build_results(
            self.sort_values(values, &mut grouped_rows)?,
            grouped_rows.group_ranges(),
        )
    }

    fn evaluate_split(&self, values: &[Chunk], _: Range<usize>, _: usize) -> Result<Chunk> {
        let values = Chunk::concat(values)?;
        self.sort_values(&values, &mut GroupedRowIndices::from_single_group(values.row_count))
    }

    fn merge_splits(&self, split_results: &Chunk, _: usize) -> Result<Vec<ArrayRef>> {
        self.build_results(split_results.clone(), std::iter::once(0..split_results.row_count))
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::StringArray;

    use super::*;

    #[test]
    fn joining_strings_skips_nulls_and_keeps_empty_strings() -> Result<()> {
        let strings = vec![None, Some("a"), None, Some("b"), None, Some(""), Some("")];
        let values: ArrayRef = Arc::new(StringArray::from(strings));
        let joined = join_strings(&values, "+", [0..4, 4..4, 4..5, 5..7].into_iter())?;
        let actual: Vec<_> = joined.as_string::<i64>().iter().collect();
        assert_eq!(actual, [Some("a+b"), None, None, Some("+")]);
        Ok(())
    }
}
