//! Aggregate calls, and their evaluation with DataFusion's accumulators.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BooleanArray, RecordBatch, new_null_array};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::filter;
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::cast::as_boolean_array;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::{Column, Literal};
use datafusion::physical_expr::{GroupsAccumulatorAdapter, PhysicalExprRef};
use datafusion::physical_plan::aggregates::AggregateInputMode;
use itertools::Itertools;

use super::variance::MomentsAccumulator;
use super::{AlgebraicAggregate, is_variance};
use crate::kernels::{Chunk, get_or_insert_index};

/// One call of an aggregate function, with its `FILTER` clause.
#[derive(Debug, Clone)]
pub(crate) struct AggregateCall {
    pub(crate) function: Arc<AggregateFunctionExpr>,
    pub(crate) filter: Option<PhysicalExprRef>,
}

impl AggregateCall {
    /// Returns the call's arguments, `ORDER BY` expressions and filter.
    pub(crate) fn input_expressions(&self) -> impl Iterator<Item = PhysicalExprRef> {
        let sort_keys = self.function.order_bys().iter().map(|key| Arc::clone(&key.expr));
        self.function.expressions().into_iter().chain(sort_keys).chain(self.filter.clone())
    }
}

/// Aggregate calls that are evaluated together, and the input columns that they read. Calls that
/// have the same argument share its column.
#[derive(Debug, Clone)]
pub(crate) struct AggregateCallList {
    calls: Vec<BoundCall>,
    /// Each column's expression, and the index of the filter column that selects the rows for which
    /// it is evaluated.
    columns: Vec<(PhysicalExprRef, Option<usize>)>,
    /// The schema that the expressions read.
    input_schema: SchemaRef,
    /// The declared types of the columns, indexed by [`AggregateInputMode`].
    column_types: [Vec<DataType>; 2],
    /// Whether variances use [`MomentsAccumulator`].
    single_pass_variances: bool,
    /// False without `GROUP BY`, where the stock plan uses an [`Accumulator`] instead of a
    /// [`GroupsAccumulator`].
    is_grouped: bool,
    /// Whether the output is partial states, for another task to merge, instead of final values.
    emits_states: bool,
}

/// A call whose arguments and filter are bound to indices in [`AggregateCallList::columns`].
#[derive(Debug, Clone)]
struct BoundCall {
    expression: Arc<AggregateFunctionExpr>,
    arguments: Vec<BoundArgument>,
    filter: Option<usize>,
    state_column_count: usize,
}

/// The source of one argument or `ORDER BY` expression of a [`BoundCall`].
#[derive(Debug, Clone)]
enum BoundArgument {
    Column(usize),
    /// A literal, which is not buffered or shuffled with the rows.
    Constant(ScalarValue),
}

impl AggregateCallList {
    pub(crate) fn new(input_schema: &SchemaRef, is_grouped: bool) -> Self {
        Self {
            calls: Vec::new(),
            columns: Vec::new(),
            input_schema: Arc::clone(input_schema),
            column_types: Default::default(),
            single_pass_variances: false,
            is_grouped,
            emits_states: false,
        }
    }

    /// With `enabled`, variances give the results of a single pass over their values, as those of
    /// DataFusion's windows and `DISTINCT` calls do.
    pub(crate) fn with_single_pass_variances(self, enabled: bool) -> Self {
        Self { single_pass_variances: enabled, ..self }
    }

    /// Sets whether the output is partial states instead of final values.
    pub(crate) fn with_state_output(self, emits_states: bool) -> Self {
        Self { emits_states, ..self }
    }

    /// Appends a call, and returns its index.
    pub(crate) fn push(
        &mut self,
        AggregateCall { function, filter }: AggregateCall,
    ) -> Result<usize> {
        let filter = filter.map(|filter| self.get_or_insert_column(filter, None));
        let sort_keys = function.order_bys().iter().map(|key| Arc::clone(&key.expr));
        let arguments = function.expressions().into_iter().chain(sort_keys).map(|argument| {
            match argument.downcast_ref::<Literal>() {
                Some(literal) => BoundArgument::Constant(literal.value().clone()),
                None if argument.is::<Column>() => {
                    BoundArgument::Column(self.get_or_insert_column(argument, None))
                }
                None => BoundArgument::Column(self.get_or_insert_column(argument, filter)),
            }
        });
        let (arguments, state_fields) = (arguments.collect(), function.state_fields()?);
        let [argument_types, state_types] = &mut self.column_types;
        for (expression, _) in &self.columns[argument_types.len()..] {
            argument_types.push(expression.data_type(&self.input_schema)?);
        }
        state_types.extend(state_fields.iter().map(|field| field.data_type().clone()));
        self.calls.push(BoundCall {
            expression: function,
            arguments,
            filter,
            state_column_count: state_fields.len(),
        });
        Ok(self.calls.len() - 1)
    }

