//! A table as plan nodes that DataFusion can serialize to a cluster.
//!
//! Of a `ListingTable`, only its URLs, extension, schema and format options are serialized, and
//! the scheduler lists the files again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::{Result, ScalarValue, TableReference, plan_datafusion_err, plan_err};
use datafusion::datasource::file_format::FileFormat;
use datafusion::datasource::file_format::csv::CsvFormat;
use datafusion::datasource::file_format::json::JsonFormat;
use datafusion::datasource::listing::{ListingOptions, ListingTable, ListingTableUrl};
use datafusion::datasource::provider_as_source;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::prelude::{cast, ident, lit, nullif};
use futures::TryStreamExt;
use itertools::Itertools;
use object_store::ObjectMeta;

use super::extension::{Format, get_extension};
use super::listing::{LocationKind, get_segments};
use super::partitions::PartitionColumn;
use super::snapshot::Snapshot;

/// Returns the union of one scan for each format group and extension of `snapshot`.
pub(super) async fn plan_scan(
    state: &SessionState,
    name: &str,
    snapshot: &Snapshot,
) -> Result<LogicalPlan> {
    if snapshot.inferred.has_widened_types && state.config().collect_statistics() {
        return plan_err!(
            "its files store a column in different types, which a cluster reads correctly only \
             with --set datafusion.execution.collect_statistics=false"
        );
    }
    // DataFusion's prefix pruning would miss a directory with a non-canonical name. Such a column
    // is scanned as a string and then cast, behind a function that the pruning does not match.
    let path_columns = snapshot.get_path_columns();
    let describe_column = |column: &PartitionColumn| match column.has_canonical_paths {
        true => (column.name.clone(), column.data_type.clone()),
        false => (column.name.clone(), DataType::Utf8View),
    };
    let null_name = &state.config_options().execution.listing_table_hive_default_partition_name;
    let project_field = |field: &FieldRef| {
        let column = ident(field.name());
        match path_columns.iter().find(|column| column.name == *field.name()) {
            Some(PartitionColumn { has_canonical_paths: false, data_type, name }) => {
                let null_name = lit(ScalarValue::new_utf8view(null_name));
                cast(nullif(column, null_name), data_type.clone()).alias(name)
            }
            _ => column,
        }
    };

    let mut union: Option<LogicalPlanBuilder> = None;
    for group in &snapshot.inferred.groups {
        let mut files_by_extension = BTreeMap::<_, Vec<_>>::new();
        for file in &group.files {
            let extension = get_extension(file).map_or("", |extension| extension.text);
            files_by_extension.entry(extension).or_default().push(file);
        }
        for (extension, files) in files_by_extension {
            let urls = select_urls(state, snapshot, extension, &files).await?;
            let options = ListingOptions::new(Arc::clone(&group.format))
                .with_file_extension(extension)
                .with_table_partition_cols(path_columns.iter().map(describe_column).collect());
            let source =
                provider_as_source(Arc::new(snapshot.create_listing_table(urls, options)?));
            let mut scan = LogicalPlanBuilder::scan(TableReference::bare(name), source, None)?;
            if !path_columns.iter().all(|column| column.has_canonical_paths) {
                scan = scan.project(snapshot.schema.fields().iter().map(project_field))?;
            }
            union = Some(match union {
                Some(union) => union.union(scan.build()?)?,
                None => scan,
            });
        }
    }
    union.ok_or_else(|| plan_datafusion_err!("the table has no data files"))?.build()
}

/// Returns URLs under which the scheduler lists exactly `files`: the table's own if possible, and
/// otherwise one for each file.
async fn select_urls(
    state: &SessionState,
    snapshot: &Snapshot,
    extension: &str,
    files: &[&ObjectMeta],
) -> Result<Vec<ListingTableUrl>> {
    let (url, store) = (&snapshot.listing.url, snapshot.listing.store.as_ref());
    if snapshot.listing.kind == LocationKind::File {
        return Ok(vec![url.clone()]);
    }
    let listed: Vec<_> = url.list_all_files(state, store, extension).await?.try_collect().await?;
    let actual: BTreeSet<_> =
        listed.iter().filter(|file| file.size > 0).map(|file| &file.location).collect();
    let expected: BTreeSet<_> = files.iter().map(|file| &file.location).collect();
    match actual.symmetric_difference(&expected).next() {
        None => Ok(vec![url.clone()]),
        // Partition values are parsed relative to a directory's URL.
        Some(path) if !snapshot.get_path_columns().is_empty() => plan_err!(
            "a cluster reads a partitioned table by directory and extension, so it would misread \
             /{path}; move that file, or use dfskew run"
        ),
        Some(_) => files.iter().map(|file| get_file_url(url, file)).try_collect(),
    }
}

fn get_file_url(directory: &ListingTableUrl, file: &ObjectMeta) -> Result<ListingTableUrl> {
    let mut url = directory.get_url().clone();
    url.path_segments_mut()
        .map_err(|()| plan_datafusion_err!("{directory} is not a directory"))?
        .pop_if_empty()
        .extend(get_segments(directory, file));
    ListingTableUrl::try_new(url, None)
}

/// Returns the target of an `INSERT`. A `ListingTable` always names its files `.csv` or `.json`,
/// so they are written uncompressed and with the default delimiter.
pub(super) fn create_insert_target(snapshot: &Snapshot) -> Result<ListingTable> {
    let format: Arc<dyn FileFormat> = match snapshot.listing.format {
        Format::Parquet => Arc::clone(&snapshot.inferred.groups[0].format),
        Format::Csv => Arc::new(CsvFormat::default()),
        Format::Json => Arc::new(JsonFormat::default()),
    };
    let options = ListingOptions::new(format)
        .with_table_partition_cols(snapshot.get_write_partition_columns());
    snapshot.create_listing_table(vec![snapshot.listing.url.clone()], options)
}
