//! Finding the data files of a file path, a directory or a glob.

use std::path::Path;
use std::sync::Arc;

use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::execution::SessionState;
use futures::{StreamExt, TryStreamExt, stream};
use glob::{MatchOptions, Pattern};
use itertools::Itertools;
use object_store::{Error, ObjectMeta, ObjectStore, ObjectStoreExt};
use url::Url;

use super::extension::{Format, get_extension, get_file_name, is_hidden, split_extension};
use super::table_format;
use crate::failure::print_warning;

/// The directories of a glob that are listed concurrently.
const CONCURRENT_LISTINGS: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum LocationKind {
    File,
    Directory,
    Glob,
}

#[derive(Debug)]
pub(super) struct Listing {
    /// The file, the directory, or the directory before a glob's first wildcard.
    pub(super) url: ListingTableUrl,
    pub(super) kind: LocationKind,
    pub(super) store: Arc<dyn ObjectStore>,
    pub(super) format: Format,
    /// The non-empty data files, sorted by path. There is at least one.
    pub(super) files: Vec<ObjectMeta>,
}

impl Listing {
    pub(super) async fn read(state: &SessionState, location: &str) -> Result<Self> {
        let (root, glob) = split_glob(location);
        let mut url = parse_url(root)?;
        let store = state.runtime_env().object_store(&url)?;
        if !url.is_collection() {
            // Only the store knows whether a URL is a file or a directory.
            match store.head(url.prefix()).await {
                Ok(file) if file.size == 0 => return plan_err!("{location} has no data"),
                Ok(file) => {
                    let format = get_extension(&file).map_or(Format::Parquet, |found| found.format);
                    return Ok(Self {
                        url,
                        kind: LocationKind::File,
                        store,
                        format,
                        files: vec![file],
                    });
                }
                Err(Error::NotFound { .. }) => {
                    url = ListingTableUrl::parse(format!("{}/", url.as_str()))?;
                }
                Err(error) => return Err(error.into()),
            }
        }

        table_format::check_parent_directories(&url)?;
        let (kind, mut files) = match glob {
            Some(glob) => (LocationKind::Glob, list_glob(store.as_ref(), &url, glob).await?),
            None => {
                let files: Vec<_> = store.list(Some(url.prefix())).try_collect().await?;
                table_format::check_files(&url, &files)?;
                (LocationKind::Directory, files)
            }
        };
        files.retain(|file| file.size > 0 && !get_segments(&url, file).any(is_hidden));
        files.sort_unstable_by(|left, right| left.location.cmp(&right.location));
        let format = retain_data_files(&mut files)?;
        if files.is_empty() {
            return plan_err!("{location} has no data");
        }
        Ok(Self { url, kind, store, format, files })
    }
}

/// Returns the segments of the path of `file` below `url`, the file name included.
pub(super) fn get_segments<'a>(
    url: &'a ListingTableUrl,
    file: &'a ObjectMeta,
) -> impl Iterator<Item = &'a str> {
    url.strip_prefix(&file.location).into_iter().flatten()
}

/// Splits `location` before the segment with the first wildcard. A path that exists is literal, and
/// so is a URL without `*` or `?`.
fn split_glob(location: &str) -> (&str, Option<&str>) {
    let is_literal = if location.contains("://") {
        !location.contains(['*', '?'])
    } else {
        Path::new(location).exists()
    };
    let Some(wildcard_index) = location.find(['*', '?', '[']).filter(|_| !is_literal) else {
        return (location, None);
    };
    match location[..wildcard_index].rfind('/') {
        Some(index) => (&location[..=index], Some(location[index + 1..].trim_end_matches('/'))),
        None => (".", Some(location.trim_end_matches('/'))),
    }
}

fn parse_url(location: &str) -> Result<ListingTableUrl> {
    if location.contains("://") {
        return ListingTableUrl::parse(location);
    }
    let path = std::fs::canonicalize(location)
        .map_err(|error| plan_datafusion_err!("{location}: {error}"))?;
    let url = if path.is_dir() {
        Url::from_directory_path(&path)
    } else {
        Url::from_file_path(std::path::absolute(location)?)
    };
    ListingTableUrl::parse(
        url.map_err(|()| plan_datafusion_err!("{location} is not a valid path"))?,
    )
}

/// Returns the files below `url` that match `glob`, or are in a directory that matches it.
async fn list_glob(
    store: &dyn ObjectStore,
    url: &ListingTableUrl,
    glob: &str,
) -> Result<Vec<ObjectMeta>> {
    let parse_pattern = |text: &str| {
        Pattern::new(text).map_err(|error| plan_datafusion_err!("invalid glob {glob}: {error}"))
    };
    let pattern = parse_pattern(glob)?;
    let first_segment = parse_pattern(glob.split('/').next().unwrap_or(glob))?;

    let children = store.list_with_delimiter(Some(url.prefix())).await?;
    let mut directories = children.common_prefixes;
    directories.retain(|directory| {
        let name = directory.filename().unwrap_or_default();
        first_segment.matches(name) || table_format::is_metadata_directory(name)
    });
    let listings = directories.iter().map(|directory| store.list(Some(directory))).collect_vec();
    let mut files: Vec<_> =
        stream::iter(listings).flatten_unordered(CONCURRENT_LISTINGS).try_collect().await?;
    files.extend(children.objects);
    table_format::check_files(url, &files)?;

    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    files.retain(|file| {
        let path = get_segments(url, file).join("/");
        let mut prefix_ends = path.match_indices('/').map(|(index, _)| index).chain([path.len()]);
        prefix_ends.any(|end| pattern.matches_with(&path[..end], options))
    });
    Ok(files)
}

/// Removes the files that are not data, such as `README.md`, and returns the format of the rest.
fn retain_data_files(files: &mut Vec<ObjectMeta>) -> Result<Format> {
    let extensions = files.iter().filter_map(get_extension).unique_by(|found| found.format);
    let format = match extensions.collect_vec()[..] {
        // Hive's files have no extension.
        [] => return Ok(Format::Parquet),
        [extension] => extension.format,
        [first, second, ..] => {
            let (first, second) = (first.text, second.text);
            return plan_err!(
                "it mixes {first} and {second} files; select one format with a glob, such as \
                 --table 'NAME=DIRECTORY/**/*{first}'"
            );
        }
    };
    let mut skipped = files.extract_if(.., |file| {
        let may_be_parquet = format == Format::Parquet && !get_file_name(file).contains('.');
        get_extension(file).is_none() && !may_be_parquet
    });
    if let Some(file) = skipped.find(has_inner_data_extension) {
        print_warning(&format!("/{} is skipped: its extension is unknown", file.location));
    }
    skipped.for_each(drop);
    Ok(format)
}

/// Whether the name is like `a.csv.1` or `a.csv.zip`, which a user may expect to be read.
fn has_inner_data_extension(file: &ObjectMeta) -> bool {
    let stem = get_file_name(file).rsplit_once('.').map(|(stem, _)| stem);
    stem.and_then(split_extension).is_some()
}
