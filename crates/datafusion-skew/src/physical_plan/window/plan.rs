//! Planning: converts a stack of stock windows and projections into steps that share one sort.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::{FieldRef, SchemaRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExprRef, PhysicalSortExpr};
use datafusion::physical_plan::WindowExpr;
use itertools::Itertools;

use super::WindowOperator;
use super::call::{WindowCall, WindowFunctionKind};
use super::rank_limit::RankLimit;
use super::step::{StepProjection, WindowStep};
use crate::SkewConfig;
use crate::aggregation::AggregateCallList;
use crate::hash_table::{FloatNormalization, KeyEncoder};
use crate::kernels::get_or_insert_index;
use crate::physical_plan::{PlanResult, SkipReason, check_bufferable_type};

/// A stock window or projection, with the schema of its input.
pub(crate) enum StockWindowStep {
    Window(SchemaRef, Vec<Arc<dyn WindowExpr>>),
    Project(SchemaRef, Vec<PhysicalExprRef>),
}

impl WindowOperator {
    /// Plans the replacement of `stock_steps`, which are in execution order and start with a
    /// window. `upper_bound` is an output column's index, and the maximum value that the filter
    /// above accepts in it.
    pub(crate) fn try_new(
        stock_steps: Vec<StockWindowStep>,
        output_schema: SchemaRef,
        upper_bound: Option<(usize, u64)>,
        config: &SkewConfig,
    ) -> PlanResult<Self> {
        let Some(StockWindowStep::Window(input_schema, first_calls)) = stock_steps.first() else {
            return Err("it is not a window".into());
        };
        let keys = first_calls.first().map_or(Vec::new(), |call| call.partition_by().to_vec());
        let to_column = |(index, field): (usize, &FieldRef)| {
            Arc::new(Column::new(field.name(), index)) as PhysicalExprRef
        };
        let columns = input_schema.fields().iter().enumerate().map(to_column).collect_vec();

        // Each column as an expression over the input, to check that later steps can share the
        // sort.
        let mut origins = columns.iter().cloned().map(Some).collect_vec();
        let (mut steps, mut orders, mut expressions) =
            (Vec::<WindowStep>::new(), Vec::new(), keys.clone());
        for step in &stock_steps {
            match step {
                StockWindowStep::Window(schema, calls) => {
                    for call in calls {
                        let call_keys: Option<Vec<_>> = call
                            .partition_by()
                            .iter()
                            .map(|key| rewrite_over_input(key, &origins))
                            .collect();
                        let order = call.order_by().iter().map(|key| {
                            Some(PhysicalSortExpr::new(
                                rewrite_over_input(&key.expr, &origins)?,
                                key.options,
                            ))
                        });
                        let order = order
                            .collect::<Option<Vec<_>>>()
                            .filter(|_| call_keys.as_ref() == Some(&keys));
                        orders.push(order.ok_or(
                            "the windows that share its sort have different PARTITION BY keys",
                        )?);
                        expressions.extend(
                            call.expressions()
                                .into_iter()
                                .chain(call.order_by().iter().map(|key| Arc::clone(&key.expr))),
                        );
                    }
                    origins.extend(calls.iter().map(|_| None));
                    let calls = calls
                        .iter()
                        .map(|call| WindowCall::new(call.as_ref(), schema))
                        .collect::<PlanResult<_>>()?;
                    steps.push(WindowStep {
                        input_schema: Arc::clone(schema),
                        calls,
                        projections: Vec::new(),
                    });
                }
                StockWindowStep::Project(schema, projected) => {
                    origins = projected
                        .iter()
                        .map(|expression| rewrite_over_input(expression, &origins))
                        .collect();
                    expressions.extend(projected.iter().cloned());
                    let projection = StepProjection {
                        input_schema: Arc::clone(schema),
                        columns: projected.iter().cloned().map(Some).collect(),
                    };
                    steps
                        .last_mut()
                        .into_iter()
                        .for_each(|step| step.projections.push(projection.clone()));
                }
            }
        }
        let mut sort_keys =
            orders.iter().max_by_key(|order| order.len()).cloned().unwrap_or_default();
        if !orders.iter().all(|order| sort_keys.starts_with(order)) {
            return Err("the windows that share its sort have incompatible ORDER BY keys".into());
        }

        let unsorted_calls = get_whole_partition_calls(&steps).filter(|_| config.whole_partitions);
        if unsorted_calls.is_some() {
            sort_keys.clear();
        } else if let Some(call) = steps
            .iter()
            .flat_map(|step| &step.calls)
            .find(|call| matches!(call.function, WindowFunctionKind::WholePartitionOnly))
        {
            return Err(SkipReason(format!(
                "{} cannot be evaluated on a partition that is split into ranges",
                call.name
            )));
        }
        let mut buffered_expressions =
            sort_keys.iter().map(|key| Arc::clone(&key.expr)).collect_vec();
        let required_columns =
            prune_columns(&mut steps, output_schema.fields().len(), unsorted_calls.is_some());
        let buffered_indices = columns
            .into_iter()
            .enumerate()
            .map(|(index, column)| {
                required_columns
                    .contains(&index)
                    .then(|| get_or_insert_index(&mut buffered_expressions, column))
            })
            .collect();
        for buffered in keys
            .iter()
            .chain(&buffered_expressions)
            .chain(steps[0].calls.iter().flat_map(|call| &call.arguments))
        {
            check_bufferable_type(&buffered.data_type(input_schema)?)?;
        }
        let key_types: Vec<_> = keys.iter().map(|key| key.data_type(input_schema)).try_collect()?;
        Ok(Self {
            key_encoder: KeyEncoder::new(&key_types, FloatNormalization::Disabled)?,
            split_key_count: orders
                .iter()
                .map(Vec::len)
                .filter(|&length| length > 0)
                .min()
                .unwrap_or(0)
                .min(sort_keys.len()),
            rank_limit: upper_bound
                .filter(|_| config.top_n)
                .and_then(|(column, limit)| get_rank_limit(&steps, column, limit)),
            maintains_order: false,
            partition_keys: keys,
            sort_keys,
            buffered_expressions,
            buffered_indices,
            steps,
            whole_partition_calls: unsorted_calls,
            expressions,
        })
    }
}

