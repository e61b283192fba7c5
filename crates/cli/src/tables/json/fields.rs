//! The schema of JSON records.
//!
//! Arrow infers the structure from example records. The profile of each field then corrects the
//! numeric types, since Arrow would round an integer beyond 64 bits to a float.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Fields, Schema};
use datafusion::arrow::json::reader::infer_json_schema_from_iterator;
use datafusion::common::{Result, plan_datafusion_err, plan_err};
use itertools::Itertools;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::tables::dates::is_non_iso_date;
use crate::tables::numbers::NumberProfile;

/// Bounds memory if the keys are data, such as ids.
const MAX_FIELD_COUNT: usize = 20_000;

const ADVICE: &str = "declare the columns that you need with CREATE EXTERNAL TABLE";

/// The JSON types that occur in one field.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
struct FieldProfile {
    has_boolean: bool,
    has_string: bool,
    /// Only the first record of each shape is examined for this.
    has_non_iso_date: bool,
    has_array: bool,
    has_object: bool,
    numbers: Option<NumberProfile>,
}

impl FieldProfile {
    fn merge(&mut self, other: Self) {
        self.has_boolean |= other.has_boolean;
        self.has_string |= other.has_string;
        self.has_non_iso_date |= other.has_non_iso_date;
        self.has_array |= other.has_array;
        self.has_object |= other.has_object;
        if let Some(numbers) = other.numbers {
            self.numbers.get_or_insert_default().merge(numbers);
        }
    }

    fn count_scalar_types(self) -> u8 {
        u8::from(self.has_boolean) + u8::from(self.has_string) + u8::from(self.numbers.is_some())
    }

    /// Whether numbers or booleans must be read as strings.
    fn needs_coercion(self) -> bool {
        self.count_scalar_types() > 1
            || self.numbers.is_some_and(|numbers| numbers.get_data_type() == DataType::Utf8)
    }
}

#[derive(Debug, Default)]
pub(super) struct RecordProfile {
    /// By path, such as `"a"."b"[]` for the elements of the array `b` in the object `a`.
    fields: BTreeMap<String, FieldProfile>,
    /// The records that changed `fields`.
    examples: Vec<Value>,
}

impl RecordProfile {
    /// Adds `record`, which must be valid JSON.
    pub(super) fn add_record(&mut self, record: &[u8]) -> Result<()> {
        let convert_error = |error| plan_datafusion_err!("{error}");
        let raw_record: &RawValue = serde_json::from_slice(record).map_err(convert_error)?;
        if !raw_record.get().starts_with('{') {
            return plan_err!("the JSON value is not an object; write one object for each row");
        }
        if self.add_value(String::new(), raw_record).map_err(convert_error)? {
            let mut example = serde_json::from_slice(record).map_err(convert_error)?;
            remove_null_elements(&mut example);
            self.examples.push(example);
        }
        self.check_field_count()
    }

    /// Returns whether `value` changed the profile of `path` or of a field below it.
    fn add_value(&mut self, path: String, value: &RawValue) -> serde_json::Result<bool> {
        let (text, mut profile, mut has_changed) = (value.get(), FieldProfile::default(), false);
        match text.as_bytes().first() {
            Some(b'{') => {
                profile.has_object = true;
                for (key, value) in serde_json::from_str::<BTreeMap<String, &RawValue>>(text)? {
                    has_changed |= self.add_value(join_path(&path, &key), value)?;
                }
            }
            Some(b'[') => {
                profile.has_array = true;
                for element in serde_json::from_str::<Vec<&RawValue>>(text)? {
                    has_changed |= self.add_value(format!("{path}[]"), element)?;
                }
            }
            Some(b'"') => {
                profile.has_string = true;
                profile.has_non_iso_date = is_non_iso_date(text.trim_matches('"'));
            }
            Some(b't' | b'f') => profile.has_boolean = true,
            Some(b'n') | None => {}
            Some(_) => _ = profile.numbers.get_or_insert_default().add_value(text),
        }
        Ok(self.merge_field(path, profile) || has_changed)
    }

