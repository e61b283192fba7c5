//! The hash table that every operator uses, with the encoding and hashing of its keys.
//!
//! [`KeyEncoder`] turns the key columns of a batch into [`HashedKeys`], and [`KeyHashTable`] maps
//! those to dense key ids.

mod array_index;
mod bloom_filter;
mod duplicate_keys;
mod hash_index;
mod hashed_keys;
mod key_encoder;
mod packed_hash;
mod stored_keys;
mod table;

pub(crate) use bloom_filter::BloomFilter;
pub(crate) use duplicate_keys::DuplicateKeyMap;
pub(crate) use hashed_keys::{HashedKeys, get_hash_partition};
pub(crate) use key_encoder::{FloatNormalization, KeyEncoder};
pub(crate) use table::{KeyHashTable, NOT_FOUND, mask_found};