/// Rewrites `expression` over the operator's input, by substituting `origins` for its columns.
/// Returns `None` if a column has no origin, because it depends on a window call's result.
fn rewrite_over_input(
    expression: &PhysicalExprRef,
    origins: &[Option<PhysicalExprRef>],
) -> Option<PhysicalExprRef> {
    let mut has_origin = true;
    let inlined = Arc::clone(expression).transform_up(|node| {
        let origin = node.downcast_ref::<Column>().map(|column| origins[column.index()].clone());
        has_origin &= !matches!(origin, Some(None));
        Ok(origin.flatten().map_or(Transformed::no(node), Transformed::yes))
    });
    inlined.ok().filter(|_| has_origin).map(|inlined| inlined.data)
}

/// Returns the calls as grouped aggregates, if there is one step and each of its calls aggregates
/// whole partitions.
fn get_whole_partition_calls(steps: &[WindowStep]) -> Option<AggregateCallList> {
    let [step] = steps else { return None };
    let mut calls =
        AggregateCallList::new(&step.input_schema, true).with_single_pass_variances(true);
    for call in &step.calls {
        calls.push(call.whole_partition_call.clone()?).ok()?;
    }
    Some(calls)
}

/// Removes the projected columns that nothing reads, and returns the indices of the input columns
/// to buffer. If `is_pre_aggregated`, the calls' arguments are consumed before buffering.
fn prune_columns(
    steps: &mut [WindowStep],
    output_column_count: usize,
    is_pre_aggregated: bool,
) -> BTreeSet<usize> {
    let get_column_indices = |expression: &PhysicalExprRef| {
        collect_columns(expression).into_iter().map(|column| column.index())
    };
    let mut required_columns: BTreeSet<_> = (0..output_column_count).collect();
    for step in steps.iter_mut().rev() {
        for StepProjection { columns, .. } in step.projections.iter_mut().rev() {
            columns
                .iter_mut()
                .enumerate()
                .filter(|(index, _)| !required_columns.contains(index))
                .for_each(|(_, column)| *column = None);
            required_columns = columns.iter().flatten().flat_map(get_column_indices).collect();
        }
        required_columns.retain(|&column| column < step.input_schema.fields().len());
        required_columns.extend(
            step.calls
                .iter()
                .filter(|_| !is_pre_aggregated)
                .flat_map(WindowCall::input_expressions)
                .flat_map(|input| get_column_indices(&input)),
        );
    }
    required_columns
}

/// Returns the rank limit, if output `column` is a rank and every call is a ranking function, whose
/// result does not depend on later rows.
fn get_rank_limit(steps: &[WindowStep], column: usize, limit: u64) -> Option<RankLimit> {
    let [step] = steps else { return None };
    let column = step.projections.iter().rev().try_fold(column, |column, projection| {
        Some(projection.columns[column].as_ref()?.downcast_ref::<Column>()?.index())
    })?;
    let filtered_call = step.calls.get(column.checked_sub(step.input_schema.fields().len())?)?;
    let is_ranking = |call: &WindowCall| {
        matches!(
            call.function,
            WindowFunctionKind::RowNumber
                | WindowFunctionKind::Rank
                | WindowFunctionKind::DenseRank
        ) && !call.order_by.is_empty()
    };
    RankLimit::new(limit, matches!(filtered_call.function, WindowFunctionKind::DenseRank))
        .filter(|_| step.calls.iter().all(is_ranking))
}
