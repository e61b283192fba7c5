//! Planning: classifies an aggregate's calls as streaming or holistic.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::{Result, ScalarValue};
use datafusion::functions_aggregate::{
    array_agg::ArrayAgg, average::Avg, count::Count, first_last::FirstValue, first_last::LastValue,
    median::Median, percentile_cont::PercentileCont, string_agg::StringAgg, sum::Sum,
    variance::VariancePopulation, variance::VarianceSample,
};
use datafusion::physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};
use datafusion::physical_expr::expressions::Literal;
use datafusion::physical_expr::{PhysicalExprRef, PhysicalSortExpr};
use itertools::Itertools;

use super::grouping_sets::GroupingSets;
use super::holistic::quantile::{self, Quantile};
use super::holistic::{
    DistinctEncoders, HolisticAggregate, HolisticEvaluator, ListOutput, OrderedListEvaluator,
};
use super::{AggregateOperator, StockAggregate};
use crate::aggregation::{
    AggregateCall, AggregateCallList, AlgebraicAggregate, depends_on_order, is_any_built_in,
    is_built_in,
};
use crate::hash_table::{FloatNormalization, KeyEncoder};
use crate::kernels::{get_or_insert_index, get_or_insert_index_by, has_narrow_index, widen_type};
use crate::physical_plan::{PlanResult, SkipReason, check_bufferable_type};
use crate::sort::PrefixSorter;

/// How one aggregate call is evaluated.
enum EvaluationMethod {
    /// By its accumulator, as each batch arrives.
    Streaming(AggregateCall),
    /// By its accumulator, from buffered rows.
    Buffered(AggregateCall),
    /// By selection from buffered values.
    Quantile(Quantile),
    /// By sorting the buffered values of this expression.
    OrderedList(PhysicalExprRef, ListOutput),
}

/// The rows that a holistic call reads. Calls with equal inputs share a [`HolisticAggregate`].
#[derive(PartialEq, Default)]
struct HolisticInput {
    filter: Option<PhysicalExprRef>,
    order: Vec<PhysicalSortExpr>,
    /// The argument of a `DISTINCT`.
    distinct: Option<PhysicalExprRef>,
    /// An argument whose NULL rows are dropped.
    non_null: Option<PhysicalExprRef>,
}

impl AggregateOperator {
    /// Plans the replacement of `stock`. With `salt_all`, streaming calls are buffered and salted
    /// too, which is never faster and serves to force that path.
    pub(crate) fn try_new(stock: StockAggregate, salt_all: bool) -> PlanResult<Self> {
        let is_grouped = !stock.group_by.is_true_no_grouping();
        let keys = &stock.output_schema.fields()[..stock.group_by.num_group_exprs()];
        let salt_all = salt_all && stock.is_raw_to_final();
        let key_types = keys.iter().map(|field| field.data_type().clone()).collect_vec();
        key_types.iter().try_for_each(check_key_type)?;

        // A result's location is (call list, index in that list) until all lists' lengths are
        // known. List 0 has the streaming calls, and list `n + 1` has holistic aggregate `n`.
        let (mut streaming_calls, mut result_indices) = (
            AggregateCallList::new(&stock.input_schema, is_grouped)
                .with_state_output(stock.emits_states),
            Vec::new(),
        );
        let mut holistic_inputs: Vec<(HolisticInput, Vec<EvaluationMethod>)> = Vec::new();
        let mut column_counts = vec![0];
        for call in &stock.calls {
            let (input, method) = match classify_call(call, &stock)? {
                (input, EvaluationMethod::Streaming(call)) if salt_all => {
                    (input, EvaluationMethod::Buffered(AggregateCall { filter: None, ..call }))
                }
                other => other,
            };
            let column_count = match &method {
                EvaluationMethod::Streaming(call) | EvaluationMethod::Buffered(call)
                    if stock.emits_states =>
                {
                    call.function.state_fields()?.len()
                }
                _ => 1,
            };
            let list_index = if let EvaluationMethod::Streaming(call) = method {
                streaming_calls.push(call)?;
                0
            } else {
                let holistic_index =
                    get_or_insert_index_by(&mut holistic_inputs, (input, Vec::new()), |a, b| {
                        a.0 == b.0
                    });
                holistic_inputs[holistic_index].1.push(method);
                holistic_index + 1
            };
            column_counts.resize(holistic_inputs.len() + 1, 0);
            result_indices.extend(
                (0..column_count).map(|column| (list_index, column_counts[list_index] + column)),
            );
            column_counts[list_index] += column_count;
        }
        let result_indices = result_indices
            .iter()
            .map(|&(list_index, index)| column_counts[..list_index].iter().sum::<usize>() + index)
            .collect();
        let holistic_aggregates = holistic_inputs
            .into_iter()
            .map(|(input, methods)| plan_holistic_aggregate(input, methods, &stock, &key_types));
        let holistic_aggregates = holistic_aggregates.collect::<Result<_>>()?;
        // The keys arrive with `-0.0` already normalized, because the output must show `0.0`.
        let key_encoder = KeyEncoder::new(&key_types, FloatNormalization::Disabled)?;
        let grouping_sets = GroupingSets::new(&stock.group_by, &key_types)?;
        Ok(Self {
            stock,
            grouping_sets,
            key_encoder,
            streaming_calls,
            holistic_aggregates,
            result_indices,
        })
    }

