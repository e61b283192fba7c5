//! The aggregate's final phase: salts the hot groups and computes the results.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_plan::aggregates::AggregateInputMode;
use datafusion_skew_core::{Decision, HotKeys, RuntimeStatistics, Strategy};
use futures::{StreamExt, stream};
use itertools::Itertools;

use super::AggregateOperator;
use super::output::OutputMorsel;
use crate::aggregation::PartitionedAggregateTable;
use crate::execution::{OperatorContext, assign_to_tasks, concat_parallel};
use crate::hash_table::get_hash_partition;
use crate::kernels::{Chunk, ChunkStream};
use crate::memory::SpillableBuffer;
use crate::shuffle::{HotKeyRows, PartitionedRows, RowSample, SkewPartitioner};

/// What a sink still buffers at the end of its input: the rows not yet flushed to the shared table,
/// and the rows of each holistic aggregate.
pub(super) type SinkOutput = (Vec<(SpillableBuffer, AggregateInputMode)>, Vec<SpillableBuffer>);

/// A group that is hot in one holistic aggregate.
pub(super) struct SaltedGroup {
    pub(super) holistic_index: usize,
    pub(super) key: Chunk,
    pub(super) hash: u64,
    pub(super) row_count: usize,
    /// The results of its splits, in split order.
    pub(super) split_results: SpillableBuffer,
}

/// A unit of work in the salted stage.
enum FinalizeMorsel {
    /// A hash partition's index, its cold rows for each holistic aggregate, and the index and key
    /// of each [`SaltedGroup`] that hashes to it.
    Partition(usize, Vec<SpillableBuffer>, Vec<(usize, Chunk)>),
    /// One split of a [`SaltedGroup`].
    Split {
        group_index: usize,
        holistic_index: usize,
        rows: SpillableBuffer,
        row_range: Range<usize>,
        group_row_count: usize,
    },
}

/// A hash partition's results: those of its cold groups, and an incomplete row for each hot group,
/// with the indices of the [`SaltedGroup`]s that complete it.
type PartitionResults = (Vec<Chunk>, Vec<(Chunk, Vec<usize>)>);

/// The result of a [`FinalizeMorsel`]. A split's result has the index of its [`SaltedGroup`].
enum FinalizeResult {
    Partition(SpillableBuffer, Vec<(Chunk, Vec<usize>)>),
    Split(usize, SpillableBuffer),
}

impl AggregateOperator {
    /// Flushes `sink_outputs` to `shared_table`, salts any hot groups, and returns `output_count`
    /// result streams.
    pub(super) async fn finalize(
        self: &Arc<Self>,
        context: &OperatorContext,
        sink_outputs: Vec<SinkOutput>,
        shared_table: Arc<PartitionedAggregateTable>,
        statistics: RuntimeStatistics,
        output_count: usize,
    ) -> Result<Vec<ChunkStream>> {
        if statistics.total_work == 0 {
            context.record_decision(
                Decision::new(Strategy::Plain, "no rows").with_statistics("input", statistics),
            );
            let mut rows = self.evaluate_empty_input()?;
            let create_stream = |_| {
                context
                    .stages
                    .instrument_output(stream::iter(std::mem::take(&mut rows)).map(Ok).boxed())
            };
            return Ok((0..output_count).map(create_stream).collect());
        }

        let mut holistic_rows = self.holistic_aggregates.iter().map(|_| Vec::new()).collect_vec();
        let mut unflushed = Vec::new();
        for (missed_rows, holistic_buffers) in sink_outputs {
            unflushed.extend(missed_rows.into_iter().filter(|(rows, _)| rows.row_count() > 0));
            holistic_rows
                .iter_mut()
                .zip(holistic_buffers)
                .for_each(|(buffers, rows)| buffers.push(rows));
        }
        let pending = unflushed.iter().map(|(rows, _)| rows).chain(holistic_rows.iter().flatten());
        shared_table.get_or_init_partition_count(pending.map(SpillableBuffer::row_count).sum());
        shared_table.append_buffers("aggregate: exchange", unflushed).await?;
        let shared_table = shared_table
            .repartition_to_fit(
                holistic_rows.iter().flatten().map(|rows| rows.size().byte_count).sum(),
            )
            .await?;

        let (cold, hot) = self
            .partition_holistic_rows(
                context,
                holistic_rows,
                shared_table.get_or_init_partition_count(0),
                statistics,
            )
            .await?;
        let with_size = |(index, rows): (usize, Vec<SpillableBuffer>)| {
            (
                shared_table.estimate_partition_work(index)
                    + rows.iter().map(SpillableBuffer::row_count).sum::<u64>(),
                index,
                rows,
            )
        };
        let cold = cold
            .into_iter()
            .enumerate()
            .map(with_size)
            .filter(|(size, ..)| *size > 0)
            .collect_vec();
        let morsels = match hot.is_empty() {
            true => cold
                .into_iter()
                .map(|(size, index, rows)| (size, OutputMorsel::Partition(index, rows)))
                .collect(),
            false => self.evaluate_salted(context, &shared_table, cold, hot).await?,
        };

        let streams = assign_to_tasks(morsels, output_count).into_iter().map(|task_morsels| {
            let (operator, shared_table) = (Arc::clone(self), Arc::clone(&shared_table));
            context.stages.map_to_output(task_morsels, move |morsel| {
                operator.emit_morsel(morsel, &shared_table)
            })
        });
        Ok(streams.collect())
    }

