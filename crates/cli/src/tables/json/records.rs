//! A JSON file as a sequence of records.

use std::io::{self, Cursor, Read};

use datafusion::common::{Result, plan_err};
use datafusion_datasource_json::utils::JsonArrayToNdjsonReader;

use crate::tables::text::{BYTE_ORDER_MARK, ENCODING_ADVICE, TextReader, append_bytes};

/// The bytes that are searched for the first character other than whitespace.
const PREFIX_BYTES: usize = 4096;
const ARRAY_BUFFER_BYTES: usize = 64 << 10;

/// Reads the records of a file without its byte order mark and its enclosing array.
pub(super) struct RecordReader {
    input: Input,
    pub(super) has_byte_order_mark: bool,
}

enum Input {
    Sequence(TextReader),
    Array(JsonArrayToNdjsonReader<TextReader>),
}

impl RecordReader {
    pub(super) fn new(mut input: TextReader) -> Result<Self> {
        let mut prefix = Vec::new();
        append_bytes(&mut input, &mut prefix, PREFIX_BYTES)?;
        // UTF-16 has a NUL byte in every ASCII character.
        if prefix.iter().take(4).any(|&byte| byte == 0) {
            return plan_err!("record 1 is not UTF-8; {ENCODING_ADVICE}");
        }
        let has_byte_order_mark = prefix.starts_with(BYTE_ORDER_MARK);
        if has_byte_order_mark {
            prefix.drain(..BYTE_ORDER_MARK.len());
        }
        let is_array = prefix.trim_ascii_start().starts_with(b"[");
        let input: TextReader = Box::new(Cursor::new(prefix).chain(input));
        let input = match is_array {
            true => Input::Array(JsonArrayToNdjsonReader::with_capacity(input, ARRAY_BUFFER_BYTES)),
            false => Input::Sequence(input),
        };
        Ok(Self { input, has_byte_order_mark })
    }

    pub(super) fn is_array(&self) -> bool {
        matches!(self.input, Input::Array(_))
    }
}

impl Read for RecordReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.input {
            Input::Sequence(input) => input.read(buffer),
            Input::Array(input) => match input.read(buffer)? {
                0 if !buffer.is_empty() => input.validate_complete().map(|()| 0),
                byte_count => Ok(byte_count),
            },
        }
    }
}
