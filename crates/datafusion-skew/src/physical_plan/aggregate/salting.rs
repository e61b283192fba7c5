//! The first step of a distributed `DISTINCT` aggregate: assigns each value a salt from the hash of
//! its group and the value, for the shuffle that follows.
//!
//! ```text
//! tenant  item          tenant  count(*)  items   salt
//!   a      1              a        4      [1, 4]   0     Equal values of a group get one salt in
//!   a      7      ─►      a        0      [7]      1     every task and every attempt, so the
//!   a      4              b        1      [7]      0     partitions' sets are disjoint, and their
//!   a      1                                             counts add up.
//!   b      7
//! ```
//!
//! A group's values are packed into lists, so its keys are not repeated for each value. One of its
//! rows carries the streaming calls' states, and the others carry initial states, which have no
//! effect when merged.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array, new_empty_array};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt32Type};
use datafusion::common::Result;
use datafusion::common::hash_utils::with_hashes;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::aggregates::AggregateInputMode;
use datafusion::physical_plan::repartition::REPARTITION_RANDOM_STATE;
use datafusion_skew_core::{Decision, HotKeys, Policy, Strategy};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;

use super::AggregateOperator;
use super::SkewSaltExec;
use super::holistic::HolisticWriter;
use super::packed_lists::{ListKey, ListLayout, create_list_array};
use crate::aggregation::AggregateHashTable;
use crate::execution::OperatorContext;
use crate::hash_table::{FloatNormalization, KeyEncoder, get_hash_partition};
use crate::kernels::{Chunk, ChunkStream};
use crate::memory::SpillableBuffer;
use crate::physical_plan::{AdaptiveOperator, InputStreams};
use crate::physical_plan::{Driver, Plan};
use crate::shuffle::HotKeyDetector;

/// Buffered rows are packed once they or their groups fill this many batches, or
/// `PACK_THRESHOLD_BYTES`.
const PACK_THRESHOLD_BATCHES: usize = 32;
const PACK_THRESHOLD_BYTES: u64 = 32 << 20;

/// The operator of the salt step. Each of its holistic aggregates is `DISTINCT` over one column.
#[derive(Debug)]
pub(crate) struct SaltOperator {
    aggregate: AggregateOperator,
    /// For each holistic aggregate, the encoder of (group id, value) pairs, for deduplication.
    duplicate_encoders: Vec<KeyEncoder>,
    /// For each shuffle partition, a salt that DataFusion's hash partitioning maps to it.
    salts: Vec<u32>,
}

/// The groups and values that one input partition has buffered since it last packed them.
struct UnpackedRows {
    table: AggregateHashTable,
    writers: Vec<HolisticWriter>,
}

/// Reads one input partition, and produces packed rows.
struct SaltReader {
    operator: Arc<SaltOperator>,
    context: OperatorContext,
    input: BoxStream<'static, Result<RecordBatch>>,
    detector: HotKeyDetector,
    /// For each holistic aggregate, whether its duplicate filter is still enabled.
    is_deduplicating: Vec<bool>,
}

impl SaltOperator {
    pub(crate) fn new(aggregate: AggregateOperator, partition_count: usize) -> Result<Self> {
        let duplicate_encoders = (aggregate.holistic_aggregates.iter()).map(|holistic| {
            KeyEncoder::new(
                [&DataType::UInt32, &holistic.value_types[0]],
                FloatNormalization::Disabled,
            )
        });
        Ok(Self {
            duplicate_encoders: duplicate_encoders.try_collect()?,
            salts: find_partition_salts(partition_count)?,
            aggregate,
        })
    }

    /// Returns the schema of the packed rows: the keys, the streaming calls' states, a list for
    /// each holistic aggregate, and the salt.
    pub(crate) fn build_output_schema(&self) -> Result<SchemaRef> {
        let AggregateOperator {
            stock,
            key_encoder: encoder,
            streaming_calls,
            holistic_aggregates,
            ..
        } = &self.aggregate;
        let keys =
            stock.output_schema.fields()[..encoder.column_count()].iter().map(|key| {
                match key.data_type() {
                    DataType::Dictionary(_, values) => DataType::clone(values),
                    other => other.clone(),
                }
            });
        let states = streaming_calls
            .create_initial_states()?
            .columns
            .into_iter()
            .map(|column| column.data_type().clone());
        let lists = holistic_aggregates
            .iter()
            .map(|holistic| DataType::new_list(holistic.value_types[0].clone(), true));
        let fields = (keys.chain(states).chain(lists).enumerate())
            .map(|(index, data_type)| Field::new(format!("c{index}"), data_type, true));
        let salt = Field::new("salt", DataType::UInt32, false);
        Ok(Arc::new(Schema::new(fields.chain([salt]).collect_vec())))
    }