    /// Whether any call's state is its group's values.
    pub(crate) fn has_holistic_calls(&self) -> bool {
        !self.holistic_aggregates.is_empty()
    }

    /// Returns the number of streaming calls.
    pub(crate) fn streaming_call_count(&self) -> usize {
        self.streaming_calls.len()
    }

    /// Whether any call's state is all of its group's values, including duplicates.
    pub(crate) fn buffers_every_row(&self) -> bool {
        self.holistic_aggregates.iter().any(|holistic| holistic.distinct.is_none())
    }
}

impl StockAggregate {
    /// Returns the calls without their `DISTINCT`, or `None` if [`super::SaltOperator`] cannot salt
    /// every state that grows. The returned calls merge the states of disjoint sets of values.
    pub(crate) fn get_salted_merge_calls(&self) -> Option<Vec<Arc<AggregateFunctionExpr>>> {
        let get_merge_call = |call| match classify_call(call, self).ok()? {
            // Every packed row carries a state, so even the initial state must be small.
            (_, EvaluationMethod::Streaming(AggregateCall { function, .. })) => {
                let is_fixed_width = |field: &FieldRef| {
                    field.data_type().is_primitive() || *field.data_type() == DataType::Boolean
                };
                let is_small = function.state_fields().ok()?.iter().all(is_fixed_width);
                (is_small || AlgebraicAggregate::from_function(&function).is_some())
                    .then_some(function)
            }
            (_, EvaluationMethod::Buffered(AggregateCall { function, .. })) => {
                let has_one_argument =
                    matches!(&function.expressions()[..], [argument] if !argument.is::<Literal>());
                (has_one_argument && AlgebraicAggregate::from_function(&function).is_some())
                    .then_some(function)
            }
            _ => None,
        };
        self.calls.iter().map(get_merge_call).collect()
    }
}

/// Refuses a key that cannot be cast back to its type. Dictionaries are decoded on input.
fn check_key_type(data_type: &DataType) -> PlanResult<()> {
    if matches!(widen_type(data_type), DataType::Dictionary(..)) {
        return Err(SkipReason(format!("Arrow cannot encode a key as {data_type}")));
    }
    check_bufferable_type(data_type)
}

