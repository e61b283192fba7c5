//! Concatenates chunks in parallel.

use std::sync::Arc;

use bytes::BytesMut;
use datafusion::arrow::array::{Array, ArrayData, ArrayRef, make_array};
use datafusion::arrow::buffer::{Buffer, NullBuffer, ScalarBuffer};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use itertools::Itertools;

use super::context::OperatorContext;
use crate::kernels::Chunk;
use crate::kernels::byte_view::{self, DataBufferSet};

/// A column with fewer batches than this is copied by one task.
const MIN_PARALLEL_COPY_BATCHES: usize = 16;

/// The part of a concatenation that one task performs.
enum CopyJob {
    /// Concatenates a whole column, given as one single-column chunk for each source array.
    WholeColumn(Vec<Chunk>),
    /// Copies source value buffers into their range of the output buffer. A buffer of views is
    /// paired with the output index of its array's first data buffer, and any other with 0.
    BufferRange(Vec<(Buffer, u32)>, BytesMut),
}

/// The output of the [`CopyJob`] variant of the same name.
enum CopyResult {
    WholeColumn(ArrayRef),
    BufferRange(BytesMut),
}

/// What is needed, besides the results of its jobs, to construct an output column.
struct ColumnMetadata {
    data_type: DataType,
    nulls: Option<NullBuffer>,
    /// The data buffers that the column's views point into.
    data_buffers: Vec<Buffer>,
    job_count: usize,
}

/// Concatenates `chunks`, which must not be empty, as the stage `stage_name`.
///
/// Columns are copied in parallel, and so are the ranges of a long column of fixed-width values or
/// views.
pub(crate) async fn concat_parallel(
    context: &OperatorContext,
    stage_name: &str,
    chunks: Vec<Chunk>,
) -> Result<Chunk> {
    let row_count: usize = chunks.iter().map(|chunk| chunk.row_count).sum();
    if chunks.len() == 1 || row_count < context.memory.batches_to_rows(1) {
        return Chunk::concat(&chunks);
    }
    let mut reservation = context.memory.new_reservation();
    reservation
        .resize(chunks.iter().map(|chunk| chunk.estimate_size().byte_count as usize).sum())?;
    let mut jobs = Vec::new();
    let column_metadata = (0..chunks[0].columns.len()).map(|index| {
        let arrays = chunks.iter().map(|chunk| &chunk.columns[index]).collect_vec();
        plan_column_copy(context, &arrays, row_count, &mut jobs)
    });
    let column_metadata = column_metadata.collect_vec();
    drop(chunks);

    let mut results =
        context.stages.map_parallel(stage_name, jobs, CopyJob::copy_values).await?.into_iter();
    let build_column = |ColumnMetadata { data_type, nulls, data_buffers, job_count }| {
        let mut values = BytesMut::new();
        for result in results.by_ref().take(job_count) {
            match result {
                CopyResult::WholeColumn(column) => return column,
                // Adjacent ranges of one allocation are rejoined without a copy.
                CopyResult::BufferRange(range) => values.unsplit(range),
            }
        }
        let data = ArrayData::builder(data_type).len(row_count).nulls(nulls).align_buffers(true);
        let data = data.add_buffer(values.freeze().into()).add_buffers(data_buffers);
        // SAFETY: the values and NULLs are the concatenation of valid arrays of this type, and the
        // buffer index of each out-of-line view has been shifted to refer to the same buffer as
        // before. Validating every string again would be serial, and slower than the copy.
        make_array(unsafe { data.build_unchecked() })
    };
    Ok(Chunk::new(column_metadata.into_iter().map(build_column).collect(), row_count))
}

