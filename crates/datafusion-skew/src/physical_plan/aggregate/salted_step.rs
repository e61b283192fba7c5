//! The serializable plan node for a salted aggregate's step, which a scheduler sends to executors.

use std::fmt;
use std::num::NonZeroUsize;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::utils::take_function_args;
use datafusion::common::{Result, exec_err, plan_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExprRef};
use datafusion::physical_plan::aggregates::AggregateInputMode;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode, PhysicalGroupBy};
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::execution_plan::EmissionType;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties,
};
use itertools::Itertools;

use super::{AggregateOperator, SaltOperator, StockAggregate};
use crate::physical_plan::{AdaptiveOperator, Plan, SkipReason};

/// The two steps that replace the partial step of a `DISTINCT` aggregate.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SaltedStep {
    /// Assigns each value one of this many salts, in the last column. A shuffle on that follows.
    Salt(NonZeroUsize),
    /// Aggregates each group's distinct values, and returns the states of the calls without
    /// `DISTINCT`.
    Merge,
}

/// The placeholder node of a [`SaltedStep`]. It cannot be executed:
/// [`TaskRewriter::rewrite`](crate::distributed::TaskRewriter::rewrite) replaces it by the operator.
#[derive(Debug, Clone)]
pub struct SaltedStepExec {
    step: SaltedStep,
    partial: Plan,
    operator: Arc<dyn AdaptiveOperator>,
    input: Plan,
    properties: Arc<PlanProperties>,
}

impl SaltedStepExec {
    /// Creates `step` of the stock aggregate `partial` over `input`. Only the schema of `partial`'s
    /// own input is used.
    pub fn try_new(step: SaltedStep, partial: Plan, input: Plan) -> Result<Self> {
        let (operator, schema) = plan_step(step, &partial)?;
        Ok(Self { step, partial, operator, properties: compute_properties(schema, &input), input })
    }

    /// The step that this node describes.
    pub fn step(&self) -> SaltedStep {
        self.step
    }

    /// The stock partial aggregate that the steps replace.
    pub fn partial(&self) -> &Plan {
        &self.partial
    }

    /// Returns the stock operator whose keys are bound to this node's input, if there is one.
    pub(crate) fn keyed_node(&self) -> Option<&Plan> {
        (self.step != SaltedStep::Merge).then_some(&self.partial)
    }

    pub(crate) fn operator(&self) -> Arc<dyn AdaptiveOperator> {
        Arc::clone(&self.operator)
    }
}

/// Returns the properties of a step that outputs `schema`, with the partition count of `input`.
fn compute_properties(schema: SchemaRef, input: &Plan) -> Arc<PlanProperties> {
    Arc::new(PlanProperties::new(
        EquivalenceProperties::new(schema),
        Partitioning::UnknownPartitioning(input.output_partitioning().partition_count()),
        EmissionType::Final,
        input.boundedness(),
    ))
}

/// Creates a partial aggregate of `calls` with the keys of `original`, over an empty input with the
/// same schema.
pub(crate) fn create_partial_template(
    original: &AggregateExec,
    calls: Vec<Arc<AggregateFunctionExpr>>,
    filters: Vec<Option<PhysicalExprRef>>,
) -> Result<Plan> {
    let (keys, schema) = (original.group_expr().clone(), original.input().schema());
    let input = Arc::new(EmptyExec::new(Arc::clone(&schema)));
    let partial =
        AggregateExec::try_new(AggregateMode::Partial, keys, calls, filters, input, schema)?;
    Ok(Arc::new(partial))
}

/// Returns the operator for `step` of `partial`, and its output schema.
fn plan_step(step: SaltedStep, partial: &Plan) -> Result<(Arc<dyn AdaptiveOperator>, SchemaRef)> {
    let create_error = || {
        plan_datafusion_err!(
            "only a partial aggregate with count, sum or avg(DISTINCT) can be salted"
        )
    };
    let plan_aggregate = |stock| {
        AggregateOperator::try_new(stock, false)
            .map_err(|SkipReason(reason)| plan_datafusion_err!("{reason}"))
    };
    let partial = partial.downcast_ref::<AggregateExec>().ok_or_else(create_error)?;
    let stock = StockAggregate::new(partial, partial);
    let merge_calls = stock.get_salted_merge_calls().ok_or_else(create_error)?;
    match step {
        SaltedStep::Salt(salt_count) => {
            let operator = SaltOperator::new(plan_aggregate(stock)?, salt_count.get())?;
            let schema = operator.build_output_schema()?;
            Ok((Arc::new(operator), schema))
        }
        SaltedStep::Merge => {
            let filters = vec![None; merge_calls.len()];
            let schema = create_partial_template(partial, merge_calls, filters)?.schema();
            let merge_aggregate = StockAggregate {
                group_by: rebind_to_leading_columns(&stock.group_by),
                output_schema: Arc::clone(&schema),
                input_mode: AggregateInputMode::Partial,
                ..stock
            };
            Ok((Arc::new(plan_aggregate(merge_aggregate)?), schema))
        }
    }
}

/// Rebinds the keys of `group_by` to the first input columns, where the salt step outputs them.
fn rebind_to_leading_columns(group_by: &PhysicalGroupBy) -> PhysicalGroupBy {
    let to_column = |(index, (_, name)): (usize, &(_, String))| {
        (Arc::new(Column::new(name, index)) as PhysicalExprRef, name.clone())
    };
    let keys = group_by.expr().iter().enumerate().map(to_column).collect_vec();
    if keys.is_empty() { group_by.clone() } else { PhysicalGroupBy::new_single(keys) }
}

impl DisplayAs for SaltedStepExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.name(), self.operator)
    }
}

impl ExecutionPlan for SaltedStepExec {
    fn name(&self) -> &str {
        match self.step {
            SaltedStep::Salt(_) => "SkewSaltExec",
            SaltedStep::Merge => "SkewMergeSaltsExec",
        }
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.partial.apply_expressions(visit)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        let [input] = take_function_args(self.name(), children)?;
        let properties = compute_properties(self.schema(), &input);
        Ok(Arc::new(Self { input, properties, ..Arc::unwrap_or_clone(self) }))
    }

    fn execute(&self, _: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        exec_err!("{} needs an executor that has datafusion-skew installed", self.name())
    }
}
