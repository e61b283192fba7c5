//! Diagnosing a CSV column that is text although its values look like numbers or dates.
//!
//! `max` and `ORDER BY` would compare such a column as strings, with no error. The messages give a
//! position and no value, since `--redact-keys` may be set.

use std::sync::LazyLock;

use datafusion::common::{Result, plan_err};
use regex::Regex;

use crate::failure::print_warning;
use crate::tables::dates::is_like_date;

/// After this many values that are not numbers, the rest of a column is not examined.
const MAX_EXAMINED_COUNT: usize = 100;
/// Fits `kg` and `EUR`, but not the street of an address.
const MAX_UNIT_LENGTH: usize = 3;

/// A number with a decimal comma or thousands separators.
static LOCALIZED_NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    let decimal_comma = r"([0-9]+|[0-9]{1,3}([. \xA0\x{202F}][0-9]{3})+),[0-9]+";
    let digit_groups = r"[0-9]{1,3}([,'\xA0\x{202F}][0-9]{3})+(\.[0-9]+)?";
    Regex::new(&format!("^[+-]?({decimal_comma}|{digit_groups})$")).expect("a valid pattern")
});

#[derive(Debug, Default)]
struct Occurrences {
    count: usize,
    first_position: Option<String>,
}

impl Occurrences {
    fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.first_position = self.first_position.take().or(other.first_position);
    }
}

/// Counts a column's values by what they look like.
#[derive(Debug, Default)]
pub(super) struct TextValues {
    pub(super) typed_count: usize,
    localized_numbers: Occurrences,
    /// Digits with a leading zero, such as postal codes. They are text on purpose.
    codes: Occurrences,
    dates: Occurrences,
    quantities: Occurrences,
    others: Occurrences,
}

impl TextValues {
    pub(super) fn add_value(&mut self, value: &str, describe_position: impl Fn() -> String) {
        if self.count_non_numbers() >= MAX_EXAMINED_COUNT {
            return;
        }
        let value = value.trim_ascii();
        let occurrences = match value.trim_start_matches(['+', '-']).as_bytes() {
            [b'0', b'0'..=b'9', ..] if value.parse::<f64>().is_ok() => &mut self.codes,
            [b'0'..=b'9', ..] if value.parse::<f64>().is_ok() => return self.typed_count += 1,
            [b'0'..=b'9', ..] if LOCALIZED_NUMBER.is_match(value) => &mut self.localized_numbers,
            _ if is_like_date(value) => &mut self.dates,
            _ if is_quantity(value) => &mut self.quantities,
            _ => &mut self.others,
        };
        occurrences.count += 1;
        occurrences.first_position.get_or_insert_with(describe_position);
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.typed_count += other.typed_count;
        self.localized_numbers.merge(other.localized_numbers);
        self.codes.merge(other.codes);
        self.dates.merge(other.dates);
        self.quantities.merge(other.quantities);
        self.others.merge(other.others);
    }

    fn count_non_numbers(&self) -> usize {
        self.codes.count + self.dates.count + self.quantities.count + self.others.count
    }

    /// Fails if the text column `name` has only numbers, some of them localized: `1,234` has two
    /// readings. Warns if at least half of its values are typed or look like dates or quantities.
    pub(super) fn check_column(&self, name: &str) -> Result<()> {
        if let Some(position) = &self.localized_numbers.first_position
            && self.count_non_numbers() == 0
        {
            return plan_err!(
                "the column {name:?} has a decimal comma or a thousands separator at {position}; \
                 export numbers as 1234.5, or declare it as VARCHAR with CREATE EXTERNAL TABLE and \
                 convert it with replace()"
            );
        }
        let typed_count = self.typed_count
            + self.localized_numbers.count
            + self.dates.count
            + self.quantities.count;
        if self.codes.count > 0 || typed_count < self.others.count {
            return Ok(());
        }
        let causes = [
            (&self.others, "a value of another type"),
            (&self.quantities, "a number with a unit"),
            (&self.dates, "a date that is not YYYY-MM-DD"),
        ];
        let cause = causes
            .iter()
            .find_map(|(found, cause)| {
                Some(format!("{} has {cause}", found.first_position.as_ref()?))
            })
            .unwrap_or_else(|| "no other type holds all of its values".into());
        print_warning(&format!("the column {name:?} is read as text: {cause}"));
        Ok(())
    }
}

/// Whether `value` is a number with a currency sign or a unit, such as `$5`, `5%` or `5 kg`.
fn is_quantity(value: &str) -> bool {
    let number = match value.split_once(' ') {
        Some((number, unit)) if unit.chars().count() <= MAX_UNIT_LENGTH => number,
        _ => value,
    };
    let number = number.trim_start_matches('-').trim_matches(['$', '€', '£', '¥', '%']);
    number.ends_with(|last: char| last.is_ascii_digit()) && number.parse::<f64>().is_ok()
}
