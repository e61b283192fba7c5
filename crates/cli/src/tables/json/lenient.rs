//! A JSON scan for the files that DataFusion's own cannot read.
//!
//! It accepts every [`Layout`](super::file::Layout), and reads a number or a boolean in a string
//! column as its text. It does not split a file between partitions.

use std::io::BufReader;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::json::ReaderBuilder;
use datafusion::catalog::Session;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics};
use datafusion::datasource::file_format::FileFormat;
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use datafusion::datasource::file_format::json::JsonFormat;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{
    FileOpenFuture, FileOpener, FileScanConfig, FileSinkConfig, FileSource,
};
use datafusion::datasource::projection::{ProjectionOpener, SplitProjection};
use datafusion::datasource::table_schema::TableSchema;
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_expr::{LexRequirement, PhysicalExpr};
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use datafusion::physical_plan::{ExecutionPlan, apply_expression_roots};
use futures::StreamExt;
use object_store::{ObjectMeta, ObjectStore};

use super::records::RecordReader;
use crate::tables::text::open_reader;

/// The decoded batches that may wait for their consumer.
const QUEUED_BATCH_COUNT: usize = 2;

/// [`JsonFormat`] with another [`FileSource`].
#[derive(Debug)]
pub(super) struct LenientJsonFormat(JsonFormat);

impl LenientJsonFormat {
    pub(super) fn new(format: JsonFormat) -> Self {
        Self(format)
    }
}

#[async_trait]
impl FileFormat for LenientJsonFormat {
    fn get_ext(&self) -> String {
        self.0.get_ext()
    }

    fn get_ext_with_compression(&self, compression: &FileCompressionType) -> Result<String> {
        self.0.get_ext_with_compression(compression)
    }

    fn compression_type(&self) -> Option<FileCompressionType> {
        self.0.compression_type()
    }

    async fn infer_schema(
        &self,
        state: &dyn Session,
        store: &Arc<dyn ObjectStore>,
        files: &[ObjectMeta],
    ) -> Result<SchemaRef> {
        self.0.infer_schema(state, store, files).await
    }

    async fn infer_stats(
        &self,
        state: &dyn Session,
        store: &Arc<dyn ObjectStore>,
        schema: SchemaRef,
        file: &ObjectMeta,
    ) -> Result<Statistics> {
        self.0.infer_stats(state, store, schema, file).await
    }

    async fn create_physical_plan(
        &self,
        state: &dyn Session,
        config: FileScanConfig,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.0.create_physical_plan(state, config).await
    }

    async fn create_writer_physical_plan(
        &self,
        input: Arc<dyn ExecutionPlan>,
        state: &dyn Session,
        config: FileSinkConfig,
        ordering: Option<LexRequirement>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.0.create_writer_physical_plan(input, state, config, ordering).await
    }

    fn file_source(&self, table_schema: TableSchema) -> Arc<dyn FileSource> {
        Arc::new(LenientJsonSource {
            projection: SplitProjection::unprojected(&table_schema),
            table_schema,
            batch_size: 1,
            metrics: ExecutionPlanMetricsSet::new(),
        })
    }
}

#[derive(Clone)]
struct LenientJsonSource {
    table_schema: TableSchema,
    projection: SplitProjection,
    /// DataFusion sets it before it opens a file.
    batch_size: usize,
    metrics: ExecutionPlanMetricsSet,
}

impl FileSource for LenientJsonSource {
    fn create_file_opener(
        &self,
        store: Arc<dyn ObjectStore>,
        _: &FileScanConfig,
        _: usize,
    ) -> Result<Arc<dyn FileOpener>> {
        let file_schema = self.table_schema.file_schema();
        let schema = Arc::new(file_schema.project(&self.projection.file_indices)?);
        let opener = LenientJsonOpener { store, schema, batch_size: self.batch_size };
        ProjectionOpener::try_new(self.projection.clone(), Arc::new(opener), file_schema)
    }

    fn table_schema(&self) -> &TableSchema {
        &self.table_schema
    }

    fn with_batch_size(&self, batch_size: usize) -> Arc<dyn FileSource> {
        Arc::new(Self { batch_size, ..self.clone() })
    }

    fn projection(&self) -> Option<&ProjectionExprs> {
        Some(&self.projection.source)
    }

    fn try_pushdown_projection(
        &self,
        projection: &ProjectionExprs,
    ) -> Result<Option<Arc<dyn FileSource>>> {
        let merged = self.projection.source.try_merge(projection)?;
        let projection = SplitProjection::new(self.table_schema.file_schema(), &merged);
        Ok(Some(Arc::new(Self { projection, ..self.clone() })))
    }

    fn metrics(&self) -> &ExecutionPlanMetricsSet {
        &self.metrics
    }

    fn file_type(&self) -> &str {
        "json"
    }

    fn supports_repartitioning(&self) -> bool {
        false
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        apply_expression_roots(self.projection.source.iter(), visit)
    }
}

struct LenientJsonOpener {
    store: Arc<dyn ObjectStore>,
    schema: SchemaRef,
    batch_size: usize,
}

impl FileOpener for LenientJsonOpener {
    fn open(&self, file: PartitionedFile) -> Result<FileOpenFuture> {
        let (store, schema) = (Arc::clone(&self.store), Arc::clone(&self.schema));
        let batch_size = self.batch_size;
        Ok(Box::pin(async move {
            let input = open_reader(store.as_ref(), &file.object_meta).await?;
            let mut stream =
                RecordBatchReceiverStream::builder(Arc::clone(&schema), QUEUED_BATCH_COUNT);
            let sender = stream.tx();
            stream.spawn_blocking(move || {
                let builder = ReaderBuilder::new(schema).with_batch_size(batch_size);
                let records = BufReader::new(RecordReader::new(input)?);
                for batch in builder.with_coerce_primitive(true).build(records)? {
                    if sender.blocking_send(Ok(batch?)).is_err() {
                        break;
                    }
                }
                Ok(())
            });
            Ok(stream.build().boxed())
        }))
    }
}
