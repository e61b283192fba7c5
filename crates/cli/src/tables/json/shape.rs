//! A hash of the keys and value types of a JSON record.
//!
//! Computing it allocates nothing. Records with the same shape have the same schema, so only the
//! first of each shape needs to be parsed into a tree.

use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hashbrown::DefaultHashBuilder;
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

use crate::tables::numbers::is_exact_in_f64;

/// From 2^53, `f64` rounds integers, and the parser passes those beyond 64 bits as floats.
const MIN_INEXACT_FLOAT: f64 = (1u64 << 53) as f64;

static HASHER: LazyLock<DefaultHashBuilder> = LazyLock::new(DefaultHashBuilder::default);
static LARGE_NUMBER_COUNT: AtomicU64 = AtomicU64::new(0);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Shape(u64);

impl Shape {
    fn new(description: impl Hash) -> Self {
        Self(HASHER.hash_one(description))
    }

    fn from_integer(value: i128) -> Self {
        Self::new(("integer", i64::try_from(value).is_ok(), is_exact_in_f64(value.unsigned_abs())))
    }
}

impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ShapeVisitor { is_key: false })
    }
}

/// The hash of an object's key.
#[derive(Hash)]
struct Key(Shape);

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(ShapeVisitor { is_key: true }).map(Self)
    }
}

struct ShapeVisitor {
    is_key: bool,
}

impl<'de> Visitor<'de> for ShapeVisitor {
    type Value = Shape;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Shape, E> {
        Ok(Shape::new("null"))
    }

    fn visit_bool<E>(self, _: bool) -> Result<Shape, E> {
        Ok(Shape::new("boolean"))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Shape, E> {
        Ok(Shape::from_integer(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Shape, E> {
        Ok(Shape::from_integer(value.into()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Shape, E> {
        // The type of a large number depends on its text, so it gets a shape that is never repeated.
        Ok(if value.abs() < MIN_INEXACT_FLOAT {
            Shape::new("float")
        } else {
            Shape::new(LARGE_NUMBER_COUNT.fetch_add(1, Relaxed))
        })
    }

    fn visit_str<E>(self, text: &str) -> Result<Shape, E> {
        Ok(Shape::new(if self.is_key { text } else { "string" }))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<Shape, A::Error> {
        let (mut shape, mut previous) = (Shape::new("array"), None);
        while let Some(element) = elements.next_element::<Shape>()? {
            // Arrays that differ only in length have the same shape.
            if previous.replace(element) != Some(element) {
                shape = Shape::new((shape, element));
            }
        }
        Ok(shape)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Shape, A::Error> {
        let mut shape = Shape::new("object");
        while let Some(entry) = entries.next_entry::<Key, Shape>()? {
            shape = Shape::new((shape, entry));
        }
        Ok(shape)
    }
}
