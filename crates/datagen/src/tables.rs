//! The tables' columns and their distributions.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray};
use arrow::error::ArrowError;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_distr::{StandardNormal, Zipf};

/// The number of files in a table. Each is written by its own thread.
pub(crate) const FILES_PER_TABLE: usize = 8;

#[derive(Debug, Clone, Copy)]
pub(crate) enum SkewedTable {
    Events,
    Users,
    Orders,
    Clicks,
}

impl SkewedTable {
    pub(crate) const ALL: [Self; 4] = [Self::Events, Self::Users, Self::Orders, Self::Clicks];

    pub(crate) fn name(self) -> &'static str {
        ["events", "users", "orders", "clicks"][self as usize]
    }

    /// Returns the table's row count when `events` has `event_count` rows.
    pub(crate) fn row_count(self, event_count: usize) -> usize {
        event_count / [1, 8, 8, 4][self as usize]
    }
}

/// Generates batches of every table. It holds the values that tables share, or that must be unique.
pub(crate) struct TableGenerator {
    event_count: usize,
    /// Sparse, as hashed ids are, so that no shortcut for dense keys applies. The first is hot.
    user_ids: Vec<i64>,
    timestamp_permutation: Vec<u32>,
    email_permutation: Vec<u32>,
    zipf: Zipf<f64>,
}

impl TableGenerator {
    pub(crate) fn new(event_count: usize, seed: u64) -> Result<Self, ArrowError> {
        let (rng, user_count) =
            (&mut StdRng::seed_from_u64(seed), SkewedTable::Users.row_count(event_count));
        // One id from each of `user_count` equal ranges, so that the ids are unique.
        let range_size = (1 << 62) / user_count as i64;
        let mut user_ids: Vec<_> = (0..user_count as i64)
            .map(|i| i * range_size + rng.random_range(1..range_size))
            .collect();
        user_ids.shuffle(rng);
        let mut make_permutation = |count: usize| {
            let mut numbers: Vec<u32> = (0..count as u32).collect();
            numbers.shuffle(rng);
            numbers
        };
        let zipf =
            Zipf::new(user_count as f64, 1.2).map_err(|e| ArrowError::ExternalError(e.into()))?;
        Ok(Self {
            event_count,
            user_ids,
            timestamp_permutation: make_permutation(event_count),
            email_permutation: make_permutation(user_count),
            zipf,
        })
    }

    fn sample_uniform_user(&self, rng: &mut StdRng) -> i64 {
        self.user_ids[rng.random_range(0..self.user_ids.len())]
    }

    /// Returns the hot user with probability `share`, and otherwise a uniformly random user.
    fn sample_skewed_user(&self, rng: &mut StdRng, share: f64) -> i64 {
        if rng.random::<f64>() < share { self.user_ids[0] } else { self.sample_uniform_user(rng) }
    }

