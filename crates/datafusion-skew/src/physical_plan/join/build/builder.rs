//! Builds the table from the buffered build side.

use std::sync::Arc;

use datafusion::arrow::array::new_empty_array;
use datafusion::common::{Result, resources_err};
use datafusion_skew_core::{DataSize, Decision, HotKeys, RuntimeStatistics, Strategy};
use itertools::Itertools;

use super::perfect_hash::PerfectHashIndex;
use super::row_layout::BuildRowLayout;
use super::shard::{BuildShard, ShardOptions};
use super::{BuildTable, KeyRowMapping, MIN_SHARDED_BATCHES};
use crate::execution::{OperatorContext, concat_parallel};
use crate::hash_table::{NOT_FOUND, get_hash_partition};
use crate::kernels::Chunk;
use crate::memory::SpillableBuffer;
use crate::physical_plan::join::dynamic_filter::summarize_keys;
use crate::physical_plan::join::range_search::MIN_SEARCH_ROWS;
use crate::physical_plan::join::spec::{JoinOutputKind, MatchSelection};
use crate::physical_plan::join::{JoinInputs, JoinSpec};
use crate::shuffle::{
    DEFAULT_SPLIT_BATCHES, HotKeyPartitioning, HotKeyRows, PartitionedRows, SkewPartitioner,
    choose_bucket_count,
};

/// The bytes that each row needs in the hash table and in the arrays that order the rows.
const INDEX_BYTES_PER_ROW: u64 = 40;

impl BuildTable {
    /// Returns the peak memory needed to build a table from rows of `size`, which are copied once.
    pub(in crate::physical_plan::join) fn estimate_build_bytes(size: DataSize) -> u64 {
        2 * size.byte_count + INDEX_BYTES_PER_ROW * size.row_count
    }

    /// Builds the table from the build side of `join_inputs`. With `needs_key_summary`, also
    /// returns the summary of the keys that a dynamic filter is built from.
    pub(in crate::physical_plan::join) async fn build(
        context: &OperatorContext,
        spec: JoinSpec,
        join_inputs: JoinInputs,
        needs_key_summary: bool,
    ) -> Result<(Arc<Self>, Vec<Chunk>)> {
        let JoinInputs { mut build, sample, swap_reason, .. } = join_inputs;
        let total_size = sample.statistics.get_total_size();
        if total_size.row_count >= NOT_FOUND.into() {
            return resources_err!(
                "a join's build side has {} rows; the limit is {}",
                total_size.row_count,
                NOT_FOUND - 1
            );
        }
        let perfect_hash_index =
            PerfectHashIndex::try_build(context, &spec, &build, &sample.statistics).await?;
        let hot = if perfect_hash_index.is_some() {
            HotKeys::none("each key has one row")
        } else {
            select_broadcast_keys(context, &sample.statistics)
        };
        // Lookups are faster in one shard than in several, and a small table is fast to build
        // serially.
        let is_sharded = total_size.row_count
            >= context.memory.batches_to_rows(MIN_SHARDED_BATCHES) as u64
            && !context.is_single_task();
        let shard_count = choose_bucket_count(
            context,
            DataSize {
                row_count: if is_sharded { total_size.row_count } else { 0 },
                byte_count: 0,
            },
        );
        let mut decision =
            Decision::from_split_keys(Strategy::SplitBroadcast, hot.keys.len(), hot.reason)
                .with_statistics("build", sample.statistics.clone());
        decision.rewrites.extend(swap_reason.map(|reason| ("swap_sides", reason)));
        if shard_count < context.policy.partition_count && perfect_hash_index.is_none() {
            let reason = format!(
                "{} build rows need {shard_count} of {} tasks",
                total_size.row_count, context.policy.partition_count
            );
            decision.rewrites.push(("coalesce", reason));
        }
        context.record_decision(decision.clone());

        let mut table = Self {
            join: spec,
            perfect_hash_index,
            shards: Vec::new(),
            first_key_ids: Vec::new(),
            key_row_mapping: KeyRowMapping::Unique,
            payload: Chunk::default(),
            keyed_row_count: 0,
            input_chunks: Vec::new(),
            range_search: None,
            hot_key_hashes: Vec::new(),
            decision,
            bytes_per_row: total_size.byte_count / total_size.row_count.max(1),
            reservations: Vec::new(),
        };
        let key_summary = if table.perfect_hash_index.is_some() {
            table.store_in_input_order(context, build, needs_key_summary).await?
        } else {
            let row_layout = BuildRowLayout::new(&table.join, &context.config);
            if matches!(
                (&row_layout, table.join.get_output_kind()),
                (BuildRowLayout::KeyOnly, JoinOutputKind::BuildRows(_))
            ) {
                build = table.retain_input_chunks(context, build)?;
            }
            let JoinSpec { encoder, null_equals_null, .. } = &table.join;
            let separate_null_keys =
                !null_equals_null && (shard_count > 1 || has_null_key(&table.join, &build)?);
            let partitioner = SkewPartitioner {
                encoder: encoder.clone(),
                bucket_count: shard_count,
                hot_key_partitioning: HotKeyPartitioning::Single,
                batches_per_split: DEFAULT_SPLIT_BATCHES,
                separate_null_keys,
            };
            let partitioned = partitioner
                .partition_rows(
                    context,
                    "join: partition the build side into shards",
                    build,
                    &sample,
                    &hot.keys,
                )
                .await?;
            table.build_shards(context, partitioned, row_layout, needs_key_summary).await?
        };
        Ok((Arc::new(table), key_summary))
    }

