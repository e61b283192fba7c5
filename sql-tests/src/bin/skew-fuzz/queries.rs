//! Generates random queries with deterministic results.

use itertools::Itertools;
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use crate::tables::ColumnTypes;
use crate::typed_queries::{list_calls, list_queries};
use crate::types::has_exact_equality;

const RESIDUALS: [&str; 20] = [
    "l.t < r.t",
    "l.n >= r.n",
    "l.t <> r.t",
    "l.s <> r.s",
    "r.s > l.s",
    "l.f <= r.f + 0.25",
    "l.d > r.d",
    "r.t BETWEEN l.t - 3 AND l.t",
    "l.n BETWEEN r.n - 3 AND r.n + 3",
    "l.t BETWEEN r.t AND r.n",
    "l.id > r.t AND l.t < r.id AND l.s <> r.s",
    "abs(l.t - r.t) < 2",
    "abs(l.n - r.n) <= 6",
    "abs(r.f - l.f) < 0.5",
    "abs(l.d - r.d) <= 1",
    "(l.id + r.id) % 7 = 0",
    "(l.t < r.t OR l.s = r.s)",
    "l.id + r.id < 0",
    "l.t > 1 AND r.t IS NOT NULL",
    "l.t - 1 < r.t AND r.id % 2 = 0",
];

/// Aggregate calls that can be scaled by a multiplicity, so that a join below them can be
/// pre-aggregated.
const SCALABLE_CALLS: [&str; 16] = [
    "count(*)",
    "count(*)",
    "count(s)",
    "sum(n)",
    "sum(t)",
    "sum(f)",
    "sum(d)",
    "avg(t)",
    "avg(d)",
    "min(s)",
    "max(t)",
    "max(f)",
    "sum(t * id)",
    "sum(coalesce(t, 1))",
    "sum(length(s))",
    "sum(CASE WHEN t IS NULL THEN 1 ELSE 2 END)",
];

/// Further aggregate calls. The first six are `DISTINCT` calls, which also allow pre-aggregation.
const OTHER_CALLS: [&str; 22] = [
    "count(DISTINCT t)",
    "count(DISTINCT s)",
    "count(DISTINCT f)",
    "count(DISTINCT j)",
    "sum(DISTINCT n)",
    "avg(DISTINCT f)",
    "median(f)",
    "median(d)",
    "median(DISTINCT t)",
    "percentile_cont(0.9) WITHIN GROUP (ORDER BY f)",
    "percentile_cont(0.333) WITHIN GROUP (ORDER BY t DESC)",
    "array_agg(t ORDER BY t)",
    "array_agg(s ORDER BY t DESC, s)",
    "array_agg(id ORDER BY s NULLS FIRST, f DESC NULLS LAST, id)",
    "array_agg(DISTINCT s ORDER BY s DESC)",
    "string_agg(s, '|' ORDER BY d, s)",
    "string_agg(DISTINCT s, '' ORDER BY s)",
    "var_pop(t)",
    "var_samp(DISTINCT f)",
    "bool_or(t > 2)",
    "approx_distinct(s)",
    "last_value(t ORDER BY id, t)",
];

/// Window calls whose results do not depend on the order of peer rows. `$` is replaced by the
/// `PARTITION BY` clause.
const PEER_WINDOW_CALLS: [&str; 18] = [
    "rank() OVER ($ ORDER BY t)",
    "dense_rank() OVER ($ ORDER BY s DESC, j)",
    "1000 * percent_rank() OVER ($ ORDER BY f NULLS FIRST)",
    "1000 * cume_dist() OVER ($ ORDER BY t DESC)",
    "sum(t) OVER ($)",
    "count(DISTINCT s) OVER ($) + 8 * max(f) OVER ($)",
    "count(s) OVER ($ ORDER BY t)",
    "sum(n) OVER ($ ORDER BY id RANGE BETWEEN 5 PRECEDING AND CURRENT ROW)",
    "sum(d) OVER ($ ORDER BY t DESC NULLS LAST RANGE BETWEEN 1 FOLLOWING AND 30 FOLLOWING)",
    "8 * avg(f) OVER ($ ORDER BY coalesce(t, 7) RANGE BETWEEN UNBOUNDED PRECEDING AND 2 PRECEDING)",
    "length(min(s) OVER ($ ORDER BY t NULLS FIRST RANGE BETWEEN 3 PRECEDING AND UNBOUNDED FOLLOWING))",
    "max(t) OVER ($ ORDER BY id DESC)",
    "last_value(t) OVER ($ ORDER BY t) - first_value(t) OVER ($ ORDER BY t DESC)",
    "rank() OVER ($ ORDER BY j) * 1000 + rank() OVER ($ ORDER BY j, id) + count(*) OVER ($)",
    "var_pop(j) OVER ($ ORDER BY id) > 100",
    "avg(d) OVER ($ ORDER BY j)",
    "7.001 * stddev(t) OVER ($ ORDER BY s) + 0.001",
    "7.001 * stddev_pop(f) OVER ($) + rank() OVER ($ ORDER BY t) + 0.001",
];

