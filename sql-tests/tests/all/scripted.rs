//! A table with one hot key, whose partitions finish, fail or stay pending as a test specifies.

use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::{Int64Array, RecordBatch};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::common::{Result, exec_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use datafusion::prelude::SessionContext;
use futures::{StreamExt, stream};

/// The behavior of a partition's stream after its initial batches.
#[derive(Debug, Clone, Copy)]
pub(crate) enum PartitionEnd {
    Finish,
    FinishAfter(Duration),
    Error,
    Panic,
    Pending,
    Unbounded,
}

/// Registers the table `scripted`, whose only column, `key`, is always 7. Each partition starts
/// with `batch_count` batches of `row_count` rows.
pub(crate) fn register_table(
    session: &SessionContext,
    batch_count: usize,
    row_count: usize,
    partitions: &[PartitionEnd],
) -> Result<()> {
    let batch =
        RecordBatch::try_from_iter([("key", Arc::new(Int64Array::from(vec![7; row_count])) as _)])?;
    let create_partition = |&end: &PartitionEnd| {
        Arc::new(ScriptedPartition { batch: batch.clone(), batch_count, end }) as _
    };
    let is_unbounded = partitions.iter().any(|end| matches!(end, PartitionEnd::Unbounded));
    let table =
        StreamingTable::try_new(batch.schema(), partitions.iter().map(create_partition).collect())?;
    session.register_table("scripted", Arc::new(table.with_infinite_table(is_unbounded))).map(drop)
}

#[derive(Debug)]
struct ScriptedPartition {
    batch: RecordBatch,
    batch_count: usize,
    end: PartitionEnd,
}

impl PartitionStream for ScriptedPartition {
    fn schema(&self) -> &SchemaRef {
        self.batch.schema_ref()
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let repeat_batch = || stream::repeat(self.batch.clone()).map(Ok);
        let rest = match self.end {
            PartitionEnd::Finish => stream::empty().boxed(),
            PartitionEnd::FinishAfter(delay) => {
                stream::once(tokio::time::sleep(delay)).flat_map(|()| stream::empty()).boxed()
            }
            PartitionEnd::Error => stream::iter([exec_err!("injected error")]).boxed(),
            PartitionEnd::Panic => {
                stream::once(async { std::panic::resume_unwind(Box::new("injected panic")) })
                    .boxed()
            }
            PartitionEnd::Pending => stream::pending().boxed(),
            PartitionEnd::Unbounded => repeat_batch().boxed(),
        };
        let all = repeat_batch().take(self.batch_count).chain(rest);
        Box::pin(RecordBatchStreamAdapter::new(self.batch.schema(), all))
    }
}
