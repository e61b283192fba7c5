//! Plans eager aggregation: the columns of each side's partial groups, and how each call's state is
//! computed from a joined pair of them.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int64Array, NullArray, RecordBatch};
use datafusion::arrow::compute::kernels::numeric::mul_wrapping;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{JoinSide, JoinType, Result};
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::lit;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::joins::utils::ColumnIndex;
use itertools::{Either, Itertools};

use super::pushdown::{create_aggregate_call, factorize_sum, find_pushdown_side, ignores_null_row};
use super::scale::{can_scale, get_multiplicity, multiply_counts, scale_state};
use crate::aggregation::{AggregateCall, AggregateCallList, AlgebraicAggregate};
use crate::hash_table::{FloatNormalization, KeyEncoder};
use crate::kernels::Chunk;
use crate::physical_plan::aggregate::{AggregateInput, AggregateOperator, StockAggregate};
use crate::physical_plan::join::{JoinSpec, get_side_index};

/// How to compute an aggregate over a join from joined pairs of partial groups.
#[derive(Debug)]
pub(crate) struct EagerAggregationPlan {
    /// The join of partial groups. A partial group's payload is that of its rows, with NULL in the
    /// columns that are not retained, followed by its multiplicity and its partial states.
    pub(super) join: JoinSpec,
    /// The aggregate that merges the states of the pairs.
    pub(super) aggregate: Arc<AggregateOperator>,
    pub(super) sides: [SideAggregationPlan; 2],
    /// For each side, the payload columns that the `GROUP BY` reads.
    pub(super) group_by_columns: [Vec<usize>; 2],
    /// The calls that cannot be pushed to one side, and are evaluated after the join.
    post_join_calls: AggregateCallList,
    /// For each algebraic call, the source of its state and its kind.
    state_sources: Vec<(StateSource<Range<usize>>, AlgebraicAggregate)>,
    /// The output columns of the original join, to which the aggregate's expressions refer.
    original_columns: Vec<ColumnIndex>,
}

/// How the rows of one side are aggregated into partial groups.
#[derive(Debug)]
pub(super) struct SideAggregationPlan {
    /// The payload columns that are read after the join.
    pub(super) retained_columns: Vec<usize>,
    /// Whether only the `GROUP BY` reads the retained columns.
    pub(super) retains_only_group_columns: bool,
    /// Encodes the join keys and the retained columns.
    pub(super) encoder: KeyEncoder,
    /// `count(*)`, followed by the calls that read only this side.
    pub(super) calls: AggregateCallList,
    /// The number of payload columns in the original join.
    pub(super) payload_width: usize,
    /// The output column of the join of partial groups that has this side's multiplicity.
    multiplicity_column: usize,
}

/// Where a call's state for a joined pair comes from. During planning, `C` is an index into one
/// side's calls; afterwards, it is the range of that call's state columns in the join's output.
#[derive(Debug, Clone)]
enum StateSource<C> {
    /// `count(*)`: the product of the two multiplicities.
    Multiplicity,
    /// The state from the side with this index, scaled by the other side's multiplicity.
    Side(usize, C),
    /// `sum(a * b)` with one factor from each side: the product of the two sides' sums.
    Product([C; 2]),
    /// The call at this index of `post_join_calls`, scaled by both multiplicities.
    PostJoin(usize),
}

