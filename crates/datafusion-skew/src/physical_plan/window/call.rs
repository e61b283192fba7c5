//! Classification of a stock window call by its function and frame.

use std::sync::Arc;

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::functions_window::{cume_dist, lead_lag, nth_value, ntile, rank, row_number};
use datafusion::logical_expr::{SetMonotonicity, WindowUDF};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::Literal;
use datafusion::physical_expr::window::{
    AggregateWindowExpr, PlainAggregateWindowExpr, SlidingAggregateWindowExpr, StandardWindowExpr,
    StandardWindowFunctionExpr,
};
use datafusion::physical_plan::WindowExpr;
use datafusion::physical_plan::windows::WindowUDFExpr;

use super::frame::{Frame, FrameBound};
use super::sliding::StateMerger;
use crate::aggregation::{
    AggregateCall, AggregateCallList, AlgebraicAggregate, depends_on_order, has_co_moments,
    is_any_built_in, is_variance,
};
use crate::kernels::has_narrow_index;
use crate::physical_plan::{PlanResult, SkipReason};

/// One `function(arguments) OVER (...)` expression.
#[derive(Debug)]
pub(super) struct WindowCall {
    pub(super) name: String,
    pub(super) function: WindowFunctionKind,
    pub(super) arguments: Vec<PhysicalExprRef>,
    pub(super) order_by: Vec<PhysicalExprRef>,
    pub(super) frame: Frame,
    pub(super) ignores_nulls: bool,
    /// DataFusion declares a running `min` or `max` sorted, although its NULLs may be out of order.
    /// The operator must then not claim the stock orderings.
    pub(super) has_unsound_ordering: bool,
    /// The equivalent grouped aggregate, if the frame is the whole partition.
    pub(super) whole_partition_call: Option<AggregateCall>,
}

/// The function of a window call, with its literal arguments resolved.
#[derive(Debug)]
pub(super) enum WindowFunctionKind {
    RowNumber,
    Rank,
    DenseRank,
    PercentRank,
    CumeDist,
    Ntile(usize),
    /// `lead` or `lag`: the offset in rows, negative for `lag`, and a one-row array with the
    /// default.
    Shift(i64, ArrayRef),
    /// `first_value`, `last_value` or `nth_value`: the one-based position in the frame, from the
    /// end if negative, and a one-row NULL array for frames that are too short.
    NthValue(i64, ArrayRef),
    /// An aggregate whose per-row states can be merged over any frame.
    Aggregate(StateMerger, AggregateCallList),
    /// An aggregate that is supported only over whole partitions.
    WholePartitionOnly,
}

impl WindowCall {
    /// Classifies `stock`, whose input has `schema`, or returns why it is unsupported.
    pub(super) fn new(stock: &dyn WindowExpr, schema: &SchemaRef) -> PlanResult<Self> {
        let any = stock.as_any();
        let plain = any.downcast_ref::<PlainAggregateWindowExpr>();
        let sliding = any.downcast_ref::<SlidingAggregateWindowExpr>();
        let (aggregate, filter) = (plain.map(|c| (c.get_aggregate_expr(), c.filter_expr())))
            .or(sliding.map(|c| (c.get_aggregate_expr(), c.filter_expr())))
            .unzip();
        let standard = (any.downcast_ref::<StandardWindowExpr>()).and_then(|call| {
            call.get_standard_func_expr().as_any().downcast_ref::<WindowUDFExpr>()
        });
        let frame = || Frame::new(stock.get_window_frame(), stock.order_by(), schema);

        let mut ignores_nulls = false;
        let (name, function, frame, whole_partition_call) = match (aggregate, standard) {
            (Some(aggregate), _) if filter.flatten().is_none() => {
                let (call, frame) = (
                    AggregateCall { function: Arc::new(aggregate.clone()), filter: None },
                    frame()?,
                );
                aggregate.create_accumulator().map_err(SkipReason::from_stock_error)?;
                let grouped_call =
                    (frame.is_whole_partition() && is_groupable(aggregate)).then(|| call.clone());
                (
                    aggregate.fun().name(),
                    classify_aggregate(call, frame, schema)?,
                    frame,
                    grouped_call,
                )
            }
            (Some(_), _) => return Err("it has a FILTER".into()),
            (_, Some(call)) => {
                ignores_nulls = call.ignore_nulls();
                // If DataFusion rejects the call, the stock operator must stay to report it.
                call.create_evaluator().map_err(SkipReason::from_stock_error)?;
                let function =
                    classify_window_udf(call, call.is_reversed(), stock.field()?.data_type())?;
                let frame = match function {
                    WindowFunctionKind::NthValue(..) => frame()?,
                    _ if ignores_nulls => return Err("it has IGNORE NULLS".into()),
                    WindowFunctionKind::RowNumber
                    | WindowFunctionKind::Ntile(_)
                    | WindowFunctionKind::Shift(..) => Frame::WHOLE_PARTITION,
                    _ => Frame::peer_group(stock.order_by()),
                };
                (call.fun().name(), function, frame, None)
            }
            _ => {
                return Err(SkipReason(format!(
                    "{} is not a built-in kind of window expression",
                    stock.name()
                )));
            }
        };
        let has_unsound_ordering = aggregate.is_some_and(|aggregate| {
            aggregate.is_nullable() && aggregate.set_monotonicity() != SetMonotonicity::NotMonotonic
        });
        let order_by = stock.order_by().iter().map(|key| Arc::clone(&key.expr)).collect();
        Ok(Self {
            name: name.into(),
            function,
            arguments: stock.expressions(),
            order_by,
            frame,
            ignores_nulls,
            has_unsound_ordering,
            whole_partition_call,
        })
    }

