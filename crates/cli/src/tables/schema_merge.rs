//! Schema evolution: the narrowest type that holds the values of two files' types.
//!
//! Arrow's `Schema::try_merge` widens no type, and DataFusion's `UNION` coercion also turns numbers
//! into strings. This module applies DataFusion's coercions within each family of types only.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Fields};
use datafusion::logical_expr::binary::{binary_numeric_coercion, type_union_coercion};

/// A field with two incompatible types.
#[derive(Debug)]
pub(super) struct TypeConflict {
    /// The names from the column down to the field, joined by dots.
    pub(super) path: String,
    pub(super) left: DataType,
    pub(super) right: DataType,
}

type MergeResult<T> = Result<T, Box<TypeConflict>>;

/// Matches fields by name. A field that one side lacks becomes nullable.
pub(super) fn merge_fields(left: &Fields, right: &Fields) -> MergeResult<Fields> {
    if left == right {
        return Ok(left.clone());
    }
    let make_nullable = |field: &FieldRef| Ok(Arc::new(Field::clone(field).with_nullable(true)));
    let existing = left.iter().map(|field| match right.find(field.name()) {
        Some((_, other)) => merge_field(field, other),
        None => make_nullable(field),
    });
    let added = right.iter().filter(|field| left.find(field.name()).is_none());
    existing.chain(added.map(make_nullable)).collect()
}

fn merge_field(left: &FieldRef, right: &FieldRef) -> MergeResult<FieldRef> {
    let data_type = merge_types(left.data_type(), right.data_type()).map_err(|mut conflict| {
        let separator = if conflict.path.is_empty() { "" } else { "." };
        conflict.path = format!("{}{separator}{}", left.name(), conflict.path);
        conflict
    })?;
    let is_nullable = [left, right].iter().any(|f| f.is_nullable() || f.data_type().is_null());
    Ok(Arc::new(Field::clone(left).with_data_type(data_type).with_nullable(is_nullable)))
}

fn merge_types(left: &DataType, right: &DataType) -> MergeResult<DataType> {
    use DataType::{Dictionary, FixedSizeList, LargeList, List, Map, Null, Struct};
    Ok(match (left, right) {
        _ if left == right => left.clone(),
        (Null, other) | (other, Null) => other.clone(),
        (Dictionary(_, values), other) => merge_types(values, other)?,
        (other, Dictionary(_, values)) => merge_types(other, values)?,
        (Struct(left), Struct(right)) => Struct(merge_fields(left, right)?),
        (Map(left, is_left_sorted), Map(right, is_right_sorted)) => {
            Map(merge_field(left, right)?, *is_left_sorted && *is_right_sorted)
        }
        (List(left) | FixedSizeList(left, _), List(right) | FixedSizeList(right, _)) => {
            List(merge_field(left, right)?)
        }
        (
            List(left) | LargeList(left) | FixedSizeList(left, _),
            List(right) | LargeList(right) | FixedSizeList(right, _),
        ) => LargeList(merge_field(left, right)?),
        _ => merge_scalar_types(left, right).ok_or_else(|| TypeConflict {
            path: String::new(),
            left: left.clone(),
            right: right.clone(),
        })?,
    })
}

fn merge_scalar_types(left: &DataType, right: &DataType) -> Option<DataType> {
    use DataType::{Date32, Date64, Duration, Float64, Time32, Time64, Timestamp};
    let is_bytes = |data_type: &DataType| data_type.is_string() || data_type.is_binary();
    match (left, right) {
        // DataFusion would choose `Float32` for `Int64` and `Float32`, which rounds from 2^24.
        _ if left.is_numeric() && right.is_numeric() => {
            match left.is_floating() || right.is_floating() {
                true => Some(Float64),
                false => binary_numeric_coercion(left, right),
            }
        }
        _ if is_bytes(left) && is_bytes(right) => type_union_coercion(left, right),
        (Timestamp(..), Timestamp(..)) | (Date32 | Date64, Date32 | Date64) => {
            type_union_coercion(left, right)
        }
        (timestamp @ Timestamp(..), Date32 | Date64)
        | (Date32 | Date64, timestamp @ Timestamp(..)) => Some(timestamp.clone()),
        (Duration(left), Duration(right)) => Some(Duration(*left.max(right))),
        (Time32(left_unit) | Time64(left_unit), Time32(right_unit) | Time64(right_unit)) => {
            Some(if left_unit > right_unit { left } else { right }.clone())
        }
        _ => None,
    }
}
