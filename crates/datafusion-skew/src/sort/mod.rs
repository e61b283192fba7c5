//! Sorting and range partitioning of row indices, for sort keys of any type.

mod counting_sort;
mod normalized_keys;
mod prefix_sort;
mod range_partitioner;

pub(crate) use counting_sort::GroupedRowIndices;
pub(crate) use prefix_sort::PrefixSorter;
pub(crate) use range_partitioner::RangePartitioner;
