//! Detecting the delimiter of a CSV file with `csv-nose`.

use std::io::Read;

use csv::{Reader, ReaderBuilder};
use csv_nose::{Metadata, Quote, Sniffer};
use datafusion::common::{Result, plan_err};
use itertools::Itertools;

/// The sniffer also knows others, such as `/`, which would split a single column of dates.
const DELIMITERS: [u8; 4] = *b",\t;|";

/// The end of the error message for a file whose first line may not be its header.
pub(super) const TITLE_ADVICE: &str =
    "remove any title lines, or declare the file with CREATE EXTERNAL TABLE";

/// Returns a reader with the parser and the options that Arrow's CSV decoder uses.
pub(super) fn create_reader<R: Read>(input: R, delimiter: u8) -> Reader<R> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(input)
}

/// Returns the delimiter of `sample`, or `None` if it has one column. `is_complete` is whether
/// `sample` is the whole file. It fails if two delimiters give a uniform table.
pub(super) fn detect_delimiter(
    sample: &[u8],
    is_complete: bool,
    is_tsv: bool,
) -> Result<Option<u8>> {
    let last_newline = sample.iter().rposition(|&byte| byte == b'\n').filter(|_| !is_complete);
    let sample = &sample[..last_newline.unwrap_or(sample.len())];
    let is_uniform = |&delimiter: &u8| {
        sniff_table(Sniffer::new().delimiter(delimiter), sample)
            .is_some_and(|table| !table.dialect.flexible)
    };
    match DELIMITERS.into_iter().filter(is_uniform).collect_vec()[..] {
        [delimiter] => Ok(Some(delimiter)),
        ref delimiters if is_tsv && delimiters.contains(&b'\t') => Ok(Some(b'\t')),
        [first, second, ..] => plan_err!(
            "the delimiter could be {:?} or {:?}; declare it with CREATE EXTERNAL TABLE and the \
             option 'format.delimiter'",
            char::from(first),
            char::from(second)
        ),
        // The pass over all rows then reports the first one with a different field count.
        [] => {
            let best =
                sniff_table(&mut Sniffer::new(), sample).map(|table| table.dialect.delimiter);
            let first_line = sample.iter().copied().take_while(|byte| !b"\r\n".contains(byte));
            Ok(best.into_iter().chain(first_line).find(|byte| DELIMITERS.contains(byte)))
        }
    }
}

/// Returns the table that `sniffer` finds in `sample`, if it has several columns.
fn sniff_table(sniffer: &mut Sniffer, sample: &[u8]) -> Option<Metadata> {
    sniffer.quote(Quote::Some(b'"')).sniff_bytes(sample).ok().filter(|table| table.num_fields > 1)
}