    /// Returns the expressions that are evaluated on the sorted rows.
    pub(super) fn input_expressions(&self) -> Vec<PhysicalExprRef> {
        self.arguments
            .iter()
            .chain(self.order_by.iter().filter(|_| self.reads_sort_keys()))
            .cloned()
            .collect()
    }

    /// Whether a frame bound depends on the values of the sort keys.
    pub(super) fn reads_sort_keys(&self) -> bool {
        [self.frame.start, self.frame.end]
            .iter()
            .any(|bound| matches!(bound, FrameBound::Peers | FrameBound::Range(_)))
    }
}

/// Whether `aggregate` gives the same result in a `GROUP BY` as over a whole window partition.
fn is_groupable(aggregate: &AggregateFunctionExpr) -> bool {
    let ignores_distinct = aggregate.is_distinct() && aggregate.fun().name() == "bit_xor";
    is_any_built_in(aggregate)
        && !depends_on_order(aggregate)
        && !ignores_distinct
        && !has_co_moments(aggregate)
        && !has_narrow_index(aggregate.field().data_type())
}

/// Chooses how the states of the aggregate `call` are merged over `frame`.
fn classify_aggregate(
    call: AggregateCall,
    frame: Frame,
    schema: &SchemaRef,
) -> PlanResult<WindowFunctionKind> {
    let argument_type =
        call.function.expressions().first().map(|a| a.data_type(schema)).transpose()?;
    let is_comparable = argument_type.is_some_and(|data_type| {
        data_type == *call.function.field().data_type() && !data_type.is_nested()
    });
    let merger = match AlgebraicAggregate::from_function(&call.function) {
        Some(AlgebraicAggregate::Min | AlgebraicAggregate::Max) if !is_comparable => {
            return Ok(WindowFunctionKind::WholePartitionOnly);
        }
        Some(algebra) => StateMerger::PerColumn(algebra),
        // In a sliding frame DataFusion retracts values, and its result then differs from merged
        // states by more than rounding.
        None if is_variance(&call.function) && frame.start == FrameBound::Unbounded => {
            StateMerger::Moments
        }
        None => return Ok(WindowFunctionKind::WholePartitionOnly),
    };
    let mut calls = AggregateCallList::new(schema, true).with_single_pass_variances(true);
    calls.push(call)?;
    Ok(WindowFunctionKind::Aggregate(merger, calls))
}

/// Identifies a built-in ranking or value function. `is_reversed` says that the planner reversed
/// the call's ordering, which negates its offset.
fn classify_window_udf(
    call: &WindowUDFExpr,
    is_reversed: bool,
    result_type: &DataType,
) -> PlanResult<WindowFunctionKind> {
    let get_literal = |index: usize| {
        call.args().get(index).and_then(|a| a.downcast_ref::<Literal>()).map(Literal::value)
    };
    let get_integer = |index| match get_literal(index).map(|value| value.cast_to(&DataType::Int64))
    {
        Some(Ok(ScalarValue::Int64(Some(number)))) if number != i64::MIN => Ok(number),
        None if index >= call.args().len() => Ok(1),
        _ => Err(SkipReason(format!(
            "argument {} of {} is not an integer literal in the supported range",
            index + 1,
            call.fun().name()
        ))),
    };
    let get_default =
        |index| get_literal(index).unwrap_or(&ScalarValue::Null).cast_to(result_type)?.to_array();
    let (is_function, sign) =
        (|built_in: Arc<WindowUDF>| *call.fun() == built_in, if is_reversed { -1 } else { 1 });
    Ok(match () {
        () if is_function(row_number::row_number_udwf()) => WindowFunctionKind::RowNumber,
        () if is_function(rank::rank_udwf()) => WindowFunctionKind::Rank,
        () if is_function(rank::dense_rank_udwf()) => WindowFunctionKind::DenseRank,
        () if is_function(rank::percent_rank_udwf()) => WindowFunctionKind::PercentRank,
        () if is_function(cume_dist::cume_dist_udwf()) => WindowFunctionKind::CumeDist,
        () if is_function(ntile::ntile_udwf()) => {
            WindowFunctionKind::Ntile(get_integer(0)?.max(1) as usize)
        }
        () if is_function(lead_lag::lag_udwf()) => {
            WindowFunctionKind::Shift(-sign * get_integer(1)?, get_default(2)?)
        }
        () if is_function(lead_lag::lead_udwf()) => {
            WindowFunctionKind::Shift(sign * get_integer(1)?, get_default(2)?)
        }
        () if is_function(nth_value::first_value_udwf()) => {
            WindowFunctionKind::NthValue(1, get_default(2)?)
        }
        () if is_function(nth_value::last_value_udwf()) => {
            WindowFunctionKind::NthValue(-1, get_default(2)?)
        }
        () if is_function(nth_value::nth_value_udwf()) => {
            WindowFunctionKind::NthValue(sign * get_integer(1)?, get_default(2)?)
        }
        () => {
            return Err(SkipReason(format!(
                "{} is not a built-in window function",
                call.fun().name()
            )));
        }
    })
}
