//! The split write: `COPY … PARTITIONED BY`, and `INSERT INTO` a partitioned table.
//!
//! ```text
//! each input partition ─► RowDemuxer ─► PartitionDirectories ─► DataFusion's writer for each file
//!                                                                 │
//!            the table ◄─ WriteTransaction, after the last row ◄─ StagingStore
//! ```
//!
//! The stock write demultiplexes all rows in one task, and gives each partition value one file.
//! Here every input partition demultiplexes its own rows, and a value that has filled a file gets a
//! writer in each input partition. Files therefore end long before the input does, and are staged.

mod created_files;
mod demux;
mod directories;
mod exec;
mod files;
mod sink;
mod staged_file;
mod staging_store;
mod tracker;
mod transaction;

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{RecordBatch, UInt64Array};
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::execution_plan::check_not_null_constraints;
use datafusion_skew_core::{Decision, RuntimeStatistics, Strategy};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use parking_lot::Mutex;

use self::created_files::CreatedFiles;
use self::demux::RowDemuxer;
use self::directories::PartitionDirectories;
pub use self::exec::SkewWriteExec;
use self::files::{FileFactory, run_writers};
pub(crate) use self::sink::{OrderAnnotatedSink, get_file_sink};
pub use self::tracker::WriteTracker;
use self::transaction::WriteTransaction;
use super::{AdaptiveOperator, Driver, InputStreams, Plan, PlanResult, check_bufferable_type};
use crate::execution::OperatorContext;
use crate::hash_table::{FloatNormalization, KeyEncoder};
use crate::kernels::{Chunk, ChunkStream};
use crate::shuffle::HotKeyDetector;

#[derive(Debug)]
pub(crate) struct WriteOperator {
    stock: Arc<dyn ExecutionPlan>,
    encoder: KeyEncoder,
    /// The input indices of the partition columns, and then of the files' columns.
    columns: Vec<usize>,
    /// The columns that the table declares `NOT NULL` and the input does not.
    not_null_columns: Vec<usize>,
    partition_column_names: Vec<String>,
}

/// What the demultiplexing stage found in the input.
struct DemuxSummary {
    statistics: RuntimeStatistics,
    value_count: usize,
    /// The partition values that have more than one file.
    split_value_count: usize,
}

impl WriteOperator {
    pub(crate) fn try_new(stock: Arc<dyn ExecutionPlan>, input: &Schema) -> PlanResult<Self> {
        let config = get_file_sink(&stock).ok_or("it is not a write to files")?.config();
        let partition_column_names =
            config.table_partition_cols.iter().map(|(name, _)| name.clone()).collect_vec();
        let (table, all_columns) = (config.output_schema(), 0..input.fields().len());
        if !table
            .fields()
            .iter()
            .map(|f| (f.name(), f.data_type()))
            .eq(input.fields().iter().map(|f| (f.name(), f.data_type())))
        {
            return Err("its input's columns are not exactly the table's".into());
        }
        let keys: Vec<_> = partition_column_names
            .iter()
            .map(|name| input.index_of(name))
            .try_collect()
            .map_err(|_| "a partition column is missing")?;
        let key_types = keys.iter().map(|&key| input.field(key).data_type()).collect_vec();
        if !key_types.iter().copied().all(is_supported_partition_type) {
            return Err(
                "a partition column is not a string, an integer, a boolean or a date".into()
            );
        }
        let file_columns = all_columns
            .clone()
            .filter(|column| config.keep_partition_by_columns || !keys.contains(column));
        let columns = keys.iter().copied().chain(file_columns).collect_vec();
        columns[keys.len()..]
            .iter()
            .try_for_each(|&column| check_bufferable_type(input.field(column).data_type()))?;
        if columns.len() == keys.len() {
            return Err("its files would have no columns".into());
        }
        let not_null_columns = all_columns
            .filter(|&column| {
                input.field(column).is_nullable() && !table.field(column).is_nullable()
            })
            .collect();
        Ok(Self {
            encoder: KeyEncoder::new(key_types, FloatNormalization::Disabled)?,
            stock,
            columns,
            not_null_columns,
            partition_column_names,
        })
    }

