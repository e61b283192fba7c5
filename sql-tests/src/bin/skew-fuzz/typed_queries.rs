//! Queries that pass `k` and `x`, the columns of varying type, through each operator.
//!
//! Only `a` may be large, so it is joined to itself only by its unique `id`.

use datafusion::arrow::datatypes::DataType;

use crate::tables::ColumnTypes;
use crate::types::has_exact_equality;

/// `x` as a payload.
const PAYLOAD_QUERIES: [&str; 8] = [
    "SELECT l.x, r.x AS y, l.k FROM a l FULL JOIN b r ON l.k = r.k AND l.id % 16 = r.id % 16",
    "SELECT l.x, r.x AS y FROM a l LEFT JOIN a r ON l.id = r.id + 37",
    "SELECT x FROM a l WHERE NOT EXISTS (SELECT 1 FROM b r WHERE l.k = r.k AND l.t < r.t)",
    "SELECT x, k, row_number() OVER (PARTITION BY j ORDER BY id) FROM a",
    "SELECT id, lag(x) OVER w, first_value(x) IGNORE NULLS OVER w FROM a WINDOW w AS (PARTITION BY j ORDER BY id)",
    "SELECT x, count(x) OVER (PARTITION BY j) FROM a",
    "SELECT j, array_agg(x ORDER BY id) FROM a GROUP BY j",
    "SELECT k, first_value(x ORDER BY id), count(x) FROM a GROUP BY k",
];

/// `x` as a value that is compared.
const COMPARISON_QUERIES: [&str; 4] = [
    "SELECT l.id, r.id AS other FROM a l JOIN b r ON l.k = r.k AND l.x < r.x AND l.id % 16 = 0",
    "SELECT id FROM a l WHERE EXISTS (SELECT 1 FROM b r WHERE l.k = r.k AND l.x <> r.x)",
    "SELECT l.x, count(*), sum(r.t) FROM a l JOIN b r ON l.k = r.k GROUP BY l.x",
    "SELECT x, j, count(DISTINCT t), count(*) FROM a GROUP BY ROLLUP (x, j)",
];

/// `x` as a sort key or a partition key of a window.
const SORT_QUERIES: [&str; 3] = [
    "SELECT id, rank() OVER (PARTITION BY j ORDER BY x DESC) FROM a",
    "SELECT id FROM a QUALIFY row_number() OVER (PARTITION BY x ORDER BY id) <= 2",
    "SELECT j, array_agg(id ORDER BY x, id) FROM a GROUP BY j",
];

/// Statistical aggregates over NaN and infinities, for which merged states can differ from a single
/// pass.
const STATISTICS_QUERIES: [&str; 2] = [
    "SELECT id, var_pop(x) OVER w, stddev(x) OVER w, covar_pop(x, x) OVER (PARTITION BY id, j) FROM a WINDOW w AS (PARTITION BY id)",
    "SELECT id, var_pop(DISTINCT x), var_samp(DISTINCT x), count(*) FROM a GROUP BY id",
];

/// Returns the aggregate calls over `x` that suit `data_type`.
pub(crate) fn list_calls(data_type: &DataType) -> Vec<&'static str> {
    let value_type = match data_type {
        DataType::Dictionary(_, values) => values.as_ref(),
        other => other,
    };
    let is_duration = matches!(value_type, DataType::Duration(_));
    let mut calls = vec!["count(x)", "count(DISTINCT x)"];
    // The order of nested values that contain NULLs is unspecified.
    if !value_type.is_nested() {
        calls.extend(["min(x)", "max(x)"]);
    }
    if value_type.is_numeric() || is_duration || matches!(value_type, DataType::Interval(_)) {
        calls.extend(["sum(x)", "sum(DISTINCT x)"]);
    }
    // As floats, the extremes of a 64-bit integer cancel with an error that depends on their order.
    let is_wide_integer = matches!(value_type, DataType::Int64 | DataType::UInt64);
    if (value_type.is_numeric() && !is_wide_integer) || is_duration {
        calls.extend(["avg(x)", "avg(DISTINCT x)"]);
    }
    if value_type.is_numeric() {
        calls.extend(["median(x)", "median(DISTINCT x)"]);
    }
    if value_type.is_integer() {
        calls.extend(["bit_and(x)", "bit_xor(x)"]);
    }
    calls
}

/// Returns all queries that suit `types`.
pub(crate) fn list_queries(types: &ColumnTypes) -> Vec<String> {
    let mut queries = Vec::from(PAYLOAD_QUERIES);
    queries.extend(COMPARISON_QUERIES);
    if has_exact_equality(&types.value) {
        queries.extend(SORT_QUERIES);
    }
    if types.value.is_floating() {
        queries.extend(STATISTICS_QUERIES);
    }
    let mut queries: Vec<_> = queries.into_iter().map(String::from).collect();
    for call in list_calls(&types.value) {
        let pairs = "SELECT l.j, r.x FROM a l LEFT JOIN b r ON l.k = r.k";
        queries.push(format!("SELECT j, {call}, count(*) FROM ({pairs}) GROUP BY j"));
        queries.push(format!("SELECT k, {call}, count(*) FROM a GROUP BY k"));
        if !call.contains("DISTINCT") {
            queries.push(format!("SELECT id, {call} OVER (PARTITION BY j) FROM a"));
        }
        if matches!(call, "min(x)" | "sum(x)" | "avg(x)") {
            queries.push(format!("SELECT id, {call} OVER (PARTITION BY j ORDER BY id) FROM a"));
        }
    }
    queries
}
