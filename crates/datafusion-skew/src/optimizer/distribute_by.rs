//! `DISTRIBUTE BY`, which DataFusion parses but has no physical plan for.
//!
//! DataFusion's optimizer also removes every exchange that no operator requires. So the clause is
//! encoded as a filter on a marker function that is always true, and the exchange is inserted below
//! that filter after all other rules have run.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{
    ColumnarValue, Filter, LogicalPlan, Partitioning as Scheme, Repartition, ScalarFunctionArgs,
    ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use datafusion::optimizer::AnalyzerRule;
use datafusion::physical_expr::{
    PhysicalExprRef, ScalarFunctionExpr, conjunction, split_conjunction,
};
use datafusion::physical_plan::filter::{FilterExec, FilterExecBuilder};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlanProperties, Partitioning};

use crate::physical_plan::Plan;
use crate::{Mode, SkewConfig};
use datafusion::physical_expr::expressions::lit;

/// Replaces each `DISTRIBUTE BY keys` by a filter on `distribute_by(keys)`.
#[derive(Debug)]
pub(crate) struct DistributeByRule;

impl AnalyzerRule for DistributeByRule {
    fn analyze(&self, plan: LogicalPlan, options: &ConfigOptions) -> Result<LogicalPlan> {
        if SkewConfig::of(options).mode == Mode::Off {
            return Ok(plan);
        }
        let marked = plan.transform_up_with_subqueries(|node| match node {
            LogicalPlan::Repartition(Repartition {
                input,
                partitioning_scheme: Scheme::DistributeBy(keys),
            }) => {
                // The marker is volatile so that constant folding keeps it.
                let marker = ScalarUDF::from(DistributeByMarker(Signature::variadic_any(
                    Volatility::Volatile,
                )));
                Ok(Transformed::yes(LogicalPlan::Filter(Filter::try_new(
                    marker.call(keys),
                    input,
                )?)))
            }
            other => Ok(Transformed::no(other)),
        });
        Ok(marked?.data)
    }

    fn name(&self) -> &str {
        "distribute_by"
    }
}

/// The scalar function `distribute_by`, which returns true. Its arguments are the clause's keys.
#[derive(Debug, PartialEq, Eq, Hash)]
struct DistributeByMarker(Signature);

impl ScalarUDFImpl for DistributeByMarker {
    fn name(&self) -> &str {
        "distribute_by"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        Ok(ScalarValue::from(true).into())
    }
}

/// Returns `condition` as a function call, if it calls [`DistributeByMarker`].
fn as_marker_call(condition: &PhysicalExprRef) -> Option<&ScalarFunctionExpr> {
    ScalarFunctionExpr::try_downcast_func::<DistributeByMarker>(condition.as_ref())
}

/// Returns the `DISTRIBUTE BY` keys, if `plan` is a filter on the marker.
pub(super) fn get_distribution_keys(plan: &Plan) -> Option<Vec<PhysicalExprRef>> {
    let conditions = split_conjunction(plan.downcast_ref::<FilterExec>()?.predicate());
    Some(conditions.into_iter().find_map(as_marker_call)?.args().to_vec())
}

/// Splits the marker filter `plan` into, from the bottom: the other conditions that were merged
/// into it, which may guard the keys' evaluation; a hash exchange, if `add_exchange`; and the
/// marker. The exchange keeps the partition count, which the plan may rely on.
pub(super) fn plan_distribution(plan: Plan, add_exchange: bool) -> Result<Plan> {
    let (Some(filter), Some(keys)) =
        (plan.downcast_ref::<FilterExec>(), get_distribution_keys(&plan))
    else {
        return Ok(plan);
    };
    let conditions = split_conjunction(filter.predicate()).into_iter().cloned();
    let (markers, others): (Vec<_>, Vec<_>) =
        conditions.partition(|condition| as_marker_call(condition).is_some());
    let mut input = Arc::clone(filter.input());
    if !others.is_empty() {
        input = Arc::new(FilterExec::try_new(conjunction(others), input)?);
    }
    if add_exchange {
        let partitioning = Partitioning::Hash(keys, input.output_partitioning().partition_count());
        input = Arc::new(RepartitionExec::try_new(input, partitioning)?);
    }
    let builder = FilterExecBuilder::from(filter).with_predicate(conjunction(markers));
    Ok(Arc::new(builder.with_input(input).build()?))
}

/// If `plan` is a filter from [`plan_distribution`], returns it without the marker, which a session
/// that decodes the plan could not resolve.
pub(super) fn remove_marker(plan: Plan) -> Result<Plan> {
    match plan.downcast_ref::<FilterExec>().filter(|_| get_distribution_keys(&plan).is_some()) {
        Some(filter) => {
            Ok(Arc::new(FilterExecBuilder::from(filter).with_predicate(lit(true)).build()?))
        }
        None => Ok(plan),
    }
}