/// Chooses the input and the evaluation method of `call`, or returns why it stays stock.
fn classify_call(
    call: &AggregateCall,
    stock: &StockAggregate,
) -> PlanResult<(HolisticInput, EvaluationMethod)> {
    let (function, filter) = (&call.function, call.filter.clone());
    let name = function.fun().name();
    // If DataFusion rejects the call, the stock operator must stay to report that error.
    function.create_accumulator().map_err(SkipReason::from_stock_error)?;
    let get_type = |expression: &PhysicalExprRef| expression.data_type(&stock.input_schema);
    function
        .expressions()
        .iter()
        .try_for_each(|argument| check_bufferable_type(&get_type(argument)?))?;
    for key in function.order_bys() {
        // The stock accumulator orders NULLs inside nested values differently from the sort kernel.
        if get_type(&key.expr)?.is_nested() {
            return Err(SkipReason(format!("{name} is ordered by the nested value {}", key.expr)));
        }
        check_bufferable_type(&get_type(&key.expr)?)?;
    }
    let argument = function.expressions().into_iter().next();
    let distinct = argument.clone().filter(|_| function.is_distinct());

    if let (Some(output), Some(argument)) = (get_list_output(function), &argument) {
        // The planner may have reversed the ordering, for the accumulator to reverse its result.
        let is_reversed = function.is_reversed();
        if is_reversed && distinct.is_some() {
            return Err(SkipReason(format!(
                "the planner has reversed the order of {name}(DISTINCT)"
            )));
        }
        let order = function
            .order_bys()
            .iter()
            .map(|key| if is_reversed { key.reverse() } else { key.clone() });
        let non_null = function.ignore_nulls().then(|| Arc::clone(argument));
        let input = HolisticInput { filter, order: order.collect(), distinct, non_null };
        return Ok((input, EvaluationMethod::OrderedList(Arc::clone(argument), output)));
    }
    let has_narrow_result = has_narrow_index(function.field().data_type());
    if distinct.is_some() && can_deduplicate_input(function) && !has_narrow_result {
        let non_distinct =
            AggregateExprBuilder::new(Arc::new(function.fun().clone()), function.expressions())
                .schema(Arc::clone(&stock.input_schema))
                .order_by(function.order_bys().to_vec())
                .with_ignore_nulls(function.ignore_nulls())
                .alias(function.name());
        let non_distinct =
            AggregateCall { function: Arc::new(non_distinct.build()?), filter: None };
        return Ok((
            HolisticInput { filter, distinct, ..HolisticInput::default() },
            EvaluationMethod::Buffered(non_distinct),
        ));
    }
    let argument_type = argument.as_ref().map(get_type).transpose()?;
    if let Some(quantile) = get_quantile(function)
        .filter(|_| argument_type.as_ref().is_some_and(Quantile::supports_type))
    {
        return Ok((
            HolisticInput { filter, non_null: argument, ..HolisticInput::default() },
            EvaluationMethod::Quantile(quantile),
        ));
    }
    // An accumulator returns one array for all groups, which cannot be widened.
    if has_narrow_result {
        let result_type = function.field().data_type().clone();
        return Err(SkipReason(format!(
            "{name} returns {result_type}, which many groups overflow"
        )));
    }
    let is_first_or_last =
        is_built_in::<FirstValue>(function) || is_built_in::<LastValue>(function);
    // Unless it is told that its input is sorted, the accumulator compares the sort keys itself.
    if is_first_or_last
        && !function.order_bys().is_empty()
        && let Some(unsorted) = Arc::clone(function).with_beneficial_ordering(false)?
    {
        let call = AggregateCall { function: Arc::new(unsorted), filter: filter.clone() };
        return Ok((
            HolisticInput { filter, ..HolisticInput::default() },
            EvaluationMethod::Streaming(call),
        ));
    }
    if depends_on_order(function) {
        return Err(SkipReason(format!("{name} depends on the order of its rows")));
    }
    if !stock.merges_states && !is_any_built_in(function) {
        return Err(SkipReason(format!("{name} is not known to support merging partial states")));
    }
    Ok((
        HolisticInput { filter, ..HolisticInput::default() },
        EvaluationMethod::Streaming(call.clone()),
    ))
}

/// Whether `f(DISTINCT x)` is known to equal `f(x)` over the deduplicated values. Any other
/// function implements `DISTINCT` in its own accumulator.
fn can_deduplicate_input(function: &AggregateFunctionExpr) -> bool {
    let predicates = [
        is_built_in::<Count>,
        is_built_in::<Sum>,
        is_built_in::<Avg>,
        is_built_in::<Median>,
        // A non-literal fraction would become part of the deduplication key.
        |function: &_| {
            is_built_in::<PercentileCont>(function) && get_second_literal(function).is_some()
        },
        is_built_in::<ArrayAgg>,
        is_built_in::<StringAgg>,
        is_built_in::<VarianceSample>,
        is_built_in::<VariancePopulation>,
    ];
    predicates.iter().any(|is_match| is_match(function))
}

