//! Inserts the nodes that sample an operator's keys for the report.

use std::sync::Arc;

use datafusion::common::{NullEquality, Result};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::col;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode};
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode, SortMergeJoinExec};
use datafusion_skew_report::KeyUse;

use super::distribute_by;
use super::required_properties::is_exchange_or_sort;
use super::rewrite::window;
use crate::SkewMetricsExec;
use crate::metrics::KeySampler;
use crate::physical_plan::MetricsRole;
use crate::physical_plan::Plan;
use crate::physical_plan::write::get_file_sink;

/// Creates a sampler for the stock operator `plan`, if it has non-volatile keys over raw input
/// rows.
pub(super) fn create_sampler(plan: &Plan) -> Option<Arc<KeySampler>> {
    let create_join_sampler =
        |on: &[(PhysicalExprRef, PhysicalExprRef)], null_equality, is_partitioned| {
            let (left, right) = on.iter().cloned().unzip();
            let mut sampler = KeySampler::new(KeyUse::Join, vec![left, right]);
            (sampler.nulls_match, sampler.routed) =
                (null_equality == NullEquality::NullEqualsNull, is_partitioned);
            sampler
        };
    let sampler = if let Some(hash) = plan.downcast_ref::<HashJoinExec>() {
        create_join_sampler(
            hash.on(),
            hash.null_equality(),
            *hash.partition_mode() == PartitionMode::Partitioned,
        )
    } else if let Some(merge) = plan.downcast_ref::<SortMergeJoinExec>() {
        create_join_sampler(&merge.on, merge.null_equality, true)
    } else if let Some(aggregate) = plan.downcast_ref::<AggregateExec>() {
        let keys = (aggregate.mode().input_mode() == AggregateInputMode::Raw)
            .then(|| aggregate.group_expr().input_exprs());
        KeySampler::new(KeyUse::Aggregate, vec![keys?])
    } else if let Some(calls) = window::get_window_calls(plan) {
        KeySampler::new(KeyUse::Window, vec![calls.first()?.partition_by().to_vec()])
    } else if let Some(sink) = get_file_sink(plan) {
        let (names, schema) = (&sink.config().table_partition_cols, plan.children()[0].schema());
        let keys = names.iter().map(|(name, _)| col(name, &schema).ok());
        KeySampler::new(KeyUse::Write, vec![keys.collect::<Option<_>>()?])
    } else {
        KeySampler::new(KeyUse::Repartition, vec![distribute_by::get_distribution_keys(plan)?])
    };
    let is_deterministic = !sampler.key_expressions().any(is_volatile);
    is_deterministic.then(|| Arc::new(sampler))
}

/// Wraps each of `inputs` in a node that passes its batches to `sampler`.
pub(super) fn sample_inputs(inputs: Vec<Plan>, sampler: Option<&Arc<KeySampler>>) -> Vec<Plan> {
    let Some(sampler) = sampler else { return inputs };
    let wrap_input = |(input_index, plan)| {
        let role = MetricsRole::Keys {
            sampler: Arc::clone(sampler),
            input_index,
            reader_stage: Arc::default(),
        };
        SkewMetricsExec::new_plan(plan, role)
    };
    inputs.into_iter().enumerate().map(wrap_input).collect()
}

/// Adds key sampling to the stock operator `plan`, and returns it with its sampler. A final
/// aggregate's keys are sampled below its partial step, where a hot group still has all its rows.
pub(super) fn sample_stock_operator(plan: Plan) -> Result<(Plan, Option<Arc<KeySampler>>)> {
    let mut children: Vec<_> = plan.children().into_iter().cloned().collect();
    let mut sampler = create_sampler(&plan);
    let merges_states = (plan.downcast_ref::<AggregateExec>())
        .is_some_and(|aggregate| aggregate.mode().input_mode() == AggregateInputMode::Partial);
    if merges_states || is_exchange_or_sort(&plan) {
        (children[0], sampler) = sample_stock_operator(Arc::clone(&children[0]))?;
    } else {
        children = sample_inputs(children, sampler.as_ref());
    }
    Ok((replace_children_if_necessary(plan, children)?, sampler))
}
