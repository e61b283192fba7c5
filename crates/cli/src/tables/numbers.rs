//! The type that holds the numbers of a text column without dropping a digit.

use datafusion::arrow::compute::kernels::cast_utils::Parser;
use datafusion::arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, Float64Type, Int64Type};

/// `f64` represents every integer of this many digits.
const MAX_EXACT_F64_DIGITS: usize = 15;

#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub(super) struct NumberProfile {
    has_float: bool,
    /// Whether `f64` would round the integer part of a value.
    exceeds_f64: bool,
    exceeds_i64: bool,
    exceeds_decimal: bool,
}

impl NumberProfile {
    /// Adds `text` if it is a number, and returns whether it is. `02134` is not.
    pub(super) fn add_value(&mut self, text: &str) -> bool {
        let text = text.trim_ascii();
        let magnitude = text.strip_prefix(['+', '-']).unwrap_or(text);
        let digit_count = magnitude.bytes().take_while(u8::is_ascii_digit).count();
        if digit_count > 1 && magnitude.starts_with('0') {
            return false;
        }
        let is_integer = digit_count > 0 && digit_count == magnitude.len();
        if !is_integer && Float64Type::parse(text).is_none() {
            return false;
        }
        self.has_float |= !is_integer;
        if digit_count > MAX_EXACT_F64_DIGITS {
            self.exceeds_f64 |= !magnitude[..digit_count].parse().is_ok_and(is_exact_in_f64);
            self.exceeds_i64 |= Int64Type::parse(text).is_none();
            self.exceeds_decimal |= digit_count > DECIMAL128_MAX_PRECISION.into();
        }
        true
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.has_float |= other.has_float;
        self.exceeds_f64 |= other.exceeds_f64;
        self.exceeds_i64 |= other.exceeds_i64;
        self.exceeds_decimal |= other.exceeds_decimal;
    }

    /// Returns `Utf8` if no numeric type holds all values.
    pub(super) fn get_data_type(self) -> DataType {
        match self {
            Self { exceeds_decimal: true, .. }
            | Self { has_float: true, exceeds_f64: true, .. } => DataType::Utf8,
            Self { has_float: true, .. } => DataType::Float64,
            Self { exceeds_i64: true, .. } => DataType::Decimal128(DECIMAL128_MAX_PRECISION, 0),
            _ => DataType::Int64,
        }
    }
}

pub(super) fn is_exact_in_f64(magnitude: u128) -> bool {
    magnitude as f64 as u128 == magnitude
}