    /// Decides which groups to salt. Returns each hash partition's cold rows by holistic aggregate,
    /// and each hot group with the index of its holistic aggregate.
    async fn partition_holistic_rows(
        &self,
        context: &OperatorContext,
        holistic_rows: Vec<Vec<SpillableBuffer>>,
        partition_count: usize,
        input_statistics: RuntimeStatistics,
    ) -> Result<(Vec<Vec<SpillableBuffer>>, Vec<(usize, HotKeyRows)>)> {
        let mut decision = self.create_plain_decision(context, input_statistics);
        let (mut cold, mut hot) =
            ((0..partition_count).map(|_| Vec::new()).collect_vec(), Vec::new());
        for (index, (holistic, rows)) in
            self.holistic_aggregates.iter().zip(holistic_rows).enumerate()
        {
            let sample = RowSample::from_buffers(
                &rows,
                &self.key_encoder,
                0..self.key_encoder.column_count() + holistic.value_expressions.len(),
                false,
            )?;
            let hot_keys = match context.config.salted {
                true => context.policy.select_hot_keys(&sample.statistics),
                false => HotKeys::none("skew.salted is off"),
            };
            if hot.is_empty() {
                decision.reason = hot_keys.reason;
            }
            decision.statistics.push(("buffered", sample.statistics.clone()));
            let partitioner = SkewPartitioner {
                encoder: self.key_encoder.clone(),
                bucket_count: partition_count,
                hot_key_partitioning: holistic.hot_key_partitioning(),
                batches_per_split: holistic.evaluator.batches_per_split(),
                separate_null_keys: false,
            };
            let PartitionedRows { cold_buckets: rows, hot_keys: groups, .. } = partitioner
                .partition_rows(context, "aggregate: partition", rows, &sample, &hot_keys.keys)
                .await?;
            cold.iter_mut().zip(rows).for_each(|(partition, rows)| partition.push(rows));
            hot.extend(groups.into_iter().map(|group| (index, group)));
        }
        if !hot.is_empty() {
            let max_salt_count = hot.iter().map(|(_, group)| group.splits.len()).max().unwrap_or(0);
            decision.strategy = Strategy::Salted;
            decision.split_key_count = hot.iter().map(|(_, group)| group.hash).unique().count();
            decision.split_count = hot.iter().map(|(_, group)| group.splits.len()).sum();
            decision.reason += &format!("; up to {max_salt_count} salts");
        }
        context.record_decision(decision);
        Ok((cold, hot))
    }

    /// Returns the decision to report if no group is salted.
    fn create_plain_decision(
        &self,
        context: &OperatorContext,
        input_statistics: RuntimeStatistics,
    ) -> Decision {
        let HotKeys { keys, mut reason } = context.policy.select_hot_keys(&input_statistics);
        if !keys.is_empty() {
            reason += "; partial aggregation removes that skew, and salting would be slower";
        }
        Decision::new(Strategy::Plain, reason).with_statistics("input", input_statistics)
    }

