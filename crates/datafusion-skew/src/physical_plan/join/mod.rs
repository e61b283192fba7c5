//! The skew-aware hash join, with one hash table that all partitions share.
//!
//! ```text
//! build side ─► JoinInputs ─► BuildTable: shared, with each key's rows stored contiguously
//!                               │ JoinDynamicFilter prunes the probe side's scan
//!                               ▼
//! probe side ─► WorkStealingInput ─► KeyLookup ─► CandidatePairs ─► ResidualFilter ─► output
//!               any partition        hot keys     any partition takes
//!               takes a batch        first        one JoinIndices
//! ```
//!
//! Probe rows are never shuffled, so a hot key's rows, and the work on them above the join, are
//! distributed as evenly as any others. If the table does not fit in memory, the join falls back to
//! a Grace hash join; see [`grace`].

mod build;
mod dynamic_filter;
mod exec;
mod grace;
mod inputs;
mod null_aware;
mod probe;
mod range_search;
mod residual;
mod spec;

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{JoinSide, JoinType, NullEquality, Result};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::joins::utils::{ColumnIndex, JoinFilter, build_join_schema};
use futures::StreamExt;
use itertools::Itertools;

pub(crate) use self::build::BuildTable;
use self::dynamic_filter::JoinDynamicFilter;
pub use self::exec::SkewJoinExec;
pub(crate) use self::inputs::JoinInputs;
use self::residual::ResidualFilter;
pub(crate) use self::spec::{JoinSpec, get_side_index};
use super::{AdaptiveOperator, Driver, InputStreams, Plan, PlanResult, check_bufferable_type};
use crate::execution::OperatorContext;
use crate::hash_table::{FloatNormalization, KeyEncoder};
use crate::kernels::{Chunk, ChunkStream, get_or_insert_index};
use crate::memory::SpillableBuffer;

/// The parameters of DataFusion's hash join or sort-merge join that is being replaced.
#[derive(Debug)]
pub(crate) struct StockJoin {
    pub(crate) schemas: [SchemaRef; 2],
    pub(crate) on: Vec<(PhysicalExprRef, PhysicalExprRef)>,
    pub(crate) join_type: JoinType,
    pub(crate) null_equality: NullEquality,
    pub(crate) null_aware: bool,
    pub(crate) filter: Option<JoinFilter>,
    pub(crate) projection: Option<Vec<usize>>,
    pub(crate) dynamic_filter: Option<PhysicalExprRef>,
}

/// The adaptive operator that replaces a [`StockJoin`].
#[derive(Debug)]
pub(crate) struct JoinOperator {
    pub(super) stock: StockJoin,
    /// For each side, its keys followed by its payload: the columns that the join filters on or
    /// outputs.
    projections: [Arc<[PhysicalExprRef]>; 2],
    dynamic_filter: Option<JoinDynamicFilter>,
    pub(crate) spec: JoinSpec,
}

impl JoinOperator {
    /// Plans the replacement of `stock`, or returns why it is not supported.
    pub(crate) fn try_new(stock: StockJoin) -> PlanResult<Self> {
        let is_anti = matches!(stock.join_type, JoinType::LeftAnti | JoinType::RightAnti);
        if stock.null_aware && !(is_anti && stock.on.len() == 1 && stock.filter.is_none()) {
            return Err("its NOT IN is correlated, has several columns or is a value".into());
        }
        let [left, right] = &stock.schemas;
        let mut key_types = Vec::new();
        for (left_key, right_key) in &stock.on {
            let (left_type, right_type) = (left_key.data_type(left)?, right_key.data_type(right)?);
            if left_type != right_type {
                let reason = format!("its key types differ: {left_type} and {right_type}");
                return Err(reason.as_str().into());
            }
            key_types.push(left_type);
        }

        let mut payload_columns: [Vec<usize>; 2] = Default::default();
        let mut add_payload_column = |column: &ColumnIndex| {
            let Some(side) = get_side_index(column.side) else { return column.clone() };
            ColumnIndex {
                index: get_or_insert_index(&mut payload_columns[side], column.index),
                side: column.side,
            }
        };
        let (_, all_columns) = build_join_schema(left, right, &stock.join_type);
        let output_columns = match &stock.projection {
            Some(projection) => {
                projection.iter().map(|&index| add_payload_column(&all_columns[index])).collect()
            }
            None => all_columns.iter().map(&mut add_payload_column).collect(),
        };
        let residual = stock.filter.as_ref().map(|filter| {
            let columns = filter.column_indices().iter().map(&mut add_payload_column).collect();
            ResidualFilter::new(
                Arc::clone(filter.expression()),
                Arc::clone(filter.schema()),
                columns,
            )
        });

        let get_payload_columns = |side: usize| payload_columns[side].iter().copied();
        let keys: [Vec<_>; 2] = stock.on.iter().cloned().unzip().into();
        let projections = [0, 1].map(|side| {
            let get_name = |index| stock.schemas[side].field(index).name();
            let payload = get_payload_columns(side)
                .map(|index| Arc::new(Column::new(get_name(index), index)) as _);
            keys[side].iter().cloned().chain(payload).collect()
        });
        let spec = JoinSpec {
            encoder: KeyEncoder::new(&key_types, FloatNormalization::Enabled)?,
            key_types,
            join_type: stock.join_type,
            null_equals_null: stock.null_equality == NullEquality::NullEqualsNull,
            null_aware: stock.null_aware,
            residual,
            group_by_columns: Default::default(),
            payload_types: [0, 1].map(|side| {
                get_payload_columns(side)
                    .map(|index| stock.schemas[side].field(index).data_type().clone())
                    .collect()
            }),
            output_columns,
        };
        spec.key_types
            .iter()
            .chain(spec.payload_types.iter().flatten())
            .try_for_each(check_bufferable_type)?;
        if spec.key_types.iter().any(|key| key.is_null()) {
            return Err("a join key has type Null".into());
        }
        let [_, probe_keys] = keys;
        let dynamic_filter = (stock.dynamic_filter.clone())
            .map(|filter| JoinDynamicFilter::new(filter, probe_keys, Arc::clone(right)));
        Ok(Self { stock, projections, dynamic_filter, spec })
    }

