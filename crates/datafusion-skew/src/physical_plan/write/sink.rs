//! Finding the file sink of a plan node, and recording on it whether the rows must keep their order.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::datasource::file_format::csv::CsvSink;
use datafusion::datasource::file_format::json::JsonSink;
#[cfg(feature = "parquet")]
use datafusion::datasource::file_format::parquet::ParquetSink;
use datafusion::datasource::physical_plan::FileSink;
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan};

/// Returns the file sink of `plan`, if it is a write in one of DataFusion's own formats.
pub(crate) fn get_file_sink(plan: &Arc<dyn ExecutionPlan>) -> Option<&dyn FileSink> {
    let mut sink = plan.downcast_ref::<DataSinkExec>()?.sink();
    if let Some(annotated) = sink.downcast_ref::<OrderAnnotatedSink>() {
        sink = annotated.stock.sink();
    }
    #[cfg(feature = "parquet")]
    if let Some(sink) = sink.downcast_ref::<ParquetSink>() {
        return Some(sink);
    }
    let csv = sink.downcast_ref::<CsvSink>().map(|sink| sink as &dyn FileSink);
    csv.or_else(|| Some(sink.downcast_ref::<JsonSink>()?))
}

/// A stock sink with one more fact. Optimizer rules rebuild plan nodes, but keep a node's sink.
#[derive(Debug)]
pub(crate) struct OrderAnnotatedSink {
    /// Only its sink is used. `DataSinkExec` does not give out the sink's `Arc`.
    stock: DataSinkExec,
    pub(crate) is_order_requested: bool,
}

impl OrderAnnotatedSink {
    /// Returns `stock` with an annotated sink and no required sort order.
    pub(crate) fn annotate_plan(stock: &DataSinkExec, is_order_requested: bool) -> DataSinkExec {
        let sink = Self { stock: clear_sorting_columns(stock), is_order_requested };
        DataSinkExec::new(Arc::clone(stock.input()), Arc::new(sink), None)
    }
}

/// A Parquet sink writes its required sort order into each footer, where readers rely on it.
fn clear_sorting_columns(stock: &DataSinkExec) -> DataSinkExec {
    #[cfg(feature = "parquet")]
    if let Some(sink) = stock.sink().downcast_ref::<ParquetSink>()
        && stock.sort_order().is_some()
    {
        let sink = ParquetSink::new(sink.config().clone(), sink.parquet_options().clone());
        return DataSinkExec::new(Arc::clone(stock.input()), Arc::new(sink), None);
    }
    stock.clone()
}

impl DisplayAs for OrderAnnotatedSink {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        self.stock.sink().fmt_as(format, f)
    }
}

#[async_trait]
impl DataSink for OrderAnnotatedSink {
    fn metrics(&self) -> Option<MetricsSet> {
        self.stock.sink().metrics()
    }

    fn schema(&self) -> &SchemaRef {
        self.stock.sink().schema()
    }

    async fn write_all(
        &self,
        batches: SendableRecordBatchStream,
        context: &Arc<TaskContext>,
    ) -> Result<u64> {
        self.stock.sink().write_all(batches, context).await
    }

    #[cfg(feature = "proto")]
    fn try_to_proto(
        &self,
        exec: &DataSinkExec,
        context: &datafusion::physical_plan::proto::ExecutionPlanEncodeCtx<'_>,
    ) -> Result<Option<datafusion_proto_models::protobuf::PhysicalPlanNode>> {
        self.stock.sink().try_to_proto(exec, context)
    }
}