    /// Evaluates the splits of the `hot` groups and the `cold` hash partitions in one parallel
    /// stage. Returns the output morsels with their sizes.
    async fn evaluate_salted(
        self: &Arc<Self>,
        context: &OperatorContext,
        shared_table: &Arc<PartitionedAggregateTable>,
        cold: Vec<(u64, usize, Vec<SpillableBuffer>)>,
        hot: Vec<(usize, HotKeyRows)>,
    ) -> Result<Vec<(u64, OutputMorsel)>> {
        let (mut morsels, mut salted) = (Vec::new(), Vec::new());
        for (group, (holistic_index, hot)) in hot.into_iter().enumerate() {
            let (group_row_count, mut start) = (hot.row_count() as usize, 0);
            for rows in hot.splits.into_iter().filter(|rows| rows.row_count() > 0) {
                let row_range = start..start + rows.row_count() as usize;
                start = row_range.end;
                morsels.push((
                    rows.row_count(),
                    FinalizeMorsel::Split {
                        group_index: group,
                        holistic_index,
                        rows,
                        row_range,
                        group_row_count,
                    },
                ));
            }
            salted.push(SaltedGroup {
                holistic_index,
                key: hot.key,
                hash: hot.hash,
                row_count: group_row_count,
                split_results: SpillableBuffer::new(&context.memory),
            });
        }
        for (size, index, rows) in cold {
            let hot_groups = salted.iter().enumerate().filter(|(_, hot)| {
                get_hash_partition(hot.hash, shared_table.get_or_init_partition_count(0)) == index
            });
            morsels.push((
                size,
                FinalizeMorsel::Partition(
                    index,
                    rows,
                    hot_groups.map(|(group_index, hot)| (group_index, hot.key.clone())).collect(),
                ),
            ));
        }

        let (operator, worker_context, shared_table) =
            (Arc::clone(self), context.clone(), Arc::clone(shared_table));
        let evaluate_morsel = move |morsel| {
            let mut result = SpillableBuffer::new(&worker_context.memory);
            Ok(match morsel {
                FinalizeMorsel::Split {
                    group_index: group,
                    holistic_index,
                    rows,
                    row_range,
                    group_row_count,
                } => {
                    result.push(operator.holistic_aggregates[holistic_index].evaluate_split(
                        &worker_context.memory,
                        rows,
                        row_range,
                        group_row_count,
                    )?)?;
                    FinalizeResult::Split(group, result)
                }
                FinalizeMorsel::Partition(index, rows, hot) => {
                    let (cold, hot) =
                        operator.evaluate_partition(&shared_table, index, rows, hot)?;
                    cold.into_iter().try_for_each(|chunk| result.push(chunk))?;
                    FinalizeResult::Partition(result, hot)
                }
            })
        };
        let mut finished = Vec::new();
        for morsel_result in context
            .stages
            .map_parallel("aggregate: salted partial", morsels, evaluate_morsel)
            .await?
        {
            match morsel_result {
                FinalizeResult::Split(group, result) => salted[group].split_results.append(result),
                FinalizeResult::Partition(cold, hot) => finished.push((cold, hot)),
            }
        }
        for SaltedGroup { split_results, .. } in &mut salted {
            let (chunks, reservation) = split_results.take().into_chunks()?;
            let concatenated = concat_parallel(context, "aggregate: concat", chunks).await?;
            drop(reservation);
            split_results.push_unrecorded(concatenated)?;
        }

        let (mut salted, mut output) = (salted.into_iter().map(Some).collect_vec(), Vec::new());
        for (cold, hot) in finished {
            output.push((cold.row_count(), OutputMorsel::Cold(cold)));
            for (row, groups) in hot {
                let groups =
                    groups.into_iter().filter_map(|group| salted[group].take()).collect_vec();
                output.push((
                    groups.iter().map(|group| group.split_results.row_count()).sum(),
                    OutputMorsel::Hot(row, groups),
                ));
            }
        }
        Ok(output)
    }

    /// Evaluates hash partition `index`. The result columns are the keys, the streaming calls, and
    /// then the calls of each holistic aggregate.
    pub(super) fn evaluate_partition(
        &self,
        shared_table: &PartitionedAggregateTable,
        index: usize,
        cold: Vec<SpillableBuffer>,
        hot: Vec<(usize, Chunk)>,
    ) -> Result<PartitionResults> {
        // Every buffered row also went through the partial aggregator, so its group is in the
        // table.
        let Some(groups) = shared_table.finish_partition(index)? else {
            return Ok(PartitionResults::default());
        };
        let mut holistic_results = Vec::new();
        for (holistic, rows) in self.holistic_aggregates.iter().zip(cold) {
            holistic_results.extend(holistic.evaluate_cold_groups(
                &shared_table.context.memory,
                rows,
                &self.key_encoder,
                groups.key_table(),
            )?);
        }
        let mut hot_rows = BTreeMap::<_, Vec<_>>::new();
        for (group, key) in hot {
            let group_id =
                groups.key_table().find_ids(&self.key_encoder.encode(&key.columns, 1)?)[0];
            hot_rows.entry(group_id as usize).or_default().push(group);
        }

        let rows = groups.into_results()?.append_columns(holistic_results);
        let starts = [0].into_iter().chain(hot_rows.keys().map(|row| row + 1));
        let ends = hot_rows.keys().copied().chain([rows.row_count]);
        let cold = starts.zip(ends).map(|(start, end)| rows.slice(start, end - start)).collect();
        let hot =
            hot_rows.into_iter().map(|(row, groups)| Ok((rows.take(vec![row as u32])?, groups)));
        Ok((cold, hot.collect::<Result<_>>()?))
    }
}