    fn project_batch(&self, batch: RecordBatch) -> Result<Chunk> {
        let batch = check_not_null_constraints(batch, &self.not_null_columns)?;
        Ok(Chunk::new(
            self.columns.iter().map(|&column| Arc::clone(batch.column(column))).collect(),
            batch.num_rows(),
        ))
    }

    /// Sends all rows of `input` to their files, and closes the files.
    async fn demux_input(
        self: &Arc<Self>,
        context: &OperatorContext,
        input: InputStreams,
        file_factory: FileFactory,
    ) -> Result<DemuxSummary> {
        let column_names = self.partition_column_names.clone();
        let directories = Arc::new(PartitionDirectories::new(context, column_names, file_factory));
        let detector = Arc::new(Mutex::new(HotKeyDetector::new(&context.policy)));
        let tasks = input.into_iter().enumerate().map(|(index, mut batches)| {
            let this = Arc::clone(self);
            let mut demuxer =
                RowDemuxer::new(context, index, &self.encoder, &directories, &detector);
            async move {
                while let Some(batch) = batches.try_next().await? {
                    demuxer.push_rows(&this.project_batch(batch)?).await?;
                }
                demuxer.finish().await
            }
        });
        context.stages.run_stage("write: demux", tasks.collect_vec()).await?;
        directories.close_shared_files().await?;
        let statistics = detector.lock().compute_statistics();
        Ok(DemuxSummary {
            statistics,
            value_count: directories.count_values(),
            split_value_count: directories.count_split_values(),
        })
    }
}

/// Whether Arrow's formatter gives a value of `data_type` the directory name that stock gives it.
fn is_supported_partition_type(data_type: &DataType) -> bool {
    match data_type {
        DataType::Dictionary(_, values) => **values == DataType::Utf8,
        other => {
            other.is_string()
                || other.is_integer()
                || matches!(other, DataType::Boolean | DataType::Date32)
        }
    }
}

#[async_trait]
impl AdaptiveOperator for WriteOperator {
    fn name(&self) -> &'static str {
        "SkewWriteExec"
    }

    fn into_node(self: Arc<Self>, driver: Driver) -> Plan {
        Arc::new(SkewWriteExec { operator: self, driver })
    }

    fn expressions(&self) -> Vec<PhysicalExprRef> {
        Vec::new()
    }

    async fn start(
        self: Arc<Self>,
        context: OperatorContext,
        inputs: Vec<InputStreams>,
        _: usize,
    ) -> Result<Vec<ChunkStream>> {
        let sink = get_file_sink(&self.stock)
            .ok_or_else(|| internal_datafusion_err!("{} has no file sink", self.stock.name()))?;
        let store =
            context.task_context().runtime_env().object_store(&sink.config().object_store_url)?;
        let created_files = Arc::new(CreatedFiles::new(sink.config(), store));
        let tracker = context.task_context().session_config().get_extension::<WriteTracker>();
        let transaction =
            WriteTransaction::begin(Arc::clone(&created_files), &tracker.unwrap_or_default());

        let (file_factory, writers) =
            FileFactory::new(&context, sink.config(), Arc::clone(&created_files));
        let staging_result = futures::future::try_join(
            run_writers(&context, sink, &created_files, writers),
            self.demux_input(&context, inputs.into_iter().flatten().collect(), file_factory),
        )
        .await;
        let ((), summary) = transaction.finish(staging_result).await?;

        let DemuxSummary { statistics, value_count, split_value_count } = summary;
        let reason = format!(
            "values with more than the {} rows of a file: {split_value_count}",
            context.config.file_rows.max(1)
        );
        let files = created_files.get_file_sizes();
        let row_count: u64 = files.iter().map(|file| file.row_count).sum();
        let decision = Decision {
            split_count: files.len().saturating_sub(value_count - split_value_count),
            files,
            ..Decision::from_split_keys(Strategy::SplitWrite, split_value_count, reason)
        };
        context.record_decision(decision.with_statistics("input", statistics));
        let result = Chunk::new(vec![Arc::new(UInt64Array::from(vec![row_count]))], 1);
        Ok(vec![context.stages.instrument_output(stream::iter([Ok(result)]).boxed())])
    }
}

impl fmt::Display for WriteOperator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "partitioned_by=[{}]", self.partition_column_names.join(", "))
    }
}