    fn get_or_insert_column(
        &mut self,
        expression: PhysicalExprRef,
        filter: Option<usize>,
    ) -> usize {
        get_or_insert_index(&mut self.columns, (expression, filter))
    }

    /// Returns the number of calls.
    pub(crate) fn len(&self) -> usize {
        self.calls.len()
    }

    /// Returns the total number of columns in the calls' partial states.
    pub(crate) fn state_column_count(&self) -> usize {
        self.calls.iter().map(|call| call.state_column_count).sum()
    }

    /// Returns the total number of columns that the calls output.
    pub(crate) fn output_column_count(&self) -> usize {
        if self.emits_states { self.state_column_count() } else { self.calls.len() }
    }

    /// Returns one row with each call's partial state for an empty input.
    pub(crate) fn create_initial_states(&self) -> Result<Chunk> {
        let mut accumulators = self.create_accumulators()?;
        accumulators.create_groups(1)?;
        Ok(Chunk::new(accumulators.into_states()?, 1))
    }

    /// Returns the expressions of the columns that the calls read.
    pub(crate) fn expressions(&self) -> Vec<PhysicalExprRef> {
        self.columns.iter().map(|(expression, _)| Arc::clone(expression)).collect()
    }

    /// Evaluates the calls' input columns on `batch`. An argument is not evaluated for the rows that
    /// its `FILTER` rejects.
    pub(crate) fn evaluate_arguments(&self, batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
        let mut columns: Vec<ArrayRef> = Vec::with_capacity(self.columns.len());
        for (expression, filter) in &self.columns {
            let values = match filter {
                Some(filter) => {
                    expression.evaluate_selection(batch, as_boolean_array(&columns[*filter])?)?
                }
                None => expression.evaluate(batch)?,
            };
            columns.push(values.into_array(batch.num_rows())?);
        }
        Ok(columns)
    }

    /// Creates an empty accumulator for each call.
    pub(crate) fn create_accumulators(&self) -> Result<AccumulatorList> {
        let create_accumulator =
            |call: &BoundCall| -> Result<CallAccumulator> {
                let expression = Arc::clone(&call.expression);
                Ok(match self.is_grouped {
                    _ if self.single_pass_variances && is_variance(&expression) => {
                        let stock = expression.create_groups_accumulator()?;
                        CallAccumulator::Grouped(Box::new(MomentsAccumulator::new(stock)))
                    }
                    false => CallAccumulator::Ungrouped(expression.create_accumulator()?),
                    true if expression.groups_accumulator_supported() => {
                        CallAccumulator::Grouped(expression.create_groups_accumulator()?)
                    }
                    true => CallAccumulator::Grouped(Box::new(GroupsAccumulatorAdapter::new(
                        move || expression.create_accumulator(),
                    ))),
                })
            };
        let accumulators =
            self.calls.iter().map(|call| Ok((call.clone(), create_accumulator(call)?)));
        Ok(AccumulatorList {
            accumulators: accumulators.collect::<Result<_>>()?,
            column_types: self.column_types.clone(),
            emits_states: self.emits_states,
        })
    }

    /// Returns, for each call, the partial state columns in which each row of `arguments` is a group
    /// of its own.
    pub(crate) fn convert_to_states(&self, arguments: &Chunk) -> Result<Vec<Vec<ArrayRef>>> {
        let states = self.calls.iter().map(|call| {
            let (values, filter) = call.get_arguments(arguments)?;
            call.expression.create_groups_accumulator()?.convert_to_state(&values, filter)
        });
        states.collect()
    }
}

impl BoundCall {
    /// Returns this call's argument arrays and filter from `input`, the columns of all calls.
    fn get_arguments<'a>(
        &self,
        input: &'a Chunk,
    ) -> Result<(Vec<ArrayRef>, Option<&'a BooleanArray>)> {
        let values = self.arguments.iter().map(|argument| match argument {
            BoundArgument::Column(index) => Ok(Arc::clone(&input.columns[*index])),
            BoundArgument::Constant(value) => value.to_array_of_size(input.row_count),
        });
        let filter = self.filter.map(|index| as_boolean_array(&input.columns[index]));
        Ok((values.try_collect()?, filter.transpose()?))
    }
}

/// One accumulator for each call of an [`AggregateCallList`].
pub(crate) struct AccumulatorList {
    accumulators: Vec<(BoundCall, CallAccumulator)>,
    /// The declared types of the columns, indexed by [`Form`].
    column_types: [Vec<DataType>; 2],
    emits_states: bool,
}

/// The accumulator of one call, for an aggregate with or without `GROUP BY`.
enum CallAccumulator {
    Grouped(Box<dyn GroupsAccumulator>),
    Ungrouped(Box<dyn Accumulator>),
}

