//! A table's files and schema at one point in time.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::{Result, plan_err};
use datafusion::datasource::file_format::FileFormat;
use datafusion::datasource::listing::{
    ListingOptions, ListingTable, ListingTableConfig, ListingTableUrl,
};
use itertools::Itertools;
use object_store::ObjectMeta;

use super::extension::Format;
use super::listing::{Listing, LocationKind};
use super::location::OpenContext;
use super::partitions::{self, PartitionColumn};
use super::{csv, json, parquet};

/// Files that are read with the same options, such as delimiter and compression.
#[derive(Debug)]
pub(super) struct FormatGroup {
    pub(super) format: Arc<dyn FileFormat>,
    pub(super) files: Vec<ObjectMeta>,
}

/// The result of schema inference over the files of a table.
#[derive(Debug)]
pub(super) struct InferredFiles {
    /// The union of the files' columns.
    pub(super) schema: Schema,
    /// The names of the columns that every file has.
    pub(super) common_columns: Vec<String>,
    pub(super) groups: Vec<FormatGroup>,
    /// Whether some file stores a column in a narrower type than `schema` has. DataFusion then
    /// computes wrong minimums and maximums from that file's statistics.
    pub(super) has_widened_types: bool,
}

#[derive(Debug)]
pub(super) struct Snapshot {
    pub(super) listing: Listing,
    pub(super) inferred: InferredFiles,
    pub(super) partition_columns: Vec<PartitionColumn>,
    /// Whether every file stores every partition column. They are then read from the files.
    pub(super) stores_partition_columns: bool,
    pub(super) schema: SchemaRef,
}

impl Snapshot {
    pub(super) async fn infer(context: &OpenContext, listing: Listing) -> Result<Self> {
        let inferred = match listing.format {
            Format::Parquet => parquet::infer_files(context, &listing).await?,
            Format::Csv => csv::infer_files(context, &listing).await?,
            Format::Json => json::infer_files(context, &listing).await?,
        };
        if inferred.schema.fields().is_empty() {
            return plan_err!("/{} has no data", listing.url.prefix());
        }

        let files = inferred.groups.iter().flat_map(|group| &group.files).collect_vec();
        let execution = &context.state.config_options().execution;
        let null_name = &execution.listing_table_hive_default_partition_name;
        let partition_columns =
            partitions::infer_columns(&listing, &files, &inferred.schema, null_name)?;
        let stores_partition_columns =
            partition_columns.iter().all(|column| inferred.common_columns.contains(&column.name));

        let mut fields = inferred.schema.fields().to_vec();
        for column in partition_columns.iter().filter(|_| !stores_partition_columns) {
            fields.retain(|field| *field.name() != column.name);
            fields.push(Arc::new(Field::new(&column.name, column.data_type.clone(), true)));
        }
        let schema =
            Arc::new(Schema::new_with_metadata(fields, inferred.schema.metadata().clone()));
        Ok(Self { listing, inferred, partition_columns, stores_partition_columns, schema })
    }

    /// Returns the columns whose values a scan takes from directory names.
    pub(super) fn get_path_columns(&self) -> &[PartitionColumn] {
        if self.stores_partition_columns { &[] } else { &self.partition_columns }
    }

    /// Returns the partition columns of an `INSERT`. DataFusion cannot format a timestamp or a
    /// decimal as a directory name, so those are written as strings.
    pub(super) fn get_write_partition_columns(&self) -> Vec<(String, DataType)> {
        let get_write_type = |column: &PartitionColumn| match &column.data_type {
            DataType::Timestamp(..) | DataType::Decimal128(..)
                if !self.stores_partition_columns =>
            {
                DataType::Utf8View
            }
            data_type => data_type.clone(),
        };
        let columns = self.partition_columns.iter();
        columns.map(|column| (column.name.clone(), get_write_type(column))).collect()
    }

    /// Returns the table's schema with the types of [`Self::get_write_partition_columns`].
    pub(super) fn get_write_schema(&self) -> SchemaRef {
        let partition_columns = self.get_write_partition_columns();
        let fields = self.schema.fields().iter().map(|field| {
            let column = partition_columns.iter().find(|(name, _)| name == field.name());
            let data_type = column.map_or(field.data_type(), |(_, data_type)| data_type);
            Field::clone(field).with_data_type(data_type.clone())
        });
        Arc::new(Schema::new_with_metadata(fields.collect_vec(), self.schema.metadata().clone()))
    }

    pub(super) fn check_is_writable(&self) -> Result<()> {
        let kind = match self.listing.kind {
            LocationKind::Directory => return Ok(()),
            LocationKind::File => "a single file",
            LocationKind::Glob => "a glob",
        };
        plan_err!("INSERT adds files, so the table must be a directory, not {kind}")
    }

    pub(super) fn create_listing_table(
        &self,
        urls: Vec<ListingTableUrl>,
        options: ListingOptions,
    ) -> Result<ListingTable> {
        let config = ListingTableConfig::new_with_multi_paths(urls).with_listing_options(options);
        // `ListingTable` moves the partition columns of `options` to the end of the schema.
        ListingTable::try_new(config.with_schema(Arc::clone(&self.schema)))
    }
}