/// Window calls that depend on row positions, and so need an input whose `id` is unique.
const ROW_WINDOW_CALLS: [&str; 15] = [
    "row_number() OVER ($ ORDER BY t, id)",
    "ntile(7) OVER ($ ORDER BY id DESC)",
    "lag(t) OVER ($ ORDER BY id)",
    "lead(t, 40, -5) OVER ($ ORDER BY s DESC, id)",
    "lag(t, 2) OVER ($ ORDER BY id) - lag(t, 3) OVER ($ ORDER BY id DESC)",
    "length(last_value(s) IGNORE NULLS OVER ($ ORDER BY id))",
    "first_value(t) IGNORE NULLS OVER ($ ORDER BY id ROWS BETWEEN 2 FOLLOWING AND 30 FOLLOWING)",
    "nth_value(n, 3) IGNORE NULLS OVER ($ ORDER BY id DESC ROWS BETWEEN 9 PRECEDING AND UNBOUNDED FOLLOWING)",
    "lag(t) IGNORE NULLS OVER ($ ORDER BY id)",
    "nth_value(t, 3) OVER ($ ORDER BY f, id)",
    "nth_value(t, 2) OVER ($ ORDER BY id DESC ROWS BETWEEN 4 PRECEDING AND 1 PRECEDING) + row_number() OVER ($ ORDER BY id)",
    "last_value(t) OVER ($ ORDER BY id ROWS BETWEEN CURRENT ROW AND 9 FOLLOWING)",
    "8 * avg(f) OVER ($ ORDER BY id ROWS BETWEEN 30 PRECEDING AND 2 FOLLOWING)",
    "count(t) OVER ($ ORDER BY id ROWS BETWEEN 2 FOLLOWING AND UNBOUNDED FOLLOWING)",
    "min(t) OVER ($ ORDER BY id ROWS 3 PRECEDING) + sum(t) FILTER (WHERE j = 0) OVER ($ ORDER BY id)",
];

const COLUMNS: [&str; 9] = ["id", "k", "j", "n", "t", "f", "d", "s", "x"];

/// Generates random SQL over the tables `a`, `b` and `c`.
pub(crate) struct QueryGenerator {
    rng: StdRng,
    types: ColumnTypes,
}

impl QueryGenerator {
    pub(crate) fn new(rng: StdRng, types: ColumnTypes) -> Self {
        Self { rng, types }
    }

