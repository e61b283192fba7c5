//! Verifies that each plan node's output has the partitioning and orderings that it declares.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, DynComparator, RecordBatch, make_comparator};
use datafusion::common::Result;
use datafusion::common::float_semantics::normalize_floats;
use datafusion::common::hash_utils::create_hashes;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::UnKnownColumn;
use datafusion::physical_expr::{LexOrdering, PhysicalExprRef};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_expr_common::utils::evaluate_expressions_to_arrays;
use datafusion::physical_plan::repartition::REPARTITION_RANDOM_STATE;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties,
};
use futures::TryStreamExt;
use parking_lot::Mutex;

type Plan = Arc<dyn ExecutionPlan>;

/// A shared list of messages, one for each violated plan property, in order of detection.
pub(crate) type PropertyViolations = Arc<Mutex<Vec<String>>>;

/// Inserts a [`PropertyCheckExec`] above each node of `plan` that declares an ordering or a hash
/// partitioning. The checks append to `violations` while the plan runs.
pub(crate) fn add_property_checks(plan: Plan, violations: &PropertyViolations) -> Result<Plan> {
    let checked = plan.transform_up(|input| {
        let declares_properties = input.output_ordering().is_some()
            || matches!(input.output_partitioning(), Partitioning::Hash(..));
        let violations = Arc::clone(violations);
        Ok(if declares_properties {
            Transformed::yes(Arc::new(PropertyCheckExec { input, violations }) as Plan)
        } else {
            Transformed::no(input)
        })
    });
    Ok(checked?.data)
}

/// Passes its input's batches through, and records each plan property that they violate.
#[derive(Debug)]
struct PropertyCheckExec {
    input: Plan,
    violations: PropertyViolations,
}

/// Returns whether evaluating `expression` again is possible and gives the same result.
fn is_checkable(expression: &PhysicalExprRef) -> bool {
    !is_volatile(expression)
        && !expression.exists(|node| Ok(node.is::<UnKnownColumn>())).unwrap_or(true)
}

/// Describes the first property of `node` that `rows`, a batch of `partition`, violates.
/// `previous_row` is the partition's preceding row, and is empty for the first batch.
fn find_violation(
    node: &Plan,
    partition: usize,
    previous_row: &RecordBatch,
    rows: &RecordBatch,
) -> Result<Option<String>> {
    if let property @ Partitioning::Hash(keys, partition_count) = node.output_partitioning()
        && keys.iter().all(is_checkable)
    {
        let mut hashes = vec![0; rows.num_rows()];
        create_hashes(
            evaluate_expressions_to_arrays(keys, rows)?,
            REPARTITION_RANDOM_STATE.random_state(),
            &mut hashes,
        )?;
        if hashes.iter().any(|hash| hash % *partition_count as u64 != partition as u64) {
            return Ok(Some(format!("{} is not partitioned by {property}", node.name())));
        }
    }
    for property in node.equivalence_properties().oeq_class().iter() {
        // A sort orders −0.0 before 0.0, and a join treats them as equal. Both orders are accepted.
        if !is_sorted(previous_row, rows, property, Arc::clone)?
            && !is_sorted(previous_row, rows, property, normalize_floats)?
        {
            return Ok(Some(format!("{} is not ordered by [{property}]", node.name())));
        }
    }
    Ok(None)
}

/// Returns whether `previous_row` followed by `rows` satisfies `ordering`, after `normalize` is
/// applied to each sort key.
fn is_sorted(
    previous_row: &RecordBatch,
    rows: &RecordBatch,
    ordering: &LexOrdering,
    normalize: fn(&ArrayRef) -> ArrayRef,
) -> Result<bool> {
    let (mut within_batch, mut across_batches) = (Vec::new(), Vec::new());
    for key in ordering.iter().take_while(|key| is_checkable(&key.expr)) {
        let evaluate = |rows: &RecordBatch| -> Result<_> {
            Ok(normalize(&key.expr.evaluate(rows)?.into_array(rows.num_rows())?))
        };
        let values = evaluate(rows)?;
        within_batch.push(make_comparator(&values, &values, key.options)?);
        if previous_row.num_rows() > 0 {
            across_batches.push(make_comparator(&evaluate(previous_row)?, &values, key.options)?);
        }
    }
    let is_in_order = |comparators: &[DynComparator], left, right| {
        let mut orderings = comparators.iter().map(|compare| compare(left, right));
        orderings.find(|ordering| ordering.is_ne()).is_none_or(|ordering| ordering.is_lt())
    };
    Ok(is_in_order(&across_batches, 0, 0)
        && (1..rows.num_rows()).all(|row| is_in_order(&within_batch, row - 1, row)))
}

impl DisplayAs for PropertyCheckExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for PropertyCheckExec {
    fn name(&self) -> &str {
        "PropertyCheckExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self { input: children.remove(0), violations: Arc::clone(&self.violations) }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (node, violations) = (Arc::clone(&self.input), Arc::clone(&self.violations));
        let mut last_row = RecordBatch::new_empty(self.schema());
        let checked = self.input.execute(partition, context)?.inspect_ok(move |batch| {
            let Some(last) = batch.num_rows().checked_sub(1) else { return };
            let violation =
                find_violation(&node, partition, &last_row, batch).unwrap_or_else(|error| {
                    Some(format!("{} has a property that cannot be checked: {error}", node.name()))
                });
            last_row = batch.slice(last, 1);
            violations.lock().extend(violation);
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), checked)))
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::Int32Array;
    use datafusion::datasource::MemTable;
    use datafusion::execution::SessionStateBuilder;
    use datafusion::prelude::{SessionContext, col};

    use super::*;
    use crate::PlanInspector;

    #[tokio::test]
    async fn ordering_violation_across_batches_is_detected() {
        let batches = [vec![1, 5], vec![3, 4]].map(|keys| {
            RecordBatch::try_from_iter([("key", Arc::new(Int32Array::from(keys)) as _)]).unwrap()
        });
        let table = MemTable::try_new(batches[0].schema(), vec![batches.to_vec()]).unwrap();
        let inspector = PlanInspector::default();
        let state =
            SessionStateBuilder::new().with_physical_optimizer_rule(Arc::new(inspector.clone()));
        let table = Arc::new(table.with_sort_order(vec![vec![col("key").sort(true, false)]]));
        SessionContext::new_with_state(state.build())
            .read_table(table)
            .unwrap()
            .collect()
            .await
            .unwrap();
        assert_eq!(
            inspector.take_observations().violations,
            ["DataSourceExec is not ordered by [key@0 ASC NULLS LAST]"]
        );
    }
}
