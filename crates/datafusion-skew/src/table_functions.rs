//! The table functions `skew_stages()` and `skew_keys()`.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{
    ArrayRef, BooleanArray, Float64Array, RecordBatch, StringArray, UInt64Array,
};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{
    Session, TableFunction, TableFunctionArgs, TableFunctionImpl, TableProvider,
};
use datafusion::common::{Result, plan_err};
use datafusion::datasource::TableType;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::logical_expr::Expr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion_skew_report::{Finding, Key, KeyProfile, Report, Stage};

use crate::SkewMetricsExec;
use crate::physical_plan::MetricsRole;
use crate::report::QueryHistory;

/// The id and the report of each query.
type QueryReports = [(u64, Arc<Report>)];

/// A table over the history of whichever session scans it.
#[derive(Debug, Clone, Copy)]
struct HistoryTable {
    name: &'static str,
    build_batch: fn(&QueryReports) -> RecordBatch,
}

/// Returns `skew_stages()` and `skew_keys()`, each with its name.
pub(crate) fn create_table_functions() -> impl Iterator<Item = (String, Arc<TableFunction>)> {
    let tables = [
        HistoryTable { name: "skew_stages", build_batch: build_stages_batch },
        HistoryTable { name: "skew_keys", build_batch: build_keys_batch },
    ];
    let create_function =
        |table: HistoryTable| TableFunction::new(table.name.into(), Arc::new(table));
    tables.into_iter().map(move |table| (table.name.into(), Arc::new(create_function(table))))
}

impl TableFunctionImpl for HistoryTable {
    fn call_with_args(&self, arguments: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        match arguments.exprs() {
            [] => Ok(Arc::new(*self)),
            _ => plan_err!("{}() takes no arguments; filter on its query_id", self.name),
        }
    }
}

#[async_trait]
impl TableProvider for HistoryTable {
    fn schema(&self) -> SchemaRef {
        (self.build_batch)(&[]).schema()
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&[usize]>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let history = session.config().get_extension::<QueryHistory>().unwrap_or_default();
        let batch = (self.build_batch)(&history.get_reports(session.session_id()));
        let scan = MemorySourceConfig::try_new_exec(
            &[vec![batch]],
            self.schema(),
            projection.map(Vec::from),
        )?;
        Ok(SkewMetricsExec::new_plan(scan, MetricsRole::HistoryScan))
    }
}

/// Builds a batch with one column for each `name: array type = value`, where `value` is evaluated
/// for each of `rows`.
macro_rules! build_batch {
    ($row:pat in $rows:expr => $($name:ident: $array:ty = $value:expr,)*) => {{
        let columns = [$((stringify!($name), {
            #[allow(unused_variables)]
            let values = $rows.iter().map(|$row| $value);
            Arc::new(<$array>::from(values.collect::<Vec<_>>())) as ArrayRef
        }, true),)*];
        RecordBatch::try_from_iter_with_nullable(columns).expect("all columns have the same length")
    }};
}

/// Builds the rows of `skew_stages()`: one for each stage of each query.
fn build_stages_batch(queries: &QueryReports) -> RecordBatch {
    let mut rows: Vec<(u64, &Report, &Stage, Option<&Finding>)> = Vec::new();
    for (id, report) in queries {
        for stage in &report.stages {
            let finding = report.findings.iter().find(|finding| finding.stage_id == stage.stage_id);
            rows.push((*id, report, stage, finding));
        }
    }
    build_batch! { &(id, report, stage, finding) in rows =>
        query_id: UInt64Array = id,
        status: StringArray = report.status.to_string(),
        stage_id: UInt64Array = stage.stage_id as u64,
        name: StringArray = stage.name.as_str(),
        strategy: StringArray = stage.strategy.as_str(),
        reason: StringArray = stage.reason.as_str(),
        tasks: UInt64Array = stage.tasks.len() as u64,
        cpu_time: UInt64Array = stage.cpu_time(),
        slowest_task_cpu_time: UInt64Array = stage.slowest_task_cpu_time,
        input_records: UInt64Array = stage.total(|task| task.input_metrics.records_read),
        shuffle_read_records: UInt64Array = stage.exchange.records_read,
        shuffle_write_records: UInt64Array = stage.exchange.shuffle_records_written,
        disk_bytes_spilled: UInt64Array = stage.total(|task| task.disk_bytes_spilled),
        task_time_cv: Float64Array = stage.balance.task_time.cv,
        peak_over_mean: Float64Array = stage.balance.partition_size.peak_over_mean,
        max_over_median: Float64Array = stage.balance.partition_size.max_over_median,
        grade: StringArray = stage.balance.grade.to_string(),
        cause: StringArray = finding.map(|finding| finding.cause.to_string()),
        time_lost: UInt64Array = finding.map(|finding| finding.time_lost),
    }
}

/// Builds the rows of `skew_keys()`: one for each top key of each operator that has key columns.
fn build_keys_batch(queries: &QueryReports) -> RecordBatch {
    let mut rows: Vec<(u64, &KeyProfile, u64, &Key, Option<&Finding>)> = Vec::new();
    for (id, report) in queries {
        for (index, profile) in
            report.keys.iter().enumerate().filter(|(_, p)| !p.columns.is_empty())
        {
            let is_about_profile = |finding: &&Finding| {
                finding.key_profile == Some(index) && finding.cause.is_in_the_keys()
            };
            let finding = report.findings.iter().find(is_about_profile);
            let ranked = (1..).zip(&profile.top);
            rows.extend(
                ranked.map(|(rank, key)| (*id, profile, rank, key, finding.filter(|_| key.hot))),
            );
        }
    }
    build_batch! { &(id, profile, rank, key, finding) in rows =>
        query_id: UInt64Array = id,
        used_for: StringArray = profile.used_for.to_string(),
        columns: StringArray = profile.columns.join(", "),
        rank: UInt64Array = rank,
        key: StringArray = key.key.as_deref(),
        is_null: BooleanArray = key.is_null,
        rows: UInt64Array = key.rows,
        rows_error: UInt64Array = key.rows_error,
        pairs: UInt64Array = key.pairs,
        share: Float64Array = key.share,
        hot: BooleanArray = key.hot,
        salts: UInt64Array = key.salts as u64,
        cause: StringArray = finding.map(|finding| finding.cause.to_string()),
        done: StringArray = finding.and_then(|finding| finding.done.as_deref()),
        advice: StringArray = finding.map(|finding| finding.advice.as_str()),
    }
}