impl EagerAggregationPlan {
    /// Plans the aggregate `stock` over the join `spec`.
    ///
    /// Returns `None` unless the join is inner or outer, and every call is a `count`, `sum`, `avg`,
    /// `min` or `max`, or is over `DISTINCT` values and so does not depend on multiplicities.
    pub(crate) fn new(spec: &JoinSpec, stock: &StockAggregate) -> Result<Option<Self>> {
        let is_null_padded = match spec.join_type {
            JoinType::Inner => [false, false],
            JoinType::Left => [false, true],
            JoinType::Right => [true, false],
            JoinType::Full => [true, true],
            _ => return Ok(None),
        };
        let Ok(aggregate) = AggregateOperator::try_new(stock.clone(), false) else {
            return Ok(None);
        };
        let (algebraic_calls, holistic_calls): (Vec<_>, Vec<_>) =
            stock.calls.iter().partition_map(|call| {
                AlgebraicAggregate::from_function(&call.function)
                    .map_or(Either::Right(call), |kind| Either::Left((call, kind)))
            });
        if algebraic_calls.len() < aggregate.streaming_call_count() || aggregate.buffers_every_row()
        {
            return Ok(None);
        }
        for (call, algebra) in &algebraic_calls {
            let state_fields = call.function.state_fields()?;
            if !state_fields.iter().all(|field| can_scale(*algebra, field.data_type())) {
                return Ok(None);
            }
        }

        let mut post_join_calls = AggregateCallList::new(&stock.input_schema, true);
        let mut side_calls = [post_join_calls.clone(), post_join_calls.clone()];
        let count_call = create_aggregate_call(count_udaf(), lit(1i64), stock)?;
        for calls in &mut side_calls {
            calls.push(count_call.clone())?;
        }
        let find_side = |call: &AggregateCall| {
            find_pushdown_side(call, spec, stock)
                .filter(|&side| !is_null_padded[side] || ignores_null_row(call, stock))
        };
        let (mut sources, mut value_inputs) = (
            Vec::new(),
            holistic_calls.into_iter().flat_map(AggregateCall::input_expressions).collect_vec(),
        );
        for &(call, _) in &algebraic_calls {
            let factors = factorize_sum(call, stock)?
                .into_iter()
                .filter_map(|sum| Some((find_side(&sum)?, sum)));
            let factors = factors.sorted_by_key(|(side, _)| *side).collect_array();
            sources.push(
                if call.function.fun() == count_call.function.fun()
                    && call.input_expressions().eq(count_call.input_expressions())
                {
                    StateSource::Multiplicity
                } else if let Some(side) = find_side(call) {
                    StateSource::Side(side, side_calls[side].push(call.clone())?)
                } else if let Some([(0, left), (1, right)]) = factors {
                    StateSource::Product([side_calls[0].push(left)?, side_calls[1].push(right)?])
                } else {
                    value_inputs.extend(call.input_expressions());
                    StateSource::PostJoin(post_join_calls.push(call.clone())?)
                },
            );
        }

        let get_join_columns = |expressions: &[PhysicalExprRef]| {
            expressions
                .iter()
                .flat_map(collect_columns)
                .map(|column| &spec.output_columns[column.index()])
                .collect_vec()
        };
        let mut value_inputs = get_join_columns(&value_inputs);
        value_inputs.extend(spec.residual.iter().flat_map(|residual| &residual.columns));
        let group_columns = get_join_columns(&stock.group_by.input_exprs());
        let group_by_columns = [JoinSide::Left, JoinSide::Right].map(|side| {
            group_columns
                .iter()
                .filter(|column| column.side == side)
                .map(|column| column.index)
                .collect()
        });
        let post_join_columns = [group_columns, value_inputs.clone()].concat();
        let mut group_join = spec.clone();
        // The join of partial groups outputs the original join's columns, followed by each side's
        // states.
        let (mut sides, mut state_columns) = (Vec::new(), Vec::new());
        for (index, (side, calls)) in
            [JoinSide::Left, JoinSide::Right].into_iter().zip(side_calls).enumerate()
        {
            let retained_columns: BTreeSet<_> = post_join_columns
                .iter()
                .filter(|column| column.side == side)
                .map(|column| column.index)
                .collect();
            let types = &mut group_join.payload_types[index];
            let encoder = KeyEncoder::new(
                spec.key_types.iter().chain(retained_columns.iter().map(|&column| &types[column])),
                FloatNormalization::Disabled,
            );
            let Ok(encoder) = encoder else { return Ok(None) };
            let payload_width = types.len();
            (0..payload_width)
                .filter(|column| !retained_columns.contains(column))
                .for_each(|column| types[column] = DataType::Null);

            let empty_batch = RecordBatch::new_empty(Arc::clone(&stock.input_schema));
            let states =
                calls.convert_to_states(&Chunk::new(calls.evaluate_arguments(&empty_batch)?, 0))?;
            state_columns.push(Vec::new());
            for state in states {
                let first_column = group_join.output_columns.len();
                group_join.output_columns.extend(
                    (0..state.len())
                        .map(|offset| ColumnIndex { index: types.len() + offset, side }),
                );
                types.extend(state.iter().map(|column| column.data_type().clone()));
                state_columns[index].push(first_column..group_join.output_columns.len());
            }
            let (retained_columns, multiplicity_column) =
                (retained_columns.into_iter().collect(), state_columns[index][0].start);
            let retains_only_group_columns = value_inputs.iter().all(|column| column.side != side);
            sides.push(SideAggregationPlan {
                retained_columns,
                retains_only_group_columns,
                encoder,
                calls,
                payload_width,
                multiplicity_column,
            });
        }

        let get_state_columns =
            |side: usize, call_index: usize| state_columns[side][call_index].clone();
        let resolve_source = |source| match source {
            StateSource::Multiplicity => StateSource::Multiplicity,
            StateSource::Side(side, call_index) => {
                StateSource::Side(side, get_state_columns(side, call_index))
            }
            StateSource::Product([left, right]) => {
                StateSource::Product([get_state_columns(0, left), get_state_columns(1, right)])
            }
            StateSource::PostJoin(call_index) => StateSource::PostJoin(call_index),
        };
        Ok(sides.into_iter().collect_array().map(|sides| Self {
            join: group_join,
            aggregate: Arc::new(aggregate),
            sides,
            group_by_columns,
            post_join_calls,
            state_sources: sources
                .into_iter()
                .map(resolve_source)
                .zip(algebraic_calls.iter().map(|call| call.1))
                .collect(),
            original_columns: spec.output_columns.clone(),
        }))
    }