    fn choose_one(&mut self, choices: &[&'static str]) -> &'static str {
        choices.choose(&mut self.rng).copied().unwrap_or_default()
    }

    pub(crate) fn generate_query(&mut self) -> String {
        match self.rng.random_range(0..29) {
            25.. => list_queries(&self.types).choose(&mut self.rng).cloned().unwrap_or_default(),
            0..7 => self.generate_join(),
            7..12 => {
                let join = self.generate_pair_join();
                self.generate_aggregate(&join, true)
            }
            12..17 => {
                let input = if self.rng.random_bool(0.7) {
                    self.generate_relation()
                } else {
                    self.generate_join()
                };
                self.generate_aggregate(&input, false)
            }
            17 => {
                let (join, partition_clause) =
                    (self.generate_join(), self.choose_partition_clause());
                self.generate_window(&join, &PEER_WINDOW_CALLS, partition_clause)
            }
            20..24 => self.generate_windows(),
            24 => self.generate_ordered_window(),
            18 => format!(
                "SELECT id, t FROM ({}) ORDER BY id DESC, t{}",
                self.generate_join(),
                self.choose_one(&["", " LIMIT 7"])
            ),
            _ => {
                format!("SELECT count(*) FROM (SELECT id FROM ({}) LIMIT 5)", self.generate_join())
            }
        }
    }

    /// Generates a subquery with the columns of a table, and at most the rows of two tables.
    fn generate_relation(&mut self) -> String {
        let table = self.choose_one(&["a", "b", "c"]);
        match self.rng.random_range(0..24) {
            0 => format!("SELECT * FROM {table} WHERE t > 0"),
            1 => format!("SELECT * FROM {table} WHERE k IS NULL OR id < 20"),
            2 => format!("SELECT * FROM {table} UNION ALL SELECT * FROM b"),
            3 => format!("SELECT * FROM {table} ORDER BY id LIMIT 40"),
            4 => self.generate_existence_join(),
            5 => self.generate_windows(),
            6 => format!(
                "SELECT min(id) AS id, k, max(j) AS j, count(DISTINCT s) AS n, sum(t) AS t, median(f) AS f, \
                 min(d) AS d, max(s) AS s, first_value(x ORDER BY id) AS x FROM {table} GROUP BY k"
            ),
            _ => format!("SELECT * FROM {table}"),
        }
    }

    fn generate_condition(&mut self) -> String {
        let keys = self.choose_one(&[
            "l.k = r.k",
            "l.k = r.k",
            "l.k = r.k",
            "l.k = r.k AND l.j = r.j",
            "l.s = r.s AND l.j = r.j",
            "l.id = r.id",
            "l.t + 1 = r.id",
            "(l.k IS NOT DISTINCT FROM r.k)",
            "(l.k IS NOT DISTINCT FROM r.k) AND (l.j IS NOT DISTINCT FROM r.j)",
        ]);
        if self.rng.random_bool(0.5) {
            format!("{keys} AND {}", self.choose_one(&RESIDUALS))
        } else {
            keys.into()
        }
    }

    fn generate_join(&mut self) -> String {
        if self.rng.random_bool(0.5) {
            self.generate_pair_join()
        } else {
            self.generate_existence_join()
        }
    }

    /// Generates an inner or outer join.
    fn generate_pair_join(&mut self) -> String {
        let columns = COLUMNS
            .iter()
            .map(|column| format!("{}.{column}", self.choose_one(&["l", "r"])))
            .join(", ");
        let join_type = self.choose_one(&["INNER", "INNER", "LEFT", "RIGHT", "FULL"]);
        format!(
            "SELECT {columns} FROM ({}) l {join_type} JOIN ({}) r ON {}",
            self.generate_relation(),
            self.generate_relation(),
            self.generate_condition()
        )
    }

    /// Generates a semi, anti or mark join.
    fn generate_existence_join(&mut self) -> String {
        let (left, right, on) =
            (self.generate_relation(), self.generate_relation(), self.generate_condition());
        let (not, join_type) = (self.choose_one(&["", "NOT"]), self.choose_one(&["SEMI", "ANTI"]));
        match self.rng.random_range(0..7) {
            0 => format!("SELECT l.* FROM ({left}) l LEFT {join_type} JOIN ({right}) r ON {on}"),
            1 => format!("SELECT r.* FROM ({left}) l RIGHT {join_type} JOIN ({right}) r ON {on}"),
            2 => format!("SELECT * FROM ({left}) l WHERE k {not} IN (SELECT k FROM ({right}) r)"),
            3 | 4 => format!(
                "SELECT * FROM ({left}) l WHERE t = 0 OR {not} EXISTS (SELECT 1 FROM ({right}) r WHERE {on})"
            ),
            _ => format!(
                "SELECT * FROM ({left}) l WHERE {not} EXISTS (SELECT 1 FROM ({right}) r WHERE {on})"
            ),
        }
    }

    fn choose_partition_clause(&mut self) -> &'static str {
        let by_key =
            if has_exact_equality(&self.types.key) { "PARTITION BY k" } else { "PARTITION BY s" };
        self.choose_one(&[by_key, by_key, "PARTITION BY j", "PARTITION BY s, j", ""])
    }

    fn generate_window(
        &mut self,
        input: &str,
        calls: &[&'static str],
        partition_clause: &str,
    ) -> String {
        let call = self.choose_one(calls).replace('$', partition_clause);
        format!("SELECT id, k, j, CAST({call} AS BIGINT) AS n, t, f, d, s, x FROM ({input})")
    }

    /// Generates windows over one table: single, nested, or with a filter on the rank.
    fn generate_windows(&mut self) -> String {
        let (table, partition_clause) = (
            format!("SELECT * FROM {}", self.choose_one(&["a", "b"])),
            self.choose_partition_clause(),
        );
        let first = self.generate_window(
            &table,
            &[&PEER_WINDOW_CALLS[..], &ROW_WINDOW_CALLS].concat(),
            partition_clause,
        );
        match self.rng.random_range(0..4) {
            0 => self.generate_window(
                &first,
                &["sum(n) OVER ($ ORDER BY id)", "lag(n) OVER ($ ORDER BY id)"],
                partition_clause,
            ),
            1 => {
                let rank = self.choose_one(&[
                    "rank() OVER ($ ORDER BY t DESC)",
                    "dense_rank() OVER ($ ORDER BY s, j)",
                    "row_number() OVER ($ ORDER BY f, id)",
                ]);
                format!(
                    "{table} QUALIFY {} {}",
                    rank.replace('$', partition_clause),
                    self.choose_one(&["<= 3", "= 1", "< 9", "= 2"])
                )
            }
            _ => first,
        }
    }

    /// Generates a window whose sort also satisfies the query's `ORDER BY`.
    fn generate_ordered_window(&mut self) -> String {
        let call = self.choose_one(&["row_number()", "rank()", "sum(t)", "lag(t)"]);
        let (table, order) =
            (self.choose_one(&["a", "b"]), self.choose_one(&["j, id", "j, n, id"]));
        let (filter, limit) = (
            self.choose_one(&["", "WHERE n <= 5"]),
            self.choose_one(&["", "LIMIT 7", "LIMIT 4 OFFSET 3"]),
        );
        format!(
            "SELECT * FROM (SELECT j, id, {call} OVER (PARTITION BY j ORDER BY id) AS n FROM {table}) \
             {filter} ORDER BY {order} {limit}"
        )
    }

    /// Generates an aggregate over `input`. With `scalable`, it prefers calls that allow
    /// pre-aggregation.
    fn generate_aggregate(&mut self, input: &str, scalable: bool) -> String {
        let calls = (0..self.rng.random_range(1..5)).map(|index| {
            let call = match self.rng.random_range(0..10) {
                0 if !scalable && has_exact_equality(&self.types.key) => "count(DISTINCT k)",
                9 => self.choose_one(&list_calls(&self.types.value)),
                1..7 if !scalable => self.choose_one(&OTHER_CALLS),
                1 => self.choose_one(&OTHER_CALLS[..6]),
                _ => self.choose_one(&SCALABLE_CALLS),
            };
            let filter = self.choose_one(&[
                "",
                "",
                "",
                "",
                "",
                " FILTER (WHERE t > 0)",
                " FILTER (WHERE id % 2 = 0)",
            ]);
            format!("{call}{filter} AS c{index}")
        });
        let calls = calls.collect_vec().join(", ");
        let (keys, grouping) = match self
            .choose_one(&["", "k", "k", "k", "j", "s", "k, j", "id", "s, t", "sets"])
        {
            "" => return format!("SELECT {calls} FROM ({input})"),
            "sets" => (
                "k, j",
                self.choose_one(&["ROLLUP (k, j)", "CUBE (k, j)", "GROUPING SETS ((k), (j), (j))"]),
            ),
            keys => (keys, keys),
        };
        let having = self.choose_one(&["", "", "", " HAVING count(*) > 1"]);
        format!("SELECT {keys}, {calls} FROM ({input}) GROUP BY {grouping}{having}")
    }
}