/// Returns the second argument of `function`, if it is a literal.
fn get_second_literal(function: &AggregateFunctionExpr) -> Option<ScalarValue> {
    Some(function.expressions().get(1)?.downcast_ref::<Literal>()?.value().clone())
}

/// Returns the kind of result, if `function` is `array_agg` or `string_agg` with an `ORDER BY`.
fn get_list_output(function: &AggregateFunctionExpr) -> Option<ListOutput> {
    match function.field().data_type() {
        _ if function.order_bys().is_empty() => None,
        DataType::List(item) if is_built_in::<ArrayAgg>(function) => {
            Some(ListOutput::List(Arc::clone(item)))
        }
        DataType::LargeUtf8 if is_built_in::<StringAgg>(function) => {
            Some(ListOutput::JoinedString(
                get_second_literal(function)?.try_as_str().flatten().unwrap_or_default().into(),
            ))
        }
        _ => None,
    }
}

/// Returns the quantile, if `function` is `median` or `percentile_cont` with a literal fraction.
fn get_quantile(function: &AggregateFunctionExpr) -> Option<Quantile> {
    if is_built_in::<Median>(function) {
        return Some(Quantile(0.5));
    }
    let fraction =
        get_second_literal(function).filter(|_| is_built_in::<PercentileCont>(function))?;
    let Ok(ScalarValue::Float64(Some(fraction))) = fraction.cast_to(&DataType::Float64) else {
        return None;
    };
    let descending = function.order_bys().first().is_some_and(|key| key.options.descending);
    Some(Quantile(if descending { 1.0 - fraction } else { fraction }))
}

/// Builds the holistic aggregate for the calls in `methods`, which all read `input`.
fn plan_holistic_aggregate(
    input: HolisticInput,
    methods: Vec<EvaluationMethod>,
    stock: &StockAggregate,
    key_types: &[DataType],
) -> Result<HolisticAggregate> {
    let HolisticInput { filter, order, distinct, non_null } = input;
    let mut values = order.iter().map(|key| Arc::clone(&key.expr)).collect_vec();
    let mut get_column_index = |value| get_or_insert_index(&mut values, value);
    let non_null = non_null.map(&mut get_column_index);
    let mut buffered_calls =
        AggregateCallList::new(&stock.input_schema, !stock.group_by.is_true_no_grouping())
            .with_single_pass_variances(distinct.is_some())
            .with_state_output(stock.emits_states);
    let (mut quantiles, mut lists) = (Vec::new(), Vec::new());
    for method in methods {
        match method {
            EvaluationMethod::Streaming(call) | EvaluationMethod::Buffered(call) => {
                _ = buffered_calls.push(call)?
            }
            EvaluationMethod::Quantile(quantile) => quantiles.push(quantile),
            EvaluationMethod::OrderedList(value, output) => {
                lists.push((get_column_index(value), output))
            }
        }
    }
    values.extend(buffered_calls.expressions());
    let result_column_count = buffered_calls.output_column_count() + quantiles.len() + lists.len();
    let types: Vec<_> =
        values.iter().map(|value| value.data_type(&stock.input_schema)).try_collect()?;

    // Calls with different methods never have equal inputs, so only one of the lists is non-empty.
    let evaluator: Box<dyn HolisticEvaluator> = if !lists.is_empty() {
        Box::new(OrderedListEvaluator {
            sorter: PrefixSorter(order.iter().map(|key| key.options).collect()),
            calls: lists,
        })
    } else if !quantiles.is_empty() {
        quantile::create_evaluator(quantiles, types[0].clone())
    } else {
        Box::new(buffered_calls)
    };
    let create_encoders = || {
        let values = KeyEncoder::new(&types, FloatNormalization::Disabled)?;
        KeyEncoder::new(key_types.iter().chain(&types), FloatNormalization::Disabled)
            .map(|keys_and_values| DistinctEncoders { values, keys_and_values })
    };
    let distinct = distinct.map(|_| create_encoders()).transpose()?;
    Ok(HolisticAggregate {
        filter,
        value_expressions: values,
        value_types: types,
        non_null_column: non_null,
        distinct,
        evaluator,
        result_column_count,
    })
}
