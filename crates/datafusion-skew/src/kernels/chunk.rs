//! A record batch without a schema.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, MAX_INLINE_VIEW_LEN, RecordBatch, RecordBatchOptions,
    UInt32Array,
};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::{CastOptions, FilterBuilder, cast_with_options};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion_skew_core::{DataSize, sample_stratified_indices};
use futures::stream::BoxStream;

use super::byte_view;
use super::compact::compact_views;
use super::widen::needs_narrowing;

/// The chunks of one partition.
pub(crate) type ChunkStream = BoxStream<'static, Result<Chunk>>;

/// Columns of equal length, without a schema. Inside an operator, the key columns come first.
#[derive(Debug, Clone, Default)]
pub(crate) struct Chunk {
    pub(crate) columns: Vec<ArrayRef>,
    pub(crate) row_count: usize,
}

impl Chunk {
    pub(crate) fn new(columns: Vec<ArrayRef>, row_count: usize) -> Self {
        Self { columns, row_count }
    }

    /// Evaluates `expressions` on `batch`, giving one column for each expression.
    pub(crate) fn from_expressions(
        expressions: &[PhysicalExprRef],
        batch: &RecordBatch,
    ) -> Result<Self> {
        let row_count = batch.num_rows();
        let columns = expressions.iter().map(|expr| expr.evaluate(batch)?.into_array(row_count));
        Ok(Self::new(columns.collect::<Result<_>>()?, row_count))
    }

    /// Concatenates `chunks` in order. If there are none, the result has no columns.
    pub(crate) fn concat(chunks: &[Self]) -> Result<Self> {
        if let [only] = chunks {
            return Ok(only.clone());
        }
        let column_count = chunks.first().map_or(0, |chunk| chunk.columns.len());
        let columns = (0..column_count).map(|index| Self::concat_column(chunks, index));
        Ok(Self::new(
            columns.collect::<Result<_>>()?,
            chunks.iter().map(|chunk| chunk.row_count).sum(),
        ))
    }

    /// Concatenates column `index` of each of `chunks`.
    pub(crate) fn concat_column(chunks: &[Self], index: usize) -> Result<ArrayRef> {
        let arrays: Vec<_> = chunks.iter().map(|chunk| chunk.columns[index].as_ref()).collect();
        byte_view::concat(&arrays)
    }

    /// Applies `transform`, which must return `row_count` rows, to each column.
    fn map_columns(
        &self,
        row_count: usize,
        transform: impl Fn(&ArrayRef) -> Result<ArrayRef>,
    ) -> Result<Self> {
        Ok(Self::new(self.columns.iter().map(transform).collect::<Result<_>>()?, row_count))
    }

    /// Returns the rows at `indices`.
    pub(crate) fn take(&self, indices: impl Into<UInt32Array>) -> Result<Self> {
        let indices = indices.into();
        self.map_columns(indices.len(), |column| byte_view::take(column, &indices))
    }

    /// Returns the rows that are set in `mask`. Nothing is copied if all are set.
    pub(crate) fn select_rows(&self, mask: &BooleanBuffer) -> Result<Self> {
        if mask.count_set_bits() == self.row_count {
            Ok(self.clone())
        } else {
            self.take(get_set_indices(mask))
        }
    }

    /// Returns a mask of the rows that have no NULL in any column, or `None` if no row has a NULL.
    pub(crate) fn get_non_null_mask(&self) -> Option<BooleanBuffer> {
        let nulls = self.columns.iter().filter_map(|column| column.logical_nulls());
        let nulls = nulls.filter(|nulls| nulls.null_count() > 0).map(|nulls| nulls.into_inner());
        nulls.reduce(|combined, valid| &combined & &valid)
    }

    /// Returns the rows for which `predicate` is true.
    pub(crate) fn filter(&self, predicate: &BooleanArray) -> Result<Self> {
        let filter = FilterBuilder::new(predicate).optimize().build();
        self.map_columns(filter.count(), |column| Ok(filter.filter(column)?))
    }

    /// Returns `row_count` rows from `offset`, without copying.
    pub(crate) fn slice(&self, offset: usize, row_count: usize) -> Self {
        Self::new(
            self.columns.iter().map(|column| column.slice(offset, row_count)).collect(),
            row_count,
        )
    }

