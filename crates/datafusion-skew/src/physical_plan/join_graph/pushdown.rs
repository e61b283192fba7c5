//! Determines which aggregate calls can be pushed below the join, to one of its inputs.

use std::sync::Arc;

use datafusion::arrow::array::new_null_array;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::functions::string::octet_length::OctetLengthFunc;
use datafusion::functions::unicode::character_length::CharacterLengthFunc;
use datafusion::functions_aggregate::sum::sum_udaf;
use datafusion::logical_expr::{AggregateUDF, Operator};
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CaseExpr, CastExpr, Column, InListExpr, IsNotNullExpr, IsNullExpr, Literal, NotExpr,
};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};
use itertools::Itertools;

use crate::aggregation::{AggregateCall, AlgebraicAggregate};
use crate::kernels::Chunk;
use crate::physical_plan::aggregate::StockAggregate;
use crate::physical_plan::join::{JoinSpec, get_side_index};

/// Creates the unfiltered call `function(argument)` over the input schema of `stock`.
pub(super) fn create_aggregate_call(
    function: Arc<AggregateUDF>,
    argument: PhysicalExprRef,
    stock: &StockAggregate,
) -> Result<AggregateCall> {
    let call =
        AggregateExprBuilder::new(function, vec![argument]).schema(Arc::clone(&stock.input_schema));
    Ok(AggregateCall { function: Arc::new(call.alias("partial_group").build()?), filter: None })
}

/// Returns `sum(a)` and `sum(b)` if `call` is `sum(a * b)` over `Int64`, and nothing otherwise.
/// Wrapping integer multiplication distributes exactly over addition, unlike that of floats.
pub(super) fn factorize_sum(
    call: &AggregateCall,
    stock: &StockAggregate,
) -> Result<Vec<AggregateCall>> {
    let product = call.input_expressions().exactly_one().ok().filter(|argument| {
        argument
            .downcast_ref::<BinaryExpr>()
            .is_some_and(|binary| *binary.op() == Operator::Multiply)
            && AlgebraicAggregate::from_function(&call.function) == Some(AlgebraicAggregate::Sum)
            && *call.function.field().data_type() == DataType::Int64
            && is_infallible(argument, stock)
    });
    let factors = product.iter().flat_map(|product| product.children());
    factors.map(|factor| create_aggregate_call(sum_udaf(), Arc::clone(factor), stock)).collect()
}

/// Returns the index of the side on which `call` can be evaluated before the join: it must read
/// only that side, and its inputs must be infallible.
pub(super) fn find_pushdown_side(
    call: &AggregateCall,
    spec: &JoinSpec,
    stock: &StockAggregate,
) -> Option<usize> {
    if !call.input_expressions().all(|input| is_infallible(&input, stock)) {
        return None;
    }
    let columns = call.input_expressions().flat_map(|input| collect_columns(&input));
    columns
        .map(|column| get_side_index(spec.output_columns[column.index()].side))
        .all_equal_value()
        .ok()?
}

/// Whether `expression` is known never to return an error, so that it is safe to evaluate on rows
/// that the join may drop.
fn is_infallible(expression: &PhysicalExprRef, stock: &StockAggregate) -> bool {
    let get_type = |e: &PhysicalExprRef| e.data_type(&stock.input_schema).unwrap_or(DataType::Null);
    let (result_type, children) = (get_type(expression), expression.children());
    let has_wrapping_arithmetic = result_type.is_integer() || result_type.is_floating();
    let is_safe = if let Some(binary) = expression.downcast_ref::<BinaryExpr>() {
        use Operator::*;
        let checks_overflow = binary.clone().with_fail_on_overflow(false) != *binary;
        match binary.op() {
            Plus | Minus | Multiply => {
                has_wrapping_arithmetic
                    && !checks_overflow
                    && get_type(binary.left()) == result_type
            }
            Divide => result_type.is_floating(),
            op => matches!(op, Eq | NotEq | Lt | LtEq | Gt | GtEq | And | Or),
        }
    } else if let Some(cast) = expression.downcast_ref::<CastExpr>() {
        let source_type = get_type(cast.expr());
        let is_widening = source_type.is_integer()
            && source_type != DataType::UInt64
            && result_type == DataType::Int64;
        is_widening || (source_type.is_numeric() && result_type == DataType::Float64)
    } else if let Some(function) = expression.downcast_ref::<ScalarFunctionExpr>() {
        function.fun().inner().is::<OctetLengthFunc>()
            || function.fun().inner().is::<CharacterLengthFunc>()
    } else {
        expression.is::<Column>()
            || expression.is::<Literal>()
            || expression.is::<CaseExpr>()
            || expression.is::<InListExpr>()
            || expression.is::<IsNullExpr>()
            || expression.is::<IsNotNullExpr>()
            || expression.is::<NotExpr>()
    };
    is_safe && children.into_iter().all(|child| is_infallible(child, stock))
}

/// Whether the all-NULL row with which an outer join pads a side leaves the result of `call`
/// unchanged. A missing partial group has no state, so `count(x)` qualifies and
/// `sum(coalesce(x, 1))` does not.
pub(super) fn ignores_null_row(call: &AggregateCall, stock: &StockAggregate) -> bool {
    let nulls =
        stock.input_schema.fields().iter().map(|field| new_null_array(field.data_type(), 1));
    let argument = Chunk::new(nulls.collect(), 1)
        .into_partial_batch(&stock.input_schema)
        .and_then(|row| Chunk::from_expressions(&call.function.expressions(), &row));
    argument
        .is_ok_and(|argument| argument.columns.iter().all(|value| value.logical_null_count() == 1))
}
