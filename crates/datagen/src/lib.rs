//! Seeded, skewed Parquet tables for demos, tests and benchmarks.
//!
//! | Table | Rows | Skew |
//! |---|---|---|
//! | `events` | N | `user_hot`: one key has 80%. `user_zipf`: Zipf 1.2. `user_late`: flat in the first quarter of each file, then 90% one key. `referrer`: 85% NULL. `tenant`: one has 90%. `user_flat`: none. |
//! | `users` | N / 8 | None. |
//! | `orders`, `clicks` | N / 8, N / 4 | `user_id`: one key has 5√N rows, so its pairs grow as N does. `user_hot`: one key has 80%. |

mod files;
mod tables;
mod tpch;

pub use files::{MAX_ROWS, MIN_ROWS, count_total_rows, generate_skewed_tables};
pub use tpch::{estimate_tpch_rows, generate_tpch};
