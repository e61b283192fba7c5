//! Removes a window call's `FILTER`, which the adaptive window does not support.
//!
//! For a function that skips NULLs, `f(x) FILTER (WHERE c)` equals `f(CASE WHEN c THEN x END)`.

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::functions_aggregate::min_max::{Max, Min};
use datafusion::functions_aggregate::{average::Avg, count::Count, sum::Sum};
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{Expr, LogicalPlan, WindowFunctionDefinition, when};
use datafusion::optimizer::AnalyzerRule;

use crate::SkewConfig;

/// Moves the `FILTER` of a window's `count`, `sum`, `avg`, `min` or `max` into its argument.
#[derive(Debug)]
pub struct WindowFilterRule;

impl AnalyzerRule for WindowFilterRule {
    fn analyze(&self, plan: LogicalPlan, options: &ConfigOptions) -> Result<LogicalPlan> {
        let config = SkewConfig::of(options);
        if !config.mode.rewrites() || !config.windows {
            return Ok(plan);
        }
        let rewritten = plan.transform_up_with_subqueries(|node| {
            if !matches!(node, LogicalPlan::Window(_)) {
                return Ok(Transformed::no(node));
            }
            let names = NamePreserver::new(&node);
            node.map_expressions(|call| {
                let name = names.save(&call);
                Ok(call.transform_down(inline_filter)?.update_data(|call| name.restore(call)))
            })
        });
        Ok(rewritten?.data)
    }

    fn name(&self) -> &str {
        "window_filter"
    }
}

/// Moves the `FILTER` of `expression` into its argument, if it is a window call that skips NULLs.
fn inline_filter(mut expression: Expr) -> Result<Transformed<Expr>> {
    if let Expr::WindowFunction(call) = &mut expression
        && skips_nulls(call)
        && let [argument] = &mut call.params.args[..]
        && let Some(filter) = call.params.filter.take()
    {
        *argument = when(*filter, argument.clone()).end()?;
        return Ok(Transformed::yes(expression));
    }
    Ok(Transformed::no(expression))
}

/// Whether `call` is a built-in, non-`DISTINCT` aggregate that ignores NULL arguments.
fn skips_nulls(call: &WindowFunction) -> bool {
    let WindowFunctionDefinition::AggregateUDF(function) = &call.fun else { return false };
    let udaf = function.inner();
    !call.params.distinct
        && (udaf.is::<Count>()
            || udaf.is::<Sum>()
            || udaf.is::<Avg>()
            || udaf.is::<Min>()
            || udaf.is::<Max>())
}
