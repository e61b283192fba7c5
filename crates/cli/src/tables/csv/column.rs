//! The type of a CSV column, from all of its values.
//!
//! Arrow's inference matches several regular expressions against a value, which is much slower
//! than parsing it. It therefore sees only the values that do not parse as the current type.

use datafusion::arrow::array::timezone::Tz;
use datafusion::arrow::compute::kernels::cast_utils::{Parser, string_to_datetime};
use datafusion::arrow::csv::reader::Format;
use datafusion::arrow::datatypes::{DataType, Date32Type, TimeUnit};

use super::text_values::TextValues;
use crate::tables::numbers::NumberProfile;

/// The length of `YYYY-MM-DD`. Arrow's date parser also accepts a timestamp, and truncates it.
const DATE_LENGTH: usize = 10;

#[derive(Debug, Default, Clone, Copy, PartialEq)]
enum ValueKind {
    #[default]
    Null,
    Number,
    Boolean,
    Date,
    Timestamp(TimeUnit),
    Text,
}

impl ValueKind {
    /// Infers the kind of a `value` that is not a number.
    fn infer(value: &str) -> Self {
        let field = format!("\"{}\"", value.replace('"', "\"\""));
        let inferred = Format::default().infer_schema(field.as_bytes(), None).ok();
        let kind = match inferred.as_ref().and_then(|(schema, _)| schema.fields().first()) {
            Some(field) => match field.data_type() {
                DataType::Boolean => Self::Boolean,
                DataType::Date32 => Self::Date,
                DataType::Timestamp(unit, _) => Self::Timestamp(*unit),
                _ => Self::Text,
            },
            None => Self::Text,
        };
        // Arrow also infers a date for `0000-00-00`, which it then cannot parse.
        if kind.can_parse(value) { kind } else { Self::Text }
    }

    /// Whether `value` is a boolean, a date or a timestamp that this kind holds exactly.
    fn can_parse(self, value: &str) -> bool {
        match self {
            Self::Boolean => ["true", "false"].iter().any(|name| name.eq_ignore_ascii_case(value)),
            Self::Date => value.len() == DATE_LENGTH && Date32Type::parse(value).is_some(),
            Self::Timestamp(unit) => {
                let nanoseconds_per_unit = match unit {
                    TimeUnit::Second => 1_000_000_000,
                    TimeUnit::Millisecond => 1_000_000,
                    TimeUnit::Microsecond => 1_000,
                    TimeUnit::Nanosecond => 1,
                };
                let time = "+00:00".parse::<Tz>().and_then(|utc| string_to_datetime(&utc, value));
                time.is_ok_and(|time| time.timestamp_subsec_nanos() % nanoseconds_per_unit == 0)
            }
            Self::Null | Self::Number | Self::Text => false,
        }
    }

    fn merge(self, other: Self) -> Self {
        match (self, other) {
            _ if self == other => self,
            (Self::Null, kind) | (kind, Self::Null) => kind,
            (Self::Timestamp(left), Self::Timestamp(right)) => Self::Timestamp(left.max(right)),
            (Self::Date, kind @ Self::Timestamp(_)) | (kind @ Self::Timestamp(_), Self::Date) => {
                kind
            }
            _ => Self::Text,
        }
    }
}

#[derive(Debug, Default)]
pub(in crate::tables) struct ColumnProfile {
    kind: ValueKind,
    numbers: NumberProfile,
    pub(super) text_values: TextValues,
}

impl ColumnProfile {
    /// Adds `value`. `describe_position` returns where it is, for a later message.
    pub(in crate::tables) fn add_value(
        &mut self,
        value: &str,
        describe_position: impl Fn() -> String,
    ) {
        if value.is_empty() {
            return;
        }
        match self.kind {
            ValueKind::Text => {}
            ValueKind::Null | ValueKind::Number if self.numbers.add_value(value) => {
                self.kind = ValueKind::Number;
            }
            kind if kind.can_parse(value) => {}
            kind => self.kind = kind.merge(ValueKind::infer(value)),
        }
        match self.kind {
            ValueKind::Text => self.text_values.add_value(value, describe_position),
            _ => self.text_values.typed_count += 1,
        }
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.kind = self.kind.merge(other.kind);
        self.numbers.merge(other.numbers);
        self.text_values.merge(other.text_values);
    }

    pub(super) fn is_text(&self) -> bool {
        self.kind == ValueKind::Text
    }

    /// Whether there are values, and all are numbers, booleans, dates or timestamps.
    pub(super) fn is_typed(&self) -> bool {
        !matches!(self.kind, ValueKind::Null | ValueKind::Text)
    }

    pub(in crate::tables) fn get_data_type(&self) -> DataType {
        match self.kind {
            ValueKind::Null => DataType::Null,
            ValueKind::Number => self.numbers.get_data_type(),
            ValueKind::Boolean => DataType::Boolean,
            ValueKind::Date => DataType::Date32,
            ValueKind::Timestamp(unit) => DataType::Timestamp(unit, None),
            ValueKind::Text => DataType::Utf8,
        }
    }
}