    /// Returns consecutive slices of at most `max_row_count` rows.
    pub(crate) fn into_slices(self, max_row_count: usize) -> impl Iterator<Item = Self> {
        (0..self.row_count)
            .step_by(max_row_count)
            .map(move |offset| self.slice(offset, max_row_count.min(self.row_count - offset)))
    }

    /// Appends `columns`, which must have the same row count.
    pub(crate) fn append_columns(mut self, columns: impl IntoIterator<Item = ArrayRef>) -> Self {
        self.columns.extend(columns);
        self
    }

    /// Returns the first `column_count` columns.
    pub(crate) fn take_columns(&self, column_count: usize) -> Self {
        Self::new(self.columns[..column_count].to_vec(), self.row_count)
    }

    /// Returns all but the first `column_count` columns.
    pub(crate) fn skip_columns(&self, column_count: usize) -> Self {
        Self::new(self.columns[column_count..].to_vec(), self.row_count)
    }

    /// Copies the bytes of string views, so that the chunk no longer references their source
    /// buffers.
    pub(crate) fn compact(mut self) -> Self {
        self.columns.iter_mut().for_each(|column| *column = compact_views(column));
        self
    }

    /// Returns the row count and the estimated bytes; see [`estimate_data_size`].
    pub(crate) fn estimate_size(&self) -> DataSize {
        estimate_data_size(&self.columns, self.row_count)
    }

    /// Casts the leading columns that were [widened](crate::widen) back to `declared_types`.
    /// Returns consecutive slices, each short enough to fit those types.
    pub(crate) fn narrow<'a>(
        self,
        declared_types: impl IntoIterator<Item = &'a DataType>,
    ) -> Result<Vec<Self>> {
        let casts = declared_types.into_iter().take(self.columns.len()).enumerate();
        let casts: Vec<_> = casts
            .filter(|&(index, declared)| needs_narrowing(self.columns[index].data_type(), declared))
            .collect();
        let options = CastOptions { safe: false, ..CastOptions::default() };
        let (mut pending, mut slices) = (vec![self], Vec::new());
        while let Some(chunk) = pending.pop() {
            let narrowed = casts.iter().try_fold(chunk.clone(), |mut chunk, &(index, declared)| {
                chunk.columns[index] =
                    cast_with_options(&chunk.columns[index], declared, &options)?;
                Ok(chunk)
            });
            match (narrowed, chunk.row_count / 2) {
                (Ok(narrowed), _) => slices.push(narrowed),
                (Err(error), 0) => return Err(error),
                (Err(_), half) => {
                    pending
                        .extend([chunk.slice(half, chunk.row_count - half), chunk.slice(0, half)]);
                }
            }
        }
        Ok(slices)
    }

    /// [`Self::narrow`], to the types of `schema`.
    pub(crate) fn narrow_to_schema(self, schema: &Schema) -> Result<Vec<Self>> {
        self.narrow(schema.fields().iter().map(|field| field.data_type()))
    }

    /// Converts the rows to `schema`. There are several batches only if a widened column needs that.
    pub(crate) fn into_batches(self, schema: &SchemaRef) -> Result<Vec<RecordBatch>> {
        self.narrow_to_schema(schema)?.into_iter().map(|slice| slice.into_batch(schema)).collect()
    }

    /// Applies `evaluate` to the rows as [partial batches](Self::into_partial_batch) with the types
    /// of `schema`, and concatenates the results.
    pub(crate) fn map_batches(
        self,
        schema: &Schema,
        evaluate: impl Fn(&RecordBatch) -> Result<Self>,
    ) -> Result<Self> {
        let slices = self.narrow_to_schema(schema)?.into_iter();
        let results = slices.map(|slice| evaluate(&slice.into_partial_batch(schema)?));
        Self::concat(&results.collect::<Result<Vec<_>>>()?)
    }

    /// Converts the chunk to a batch, and fails if the columns do not match `schema`.
    pub(crate) fn into_batch(self, schema: &SchemaRef) -> Result<RecordBatch> {
        let options = RecordBatchOptions::new().with_row_count(Some(self.row_count));
        Ok(RecordBatch::try_new_with_options(Arc::clone(schema), self.columns, &options)?)
    }

    /// Converts the chunk to a batch for expressions that read only some columns of `schema`. The
    /// unread columns may have any type.
    pub(crate) fn into_partial_batch(self, schema: &Schema) -> Result<RecordBatch> {
        let fields = schema.fields().iter().zip(&self.columns).map(|(field, column)| {
            Field::clone(field).with_data_type(column.data_type().clone()).with_nullable(true)
        });
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        self.into_batch(&schema)
    }
}

