//! The schema of a table's Parquet files.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::common::{Result, plan_datafusion_err};
use datafusion::datasource::file_format::FileFormat;
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::execution::SessionState;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use object_store::{ObjectMeta, ObjectStoreExt};

use super::column_names::ColumnNames;
use super::extension::get_extension;
use super::listing::Listing;
use super::location::OpenContext;
use super::schema_merge::merge_fields;
use super::snapshot::{FormatGroup, InferredFiles};

const MAGIC_BYTES: &[u8] = b"PAR1";

/// Reads each file's footer once, and merges the distinct schemas.
pub(super) async fn infer_files(context: &OpenContext, listing: &Listing) -> Result<InferredFiles> {
    let state = &context.state;
    let options = state.default_table_options().parquet;
    // Prefetching 512 KiB with each footer saves a request, which is free on a local disk.
    let size_hint = options.global.metadata_size_hint.filter(|_| listing.url.scheme() != "file");
    let format = ParquetFormat::default().with_options(options).with_metadata_size_hint(size_hint);

    let has_extensions = listing.files.iter().any(|file| get_extension(file).is_some());
    let read_file = |file| read_schema(state, &format, listing, file, has_extensions);
    let requests = listing.files.iter().map(read_file).collect_vec();
    let concurrency = state.config_options().execution.meta_fetch_concurrency.get();
    let schemas: Vec<Option<SchemaRef>> =
        stream::iter(requests).buffered(concurrency).try_collect().await?;
    let files = listing.files.iter().zip(schemas);
    let files = files.filter_map(|(file, schema)| Some((file, schema?))).collect_vec();

    let distinct = files.iter().dedup_by(|(_, left), (_, right)| left == right).collect_vec();
    let mut names = ColumnNames::default();
    let mut merged: Option<Schema> = None;
    for (file, schema) in &distinct {
        names.add_file(file, &schema.fields().iter().map(|f| f.name().as_str()).collect_vec())?;
        let merged = merged.get_or_insert_with(|| Schema::clone(schema));
        merged.fields = merge_fields(merged.fields(), schema.fields()).map_err(|conflict| {
            plan_datafusion_err!(
                "the column {:?} is {} in /{} and {} in an earlier file; rewrite the files with \
                 one type, or select some with a glob",
                conflict.path,
                conflict.right,
                file.location,
                conflict.left
            )
        })?;
    }
    let schema = merged.unwrap_or_else(Schema::empty);

    let is_widened = |name: &str, data_type: &DataType| {
        let is_leaf = !data_type.is_nested() && !data_type.is_null();
        is_leaf && schema.field_with_name(name).is_ok_and(|field| field.data_type() != data_type)
    };
    let mut stored_fields = distinct.iter().flat_map(|(_, schema)| schema.fields());
    let has_widened_types = distinct.len() > 1
        && stored_fields.any(|field| is_widened(field.name(), field.data_type()));
    let files = files.iter().map(|&(file, _)| file.clone()).collect();
    Ok(InferredFiles {
        schema,
        common_columns: names.into_common_names(),
        groups: vec![FormatGroup { format: Arc::new(format), files }],
        has_widened_types,
    })
}

/// Reads the schema from the footer of `file`. Returns `None` if `has_extensions` (some file of
/// `listing` has an extension) and `file` has neither an extension nor Parquet's magic bytes. Any
/// other unreadable file is an error.
async fn read_schema(
    state: &SessionState,
    format: &ParquetFormat,
    listing: &Listing,
    file: &ObjectMeta,
    has_extensions: bool,
) -> Result<Option<SchemaRef>> {
    match format.infer_schema(state, &listing.store, std::slice::from_ref(file)).await {
        Ok(schema) => Ok(Some(schema)),
        Err(_) if has_extensions && is_non_data_file(listing, file).await? => Ok(None),
        Err(error) => Err(error.context(format!("/{}", file.location))),
    }
}

/// Whether `file` has neither an extension nor Parquet's magic bytes, as a `LICENSE` file.
async fn is_non_data_file(listing: &Listing, file: &ObjectMeta) -> Result<bool> {
    if get_extension(file).is_some() {
        return Ok(false);
    }
    let range = 0..file.size.min(MAGIC_BYTES.len() as u64);
    Ok(listing.store.get_range(&file.location, range).await? != MAGIC_BYTES)
}
