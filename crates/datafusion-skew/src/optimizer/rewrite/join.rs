//! The rewrite of hash joins and sort-merge joins.

use datafusion::physical_plan::joins::{HashJoinExec, SortMergeJoinExec};

use crate::SkewConfig;
use crate::optimizer::required_properties::strip_exchanges;
use crate::optimizer::skew_rule::Replacement;
use crate::physical_plan::Plan;
use crate::physical_plan::PlanResult;
use crate::physical_plan::join::{JoinOperator, StockJoin};

pub(crate) fn is_join(plan: &Plan) -> bool {
    plan.is::<HashJoinExec>() || plan.is::<SortMergeJoinExec>()
}

/// Plans the replacement of the stock join `plan`.
pub(crate) fn plan_replacement(plan: &Plan, config: &SkewConfig) -> PlanResult<Replacement> {
    let (operator, inputs, removed_sort) = plan_operator(plan, config)?;
    Ok(Replacement::new(operator, plan, inputs, removed_sort))
}

/// Returns the adaptive join for `plan`, its inputs, and whether a sort was removed from an input.
pub(super) fn plan_operator(
    plan: &Plan,
    config: &SkewConfig,
) -> PlanResult<(JoinOperator, Vec<Plan>, bool)> {
    let (inputs, removed_sorts): (Vec<_>, Vec<_>) =
        plan.children().into_iter().map(strip_exchanges).unzip();
    let removed_sort = removed_sorts.contains(&true);
    let stock = if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
        if !config.joins {
            return Err("skew.joins is off".into());
        }
        StockJoin {
            schemas: [join.left().schema(), join.right().schema()],
            on: join.on().to_vec(),
            join_type: *join.join_type(),
            null_equality: join.null_equality(),
            null_aware: join.null_aware,
            filter: join.filter().cloned(),
            projection: join.projection.as_deref().map(<[_]>::to_vec),
            dynamic_filter: plan.dynamic_expressions_produced().pop(),
        }
    } else if let Some(join) = plan.downcast_ref::<SortMergeJoinExec>() {
        if !config.sort_merge_joins {
            return Err("skew.sort_merge_joins is off".into());
        } else if !removed_sort {
            return Err("its inputs are already sorted, so it needs no hash table".into());
        }
        StockJoin {
            schemas: [join.left.schema(), join.right.schema()],
            on: join.on.clone(),
            join_type: join.join_type,
            null_equality: join.null_equality,
            null_aware: false,
            filter: join.filter.clone(),
            projection: join.projection.clone(),
            dynamic_filter: None,
        }
    } else {
        return Err("it is not an equi-join".into());
    };
    Ok((JoinOperator::try_new(stock)?, inputs, removed_sort))
}
