//! A join's residual filter, and the comparisons in it that can narrow the candidate rows.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, NullArray};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::cast::as_boolean_array;
use datafusion::common::float_semantics::normalize_floats;
use datafusion::common::{JoinSide, Result, ScalarValue};
use datafusion::functions::math::abs::AbsFunc;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, CastExpr, Literal};
use datafusion::physical_expr::utils::{collect_columns, split_conjunction};
use datafusion::physical_expr::{PhysicalExprRef, ScalarFunctionExpr};
use datafusion::physical_plan::joins::utils::ColumnIndex;

use super::spec::swap_column_sides;
use super::{BUILD, PROBE};
use crate::kernels::Chunk;

/// The part of a join condition other than the equality of the keys.
#[derive(Debug, Clone)]
pub(crate) struct ResidualFilter {
    expression: PhysicalExprRef,
    schema: SchemaRef,
    /// The side and payload column of each field of `schema`.
    pub(crate) columns: Vec<ColumnIndex>,
}

/// A condition `build op probe` that every matching pair satisfies, within `band_width` if that is
/// set.
#[derive(Debug, Clone)]
pub(super) struct JoinComparison {
    pub(super) build: PhysicalExprRef,
    pub(super) op: Operator,
    pub(super) probe: PhysicalExprRef,
    /// The `c` of `abs(build - probe) < c`, which yields one comparison in each direction.
    pub(super) band_width: Option<f64>,
}

impl ResidualFilter {
    pub(super) fn new(
        expression: PhysicalExprRef,
        schema: SchemaRef,
        columns: Vec<ColumnIndex>,
    ) -> Self {
        Self { expression, schema, columns }
    }

    /// Returns the same filter for a join whose build and probe sides are exchanged.
    pub(super) fn swap_sides(&self) -> Self {
        Self { columns: swap_column_sides(&self.columns), ..self.clone() }
    }

    /// Returns a mask of the `pairs`, given as the values of [`Self::columns`], for which the
    /// filter is true.
    pub(super) fn evaluate_pairs(&self, pairs: Chunk) -> Result<BooleanBuffer> {
        let row_count = pairs.row_count;
        let passed = self.evaluate(&self.expression, pairs)?;
        if passed.data_type().is_null() {
            return Ok(BooleanBuffer::new_unset(row_count));
        }
        let passed = as_boolean_array(&passed)?;
        Ok(passed
            .nulls()
            .map_or_else(|| passed.values().clone(), |nulls| passed.values() & nulls.inner()))
    }

    /// Evaluates `operand`, which reads only columns of `side`, on that side's `payload`.
    ///
    /// Returns `None` if evaluation fails. The failing row may have no match, in which case the
    /// join must not fail, so the caller falls back to testing every pair.
    pub(super) fn evaluate_operand(
        &self,
        operand: &PhysicalExprRef,
        side: JoinSide,
        payload: &Chunk,
    ) -> Option<ArrayRef> {
        let columns = self.columns.iter().map(|column| match column.side == side {
            true => Arc::clone(&payload.columns[column.index]),
            false => Arc::new(NullArray::new(payload.row_count)),
        });
        let values =
            self.evaluate(operand, Chunk::new(columns.collect(), payload.row_count)).ok()?;
        // Comparisons treat -0.0 as equal to 0.0, but sorting does not.
        Some(normalize_floats(&values))
    }

    /// Evaluates `expression` over `rows`, which have the residual's columns.
    fn evaluate(&self, expression: &PhysicalExprRef, rows: Chunk) -> Result<ArrayRef> {
        let evaluate = |batch: &_| Chunk::from_expressions(std::slice::from_ref(expression), batch);
        Ok(rows.map_batches(&self.schema, evaluate)?.columns.remove(0))
    }

    /// Returns the whole filter, if it is one `<`, `<=`, `>`, `>=` or `<>` between the two sides.
    pub(super) fn to_single_comparison(&self) -> Option<JoinComparison> {
        self.parse_comparison(&self.expression)
    }

