//! The columns of `name=value` directories.

use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::{Result, ScalarValue, plan_err};
use datafusion::datasource::listing::helpers::parse_partitions_for_path;
use itertools::Itertools;
use object_store::ObjectMeta;
use object_store::path::PathPart;

use super::csv::ColumnProfile;
use super::listing::{Listing, get_segments};

#[derive(Debug, Clone, PartialEq)]
pub(super) struct PartitionColumn {
    pub(super) name: String,
    pub(super) data_type: DataType,
    /// Whether every directory spells its value as DataFusion's prefix pruning expects. Spark's
    /// `10%3A00` for `10:00` does not.
    pub(super) has_canonical_paths: bool,
}

/// Infers the partition columns of `files`. A column that `file_schema` has too keeps that type.
/// `null_name` is the directory value that represents NULL.
pub(super) fn infer_columns(
    listing: &Listing,
    files: &[&ObjectMeta],
    file_schema: &Schema,
    null_name: &str,
) -> Result<Vec<PartitionColumn>> {
    let names = get_column_names(listing, files)?;
    let infer_column = |(index, name): (usize, &&str)| {
        let get_raw_value = |file| Some(get_directories(listing, file).nth(index)?.1);
        let decode_value = |file: &ObjectMeta| {
            let values = parse_partitions_for_path(&listing.url, &file.location, names.clone())?;
            Some(values.get(index)?.to_string())
        };
        let (raw_values, values): (Vec<_>, Vec<_>) = files
            .iter()
            .filter_map(|&file| Some((get_raw_value(file)?, file)))
            .unique_by(|&(raw_value, _)| raw_value)
            .filter_map(|(raw_value, file)| Some((raw_value, decode_value(file)?)))
            .filter(|(_, value)| null_name.is_empty() || value != null_name)
            .unzip();

        let stored_type = file_schema.field_with_name(name).map(|field| field.data_type().clone());
        let candidates = stored_type.into_iter().chain(infer_type(&values));
        let (data_type, texts) = candidates
            .filter_map(|data_type| Some((data_type.clone(), format_as(&values, &data_type)?)))
            .next()
            .unwrap_or((DataType::Utf8View, values));
        let has_canonical_paths = (texts.iter().zip(raw_values))
            .all(|(text, raw_value)| PathPart::from(text.as_str()).as_ref() == raw_value);
        PartitionColumn { name: name.to_string(), data_type, has_canonical_paths }
    };
    Ok(names.iter().enumerate().map(infer_column).collect())
}

/// Returns the name and the undecoded value of each leading `name=value` directory of `file`.
fn get_directories<'a>(
    listing: &'a Listing,
    file: &'a ObjectMeta,
) -> impl Iterator<Item = (&'a str, &'a str)> {
    let directories = get_segments(&listing.url, file).tuple_windows().map(|(parent, _)| parent);
    directories.map_while(|directory: &str| directory.split_once('='))
}

fn get_column_names<'a>(listing: &'a Listing, files: &[&'a ObjectMeta]) -> Result<Vec<&'a str>> {
    let get_names = |&file| get_directories(listing, file).map(|(name, _)| name).collect_vec();
    match &files.iter().map(get_names).unique().sorted().collect_vec()[..] {
        [first, second, ..] => plan_err!(
            "some files are partitioned by {first:?}, and others by {second:?}; move them or \
             select one layout with a glob"
        ),
        [names] if !names.iter().all_unique() => {
            plan_err!("the partition columns {names:?} are not unique; rename the directories")
        }
        names => Ok(names.concat()),
    }
}

/// Returns the number, date or timestamp type that a CSV column of `values` would have.
fn infer_type(values: &[String]) -> Option<DataType> {
    let mut profile = ColumnProfile::default();
    values.iter().for_each(|value| profile.add_value(value, String::new));
    // As floats, the versions 1.1 and 1.10 would be one value.
    let is_shortest_float = |value: &String| {
        value.parse::<f64>().is_ok_and(|float| float.to_string() == value.trim_end_matches(".0"))
    };
    match profile.get_data_type() {
        DataType::Null | DataType::Utf8 | DataType::Boolean => None,
        DataType::Float64 if !values.iter().all(is_shortest_float) => None,
        data_type => Some(data_type),
    }
}

/// Parses each of `values` as `data_type` and formats it again. Returns `None` if one is invalid.
fn format_as(values: &[String], data_type: &DataType) -> Option<Vec<String>> {
    let parse_value = |value: &String| ScalarValue::try_from_string(value.clone(), data_type).ok();
    values.iter().map(|value| Some(parse_value(value)?.to_string())).collect()
}
