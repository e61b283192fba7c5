//! The analyzer rule for statements that write files.

use std::sync::Arc;

use datafusion::arrow::datatypes::FieldRef;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Result, plan_datafusion_err};
use datafusion::config::ConfigOptions;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::logical_expr::{
    DmlStatement, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, WriteOp,
};
use datafusion::optimizer::AnalyzerRule;

use super::cluster;
use super::location::OpenContext;
use super::provider::FileTable;

/// Invalidates listings on `COPY` and `INSERT`, and adapts an `INSERT` to a [`FileTable`].
#[derive(Debug)]
pub(super) struct WriteRule {
    context: Arc<OpenContext>,
}

impl WriteRule {
    pub(super) fn new(context: Arc<OpenContext>) -> Self {
        Self { context }
    }

    /// Projects the input of `insert` to the schema that is written. On a cluster, also replaces
    /// its target with a serializable table.
    fn rewrite_insert(&self, mut insert: DmlStatement) -> Result<DmlStatement> {
        let provider = source_as_provider(&insert.target)?;
        let Some(table) = provider.downcast_ref::<FileTable>() else { return Ok(insert) };
        table.snapshot.check_is_writable()?;
        let write_schema = if self.context.options.is_shared {
            let target = cluster::create_insert_target(&table.snapshot)?;
            insert.target = provider_as_source(Arc::new(target));
            insert.target.schema()
        } else {
            table.snapshot.get_write_schema()
        };
        if write_schema == table.snapshot.schema {
            return Ok(insert);
        }

        let input_schema = insert.input.schema();
        let project_field = |field: &FieldRef| {
            let index = table.snapshot.schema.index_of(field.name())?;
            let column = input_schema.columns().into_iter().nth(index);
            let column = column.ok_or_else(|| plan_datafusion_err!("no value for {field}"))?;
            Ok(Expr::Column(column).cast_to(field.data_type(), input_schema)?.alias(field.name()))
        };
        let columns =
            write_schema.fields().iter().map(project_field).collect::<Result<Vec<_>>>()?;
        insert.input = Arc::new(LogicalPlanBuilder::from(insert.input).project(columns)?.build()?);
        Ok(insert)
    }
}

impl AnalyzerRule for WriteRule {
    fn name(&self) -> &str {
        "file_table_writes"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let is_write =
            |node: &LogicalPlan| matches!(node, LogicalPlan::Copy(_) | LogicalPlan::Dml(_));
        if !plan.exists(|node| Ok(is_write(node)))? {
            return Ok(plan);
        }
        self.context.record_write();
        plan.transform_up(|node| match node {
            LogicalPlan::Dml(insert) if matches!(insert.op, WriteOp::Insert(_)) => {
                Ok(Transformed::yes(LogicalPlan::Dml(self.rewrite_insert(insert)?)))
            }
            node => Ok(Transformed::no(node)),
        })
        .data()
    }
}