    /// Generates the rows of `table` in `row_range`.
    pub(crate) fn generate_batch(
        &self,
        table: SkewedTable,
        row_range: Range<usize>,
        rng: StdRng,
    ) -> Result<RecordBatch, ArrowError> {
        let (mut generator, event_count) =
            (ColumnGenerator { row_range, rng }, self.event_count as i64);
        let rows_per_file = self.event_count / FILES_PER_TABLE;
        let columns = match table {
            SkewedTable::Events => vec![
                ("event_id", generator.generate_integers(|_, row| row as i64)),
                (
                    "ts",
                    generator
                        .generate_integers(|_, row| i64::from(self.timestamp_permutation[row]) * 7),
                ),
                (
                    "user_hot",
                    generator.generate_integers(|rng, _| self.sample_skewed_user(rng, 0.8)),
                ),
                (
                    "user_zipf",
                    generator.generate_integers(|rng, _| {
                        self.user_ids[rng.sample(self.zipf) as usize - 1]
                    }),
                ),
                ("user_flat", generator.generate_integers(|rng, _| self.sample_uniform_user(rng))),
                (
                    "user_late",
                    generator.generate_integers(|rng, row| {
                        self.sample_skewed_user(
                            rng,
                            if row % rows_per_file > rows_per_file / 4 { 0.9 } else { 0.0 },
                        )
                    }),
                ),
                (
                    "referrer",
                    generator.generate_integers(|rng, _| {
                        rng.random_bool(0.15).then(|| self.sample_uniform_user(rng))
                    }),
                ),
                (
                    "tenant",
                    generator.generate_labels("tenant-", |rng, _| {
                        if rng.random_bool(0.9) { 0 } else { rng.random_range(1..1000) }
                    }),
                ),
                (
                    "item_id",
                    generator
                        .generate_integers(|rng, _| rng.random_range(0..event_count / 4) * 7919),
                ),
                (
                    "session_id",
                    generator
                        .generate_integers(|rng, _| rng.random_range(0..event_count / 2) * 104_729),
                ),
                ("amount", generator.generate_integers(|rng, _| rng.random_range(1..10_000))),
                ("latency", generator.generate_latencies()),
            ],
            SkewedTable::Users => vec![
                ("user_id", generator.generate_integers(|_, row| self.user_ids[row])),
                (
                    "country",
                    generator.generate_labels("country-", |rng, _| rng.random_range(0..200)),
                ),
                (
                    "email",
                    generator.generate_labels("user.name@example.org/", |_, row| {
                        self.email_permutation[row]
                    }),
                ),
                ("score", generator.generate_integers(|rng, _| rng.random_range(0..1000))),
            ],
            SkewedTable::Orders | SkewedTable::Clicks => {
                let share =
                    5.0 * (event_count as f64).sqrt() / table.row_count(self.event_count) as f64;
                vec![
                    ("id", generator.generate_integers(|_, row| row as i64)),
                    (
                        "user_id",
                        generator.generate_integers(|rng, _| self.sample_skewed_user(rng, share)),
                    ),
                    (
                        "user_hot",
                        generator.generate_integers(|rng, _| self.sample_skewed_user(rng, 0.8)),
                    ),
                    (
                        "channel",
                        generator.generate_labels("channel-", |rng, _| rng.random_range(0..20)),
                    ),
                    (
                        "ts",
                        generator.generate_integers(|rng, _| rng.random_range(0..event_count * 7)),
                    ),
                    ("amount", generator.generate_integers(|rng, _| rng.random_range(1..10_000))),
                ]
            }
        };
        RecordBatch::try_from_iter_with_nullable(
            columns.into_iter().map(|(name, values)| (name, values, true)),
        )
    }
}

/// Generates the columns of one batch in sequence, from one random number generator.
struct ColumnGenerator {
    row_range: Range<usize>,
    rng: StdRng,
}

impl ColumnGenerator {
    fn generate_integers<T: Into<Option<i64>>>(
        &mut self,
        generate_value: impl Fn(&mut StdRng, usize) -> T,
    ) -> ArrayRef {
        Arc::new(Int64Array::from_iter(
            self.row_range.clone().map(|row| generate_value(&mut self.rng, row).into()),
        ))
    }

    fn generate_labels(
        &mut self,
        prefix: &str,
        generate_suffix: impl Fn(&mut StdRng, usize) -> u32,
    ) -> ArrayRef {
        let labels = self
            .row_range
            .clone()
            .map(|row| format!("{prefix}{}", generate_suffix(&mut self.rng, row)));
        Arc::new(StringArray::from_iter_values(labels))
    }

    /// Generates log-normal values, rounded to three decimals.
    fn generate_latencies(&mut self) -> ArrayRef {
        let latency =
            |_| ((3.0 + self.rng.sample::<f64, _>(StandardNormal)).exp() * 1e3).round() / 1e3;
        Arc::new(Float64Array::from_iter_values(self.row_range.clone().map(latency)))
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{Array, AsArray};
    use arrow::datatypes::Int64Type;

    use super::*;

    #[test]
    fn events_have_the_documented_skew() {
        let generator = TableGenerator::new(80_000, 1).unwrap();
        let events = generator
            .generate_batch(SkewedTable::Events, 0..10_000, StdRng::seed_from_u64(1))
            .unwrap();
        let compute_hot_share = |column: &str, row_range: Range<usize>| {
            let values = &events[column].as_primitive::<Int64Type>().values()[row_range];
            values.iter().filter(|&&id| id == generator.user_ids[0]).count() as f64
                / values.len() as f64
        };
        assert!((0.78..0.82).contains(&compute_hot_share("user_hot", 0..10_000)));
        assert!((0.19..0.23).contains(&compute_hot_share("user_zipf", 0..10_000)));
        assert!(
            compute_hot_share("user_late", 0..2500) < 0.01
                && compute_hot_share("user_late", 2501..10_000) > 0.88
        );
        assert!((8300..8700).contains(&events["referrer"].null_count()));
    }
}
