//! The tables named on the command line. Each is opened when a query first names it.
//!
//! [`listing`] finds a location's data files. [`parquet`], [`csv`] and [`json`] infer their schema,
//! and [`partitions`] adds the columns of `name=value` directories. The result is a [`snapshot`],
//! which [`provider`] scans in this process and [`cluster`] turns into a serializable plan.

mod cluster;
mod column_names;
mod csv;
mod dates;
mod extension;
mod json;
mod listing;
mod location;
mod numbers;
mod parquet;
mod partitions;
mod provider;
mod schema_merge;
mod snapshot;
mod table_format;
mod text;
mod writes;

use std::collections::BTreeMap;
use std::fmt;
use std::fs::DirEntry;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Context;
use async_trait::async_trait;
use datafusion::catalog::{MemorySchemaProvider, SchemaProvider, TableProvider};
use datafusion::common::{Result, plan_err};
use datafusion::datasource::TableType;
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::prelude::SessionContext;
use itertools::Itertools;

use self::extension::{is_hidden, split_extension};
pub(crate) use self::location::OpenOptions;
use self::location::{OpenContext, TableLocation};
use self::provider::FileTable;
use self::writes::WriteRule;

type LocationsByName = BTreeMap<String, Vec<Arc<TableLocation>>>;

/// The default schema: the tables of the command line, and those that SQL has created.
pub(crate) struct Tables {
    created: MemorySchemaProvider,
    /// A name with several locations is an error only if a query uses it.
    locations: Mutex<LocationsByName>,
}

impl Tables {
    /// Registers each entry of `directories`, and each `(name, location)` of `named_tables`.
    pub(crate) async fn register(
        session: &SessionContext,
        directories: &[String],
        named_tables: &[(String, String)],
        options: OpenOptions,
    ) -> anyhow::Result<()> {
        let mut paths = BTreeMap::<_, Vec<_>>::new();
        for directory in directories {
            let entries = list_entries(session, directory).await;
            for (entry, is_directory) in
                entries.with_context(|| format!("cannot read the directory {directory}"))?
            {
                let stem = split_extension(&entry).map(|(stem, _)| stem);
                let name = stem.or(is_directory.then_some(&entry));
                if let Some(name) = name.filter(|name| !is_hidden(name)) {
                    let path = format!("{}/{entry}", directory.trim_end_matches('/'));
                    paths.entry(name.to_string()).or_default().push(path);
                }
            }
        }
        paths.extend(named_tables.iter().cloned().into_group_map());

        let context = Arc::new(OpenContext::new(session, options));
        let create_location = |path| Arc::new(TableLocation::new(path, Arc::clone(&context)));
        let locations = paths
            .into_iter()
            .map(|(name, paths)| (name, paths.into_iter().map(create_location).collect()))
            .collect();
        let tables =
            Self { created: MemorySchemaProvider::new(), locations: Mutex::new(locations) };

        let names = &context.state.config_options().catalog;
        let catalog =
            session.catalog(&names.default_catalog).context("the default catalog is disabled")?;
        catalog.register_schema(&names.default_schema, Arc::new(tables))?;
        session.add_analyzer_rule(Arc::new(WriteRule::new(context)));
        Ok(())
    }

    fn lock_locations(&self) -> MutexGuard<'_, LocationsByName> {
        self.locations.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// SQL folds an unquoted name to lower case, so `sales` also matches `Sales`.
    fn find_locations(&self, name: &str) -> Vec<Arc<TableLocation>> {
        let locations = self.lock_locations();
        locations.get(name).cloned().unwrap_or_else(|| {
            let matches = locations
                .iter()
                .filter(|(table_name, _)| table_name.to_lowercase() == name.to_lowercase());
            matches.flat_map(|(_, locations)| locations.clone()).collect()
        })
    }
}

/// Returns the names in `directory`, and whether each is a directory.
async fn list_entries(
    session: &SessionContext,
    directory: &str,
) -> anyhow::Result<Vec<(String, bool)>> {
    if !directory.contains("://") {
        let describe_entry =
            |entry: DirEntry| (entry.file_name().to_string_lossy().into(), entry.path().is_dir());
        return Ok(std::fs::read_dir(directory)?.map_ok(describe_entry).try_collect()?);
    }
    let url = ListingTableUrl::parse(directory)?;
    let listed =
        session.runtime_env().object_store(&url)?.list_with_delimiter(Some(url.prefix())).await?;
    let files = listed.objects.into_iter().map(|file| (file.location, false));
    let entries = listed.common_prefixes.into_iter().map(|prefix| (prefix, true)).chain(files);
    Ok(entries
        .filter_map(|(path, is_directory)| Some((path.filename()?.into(), is_directory)))
        .collect())
}

impl fmt::Debug for Tables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.table_names()).finish()
    }
}

#[async_trait]
impl SchemaProvider for Tables {
    fn table_names(&self) -> Vec<String> {
        self.lock_locations()
            .keys()
            .cloned()
            .chain(self.created.table_names())
            .unique_by(|name| name.to_lowercase())
            .collect()
    }

    async fn table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        if self.created.table_exist(name) {
            return self.created.table(name).await;
        }
        let table = match &self.find_locations(name)[..] {
            [] => return Ok(None),
            [location] => FileTable::open(name, Arc::clone(location)).await,
            locations => {
                let paths = locations.iter().map(|location| &location.path).sorted().join(" or ");
                plan_err!("the name is ambiguous: it matches {paths}")
            }
        };
        let table =
            table.map_err(|error| error.context(format!("cannot open the table {name:?}")))?;
        Ok(Some(Arc::new(table)))
    }

    /// Reads no files, so that `SHOW TABLES` runs no schema inference.
    async fn table_type(&self, name: &str) -> Result<Option<TableType>> {
        let created_type = self.created.table_type(name).await?;
        Ok(created_type.or_else(|| self.table_exist(name).then_some(TableType::Base)))
    }

    fn register_table(
        &self,
        name: String,
        table: Arc<dyn TableProvider>,
    ) -> Result<Option<Arc<dyn TableProvider>>> {
        self.created.register_table(name, table)
    }

    fn deregister_table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        for dropped in self.find_locations(name) {
            self.lock_locations().retain(|_, table_locations| {
                !table_locations.iter().any(|location| Arc::ptr_eq(location, &dropped))
            });
        }
        self.created.deregister_table(name)
    }

    fn table_exist(&self, name: &str) -> bool {
        self.created.table_exist(name) || !self.find_locations(name).is_empty()
    }
}
