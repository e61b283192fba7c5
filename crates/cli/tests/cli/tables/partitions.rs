//! The columns of `name=value` directories.

use super::Database;

/// Returns the table `t` with one row in a directory `k=value` for each of `values`.
fn create_table(values: &[&str]) -> Database {
    let paths: Vec<_> = values.iter().map(|value| format!("t/k={value}/a.csv")).collect();
    Database::new(&paths.iter().map(|path| (path.as_str(), &b"v\n1\n"[..])).collect::<Vec<_>>())
}

#[test]
fn partition_values_get_types() {
    for (values, expected) in [
        (&["9", "12", "-1", "__HIVE_DEFAULT_PARTITION__"][..], "12,Int64,3"),
        (&["9.5", "10.0", "2"], "10.0,Float64,3"),
        (&["2026-09-01", "2026-12-01"], "2026-12-01,Date32,2"),
        (&["2026-09-01 10%3A00%3A00"], "2026-09-01T10:00:00,Timestamp(s),1"),
        (&["01", "12"], "12,Utf8View,2"),
        (&["1.1", "1.10"], "1.10,Utf8View,2"),
        (&["1", ""], "1,Utf8View,2"),
        (&["1", "New%20York"], "New York,Utf8View,2"),
        (&["__HIVE_DEFAULT_PARTITION__"], ",Utf8View,0"),
    ] {
        let sql = "SELECT max(k), arrow_typeof(max(k)), count(k) FROM t";
        create_table(values).assert_rows(sql, &[expected]);
    }
}

#[test]
fn a_filter_finds_every_spelling_of_a_value() {
    for (values, filter, row_count) in [
        (&["10%3A00", "11%3A00"][..], "k = '10:00'", "1"),
        (&["10%3A00", "10:00", "x"], "k = '10:00' AND v = 1", "2"),
        (&["a%3Db", "x"], "k = 'a=b'", "1"),
        (&["it%27s", "x"], "k IN ('it''s')", "1"),
        (&["a%2Fb", "x"], "k = 'a/b'", "1"),
        (&["{a}", "%7Ba%7D", "x"], "k = '{a}'", "2"),
        (&["Zürich", "x"], "k = 'Zürich'", "1"),
        (&["1.0", "1", "2.5"], "k = 1", "2"),
        (&["01", "02"], "k = '01'", "1"),
        (&["9", "12"], "k = '12'", "1"),
        (&["2026-09-01", "2026-12-01"], "k = '2026-09-01'", "1"),
        (&["2026-09-01 10%3A00%3A00"], "k = '2026-09-01 10:00:00'", "1"),
        (&["1", "__HIVE_DEFAULT_PARTITION__"], "k IS NULL", "1"),
    ] {
        let sql = format!("SELECT count(*) FROM t WHERE {filter}");
        create_table(values).assert_rows(&sql, &[row_count]);
    }
}

#[test]
fn a_filter_prunes_directories() {
    let (plan, _) = create_table(&["10%3A00", "11%3A00"])
        .with_flags(&["--set=datafusion.explain.format=indent"])
        .execute("EXPLAIN SELECT v FROM t WHERE k = '10:00'");
    assert!(plan.contains("k=10%3A00") && !plan.contains("k=11%3A00"), "{plan}");
}

#[test]
fn a_glob_keeps_the_partition_columns_below_its_first_wildcard() {
    let database = create_table(&["1", "12", "9"]).with_flags(&["--table=g=t/k=1*/*.csv"]);
    database.assert_rows("SELECT sum(k) FROM g", &["13"]);
}
