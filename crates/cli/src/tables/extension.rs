//! Infers a file's format and compression from its extension.

use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use object_store::ObjectMeta;

/// The formats of data files.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Format {
    Parquet,
    Csv,
    Json,
}

const FORMATS: [(&str, Format); 8] = [
    (".parquet", Format::Parquet),
    (".parq", Format::Parquet),
    (".pq", Format::Parquet),
    (".csv", Format::Csv),
    (".tsv", Format::Csv),
    (".json", Format::Json),
    (".jsonl", Format::Json),
    (".ndjson", Format::Json),
];

const COMPRESSIONS: [(&str, FileCompressionType); 4] = [
    (".gz", FileCompressionType::GZIP),
    (".zst", FileCompressionType::ZSTD),
    (".bz2", FileCompressionType::BZIP2),
    (".xz", FileCompressionType::XZ),
];

/// A data file's extension.
#[derive(Debug, Clone, Copy)]
pub(super) struct Extension<'a> {
    /// As the name spells it, such as `.CSV.gz`.
    pub(super) text: &'a str,
    pub(super) format: Format,
    pub(super) compression: FileCompressionType,
}

/// Spark's and Hive's rule: `_SUCCESS`, `_temporary` and `.part-0.crc` are not data.
pub(super) fn is_hidden(name: &str) -> bool {
    name.starts_with('.') || (name.starts_with('_') && !name.contains('='))
}

/// Splits `name` into its stem and its extension, if that is a data file's.
pub(super) fn split_extension(name: &str) -> Option<(&str, Extension<'_>)> {
    let (uncompressed_name, compression) =
        strip_suffix(name, &COMPRESSIONS).unwrap_or((name, FileCompressionType::UNCOMPRESSED));
    let (stem, format) = strip_suffix(uncompressed_name, &FORMATS)?;
    Some((stem, Extension { text: &name[stem.len()..], format, compression }))
}

fn strip_suffix<'a, T: Copy>(name: &'a str, suffixes: &[(&str, T)]) -> Option<(&'a str, T)> {
    let (stem, suffix) = name.split_at(name.rfind('.')?);
    let (_, value) =
        suffixes.iter().find(|(candidate, _)| candidate.eq_ignore_ascii_case(suffix))?;
    Some((stem, *value))
}

pub(super) fn get_file_name(file: &ObjectMeta) -> &str {
    file.location.filename().unwrap_or_default()
}

pub(super) fn get_extension(file: &ObjectMeta) -> Option<Extension<'_>> {
    split_extension(get_file_name(file)).map(|(_, extension)| extension)
}

pub(super) fn get_compression(file: &ObjectMeta) -> FileCompressionType {
    get_extension(file).map_or(FileCompressionType::UNCOMPRESSED, |extension| extension.compression)
}
