//! Functions over Arrow arrays and slices, which know nothing of operators, tasks or memory pools.

mod bitmask;
pub(crate) mod byte_view;
mod chunk;
mod compact;
mod prefetch;
#[cfg(test)]
pub(crate) mod test_arrays;
mod unique_list;
mod widen;

pub(crate) use bitmask::collect_bitmask;
pub(crate) use chunk::{Chunk, ChunkStream, estimate_data_size, get_set_indices};
pub(crate) use compact::compact_array;
pub(crate) use prefetch::prefetch;
pub(crate) use unique_list::{get_or_insert_index, get_or_insert_index_by};
pub(crate) use widen::{
    decode_type, has_narrow_index, has_unmergeable_dictionary, interleave, make_comparator,
    widen_type,
};