    /// Moves the rows of `build` to [`Self::input_chunks`], and returns buffers with only their
    /// keys.
    fn retain_input_chunks(
        &mut self,
        context: &OperatorContext,
        build: Vec<SpillableBuffer>,
    ) -> Result<Vec<SpillableBuffer>> {
        let extract_keys = |buffer: SpillableBuffer| {
            let ((chunks, reservation), mut keys) =
                (buffer.into_chunks()?, SpillableBuffer::new(&context.memory));
            chunks.iter().try_for_each(|chunk| {
                keys.push_unrecorded(chunk.take_columns(self.join.encoder.column_count()))
            })?;
            self.input_chunks.extend(chunks);
            self.reservations.push(reservation);
            Ok(keys)
        };
        build.into_iter().map(extract_keys).collect()
    }

    /// Stores the payload of `build` in input order, as a perfect hash index requires, and returns
    /// the key summary.
    async fn store_in_input_order(
        &mut self,
        context: &OperatorContext,
        build: Vec<SpillableBuffer>,
        needs_key_summary: bool,
    ) -> Result<Vec<Chunk>> {
        let (chunks, reservations): (Vec<_>, Vec<_>) =
            build.into_iter().map(SpillableBuffer::into_chunks).try_collect()?;
        let summarize_chunk = |chunk: &Chunk| {
            summarize_keys(chunk.take_columns(1), (0..chunk.row_count as u32).collect())
        };
        let key_summary = chunks
            .iter()
            .flatten()
            .filter(|_| needs_key_summary)
            .map(summarize_chunk)
            .try_collect()?;
        let payload = chunks.into_iter().flatten().map(|chunk| chunk.skip_columns(1)).collect();
        (self.payload, self.reservations) = (
            concat_parallel(context, "join: concatenate the build rows", payload).await?,
            reservations,
        );
        self.keyed_row_count = self.payload.row_count;
        Ok(key_summary)
    }

    /// Builds one shard from each bucket of `partitioned` in parallel, and returns the key summary.
    async fn build_shards(
        &mut self,
        context: &OperatorContext,
        partitioned: PartitionedRows,
        row_layout: BuildRowLayout,
        needs_key_summary: bool,
    ) -> Result<Vec<Chunk>> {
        let PartitionedRows { cold_buckets: cold, hot_keys: hot, null_key_rows } = partitioned;
        let has_multiple_shards = cold.len() > 1;
        self.hot_key_hashes = hot.iter().map(|hot_key| hot_key.hash).collect();
        let mut hot = hot
            .into_iter()
            .into_group_map_by(|hot_key| get_hash_partition(hot_key.hash, cold.len()));
        let morsels = cold.into_iter().enumerate().map(|(index, cold)| {
            let hot = hot.remove(&index).unwrap_or_default();
            (cold.row_count() + hot.iter().map(HotKeyRows::row_count).sum::<u64>(), (cold, hot))
        });
        let options = ShardOptions {
            join: self.join.clone(),
            row_layout: row_layout.clone(),
            needs_key_summary,
            has_multiple_shards,
        };
        let build_shard = move |(cold, hot)| BuildShard::new(&options, cold, hot);
        let shards = context
            .stages
            .map_parallel("join: build the table", morsels.collect(), build_shard)
            .await?;
        self.merge_shards(context, shards, null_key_rows, row_layout).await
    }

