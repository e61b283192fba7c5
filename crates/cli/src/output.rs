//! Prints query results to standard output.

use std::io::{self, Write};
use std::sync::Arc;

use anyhow::Result;
use datafusion::arrow::array::{ArrayRef, RecordBatch, StringArray};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::arrow::util::pretty::pretty_format_batches_with_schema;
use datafusion::arrow::{csv, json};

/// A table's column widths depend on all its rows, so a long result is printed as several tables.
const ROWS_PER_TABLE: usize = 10_000;

#[derive(Debug, Clone, Copy, Default, clap::ValueEnum)]
pub(crate) enum OutputFormat {
    /// Aligned columns.
    #[default]
    Table,
    /// With a header. NULL is an empty cell.
    Csv,
    /// An array of objects.
    Json,
}

/// Prints one result as its batches arrive.
pub(crate) enum ResultPrinter {
    Table { schema: SchemaRef, pending_batches: Vec<RecordBatch>, has_printed: bool },
    Csv { schema: SchemaRef, has_printed: bool },
    Json(json::ArrayWriter<Vec<u8>>),
}

/// Writes `text` to standard output, and flushes it. Arrow's writers hide the kind of an I/O error,
/// so they write to memory and their output goes through this function.
pub(crate) fn print_to_stdout(text: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_ref())?;
    Ok(stdout.flush()?)
}

impl ResultPrinter {
    pub(crate) fn new(format: OutputFormat, schema: SchemaRef) -> Self {
        match format {
            OutputFormat::Table => {
                Self::Table { schema, pending_batches: Vec::new(), has_printed: false }
            }
            OutputFormat::Csv => Self::Csv { schema, has_printed: false },
            OutputFormat::Json => {
                Self::Json(json::WriterBuilder::new().with_explicit_nulls(true).build(Vec::new()))
            }
        }
    }

    pub(crate) fn push(&mut self, batch: RecordBatch) -> Result<()> {
        match self {
            Self::Table { schema, pending_batches, has_printed } => {
                pending_batches.push(batch);
                if pending_batches.iter().map(RecordBatch::num_rows).sum::<usize>()
                    >= ROWS_PER_TABLE
                {
                    *has_printed = true;
                    print_table(schema, &std::mem::take(pending_batches))?;
                }
                Ok(())
            }
            Self::Csv { has_printed, .. } => {
                print_csv(&batch, !std::mem::replace(has_printed, true))
            }
            Self::Json(writer) => {
                writer.write(&batch)?;
                print_to_stdout(std::mem::take(writer.get_mut()))
            }
        }
    }

    pub(crate) fn finish(self) -> Result<()> {
        match self {
            Self::Table { schema, pending_batches, has_printed }
                if !(has_printed && pending_batches.is_empty()) =>
            {
                print_table(&schema, &pending_batches)
            }
            Self::Csv { schema, has_printed: false } => {
                print_csv(&RecordBatch::new_empty(schema), true)
            }
            Self::Json(mut writer) => {
                writer.finish()?;
                print_to_stdout([writer.into_inner(), b"\n".into()].concat())
            }
            _ => Ok(()),
        }
    }
}

fn print_table(schema: &SchemaRef, batches: &[RecordBatch]) -> Result<()> {
    print_to_stdout(format!(
        "{}\n",
        pretty_format_batches_with_schema(Arc::clone(schema), batches)?
    ))
}

fn print_csv(batch: &RecordBatch, with_header: bool) -> Result<()> {
    // The CSV writer rejects lists and structs.
    let format_nested = |column: &ArrayRef| -> Result<ArrayRef> {
        if !column.data_type().is_nested() {
            return Ok(Arc::clone(column));
        }
        let formatter =
            ArrayFormatter::try_new(column, &FormatOptions::default().with_null("NULL"))?;
        let values = (0..column.len())
            .map(|row| column.is_valid(row).then(|| formatter.value(row).to_string()));
        Ok(Arc::new(StringArray::from_iter(values)))
    };
    let columns = batch.columns().iter().map(format_nested).collect::<Result<Vec<_>>>()?;
    let names = batch.schema_ref().fields().iter().map(|field| field.name());
    let mut writer = csv::WriterBuilder::new().with_header(with_header).build(Vec::new());
    writer.write(&RecordBatch::try_from_iter(names.zip(columns))?)?;
    print_to_stdout(writer.into_inner())
}
