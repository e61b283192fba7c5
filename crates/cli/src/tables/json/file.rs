//! The pass over one JSON file that validates it and profiles its records.

use datafusion::common::{DataFusionError, Result, plan_datafusion_err};
use hashbrown::HashSet;
use serde_json::Deserializer;

use super::fields::RecordProfile;
use super::records::RecordReader;
use super::shape::Shape;
use crate::tables::text::{ENCODING_ADVICE, TextReader, append_bytes};

const CHUNK_BYTES: usize = 256 << 10;
/// Bounds the memory of the set of known shapes, which is cleared at this size.
const MAX_SHAPE_COUNT: usize = 1 << 16;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Layout {
    /// One record on each line.
    Lines,
    /// One array of records.
    Array,
    /// A byte order mark, or records that span lines. DataFusion's reader supports neither.
    Other,
}

#[derive(Debug)]
pub(super) struct FileProfile {
    pub(super) layout: Layout,
    pub(super) records: RecordProfile,
}

impl FileProfile {
    pub(super) fn read(input: TextReader) -> Result<Self> {
        let mut reader = RecordReader::new(input)?;
        let mut records = RecordProfile::default();
        let (mut known_shapes, mut buffer) = (HashSet::new(), Vec::new());
        let (mut record_number, mut has_multiline_records, mut is_complete) = (1u64, false, false);
        while !is_complete {
            // Doubling the buffer keeps the time linear for a record that is larger than a chunk.
            let byte_count = CHUNK_BYTES.max(buffer.len());
            is_complete = append_bytes(&mut reader, &mut buffer, byte_count)?;
            let mut shapes = Deserializer::from_slice(&buffer).into_iter::<Shape>();
            let mut offset = 0;
            while let Some(shape) = shapes.next() {
                let shape = match shape {
                    Ok(shape) => shape,
                    Err(error) if error.is_eof() && !is_complete => break,
                    Err(error) => return Err(convert_error(&error, record_number)),
                };
                let record = buffer[offset..shapes.byte_offset()].trim_ascii_start();
                has_multiline_records |= record.contains(&b'\n');
                if known_shapes.len() == MAX_SHAPE_COUNT {
                    known_shapes.clear();
                }
                if known_shapes.insert(shape) {
                    let added = records.add_record(record);
                    added.map_err(|error| error.context(format!("record {record_number}")))?;
                }
                (offset, record_number) = (shapes.byte_offset(), record_number + 1);
            }
            buffer.drain(..offset);
        }
        let layout = match (reader.has_byte_order_mark, reader.is_array(), has_multiline_records) {
            (false, true, _) => Layout::Array,
            (false, false, false) => Layout::Lines,
            _ => Layout::Other,
        };
        Ok(Self { layout, records })
    }
}

fn convert_error(error: &serde_json::Error, record_number: u64) -> DataFusionError {
    // The error's own line and column are relative to the buffer.
    let message = error.to_string();
    match message.split(" at line ").next().unwrap_or_default() {
        "invalid unicode code point" => {
            plan_datafusion_err!("record {record_number} is not UTF-8; {ENCODING_ADVICE}")
        }
        cause => plan_datafusion_err!(
            "record {record_number} is not valid JSON ({cause}); correct or remove it"
        ),
    }
}
