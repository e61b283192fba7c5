//! A plan that is reset and run again over changed data.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{AsArray, Int64Array, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Int64Type, Schema, SchemaRef};
use datafusion::catalog::streaming::StreamingTable;
use datafusion::common::Result;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use datafusion::physical_plan::{collect, displayable};
use datafusion_skew::SessionStateBuilderExt;
use datafusion_skew::report::Report;
use itertools::Itertools;
use parking_lot::Mutex;

use crate::session;

crate::trials!(
    a_reset_join_filters_by_its_new_keys,
    a_reset_join_that_swaps_sides_drops_its_old_filter,
    a_reset_join_that_spills_drops_its_old_filter,
);

/// A table of one column, `key`, whose values a test can change.
#[derive(Debug)]
struct MutableKeys {
    schema: SchemaRef,
    keys: Mutex<Range<i64>>,
}

impl PartitionStream for MutableKeys {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let create_batch = |keys| {
            let keys = Arc::new(Int64Array::from_iter_values(keys));
            Ok(RecordBatch::try_new(Arc::clone(&self.schema), vec![keys])?)
        };
        let batches =
            self.keys.lock().clone().chunks(64).into_iter().map(create_batch).collect_vec();
        Box::pin(RecordBatchStreamAdapter::new(
            Arc::clone(&self.schema),
            futures::stream::iter(batches),
        ))
    }
}

/// Joins the keys 0 to 9 to `events`, whose ids are 0 to 1,999. Then resets the plan, joins
/// `second_keys`, checks the rows, and returns the report of that run.
async fn run_before_and_after_reset(
    second_keys: Range<i64>,
    settings: &[&str],
    memory_limit: usize,
) -> Result<Report> {
    let runtime = RuntimeEnvBuilder::new().with_memory_limit(memory_limit, 1.0).build_arc()?;
    let common = [
        "datafusion.execution.batch_size = 64",
        "datafusion.execution.parquet.pushdown_filters = true",
        "datafusion.execution.enable_file_stream_work_stealing = false",
        "datafusion.optimizer.join_reordering = false",
    ];
    let builder = session::create_builder().with_runtime_env(runtime).with_skew();
    let session = session::create_session_from(builder, &[&common, settings].concat()).await?;
    let schema = Arc::new(Schema::new(vec![Field::new("key", DataType::Int64, false)]));
    let table = Arc::new(MutableKeys { schema: Arc::clone(&schema), keys: Mutex::new(0..0) });
    session
        .register_table("keys", Arc::new(StreamingTable::try_new(schema, vec![table.clone()])?))?;

    let sql = "SELECT event_id FROM keys JOIN events ON key = event_id";
    let mut plan = session::create_plan(&session, sql).await?;
    for keys in [0..10, second_keys] {
        *table.keys.lock() = keys.clone();
        plan = reset_plan_states(plan)?;
        let text = displayable(plan.as_ref()).indent(false).to_string();
        assert!(text.contains("SkewJoinExec") && text.contains("DynamicFilter"), "{text}");
        let batches = collect(Arc::clone(&plan), session.task_ctx()).await?;
        let ids =
            batches.iter().flat_map(|batch| batch.column(0).as_primitive::<Int64Type>().values());
        assert_eq!(
            ids.copied().sorted().collect_vec(),
            (keys.start..keys.end.min(2000)).collect_vec()
        );
    }
    Ok(datafusion_skew::report(&plan))
}

async fn a_reset_join_filters_by_its_new_keys() -> Result<()> {
    let report = run_before_and_after_reset(1500..1510, &[], 1 << 30).await?;
    assert!(report.stages.iter().any(|stage| stage.strategy == "plain"));
    Ok(())
}

async fn a_reset_join_that_swaps_sides_drops_its_old_filter() -> Result<()> {
    let report = run_before_and_after_reset(1000..30_000, &[], 1 << 30).await?;
    let operators = report.stages.iter().flat_map(|stage| &stage.operators);
    assert!(
        operators
            .flat_map(|operator| &operator.rewrites)
            .any(|rewrite| rewrite.name == "swap_sides")
    );
    Ok(())
}

async fn a_reset_join_that_spills_drops_its_old_filter() -> Result<()> {
    let report =
        run_before_and_after_reset(1000..100_000, &["skew.swap_sides = false"], 4 << 20).await?;
    assert!(report.total(|task| task.disk_bytes_spilled) > 0);
    Ok(())
}
