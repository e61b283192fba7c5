//! Accumulators and their hash tables, for every operator that aggregates.

mod built_in;
mod calls;
mod combiner;
mod partitioned_table;
mod table;
mod variance;

pub(crate) use built_in::{
    AlgebraicAggregate, depends_on_order, has_co_moments, is_any_built_in, is_built_in, is_variance,
};
pub(crate) use calls::{AggregateCall, AggregateCallList};
pub(crate) use combiner::Combiner;
pub(crate) use partitioned_table::{INPUT_MODES, PartitionedAggregateTable};
pub(crate) use table::AggregateHashTable;
pub(crate) use variance::Moments;