    /// Returns the conjuncts that give a build operand a lower or an upper bound.
    pub(super) fn extract_range_conditions(&self) -> Vec<JoinComparison> {
        let conditions = split_conjunction(&self.expression).into_iter().flat_map(|conjunct| {
            let inequality = self
                .parse_comparison(conjunct)
                .filter(|comparison| comparison.op != Operator::NotEq);
            inequality.into_iter().chain(self.parse_band_condition(conjunct).into_iter().flatten())
        });
        conditions.collect()
    }

    /// Matches `condition` as one `<`, `<=`, `>`, `>=` or `<>` between the two sides.
    fn parse_comparison(&self, condition: &PhysicalExprRef) -> Option<JoinComparison> {
        use Operator::*;
        let binary = condition.downcast_ref::<BinaryExpr>()?;
        let op = Some(*binary.op()).filter(|op| matches!(op, Lt | LtEq | Gt | GtEq | NotEq))?;
        self.orient_comparison(binary.left(), op, binary.right())
    }

    /// Matches `condition` as `abs(a - b) < c` or `<= c`, with one operand from each side and a
    /// finite literal `c`, and returns its lower and upper bound.
    fn parse_band_condition(&self, condition: &PhysicalExprRef) -> Option<[JoinComparison; 2]> {
        let binary = condition.downcast_ref::<BinaryExpr>()?;
        let (distance, limit) = match binary.op() {
            Operator::Lt | Operator::LtEq => (binary.left(), binary.right()),
            Operator::Gt | Operator::GtEq => (binary.right(), binary.left()),
            _ => return None,
        };
        let limit = limit.downcast_ref::<Literal>()?.value().cast_to(&DataType::Float64);
        let Ok(ScalarValue::Float64(Some(limit))) = limit else { return None };
        let float_cast = distance
            .downcast_ref::<CastExpr>()
            .filter(|cast| *cast.cast_type() == DataType::Float64);
        let distance = float_cast.map_or(distance, CastExpr::expr);
        let abs = ScalarFunctionExpr::try_downcast_func::<AbsFunc>(distance.as_ref())?;
        let difference = abs.args().first()?.downcast_ref::<BinaryExpr>()?;
        let comparison =
            self.orient_comparison(difference.left(), Operator::NotEq, difference.right())?;
        let operand_type = comparison.build.data_type(&self.schema).ok()?;
        let is_signed = operand_type.is_numeric()
            && !operand_type.is_unsigned_integer()
            && operand_type != DataType::Float16;
        (*difference.op() == Operator::Minus && is_signed && limit.is_finite()).then(|| {
            [Operator::GtEq, Operator::LtEq].map(|op| JoinComparison {
                op,
                band_width: Some(limit),
                ..comparison.clone()
            })
        })
    }

    /// Rewrites `left op right` with the build operand first. Returns `None` unless each operand
    /// reads exactly one side, the sides differ, and both have the same sortable type.
    fn orient_comparison(
        &self,
        left: &PhysicalExprRef,
        op: Operator,
        right: &PhysicalExprRef,
    ) -> Option<JoinComparison> {
        let reads_only = |expression, side| {
            let columns = collect_columns(expression);
            let is_on_side =
                |index: usize| self.columns.get(index).is_some_and(|column| column.side == side);
            !columns.is_empty() && columns.iter().all(|column| is_on_side(column.index()))
        };
        let (build, op, probe) = match reads_only(left, BUILD) {
            true => (left, op, right),
            false => (right, op.swap()?, left),
        };
        let data_type = build.data_type(&self.schema).ok()?;
        let is_comparable = !data_type.is_nested()
            && !matches!(data_type, DataType::Dictionary(_, ref values) if values.is_floating())
            && probe.data_type(&self.schema).ok()? == data_type;
        (is_comparable && reads_only(build, BUILD) && reads_only(probe, PROBE)).then(|| {
            JoinComparison {
                build: Arc::clone(build),
                op,
                probe: Arc::clone(probe),
                band_width: None,
            }
        })
    }
}
