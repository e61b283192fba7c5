//! The schema and the dialects of a table's CSV files, from one streaming pass over all rows.

mod column;
mod dialect;
mod file;
mod text_values;

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::Result;
use datafusion::datasource::file_format::csv::CsvFormat;
use futures::TryStreamExt;
use itertools::Itertools;

pub(super) use self::column::ColumnProfile;
use self::file::{FileProfile, Header};
use super::column_names::ColumnNames;
use super::extension::get_compression;
use super::listing::Listing;
use super::location::OpenContext;
use super::snapshot::{FormatGroup, InferredFiles};
use super::text::profile_files;
use crate::failure::print_warning;

pub(super) async fn infer_files(context: &OpenContext, listing: &Listing) -> Result<InferredFiles> {
    let has_header = context.state.config_options().catalog.has_header;
    let header = match (has_header, context.options.is_header_declared) {
        (false, _) => Header::Absent,
        (true, true) => Header::Present,
        (true, false) => Header::Assumed,
    };

    let mut names = ColumnNames::default();
    let mut columns = Vec::<(String, ColumnProfile)>::new();
    let mut dialects = Vec::<(_, Vec<_>)>::new();
    let (mut has_newlines_in_values, mut first_empty_row, mut total_row) = (false, None, None);
    let mut profiles =
        profile_files(listing, move |file, input| FileProfile::read(file, input, header));
    while let Some((file, profile)) = profiles.try_next().await? {
        if !profile.names.is_empty() {
            names.add_file(&file, &profile.names.iter().map(String::as_str).collect_vec())?;
        }
        for (name, column) in profile.names.into_iter().zip(profile.columns) {
            match columns.iter_mut().find(|(existing, _)| *existing == name) {
                Some((_, merged)) => merged.merge(column),
                None => columns.push((name, column)),
            }
        }
        has_newlines_in_values |= profile.has_newlines_in_values;
        if let Some(row) = profile.first_empty_row {
            first_empty_row.get_or_insert_with(|| format!("row {row} of /{}", file.location));
        }
        if let Some(row) = profile.total_row {
            total_row.get_or_insert_with(|| format!("row {row} of /{}", file.location));
        }
        let dialect = (profile.delimiter, get_compression(&file));
        match dialects.iter_mut().find(|(existing, _)| *existing == dialect) {
            Some((_, files)) => files.push(file),
            None => dialects.push((dialect, vec![file])),
        }
    }

    let mut fields = Vec::new();
    for (name, column) in &columns {
        let data_type = column.get_data_type();
        if data_type == DataType::Utf8 {
            column.text_values.check_column(name)?;
        }
        // A column of type `Null` would reject every inserted value.
        let data_type = if data_type.is_null() { DataType::Utf8 } else { data_type };
        fields.push(Field::new(name, data_type, true));
    }
    if let Some(position) = first_empty_row {
        print_warning(&format!("{position} has only delimiters, and is read as a row of NULLs"));
    }
    if let Some(position) = total_row {
        print_warning(&format!("{position} looks like a row of totals, and is read as data"));
    }
    if let Some((name, _)) = columns.iter().find(|(name, _)| name.trim() != name) {
        print_warning(&format!("spaces next to a delimiter are kept, as in the column {name:?}"));
    }

    let groups = dialects.into_iter().map(|((delimiter, compression), files)| {
        let format = CsvFormat::default()
            .with_options(context.state.default_table_options().csv)
            .with_has_header(has_header)
            .with_match_columns_by_header(has_header)
            .with_delimiter(delimiter)
            .with_file_compression_type(compression)
            // Unless this is set, a large file is split at any newline and scanned in parallel.
            .with_newlines_in_values(has_newlines_in_values);
        FormatGroup { format: Arc::new(format), files }
    });
    Ok(InferredFiles {
        schema: Schema::new(fields),
        common_columns: names.into_common_names(),
        groups: groups.collect(),
        has_widened_types: false,
    })
}
