//! The rewrite of partitioned writes.

use std::sync::Arc;

use datafusion::datasource::sink::DataSinkExec;

use crate::SkewConfig;
use crate::optimizer::required_properties::strip_exchanges;
use crate::optimizer::skew_rule::Replacement;
use crate::optimizer::write_order::must_keep_order;
use crate::physical_plan::Plan;
use crate::physical_plan::PlanResult;
use crate::physical_plan::write::{WriteOperator, get_file_sink};

pub(crate) fn is_partitioned_write(plan: &Plan) -> bool {
    get_file_sink(plan).is_some_and(|sink| !sink.config().table_partition_cols.is_empty())
}

pub(crate) fn plan_replacement(plan: &Plan, config: &SkewConfig) -> PlanResult<Replacement> {
    let stock = plan.downcast_ref::<DataSinkExec>().ok_or("it is not a write")?;
    if !config.split_write {
        return Err("skew.split_write is off".into());
    }
    let (input, _) = strip_exchanges(stock.input());
    let operator = WriteOperator::try_new(Arc::clone(plan), &input.schema())?;
    if must_keep_order(plan) {
        return Err("its files are to be sorted".into());
    }
    Ok(Replacement::new(operator, plan, vec![input], false))
}
