//! The pass over one CSV file that validates it and profiles its columns.

use std::io::{Cursor, Read};

use csv::{ErrorKind, StringRecord};
use datafusion::common::{DataFusionError, Result, plan_datafusion_err, plan_err};
use itertools::Itertools;
use object_store::ObjectMeta;

use super::column::ColumnProfile;
use super::dialect::{TITLE_ADVICE, create_reader, detect_delimiter};
use crate::tables::extension::get_extension;
use crate::tables::text::{ENCODING_ADVICE, TextReader, append_bytes};

/// The bytes that the delimiter is detected from.
const SAMPLE_BYTES: usize = 64 << 10;

/// A record that is appended to the input. The parser accepts a quote that is never closed, and
/// this record then becomes part of that field.
const END_MARKER: &str = "\0end of file\0";

/// The labels that spreadsheets give to a row of totals.
const TOTAL_LABELS: [&str; 4] = ["total", "totals", "grand total", "sum"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Header {
    /// The default, which is checked against the data.
    Assumed,
    Present,
    Absent,
}

#[derive(Debug, Default)]
pub(super) struct FileProfile {
    pub(super) delimiter: u8,
    pub(super) names: Vec<String>,
    pub(super) columns: Vec<ColumnProfile>,
    pub(super) has_newlines_in_values: bool,
    /// The number of the first row that consists of delimiters only. The header is row 1.
    pub(super) first_empty_row: Option<u64>,
    /// The number of the last row, if its first value is one of [`TOTAL_LABELS`].
    pub(super) total_row: Option<u64>,
}

impl FileProfile {
    pub(super) fn read(file: &ObjectMeta, mut input: TextReader, header: Header) -> Result<Self> {
        let mut sample = Vec::new();
        let is_complete = append_bytes(&mut input, &mut sample, SAMPLE_BYTES)?;
        // UTF-16 has a NUL byte in every ASCII character.
        if sample.iter().take(4).contains(&0) {
            return plan_err!("row 1 is not UTF-8; {ENCODING_ADVICE}");
        }
        let is_tsv = get_extension(file)
            .is_some_and(|extension| extension.text.to_ascii_lowercase().starts_with(".tsv"));
        let delimiter = detect_delimiter(&sample, is_complete, is_tsv)?;
        let delimiter = delimiter.unwrap_or(if is_tsv { b'\t' } else { b',' });

        let input = Cursor::new(sample).chain(input).chain(Cursor::new(format!("\n{END_MARKER}")));
        let mut reader = create_reader(input, delimiter);
        let mut profile = Self { delimiter, ..Self::default() };
        let (mut record, mut row) = (StringRecord::new(), 0);
        while reader.read_record(&mut record).map_err(convert_error)? {
            row += 1;
            if record.as_slice() == END_MARKER {
                break;
            } else if record.as_slice().ends_with(END_MARKER) {
                return plan_err!("a quote in row {row} is not closed; close or double it");
            }
            profile.has_newlines_in_values |= record.as_slice().contains('\n');
            if profile.names.is_empty() {
                profile.set_names(&record, header)?;
                if header != Header::Absent {
                    continue;
                }
            }
            profile.add_record(file, &record, row)?;
        }
        if header == Header::Assumed && profile.is_header_like_data() {
            return plan_err!(
                "the first line looks like data, not like a header; pass --set \
                 datafusion.catalog.has_header=false, or =true if it is the header"
            );
        }
        Ok(profile)
    }

    fn set_names(&mut self, first_record: &StringRecord, header: Header) -> Result<()> {
        self.names = match header {
            Header::Absent => (1..=first_record.len()).map(|n| format!("column_{n}")).collect(),
            Header::Assumed | Header::Present => first_record.iter().map_into().collect(),
        };
        self.columns.resize_with(self.names.len(), ColumnProfile::default);
        match self.names.iter().duplicates().next() {
            Some(name) if name.is_empty() => {
                plan_err!("the first line has several empty column names; {TITLE_ADVICE}")
            }
            Some(name) => plan_err!(
                "the header has the column {name:?} twice; rename one, or declare the columns with \
                 CREATE EXTERNAL TABLE"
            ),
            None => Ok(()),
        }
    }

    fn add_record(&mut self, file: &ObjectMeta, record: &StringRecord, row: u64) -> Result<()> {
        let (field_count, expected_count) = (record.len(), self.columns.len());
        if field_count != expected_count {
            return plan_err!(
                "row {row} has {field_count} fields and the first row has {expected_count}; \
                 correct that row, {TITLE_ADVICE}"
            );
        }
        if field_count > 1 && record.as_slice().is_empty() {
            self.first_empty_row.get_or_insert(row);
        }
        let label = record.iter().find(|value| !value.is_empty()).unwrap_or_default();
        let is_total = TOTAL_LABELS.iter().any(|total| label.eq_ignore_ascii_case(total));
        self.total_row = is_total.then_some(row);
        for (column, value) in self.columns.iter_mut().zip(record) {
            column.add_value(value, || format!("row {row} of /{}", file.location));
        }
        Ok(())
    }

    /// Whether some name has a type that its column could have, and no typed column has a name
    /// that is text.
    fn is_header_like_data(&self) -> bool {
        let mut has_typed_name = false;
        for (name, column) in self.names.iter().zip(&self.columns).filter(|(_, c)| !c.is_text()) {
            let mut name_profile = ColumnProfile::default();
            name_profile.add_value(name, String::new);
            if name_profile.is_text() && column.is_typed() {
                return false;
            }
            has_typed_name |= name_profile.is_typed();
        }
        has_typed_name
    }
}

fn convert_error(error: csv::Error) -> DataFusionError {
    match error.kind() {
        ErrorKind::Utf8 { pos, .. } => {
            let row = pos.as_ref().map_or(0, |position| position.record()) + 1;
            plan_datafusion_err!("row {row} is not UTF-8; {ENCODING_ADVICE}")
        }
        _ => plan_datafusion_err!("{error}"),
    }
}