    /// Returns whether the profile of `path` is new or has changed.
    fn merge_field(&mut self, path: String, profile: FieldProfile) -> bool {
        let previous = self.fields.get(&path).copied();
        let merged = self.fields.entry(path).or_default();
        merged.merge(profile);
        previous != Some(*merged)
    }

    pub(super) fn merge(&mut self, other: Self) -> Result<()> {
        let mut has_changed = false;
        for (path, profile) in other.fields {
            has_changed |= self.merge_field(path, profile);
        }
        if has_changed {
            self.examples.extend(other.examples);
        }
        self.check_field_count()
    }

    fn check_field_count(&self) -> Result<()> {
        if self.fields.len() > MAX_FIELD_COUNT {
            return plan_err!("there are over {MAX_FIELD_COUNT} distinct keys; {ADVICE}");
        }
        Ok(())
    }

    pub(super) fn get_column_names(&self) -> Vec<&str> {
        let objects = self.examples.iter().filter_map(Value::as_object);
        objects.flat_map(|object| object.keys()).map(String::as_str).unique().collect()
    }

    /// Returns the paths of the fields whose numbers or booleans are read as strings.
    pub(super) fn get_coerced_paths(&self) -> Vec<&str> {
        let coerced = self.fields.iter().filter(|(_, profile)| profile.needs_coercion());
        coerced.map(|(path, _)| path.as_str()).collect()
    }

    pub(super) fn get_non_iso_date_paths(&self) -> Vec<&str> {
        let dates = self.fields.iter().filter(|(_, profile)| profile.has_non_iso_date);
        dates.map(|(path, _)| path.as_str()).collect()
    }

    pub(super) fn infer_schema(&self) -> Result<Schema> {
        for (path, profile) in &self.fields {
            let kinds = [
                (profile.has_object, "objects"),
                (profile.has_array, "arrays"),
                (profile.count_scalar_types() > 0, "scalars"),
            ];
            let mut kinds = kinds.into_iter().filter_map(|(occurs, kind)| occurs.then_some(kind));
            if let Some((first, second)) = kinds.next_tuple() {
                return plan_err!("the field {path} has both {first} and {second}; {ADVICE}");
            }
        }
        let schema = infer_json_schema_from_iterator(self.examples.iter().map(Ok))?;
        Ok(Schema::new(self.correct_fields("", schema.fields())))
    }

    /// Also sorts `fields` by name, so that their order does not depend on the first file.
    fn correct_fields(&self, parent_path: &str, fields: &Fields) -> Fields {
        let fields = fields.iter().sorted_by(|left, right| left.name().cmp(right.name()));
        fields
            .map(|field| self.correct_field(&join_path(parent_path, field.name()), field))
            .collect()
    }

    fn correct_field(&self, path: &str, field: &Field) -> Field {
        let profile = self.fields.get(path).copied().unwrap_or_default();
        let data_type = match (field.data_type(), profile.numbers) {
            (DataType::Struct(fields), _) => DataType::Struct(self.correct_fields(path, fields)),
            (DataType::List(element), _) => {
                DataType::List(Arc::new(self.correct_field(&format!("{path}[]"), element)))
            }
            (_, Some(numbers)) if !profile.needs_coercion() => numbers.get_data_type(),
            // A field of type `Null` would reject every inserted value.
            (DataType::Null, _) | (_, Some(_)) => DataType::Utf8,
            (data_type, None) => data_type.clone(),
        };
        field.clone().with_data_type(data_type)
    }
}

fn join_path(parent_path: &str, key: &str) -> String {
    let separator = if parent_path.is_empty() { "" } else { "." };
    format!("{parent_path}{separator}{key:?}")
}

/// Arrow's inference rejects a null in an array of objects or arrays, although its decoder does not.
fn remove_null_elements(value: &mut Value) {
    match value {
        Value::Array(elements) => {
            elements.retain(|element| !element.is_null());
            elements.iter_mut().for_each(remove_null_elements);
        }
        Value::Object(entries) => entries.values_mut().for_each(remove_null_elements),
        _ => {}
    }
}
