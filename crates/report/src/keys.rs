//! The key profile of an operator.

use serde::{Deserialize, Serialize};

use crate::{Balance, Grade};

/// What an operator uses its keys for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyUse {
    /// The equijoin keys of a join.
    Join,
    /// `GROUP BY`.
    Aggregate,
    /// A window's `PARTITION BY`.
    Window,
    /// `PARTITIONED BY`.
    Write,
    /// `DISTRIBUTE BY`, or columns that are profiled outside any operator.
    Repartition,
}

crate::display_as_json!(KeyUse);

/// The shape of the rank-frequency distribution.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shape {
    /// No key is significantly more frequent than the others.
    Flat,
    /// Up to ten keys are far more frequent than the rest.
    SuperHot,
    /// More than ten keys are far more frequent than the rest.
    Bimodal,
    /// Frequency decreases gradually with rank.
    LongTail,
}

crate::display_as_json!(Shape);

/// The estimated statistics of one key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Key {
    /// Its value as text, unless key values are hidden. A composite key is `(a, b)`.
    pub key: Option<String>,
    /// Whether any of its columns is NULL.
    pub is_null: bool,
    /// Its estimated rows, on both sides for a join.
    pub rows: u64,
    /// The margin of error of `rows`, at 95% confidence.
    pub rows_error: u64,
    /// For a join, the product of its row counts on the two sides, before any filter.
    pub pairs: u64,
    /// Its share of the operator's rows and pairs.
    pub share: f64,
    /// Whether it exceeds `skew.factor` and `skew.min_rows`.
    pub hot: bool,
    /// The number of salts that would distribute it over its share of the partitions: 1 unless it
    /// is hot.
    pub salts: usize,
    /// The partition that DataFusion's hash partitioning assigns it to.
    pub partition: usize,
}

/// The estimated key distribution of one operator.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KeyProfile {
    /// What the operator uses the keys for.
    pub used_for: KeyUse,
    /// Their SQL columns or expressions.
    pub columns: Vec<String>,
    /// Whether the stock plan sends each key to one partition.
    pub routed: bool,
    /// The row count of all inputs.
    pub rows: u64,
    /// The number of sampled rows.
    pub sampled_rows: u64,
    /// The sum of `rows` and the estimated join pairs.
    pub work: u64,
    /// The share of rows with a NULL in the key.
    pub null_share: f64,
    /// The number of distinct keys, if the sample probably contains them all.
    pub distinct_keys: Option<usize>,
    /// The shape of `frequencies`.
    pub shape: Shape,
    /// Up to 50 keys, in descending order of the work that they cause.
    pub top: Vec<Key>,
    /// Pairs of a rank and the estimated row count of the key at that rank. The ranks are spaced
    /// about geometrically.
    pub frequencies: Vec<(usize, u64)>,
    /// The work that each partition would get if keys were hashed to them.
    pub hashed_work: Vec<u64>,
    /// The dispersion of the hashed work over 200 partitions, Spark's default.
    pub virtual_partitions: Balance,
    /// The grade of `virtual_partitions`.
    pub grade: Grade,
}

impl KeyProfile {
    /// Returns the hot keys, heaviest first.
    pub fn hot_keys(&self) -> impl Iterator<Item = &Key> + Clone {
        self.top.iter().filter(|key| key.hot)
    }

    /// Returns the sum of the hot keys' rows and pairs.
    pub(crate) fn sum_hot_work(&self) -> u64 {
        self.hot_keys().map(|key| key.rows.saturating_add(key.pairs)).fold(0, u64::saturating_add)
    }
}