    /// Packs the buffered values into lists. Returns one chunk for each holistic aggregate that has
    /// values, and one for the groups that have none.
    fn pack_rows(
        &self,
        UnpackedRows { table: groups, writers }: UnpackedRows,
    ) -> Result<Vec<Chunk>> {
        let AggregateOperator { key_encoder: encoder, streaming_calls, .. } = &self.aggregate;
        let groups = groups.into_states()?;
        let keys = encoder.encode(&groups.columns, groups.row_count)?;
        let states = Chunk::concat(&[
            groups.skip_columns(encoder.column_count()),
            streaming_calls.create_initial_states()?,
        ])?;
        let (key_hashes, mut is_emitted) = (keys.hashes(), vec![false; groups.row_count]);

        let mut packed_lists = Vec::new();
        for (index, (writer, holistic)) in
            writers.into_iter().zip(&self.aggregate.holistic_aggregates).enumerate()
        {
            let (rows, _reservation) = writer.finish().read_concatenated()?;
            if let Some(distinct) = holistic.distinct.as_ref().filter(|_| rows.row_count > 0) {
                let (ids, values) =
                    (rows.columns[0].as_primitive::<UInt32Type>(), rows.skip_columns(1));
                let hashed_values = distinct.values.encode(&values.columns, values.row_count)?;
                let partitions =
                    ids.values().iter().zip(hashed_values.hashes()).map(|(&id, value)| {
                        get_hash_partition(
                            key_hashes[id as usize].wrapping_add(*value),
                            self.salts.len(),
                        ) as u32
                    });
                let partitions = partitions.collect_vec();
                let lists =
                    ListLayout::new(ids.values(), groups.row_count, &partitions, self.salts.len());
                lists.list_keys.iter().for_each(|&(id, _)| is_emitted[id as usize] = true);
                let values = values.take(lists.row_indices)?.compact().columns.remove(0);
                packed_lists.push((
                    lists.list_keys,
                    Some((index, create_list_array(lists.offsets, values))),
                ));
            }
        }
        let without_values = (0..groups.row_count).filter(|&id| !is_emitted[id]);
        let get_list_key =
            |id: usize| (id as u32, get_hash_partition(key_hashes[id], self.salts.len()) as u32);
        packed_lists.push((without_values.map(get_list_key).collect(), None));

        // Only a group's first row takes its states. The rest take the initial states, which are
        // the last row of `states`.
        is_emitted.fill(false);
        let build_chunk =
            |(list_keys, mut list_column): (Vec<ListKey>, Option<(usize, ArrayRef)>)| {
                let state_rows = list_keys.iter().map(|&(id, _)| {
                    if std::mem::replace(&mut is_emitted[id as usize], true) {
                        groups.row_count as u32
                    } else {
                        id
                    }
                });
                let states = states.take(state_rows.collect_vec())?.columns;
                let lists = self.aggregate.holistic_aggregates.iter().enumerate().map(
                    |(index, holistic)| {
                        let create_empty_lists = || {
                            create_list_array(
                                vec![0; list_keys.len() + 1],
                                new_empty_array(&holistic.value_types[0]),
                            )
                        };
                        list_column
                            .take_if(|(column_index, _)| *column_index == index)
                            .map_or_else(create_empty_lists, |(_, lists)| lists)
                    },
                );
                let salts = list_keys.iter().map(|&(_, partition)| self.salts[partition as usize]);
                let salts: ArrayRef = Arc::new(UInt32Array::from_iter_values(salts));
                let ids = list_keys.iter().map(|&(id, _)| id).collect_vec();
                Ok(groups
                    .take_columns(encoder.column_count())
                    .take(ids)?
                    .append_columns(states)
                    .append_columns(lists)
                    .append_columns([salts]))
            };
        packed_lists.into_iter().map(build_chunk).collect()
    }
}

/// Returns, for each shuffle partition, an integer that DataFusion's hash partitioning maps to it.
/// Consecutive integers would leave a third of the partitions empty. This affects only the load
/// balance, never the result.
fn find_partition_salts(partition_count: usize) -> Result<Vec<u32>> {
    const CANDIDATES_PER_PARTITION: u32 = 16;
    let candidates: ArrayRef = Arc::new(UInt32Array::from_iter_values(
        0..CANDIDATES_PER_PARTITION * partition_count as u32,
    ));
    with_hashes([&candidates], REPARTITION_RANDOM_STATE.random_state(), |hashes| {
        let mut salts = vec![0; partition_count];
        (0..).zip(hashes).for_each(|(candidate, hash)| {
            salts[(hash % partition_count as u64) as usize] = candidate
        });
        Ok(salts)
    })
}

