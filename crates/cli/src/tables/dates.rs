//! Recognizing text that looks like a date, for warnings.

use std::sync::LazyLock;

use datafusion::arrow::compute::kernels::cast_utils::Parser;
use datafusion::arrow::datatypes::Date32Type;
use regex::Regex;

/// The start of a date with the year first or last.
static DATE_PREFIX: LazyLock<Regex> = LazyLock::new(|| {
    let year_first = r"[0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}";
    let year_last = r"[0-9]{1,2}[-/. ]([0-9]{1,2}|[A-Za-z]{3})[-/. ][0-9]{4}";
    Regex::new(&format!("^({year_first}|{year_last})($|[ T])")).expect("a valid pattern")
});

pub(super) fn is_like_date(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_digit()) && DATE_PREFIX.is_match(text)
}

/// Whether `text` looks like a date that does not sort correctly as a string, such as `31/01/2026`.
pub(super) fn is_non_iso_date(text: &str) -> bool {
    let is_iso = text.get(.."YYYY-MM-DD".len()).and_then(Date32Type::parse).is_some();
    !is_iso && is_like_date(text)
}
