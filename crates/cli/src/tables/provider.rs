//! Scanning a table and inserting into it.

use std::borrow::Cow;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Result, plan_datafusion_err};
use datafusion::datasource::TableType;
use datafusion::datasource::listing::ListingOptions;
use datafusion::datasource::listing::helpers::expr_applicable_for_cols;
use datafusion::datasource::physical_plan::{FileGroup, FileOutputMode, FileSinkConfig};
use datafusion::execution::cache::cache_manager::{
    CacheManager, CacheManagerConfig, TableScopedPath,
};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{Expr, LogicalPlan, TableProviderFilterPushDown};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::union::UnionExec;
use itertools::Itertools;

use super::cluster;
use super::extension::{get_extension, get_file_name};
use super::location::TableLocation;
use super::snapshot::{FormatGroup, Snapshot};

/// A table as one statement, or one view, sees it.
#[derive(Debug)]
pub(super) struct FileTable {
    name: String,
    location: Arc<TableLocation>,
    pub(super) snapshot: Arc<Snapshot>,
    /// On a cluster, the plan that DataFusion inlines instead of a scan of this provider.
    cluster_plan: Option<LogicalPlan>,
}

impl FileTable {
    pub(super) async fn open(name: &str, location: Arc<TableLocation>) -> Result<Self> {
        let snapshot = location.get_snapshot().await?;
        let cluster_plan = if location.context.options.is_shared {
            Some(cluster::plan_scan(&location.context.state, name, &snapshot).await?)
        } else {
            None
        };
        Ok(Self { name: name.into(), location, snapshot, cluster_plan })
    }

    fn is_partition_filter(&self, filter: &Expr) -> bool {
        let columns = self.snapshot.get_path_columns();
        let names = columns.iter().map(|column| column.name.as_str()).collect_vec();
        !names.is_empty() && expr_applicable_for_cols(&names, filter)
    }

    /// Maps `projection` to the columns of `current`, which differs from `self.snapshot` if a
    /// write followed the creation of a view.
    fn map_projection(&self, current: &Snapshot, projection: &[usize]) -> Result<Vec<usize>> {
        let [old_columns, new_columns] = [&*self.snapshot, current].map(|snapshot| {
            let columns = snapshot.get_path_columns().iter();
            columns.map(|column| (&column.name, &column.data_type)).collect_vec()
        });
        let map_index = |&index: &usize| {
            let old = self.snapshot.schema.field(index);
            let (new_index, new) = current.schema.column_with_name(old.name())?;
            let has_same_type = old.data_type() == new.data_type();
            (has_same_type && old.is_nullable() >= new.is_nullable()).then_some(new_index)
        };
        let indices: Option<Vec<_>> = projection.iter().map(map_index).collect();
        indices.filter(|_| old_columns == new_columns).ok_or_else(|| {
            plan_datafusion_err!(
                "a write has changed the schema of the table {:?}; create the view or prepared \
                 statement that reads it again",
                self.name
            )
        })
    }
}

/// Returns a state in which a `ListingTable` finds exactly the files of `group`, with no request
/// to the store: they are the only entry of its own listing cache.
fn create_scan_state(
    state: &dyn Session,
    snapshot: &Snapshot,
    group: &FormatGroup,
) -> Result<SessionState> {
    let shared_caches = &state.runtime_env().cache_manager;
    let cache_config = CacheManagerConfig::default()
        .with_file_metadata_cache(Some(shared_caches.get_file_metadata_cache()))
        .with_metadata_cache_limit(shared_caches.get_metadata_cache_limit())
        .with_list_files_cache_limit(usize::MAX);
    let cache_manager = CacheManager::try_new(&cache_config)?;
    if let Some(cache) = cache_manager.get_list_files_cache() {
        let key = TableScopedPath { table: None, path: snapshot.listing.url.prefix().clone() };
        cache.put(&key, group.files.clone().into());
    }
    let runtime = RuntimeEnv { cache_manager, ..RuntimeEnv::clone(state.runtime_env()) };

    let mut config = state.config().clone();
    let execution = &mut config.options_mut().execution;
    execution.listing_table_ignore_subdirectory = false;
    execution.collect_statistics &= !snapshot.inferred.has_widened_types;
    Ok(SessionStateBuilder::new().with_config(config).with_runtime_env(Arc::new(runtime)).build())
}

#[async_trait]
impl TableProvider for FileTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.snapshot.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn get_logical_plan(&self) -> Option<Cow<'_, LogicalPlan>> {
        self.cluster_plan.as_ref().map(Cow::Borrowed)
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        let get_support = |filter: &&Expr| match self.is_partition_filter(filter) {
            true => TableProviderFilterPushDown::Exact,
            false => TableProviderFilterPushDown::Inexact,
        };
        Ok(filters.iter().map(get_support).collect())
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&[usize]>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let snapshot = self.location.get_snapshot().await?;
        let all_columns = (0..self.snapshot.schema.fields().len()).collect_vec();
        let projection = self.map_projection(&snapshot, projection.unwrap_or(&all_columns))?;

        // For `k = '10:00'`, DataFusion looks only in `k=10:00` and misses Spark's `k=10%3A00`.
        // With `IS TRUE`, it evaluates the filter on each file's decoded values.
        let path_columns = snapshot.get_path_columns();
        let can_prune_by_prefix = path_columns.iter().all(|column| column.has_canonical_paths);
        let adapt_filter = |filter: &Expr| match self.is_partition_filter(filter) {
            true if !can_prune_by_prefix => filter.clone().is_true(),
            _ => filter.clone(),
        };
        let filters = filters.iter().map(adapt_filter).collect_vec();

        let mut scans = Vec::new();
        for group in &snapshot.inferred.groups {
            let columns =
                path_columns.iter().map(|column| (column.name.clone(), column.data_type.clone()));
            let options = ListingOptions::new(Arc::clone(&group.format))
                .with_file_extension("")
                .with_table_partition_cols(columns.collect());
            let table = snapshot
                .create_listing_table(vec![snapshot.listing.url.clone()], options)?
                .with_cache(state.runtime_env().cache_manager.get_file_statistic_cache());
            let scan_state = create_scan_state(state, &snapshot, group)?;
            scans.push(table.scan(&scan_state, Some(&projection), &filters, limit).await?);
        }
        UnionExec::try_new(scans)
    }

    /// Writes files with the options and the extension of the table's first file.
    async fn insert_into(
        &self,
        state: &dyn Session,
        input: Arc<dyn ExecutionPlan>,
        insert_op: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let snapshot = &self.snapshot;
        let group = &snapshot.inferred.groups[0];
        let extension = match get_extension(&group.files[0]) {
            Some(extension) => extension.text.trim_start_matches('.'),
            None => {
                get_file_name(&group.files[0]).rsplit_once('.').map_or("parquet", |(_, end)| end)
            }
        };
        let url = &snapshot.listing.url;
        let config = FileSinkConfig {
            original_url: url.to_string(),
            object_store_url: url.object_store(),
            file_group: FileGroup::default(),
            table_paths: vec![url.clone()],
            output_schema: snapshot.get_write_schema(),
            table_partition_cols: snapshot.get_write_partition_columns(),
            insert_op,
            keep_partition_by_columns: snapshot.stores_partition_columns
                || state.config_options().execution.keep_partition_by_columns,
            file_extension: extension.into(),
            file_output_mode: FileOutputMode::Directory,
        };
        group.format.create_writer_physical_plan(input, state, config, None).await
    }
}