impl SaltReader {
    /// Reads up to the pack threshold, and returns the packed rows, or `None` at the end of input.
    async fn read_packed_rows(&mut self) -> Result<Option<Vec<Chunk>>> {
        let (SaltOperator { aggregate, duplicate_encoders, .. }, context) =
            (&*self.operator, &self.context);
        let mut groups = AggregateHashTable::new(
            &context.memory,
            &aggregate.key_encoder,
            &aggregate.streaming_calls,
        )?;
        let mut writers = (duplicate_encoders.iter().zip(&self.is_deduplicating))
            .map(|(encoder, is_enabled)| {
                HolisticWriter::new(
                    &context.memory,
                    SpillableBuffer::new_pinned(&context.memory),
                    is_enabled.then_some(encoder),
                )
            })
            .collect_vec();
        while let Some(batch) = self.input.try_next().await? {
            let sets = aggregate
                .grouping_sets
                .expand_rows(&aggregate.grouping_sets.evaluate_keys(&batch)?)?;
            for keys in sets.into_iter().filter(|keys| keys.row_count > 0) {
                let encoded = aggregate.key_encoder.encode(&keys.columns, keys.row_count)?;
                self.detector.add_batch(0, keys.estimate_size(), &encoded);
                let rows =
                    keys.append_columns(aggregate.streaming_calls.evaluate_arguments(&batch)?);
                let group_ids = UInt32Array::from(groups.aggregate_hashed_rows(
                    &rows,
                    AggregateInputMode::Raw,
                    &encoded,
                )?);
                let group_ids = Chunk::new(vec![Arc::new(group_ids)], rows.row_count);
                for (writer, holistic) in writers.iter_mut().zip(&aggregate.holistic_aggregates) {
                    writer.push(holistic.evaluate_values(&batch)?.prepend_keys(&group_ids)?)?;
                }
            }
            let rows = writers
                .iter()
                .map(|writer| writer.data_size().row_count as usize)
                .max()
                .unwrap_or(0);
            let byte_count: u64 = writers.iter().map(|writer| writer.data_size().byte_count).sum();
            if rows.max(groups.len()) >= context.memory.batches_to_rows(PACK_THRESHOLD_BATCHES)
                || byte_count + groups.get_memory_size() as u64
                    >= PACK_THRESHOLD_BYTES.min(context.memory.max_morsel_bytes())
            {
                break;
            }
        }
        self.is_deduplicating = writers.iter().map(HolisticWriter::is_deduplicating).collect();
        self.record_decision();
        (groups.len() > 0)
            .then(|| self.operator.pack_rows(UnpackedRows { table: groups, writers }))
            .transpose()
    }

    /// Records the decision, with the statistics of the rows read so far.
    fn record_decision(&self) {
        let (statistics, salt_count) =
            (self.detector.compute_statistics(), self.operator.salts.len());
        let HotKeys { keys, reason } = self.detector.select_hot_keys();
        let reason = format!("{reason}; each group's values are hashed to {salt_count} salts");
        let decision = Decision::from_split_keys(Strategy::Salted, keys.len(), reason);
        let decision = Decision { split_count: keys.len() * salt_count, ..decision };
        self.context.record_decision(decision.with_statistics("input", statistics));
    }
}

#[async_trait]
impl AdaptiveOperator for SaltOperator {
    fn name(&self) -> &'static str {
        "SkewSaltExec"
    }

    fn into_node(self: Arc<Self>, driver: Driver) -> Plan {
        Arc::new(SkewSaltExec { driver })
    }

    fn expressions(&self) -> Vec<PhysicalExprRef> {
        self.aggregate.expressions()
    }

    async fn start(
        self: Arc<Self>,
        context: OperatorContext,
        inputs: Vec<InputStreams>,
        _: usize,
    ) -> Result<Vec<ChunkStream>> {
        let create_stream = |input: BoxStream<'static, _>| {
            let (operator, input) = (Arc::clone(&self), input.fuse().boxed());
            // The threshold is for the whole input, and this task reads only its share.
            let min_rows = context.policy.min_rows / self.salts.len() as u64;
            let policy = Policy { min_rows, ..context.policy.clone() };
            let (detector, is_deduplicating) =
                (HotKeyDetector::new(&policy), vec![true; self.duplicate_encoders.len()]);
            let reader = SaltReader {
                operator,
                context: context.clone(),
                input,
                detector,
                is_deduplicating,
            };
            let packed = stream::try_unfold(reader, |mut reader| async move {
                let rows = reader.read_packed_rows().await?.map(|rows| stream::iter(rows).map(Ok));
                Result::<_>::Ok(rows.map(|rows| (rows, reader)))
            });
            context.stages.instrument_output(packed.try_flatten().boxed())
        };
        Ok(inputs.into_iter().flatten().map(create_stream).collect())
    }
}

impl fmt::Display for SaltOperator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, salts={}", self.aggregate, self.salts.len())
    }
}
