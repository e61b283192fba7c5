//! The schema and the layouts of a table's JSON files, from one streaming pass over all records.

mod fields;
mod file;
mod lenient;
mod records;
mod shape;

use std::sync::Arc;

use datafusion::common::{Result, plan_err};
use datafusion::datasource::file_format::FileFormat;
use datafusion::datasource::file_format::json::JsonFormat;
use futures::TryStreamExt;

use self::fields::RecordProfile;
use self::file::{FileProfile, Layout};
use self::lenient::LenientJsonFormat;
use super::column_names::ColumnNames;
use super::extension::get_compression;
use super::listing::Listing;
use super::location::OpenContext;
use super::snapshot::{FormatGroup, InferredFiles};
use super::text::profile_files;
use crate::failure::print_warning;

pub(super) async fn infer_files(context: &OpenContext, listing: &Listing) -> Result<InferredFiles> {
    let mut names = ColumnNames::default();
    let mut records = RecordProfile::default();
    let mut dialects = Vec::<(_, Vec<_>)>::new();
    let mut profiles = profile_files(listing, |_, input| FileProfile::read(input));
    while let Some((file, profile)) = profiles.try_next().await? {
        let column_names = profile.records.get_column_names();
        if !column_names.is_empty() {
            names.add_file(&file, &column_names)?;
        }
        records.merge(profile.records)?;
        let dialect = (profile.layout, get_compression(&file));
        match dialects.iter_mut().find(|(existing, _)| *existing == dialect) {
            Some((_, files)) => files.push(file),
            None => dialects.push((dialect, vec![file])),
        }
    }
    let schema = records.infer_schema()?;
    let coerced_paths = records.get_coerced_paths();
    for path in &coerced_paths {
        print_warning(&format!(
            "the field {path} is read as text: no other type holds all of its values"
        ));
    }
    for path in records.get_non_iso_date_paths() {
        print_warning(&format!("the field {path} is read as text: its dates are not YYYY-MM-DD"));
    }

    let mut groups = Vec::new();
    for ((layout, compression), files) in dialects {
        let format = JsonFormat::default()
            .with_options(context.state.default_table_options().json)
            .with_file_compression_type(compression);
        let format: Arc<dyn FileFormat> = match (layout, context.options.is_shared) {
            (Layout::Lines, false) if coerced_paths.is_empty() => Arc::new(format),
            (_, false) => Arc::new(LenientJsonFormat::new(format)),
            (Layout::Lines, true) => Arc::new(format),
            (Layout::Array, true) => Arc::new(format.with_newline_delimited(false)),
            (Layout::Other, true) => {
                return plan_err!(
                    "/{} has a byte order mark or a record that spans lines, which a cluster \
                     cannot read; convert it with COPY in dfskew run",
                    files[0].location
                );
            }
        };
        groups.push(FormatGroup { format, files });
    }
    let common_columns = names.into_common_names();
    Ok(InferredFiles { schema, common_columns, groups, has_widened_types: false })
}
