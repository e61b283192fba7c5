//! The lists in which a cluster's salted aggregate sends each group's values through a shuffle.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, ListArray};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::Result;
use itertools::Itertools;

use crate::kernels::Chunk;
use crate::sort::GroupedRowIndices;

/// A shuffle counts a list as one row, so longer lists would produce oversized batches.
const MAX_LIST_LENGTH: usize = 64;

/// The group id and the shuffle partition of a list.
pub(super) type ListKey = (u32, u32);

/// An assignment of rows to lists that each have one group and one shuffle partition.
pub(super) struct ListLayout {
    /// The rows, in list order.
    pub(super) row_indices: Vec<u32>,
    /// The start of each list in `row_indices`, followed by the end of the last.
    pub(super) offsets: Vec<i32>,
    pub(super) list_keys: Vec<ListKey>,
}

impl ListLayout {
    /// Orders the rows by (partition, group) with a counting sort: in one pass if there are no more
    /// such pairs than rows, and otherwise in two.
    pub(super) fn new(
        group_of_row: &[u32],
        group_count: usize,
        partition_of_row: &[u32],
        partition_count: usize,
    ) -> Self {
        let row_indices = if group_count * partition_count <= group_of_row.len() {
            let list_keys = partition_of_row.iter().zip(group_of_row);
            let list_keys =
                list_keys.map(|(partition, group)| partition * group_count as u32 + group);
            GroupedRowIndices::new(&list_keys.collect_vec(), group_count * partition_count)
                .row_indices
        } else {
            let by_group = GroupedRowIndices::new(group_of_row, group_count).row_indices;
            let partitions = by_group.iter().map(|&row| partition_of_row[row as usize]);
            let by_partition =
                GroupedRowIndices::new(&partitions.collect_vec(), partition_count).row_indices;
            by_partition.iter().map(|&index| by_group[index as usize]).collect()
        };
        let get_list_key =
            |&row: &u32| (group_of_row[row as usize], partition_of_row[row as usize]);
        let (mut offsets, mut list_keys) = (vec![0], Vec::new());
        for rows in row_indices
            .chunk_by(|a, b| get_list_key(a) == get_list_key(b))
            .flat_map(|rows_of_key| rows_of_key.chunks(MAX_LIST_LENGTH))
        {
            offsets.push(offsets[list_keys.len()] + rows.len() as i32);
            list_keys.push(get_list_key(&rows[0]));
        }
        Self { row_indices, offsets, list_keys }
    }
}

/// Creates a list array with no NULL lists and a nullable item field.
pub(super) fn create_list_array(offsets: Vec<i32>, values: ArrayRef) -> ArrayRef {
    let item = Arc::new(Field::new_list_field(values.data_type().clone(), true));
    Arc::new(ListArray::new(item, OffsetBuffer::new(offsets.into()), values, None))
}

/// Returns one row for each item of the packed `lists`: its list's `keys`, and then the item.
pub(super) fn unpack_lists(keys: &Chunk, lists: &ArrayRef) -> Result<Chunk> {
    let lists = lists.as_list::<i32>();
    let mut rows = Vec::with_capacity(lists.values().len());
    for (row, length) in (0..).zip(lists.offsets().lengths()) {
        rows.extend(std::iter::repeat_n(row, length));
    }
    let values = lists.values().slice(lists.offsets()[0] as usize, rows.len());
    // String keys are compared as views later, and views are also cheaper to repeat.
    let to_view = |key: &ArrayRef| match key.data_type().is_string() {
        true => cast(key, &DataType::Utf8View),
        false => Ok(Arc::clone(key)),
    };
    let keys = Chunk::new(keys.columns.iter().map(to_view).try_collect()?, keys.row_count);
    Ok(keys.take(rows)?.append_columns([values]))
}