impl AccumulatorList {
    /// Updates or merges each of `rows` into the group `group_ids[row]`, which is below `group_count`.
    pub(crate) fn accumulate(
        &mut self,
        rows: &Chunk,
        input_mode: AggregateInputMode,
        group_ids: &[u32],
        group_count: usize,
    ) -> Result<()> {
        if self.accumulators.is_empty() {
            return Ok(());
        }
        let mut group_indices = group_ids.iter().map(|&id| id as usize);
        for slice in rows.clone().narrow(&self.column_types[input_mode as usize])? {
            let group_indices = group_indices.by_ref().take(slice.row_count).collect_vec();
            self.accumulate_narrowed(&slice, input_mode, &group_indices, group_count)?;
        }
        Ok(())
    }

    /// Accumulates `rows` that have their declared types.
    fn accumulate_narrowed(
        &mut self,
        rows: &Chunk,
        input_mode: AggregateInputMode,
        group_indices: &[usize],
        group_count: usize,
    ) -> Result<()> {
        let mut remaining_columns = rows.columns.as_slice();
        for (call, accumulator) in &mut self.accumulators {
            if input_mode == AggregateInputMode::Partial {
                let states =
                    remaining_columns.split_off(..call.state_column_count).unwrap_or_default();
                match accumulator {
                    CallAccumulator::Grouped(accumulator) => {
                        accumulator.merge_batch(states, group_indices, group_count)?
                    }
                    CallAccumulator::Ungrouped(accumulator)
                        if AlgebraicAggregate::from_function(&call.expression).is_some() =>
                    {
                        accumulator.merge_batch(states)?
                    }
                    // Without `GROUP BY`, the stock plan merges one state at a time, and some
                    // functions rely on that.
                    CallAccumulator::Ungrouped(accumulator) => {
                        Chunk::new(states.to_vec(), rows.row_count)
                            .into_slices(1)
                            .try_for_each(|row| accumulator.merge_batch(&row.columns))?
                    }
                }
                continue;
            }
            match (accumulator, call.get_arguments(rows)?) {
                (CallAccumulator::Grouped(accumulator), (values, predicate)) => {
                    accumulator.update_batch(&values, group_indices, predicate, group_count)?
                }
                (CallAccumulator::Ungrouped(accumulator), (values, None)) => {
                    accumulator.update_batch(&values)?
                }
                (CallAccumulator::Ungrouped(accumulator), (values, Some(predicate))) => {
                    let filtered: Vec<_> =
                        values.iter().map(|values| filter(values, predicate)).try_collect()?;
                    accumulator.update_batch(&filtered)?;
                }
            }
        }
        Ok(())
    }

    /// Creates `group_count` empty groups.
    ///
    /// An accumulator may assume that a new group comes with a row, so each gets one that is
    /// filtered out.
    pub(crate) fn create_groups(&mut self, group_count: usize) -> Result<()> {
        let argument_types = &self.column_types[AggregateInputMode::Raw as usize];
        let nulls = argument_types.iter().map(|data_type| new_null_array(data_type, group_count));
        let (nulls, group_indices) =
            (Chunk::new(nulls.collect(), group_count), (0..group_count).collect_vec());
        let reject_all = BooleanArray::new(BooleanBuffer::new_unset(group_count), None);
        for (call, accumulator) in &mut self.accumulators {
            if let CallAccumulator::Grouped(accumulator) = accumulator {
                accumulator.update_batch(
                    &call.get_arguments(&nulls)?.0,
                    &group_indices,
                    Some(&reject_all),
                    group_count,
                )?;
            }
        }
        Ok(())
    }

    pub(crate) fn get_memory_size(&self) -> usize {
        let get_size = |(_, accumulator): &(_, CallAccumulator)| match accumulator {
            CallAccumulator::Grouped(accumulator) => accumulator.size(),
            CallAccumulator::Ungrouped(accumulator) => accumulator.size(),
        };
        self.accumulators.iter().map(get_size).sum()
    }

    /// Returns the partial state columns, with one row per group.
    pub(crate) fn into_states(self) -> Result<Vec<ArrayRef>> {
        let states = self.accumulators.into_iter().map(|(_, accumulator)| match accumulator {
            CallAccumulator::Grouped(mut accumulator) => accumulator.state(EmitTo::All),
            CallAccumulator::Ungrouped(mut accumulator) => {
                accumulator.state()?.iter().map(ScalarValue::to_array).collect()
            }
        });
        states.flatten_ok().collect()
    }

    /// Returns the output columns, with one row per group: partial states if `emits_states`, and
    /// otherwise final values.
    pub(crate) fn into_results(self) -> Result<Vec<ArrayRef>> {
        if self.emits_states {
            return self.into_states();
        }
        let results = self.accumulators.into_iter().map(|(_, accumulator)| match accumulator {
            CallAccumulator::Grouped(mut accumulator) => accumulator.evaluate(EmitTo::All),
            CallAccumulator::Ungrouped(mut accumulator) => accumulator.evaluate()?.to_array(),
        });
        results.collect()
    }
}