/// Appends to `jobs` the jobs that concatenate `arrays`, which have `row_count` rows in total.
fn plan_column_copy(
    context: &OperatorContext,
    arrays: &[&ArrayRef],
    row_count: usize,
    jobs: &mut Vec<(u64, CopyJob)>,
) -> ColumnMetadata {
    let (data_type, first_job) = (arrays[0].data_type().clone(), jobs.len());
    let is_view = matches!(data_type, DataType::Utf8View | DataType::BinaryView);
    let width = data_type.primitive_width().or(is_view.then_some(size_of::<u128>()));
    let has_single_type = arrays.iter().all(|array| *array.data_type() == data_type);
    let Some(width) = width.filter(|_| {
        has_single_type && row_count >= context.memory.batches_to_rows(MIN_PARALLEL_COPY_BATCHES)
    }) else {
        let chunks = arrays.iter().map(|&array| Chunk::new(vec![Arc::clone(array)], array.len()));
        jobs.push((row_count as u64, CopyJob::WholeColumn(chunks.collect())));
        return ColumnMetadata { data_type, nulls: None, data_buffers: Vec::new(), job_count: 1 };
    };

    let mut data_buffers = DataBufferSet::default();
    let values = arrays.iter().map(|array| match byte_view::get_view_parts(array) {
        Some((views, array_buffers)) => {
            (views.into_inner(), data_buffers.add_buffers(&array_buffers))
        }
        None => {
            let data = array.to_data();
            (data.buffers()[0].slice_with_length(data.offset() * width, data.len() * width), 0)
        }
    });
    let values = values.collect_vec();
    let mut buffer = BytesMut::with_capacity(row_count * width);
    for values in values.chunks(values.len().div_ceil(4 * context.policy.partition_count)) {
        let byte_count = values.iter().map(|(values, _)| values.len()).sum();
        let remaining = buffer.split_off(byte_count);
        let range = std::mem::replace(&mut buffer, remaining);
        jobs.push(((byte_count / width) as u64, CopyJob::BufferRange(values.to_vec(), range)));
    }
    let nulls = byte_view::concat_nulls(&arrays.iter().map(|array| array.as_ref()).collect_vec());
    ColumnMetadata {
        data_type,
        nulls,
        data_buffers: data_buffers.buffers,
        job_count: jobs.len() - first_job,
    }
}

impl CopyJob {
    /// Performs the copy.
    fn copy_values(self) -> Result<CopyResult> {
        let (arrays, mut range) = match self {
            Self::WholeColumn(arrays) => {
                return Ok(CopyResult::WholeColumn(Chunk::concat_column(&arrays, 0)?));
            }
            Self::BufferRange(arrays, range) => (arrays, range),
        };
        for (mut values, first_buffer_index) in arrays {
            if first_buffer_index > 0 {
                values = Buffer::from_vec(
                    byte_view::shift_buffer_indices(
                        &ScalarBuffer::from(values),
                        first_buffer_index,
                    )
                    .collect(),
                );
            }
            range.extend_from_slice(&values);
        }
        Ok(CopyResult::BufferRange(range))
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::{BooleanArray, Int32Array, StringArray, StringViewArray};
    use datafusion::arrow::compute::concat;

    use super::*;

    /// Returns a sliced chunk with NULLs, and a column for each way of copying.
    fn create_chunk(first_value: i32, row_count: usize) -> Chunk {
        let values = (first_value..)
            .take(row_count + 1)
            .map(|value| (value % 5 != 0).then_some(value))
            .collect_vec();
        let strings = values
            .iter()
            .map(|value| value.map(|value| format!("{value},").repeat(value as usize % 8)))
            .collect_vec();
        let booleans = values.iter().map(|value| value.map(|value| value % 2 == 0)).collect_vec();
        let columns: Vec<ArrayRef> = vec![
            Arc::new(Int32Array::from(values)),
            Arc::new(StringViewArray::from(strings.clone())),
            Arc::new(StringArray::from(strings)),
            Arc::new(BooleanArray::from(booleans)),
        ];
        Chunk::new(columns, row_count + 1).slice(1, row_count)
    }

    #[tokio::test]
    async fn parallel_concatenation_matches_arrow_concat() {
        let chunks = (0..20).map(|index| create_chunk(100 * index, index as usize)).collect_vec();
        // These batch sizes select range jobs, whole-column jobs and the serial path.
        for batch_size in [1, 64, 8192] {
            let context = OperatorContext::new_for_test(batch_size);
            let actual = concat_parallel(&context, "test", chunks.clone()).await.unwrap();
            assert_eq!((actual.row_count, actual.columns.len()), (190, 4));
            for (index, column) in actual.columns.iter().enumerate() {
                let arrays = chunks.iter().map(|chunk| chunk.columns[index].as_ref()).collect_vec();
                column.to_data().validate_full().unwrap();
                assert_eq!(column, &concat(&arrays).unwrap(), "batch_size={batch_size}");
            }
        }
    }
}
