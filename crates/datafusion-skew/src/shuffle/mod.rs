//! Repartitions an operator's buffered rows: samples their keys, then hash-partitions the cold keys
//! and splits the hot keys.

mod hot_key_detector;
mod partitioner;
mod sample;
mod scatter;

pub(crate) use hot_key_detector::HotKeyDetector;
pub(crate) use partitioner::{
    DEFAULT_SPLIT_BATCHES, HotKeyPartitioning, HotKeyRows, PartitionedRows, PeerPolicy,
    SkewPartitioner,
};
pub(crate) use sample::RowSample;
pub(crate) use scatter::{
    choose_bucket_count, choose_bucket_count_for_memory, scatter_by_key, scatter_rows,
};