    /// Converts the `payload` of `side` to the original join's output layout, so that the side's
    /// calls can be evaluated on it. The other side's columns are NULL.
    pub(super) fn to_joined_batch(&self, side: usize, payload: &Chunk) -> Result<RecordBatch> {
        let columns = self.original_columns.iter().map(|column| {
            match get_side_index(column.side) == Some(side) {
                true => Arc::clone(&payload.columns[column.index]),
                false => Arc::new(NullArray::new(payload.row_count)),
            }
        });
        Chunk::new(columns.collect(), payload.row_count)
            .into_partial_batch(&self.aggregate.stock.input_schema)
    }

    /// Returns the aggregate's input for joined `pairs` of partial groups: the original columns,
    /// and each call's scaled state.
    pub(super) fn compute_states(&self, pairs: Chunk) -> Result<Vec<AggregateInput>> {
        let slices = pairs.narrow_to_schema(&self.aggregate.stock.input_schema)?;
        slices.iter().map(|pairs| self.compute_narrowed_states(pairs)).collect()
    }

    /// [`Self::compute_states`], for pairs whose columns have their declared types.
    fn compute_narrowed_states(&self, pairs: &Chunk) -> Result<AggregateInput> {
        let batch = pairs
            .take_columns(self.original_columns.len())
            .into_partial_batch(&self.aggregate.stock.input_schema)?;
        let [left, right] = self
            .sides
            .each_ref()
            .map(|side| get_multiplicity(&pairs.columns[side.multiplicity_column]));
        let pair_multiplicities = multiply_counts(&left, &right);
        let post_join_states = self.post_join_calls.convert_to_states(&Chunk::new(
            self.post_join_calls.evaluate_arguments(&batch)?,
            pairs.row_count,
        ))?;
        let mut states = Vec::new();
        for (source, kind) in &self.state_sources {
            let (state, multiplicities): (&[ArrayRef], _) = match source {
                StateSource::Side(0, columns) => (&pairs.columns[columns.clone()], &right),
                StateSource::Side(_, columns) => (&pairs.columns[columns.clone()], &left),
                StateSource::PostJoin(call_index) => {
                    (&post_join_states[*call_index], &pair_multiplicities)
                }
                StateSource::Multiplicity => {
                    states
                        .push(Arc::new(Int64Array::new(pair_multiplicities.clone(), None))
                            as ArrayRef);
                    continue;
                }
                StateSource::Product([left, right]) => {
                    states.push(mul_wrapping(
                        &pairs.columns[left.start],
                        &pairs.columns[right.start],
                    )?);
                    continue;
                }
            };
            for column in state {
                states.push(scale_state(*kind, column, multiplicities)?);
            }
        }
        Ok((batch, Some(states)))
    }
}
