//! Distinguishing a write's requested order from an incidental one.
//!
//! DataFusion makes any ordering of a `COPY`'s input a requirement of its sink, and removes a sort
//! whose input is already ordered. In the optimized plan, `SELECT * FROM range(9)` is therefore the
//! same with and without `ORDER BY value`. Only a rule that runs first can distinguish them.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::sink::DataSinkExec;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;

use crate::SkewConfig;
use crate::physical_plan::Plan;
use crate::physical_plan::write::{OrderAnnotatedSink, WriteOperator, get_file_sink};

/// Records on each partitioned write whether the statement requests an order, and removes a sort
/// requirement that it does not request. It must precede DataFusion's own physical rules.
#[derive(Debug)]
pub(crate) struct WriteOrderRule;

impl PhysicalOptimizerRule for WriteOrderRule {
    fn optimize(&self, plan: Plan, options: &ConfigOptions) -> Result<Plan> {
        let config = SkewConfig::of(options);
        if !config.mode.rewrites() || !config.split_write {
            return Ok(plan);
        }
        let annotated = plan.transform_up(|node| {
            Ok(match annotate_write(&node) {
                Some(write) => Transformed::yes(Arc::new(write) as Plan),
                None => Transformed::no(node),
            })
        });
        Ok(annotated?.data)
    }

    fn name(&self) -> &str {
        "WriteOrderRule"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Returns `None` for any node but a partitioned write that the split write could replace.
fn annotate_write(plan: &Plan) -> Option<DataSinkExec> {
    let stock = plan.downcast_ref::<DataSinkExec>()?;
    get_file_sink(plan)?.config().table_partition_cols.first()?;
    if stock.sink().is::<OrderAnnotatedSink>() || stock.input().boundedness().is_unbounded() {
        return None;
    }
    WriteOperator::try_new(Arc::clone(plan), &stock.input().schema()).ok()?;
    let has_order_by = is_output_of_sort(stock.input());
    // An `INSERT`'s sort order is a `WITH ORDER`.
    if stock.sort_order().is_some() && (has_order_by || !is_copy(plan)) {
        return None;
    }
    Some(OrderAnnotatedSink::annotate_plan(stock, has_order_by))
}

/// Whether `plan` is a partitioned `COPY`, which leaves its partition columns untyped.
fn is_copy(plan: &Plan) -> bool {
    let first_column =
        get_file_sink(plan).and_then(|sink| sink.config().table_partition_cols.first());
    first_column.is_some_and(|(_, data_type)| *data_type == DataType::Null)
}

/// Whether the files of the write `plan` must have the input's order. Without an annotation, as after
/// datafusion-proto, any order that may have been requested is kept.
pub(super) fn must_keep_order(plan: &Plan) -> bool {
    let Some(write) = plan.downcast_ref::<DataSinkExec>() else { return false };
    match write.sink().downcast_ref::<OrderAnnotatedSink>() {
        Some(sink) => sink.is_order_requested,
        None => {
            write.sort_order().is_some()
                || (!is_copy(plan) && write.input().output_ordering().is_some())
                || is_output_of_sort(write.input())
        }
    }
}

/// Whether `plan` is a sort, or keeps the order of one. Its output ordering does not show a sort
/// whose keys are projected away.
fn is_output_of_sort(plan: &Plan) -> bool {
    let mut children = plan.children().into_iter().zip(plan.maintains_input_order());
    plan.is::<SortExec>()
        || plan.is::<SortPreservingMergeExec>()
        || children.any(|(child, keeps_order)| keeps_order && is_output_of_sort(child))
}