/// Returns the indices of the set bits of `mask`.
pub(crate) fn get_set_indices(mask: &BooleanBuffer) -> Vec<u32> {
    let (mut indices, mut set_bits) = (vec![0; mask.count_set_bits()], mask.set_indices_u32());
    indices.fill_with(|| set_bits.next().unwrap_or_default());
    indices
}

/// Returns the bytes of `views` and of their out-of-line strings, estimated from a sample.
fn estimate_view_bytes(views: &[u128]) -> usize {
    const SAMPLE_SIZE: usize = 64;
    let lengths =
        sample_stratified_indices(views.len(), SAMPLE_SIZE, 0).map(|row| views[row] as u32);
    let out_of_line_bytes: usize =
        lengths.filter(|&length| length > MAX_INLINE_VIEW_LEN).map(|length| length as usize).sum();
    size_of_val(views) + out_of_line_bytes * views.len() / views.len().clamp(1, SAMPLE_SIZE)
}

/// Estimates the size of `columns`. An array that appears twice is counted once, and a slice or a
/// string view counts only the bytes that it references.
pub(crate) fn estimate_data_size(columns: &[ArrayRef], row_count: usize) -> DataSize {
    let estimate_bytes = |column: &ArrayRef| match column.data_type() {
        DataType::Utf8View => estimate_view_bytes(column.as_string_view().views()),
        DataType::BinaryView => estimate_view_bytes(column.as_binary_view().views()),
        other => match other.primitive_width() {
            Some(width) => width * row_count,
            None => (column.to_data().get_slice_memory_size())
                .unwrap_or_else(|_| column.get_buffer_memory_size()),
        },
    };
    let is_first_occurrence =
        |index: usize| !columns[..index].iter().any(|c| Arc::ptr_eq(c, &columns[index]));
    let byte_count: usize = (0..columns.len())
        .filter(|&i| is_first_occurrence(i))
        .map(|i| estimate_bytes(&columns[i]))
        .sum();
    DataSize { row_count: row_count as u64, byte_count: byte_count as u64 }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::Int32Array;

    use super::*;

    fn create_column(values: &[Option<i32>]) -> ArrayRef {
        Arc::new(Int32Array::from(values.to_vec()))
    }

    #[test]
    fn non_null_mask_selects_rows_without_a_null_in_any_column() {
        let columns = vec![
            create_column(&[None, Some(1), Some(2)]),
            create_column(&[Some(3), Some(4), None]),
        ];
        let chunk = Chunk::new(columns, 3);
        let mask = chunk.get_non_null_mask().unwrap();
        assert_eq!(get_set_indices(&mask), [1]);
        let selected = chunk.select_rows(&mask).unwrap();
        assert_eq!(selected.columns, [create_column(&[Some(1)]), create_column(&[Some(4)])]);
        assert!(selected.get_non_null_mask().is_none());
    }

    #[test]
    fn slices_concatenate_to_the_original_chunk() {
        let chunk = Chunk::new(vec![create_column(&[Some(1), None, Some(3), None, Some(5)])], 5);
        let slices: Vec<_> = chunk.clone().into_slices(2).collect();
        assert_eq!(slices.iter().map(|slice| slice.row_count).collect::<Vec<_>>(), [2, 2, 1]);
        assert_eq!(Chunk::concat(&slices).unwrap().columns, chunk.columns);
    }

    #[test]
    fn size_counts_a_repeated_column_once() {
        let column = create_column(&[Some(1), Some(2)]);
        assert_eq!(
            estimate_data_size(&[Arc::clone(&column), column], 2),
            DataSize { row_count: 2, byte_count: 8 }
        );
    }
}