    /// Reads `inputs` until one of them, which becomes the build side, is completely buffered.
    pub(crate) async fn read_inputs(
        &self,
        context: &OperatorContext,
        inputs: Vec<InputStreams>,
    ) -> Result<JoinInputs> {
        let projected = inputs.into_iter().zip(&self.projections).map(|(input, projection)| {
            let project = |batches: futures::stream::BoxStream<'static, Result<_>>| {
                let projection = Arc::clone(projection);
                batches.map(move |batch| Chunk::from_expressions(&projection, &batch?)).boxed()
            };
            input.into_iter().map(project).collect_vec()
        });
        let (left, right) = projected.collect_tuple().unwrap_or_default();
        JoinInputs::read_build_side(context, &self.spec, left, right).await
    }

    /// Builds the table, and returns `output_count` streams of joined rows. `spec` is this
    /// operator's join, or another one over the same keys.
    ///
    /// `prepare_probe` wraps each probe partition. It is given the table, or `None` in a Grace hash
    /// join.
    pub(crate) async fn execute_join(
        &self,
        context: &OperatorContext,
        spec: &JoinSpec,
        mut join_inputs: JoinInputs,
        prepare_probe: impl Fn(ChunkStream, Option<&Arc<BuildTable>>) -> ChunkStream,
        output_count: usize,
    ) -> Result<Vec<ChunkStream>> {
        let probe = std::mem::take(&mut join_inputs.probe).into_iter();
        // The dynamic filter must hold the left side's keys, so it is not updated if the sides were
        // swapped.
        let filter = self.dynamic_filter.as_ref().filter(|_| join_inputs.swap_reason.is_none());
        let spec = if join_inputs.swap_reason.is_some() { spec.swap_sides() } else { spec.clone() };
        let required_bytes =
            BuildTable::estimate_build_bytes(join_inputs.sample.statistics.get_total_size())
                as usize;
        let resident_bytes: usize =
            join_inputs.build.iter().map(SpillableBuffer::resident_bytes).sum();
        let Some(_build_reservation) =
            context.memory.try_reserve_build(required_bytes - resident_bytes)
        else {
            self.dynamic_filter.iter().for_each(JoinDynamicFilter::mark_complete);
            join_inputs.probe = probe.map(|stream| prepare_probe(stream, None)).collect();
            return grace::start_grace_join(context, spec, join_inputs, output_count).await;
        };
        let (table, key_summary) =
            BuildTable::build(context, spec, join_inputs, filter.is_some()).await?;
        if let Some(filter) = filter {
            filter.publish_build_keys(&table, &key_summary)?;
        }
        self.dynamic_filter.iter().for_each(JoinDynamicFilter::mark_complete);
        let probe = probe.map(|stream| prepare_probe(stream, Some(&table))).collect();
        Ok(probe::start_probe(context, table, probe, output_count))
    }
}

#[async_trait]
impl AdaptiveOperator for JoinOperator {
    fn name(&self) -> &'static str {
        "SkewJoinExec"
    }

    fn into_node(self: Arc<Self>, driver: Driver) -> Plan {
        Arc::new(SkewJoinExec { operator: self, driver })
    }

    fn expressions(&self) -> Vec<PhysicalExprRef> {
        let keys = self.stock.on.iter().cloned().flat_map(<[_; 2]>::from);
        keys.chain(self.stock.filter.as_ref().map(|filter| Arc::clone(filter.expression())))
            .collect()
    }

    fn dynamic_filter(&self) -> Option<PhysicalExprRef> {
        self.stock.dynamic_filter.clone()
    }

    async fn start(
        self: Arc<Self>,
        context: OperatorContext,
        inputs: Vec<InputStreams>,
        output_count: usize,
    ) -> Result<Vec<ChunkStream>> {
        let join_inputs = self.read_inputs(&context, inputs).await?;
        self.execute_join(&context, &self.spec, join_inputs, |stream, _| stream, output_count).await
    }
}

impl fmt::Display for JoinOperator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let StockJoin { join_type, on, filter, .. } = &self.stock;
        let on = on.iter().map(|(left, right)| format!("({left}, {right})")).join(", ");
        write!(f, "join_type={join_type:?}, on=[{on}]")?;
        if let Some(filter) = filter {
            write!(f, ", filter={}", filter.expression())?;
        }
        if self.spec.null_equals_null {
            f.write_str(", nulls_equal")?;
        }
        if self.spec.null_aware {
            f.write_str(", null_aware")?;
        }
        Ok(())
    }
}

/// The build side of a [`JoinSpec`].
const BUILD: JoinSide = JoinSide::Left;
/// The probe side of a [`JoinSpec`].
const PROBE: JoinSide = JoinSide::Right;