    /// Concatenates the rows of `shards` into one array for each column, computes each key's row
    /// range, and returns the key summary.
    async fn merge_shards(
        &mut self,
        context: &OperatorContext,
        shards: Vec<BuildShard>,
        null_key_rows: SpillableBuffer,
        row_layout: BuildRowLayout,
    ) -> Result<Vec<Chunk>> {
        let (mut row_groups, mut key_summary, mut key_count) = (Vec::new(), Vec::new(), 0);
        for shard in shards {
            self.first_key_ids.push(key_count as u32);
            key_count += shard.keys.len();
            self.shards.push(shard.keys);
            self.reservations.push(shard.reservation);
            row_groups.extend(shard.row_groups);
            key_summary.extend(shard.key_summary);
        }
        let mut payload =
            row_groups.iter_mut().flat_map(|row_group| row_group.payload.drain(..)).collect_vec();
        self.keyed_row_count = payload.iter().map(|chunk| chunk.row_count).sum();
        let emits_unmatched = self
            .join
            .get_build_row_selection()
            .is_some_and(|selection| selection != MatchSelection::Matched);
        if emits_unmatched && self.input_chunks.is_empty() {
            let (chunks, reservation) = null_key_rows.read_chunks()?;
            payload.extend(chunks.into_iter().map(Chunk::compact));
            self.reservations.push(reservation);
        }

        let mut searchable_key_count = 0;
        if self.keyed_row_count > key_count {
            let (mut offsets, mut end) = (Vec::with_capacity(key_count + 1), 0);
            offsets.push(0);
            for row_group in &row_groups {
                offsets.extend(row_group.row_counts.iter().map(|&row_count| {
                    searchable_key_count += usize::from(row_count as usize >= MIN_SEARCH_ROWS);
                    end += row_count;
                    end
                }));
            }
            self.key_row_mapping = KeyRowMapping::Offsets(offsets);
        }
        let search_columns: Option<Vec<_>> =
            row_groups.into_iter().map(|row_group| row_group.search_columns).collect();
        let rewrite = match (row_layout, search_columns) {
            (BuildRowLayout::KeyOnly, _) => {
                Some(("key_summaries", "one entry for each key".into()))
            }
            (BuildRowLayout::MinMax(..), _) => {
                Some(("key_summaries", "each key keeps its minimum and maximum value".into()))
            }
            (BuildRowLayout::Sorted(search), Some(search_columns)) if searchable_key_count > 0 => {
                self.range_search = Some((
                    search,
                    concat_parallel(
                        context,
                        "join: concatenate the search columns",
                        search_columns,
                    )
                    .await?,
                ));
                Some((
                    "range_search",
                    format!("keys whose rows are sorted and searched: {searchable_key_count}"),
                ))
            }
            _ => None,
        };
        self.decision.rewrites.extend(rewrite);
        self.payload = match payload.is_empty() {
            true => Chunk::new(self.join.payload_types[0].iter().map(new_empty_array).collect(), 0),
            false => concat_parallel(context, "join: concatenate the build rows", payload).await?,
        };
        Ok(key_summary)
    }
}

/// Returns the build side's hot keys, heaviest first, that together fit `skew.broadcast_bytes`.
fn select_broadcast_keys(context: &OperatorContext, statistics: &RuntimeStatistics) -> HotKeys {
    if !context.config.split_broadcast {
        return HotKeys::none("skew.split_broadcast is off");
    }
    let mut hot = context.policy.select_hot_keys(statistics);
    let (hot_key_count, mut total_bytes) = (hot.keys.len(), 0.0);
    hot.keys.retain(|key| {
        let new_total_bytes =
            total_bytes + key.share * statistics.get_total_size().byte_count as f64;
        (new_total_bytes <= context.config.broadcast_bytes as f64)
            .then(|| total_bytes = new_total_bytes)
            .is_some()
    });
    if hot.keys.len() < hot_key_count {
        hot.reason += &format!("; {} over skew.broadcast_bytes", hot_key_count - hot.keys.len());
    }
    hot
}

/// Whether any row of `build` has a NULL in its key.
fn has_null_key(spec: &JoinSpec, build: &[SpillableBuffer]) -> Result<bool> {
    let has_null = |chunk: Chunk| {
        chunk.take_columns(spec.encoder.column_count()).get_non_null_mask().is_some()
    };
    build
        .iter()
        .flat_map(SpillableBuffer::iter_chunks)
        .process_results(|mut chunks| chunks.any(has_null))
}
