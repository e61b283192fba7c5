//! Tables after `INSERT` and `COPY`.

use std::fs;

use super::Database;
use crate::fixtures::AIRLINES;

const KEEP_COLUMNS: &str = "OPTIONS ('execution.keep_partition_by_columns' 'true')";

#[test]
fn insert_writes_the_format_of_the_table() {
    let text_files = [
        ("x.jsonl", "{\"a\": 1, \"b\": \"x\"}\n"),
        ("x.ndjson", "{\"a\": 1, \"b\": \"x\"}\n"),
        ("x.json", "[{\"a\": 1, \"b\": \"x\"}]"),
        ("x.tsv", "a\tb\n1\tx\n"),
        ("x.CSV", "a;b\n1;x\n"),
    ];
    let generated_files = [("x.csv.gz", ""), ("x.json.gz", ""), ("x.parquet", "")];
    for (name, contents) in text_files.into_iter().chain(generated_files) {
        let database = Database::from_file(&format!("t/{name}"), contents);
        if contents.is_empty() {
            let writer = Database::new(&[]);
            writer.write_file(name, "SELECT 1 AS a, 'x' AS b");
            let target = database.directory.path().join("t").join(name);
            fs::copy(writer.directory.path().join(name), target).unwrap();
        }
        let select = "SELECT * FROM t ORDER BY a";
        let script = format!("INSERT INTO t VALUES (2, 'y'); {select}");
        database.assert_rows(&script, &["1", "a,b", "1,x", "2,y"]);
        database.assert_rows(select, &["1,x", "2,y"]);
        for entry in fs::read_dir(database.directory.path().join("t")).unwrap() {
            let file_name = entry.unwrap().file_name().into_string().unwrap();
            assert!(file_name.ends_with(&name[1..]), "{file_name} beside {name}");
        }
    }
}

#[test]
fn insert_keeps_the_rows_of_files_without_an_extension() {
    let database = Database::from_file("t/year=2013/000000_0", AIRLINES);
    database.execute("INSERT INTO t SELECT carrier, name, year + 1 FROM t");
    database.assert_rows("SELECT count(*), max(year) FROM t", &["32,2014"]);
}

#[test]
fn insert_writes_every_type_of_partition_column() {
    for (existing, inserted, expected) in [
        ("9", "12", "12"),
        ("0.5", "1.5", "1.5"),
        ("2026-01-01", "'2026-02-01'", "2026-02-01"),
        ("2026-01-01 10%3A00%3A00", "'2026-02-01 11:00:00'", "2026-02-01T11:00:00"),
        ("a", "'b/c: 100%'", "b/c: 100%"),
    ] {
        let database = Database::from_file(&format!("t/k={existing}/a.tsv"), "v\tw\n1\tx\n");
        database.execute(&format!("INSERT INTO t VALUES (2, 'y', {inserted})"));
        database.assert_rows("SELECT max(k), sum(v) FROM t", &[&format!("{expected},3")]);
    }
}

#[test]
fn insert_fills_a_column_that_has_no_values() {
    for (name, contents) in [("t/a.csv", "a,b\n"), ("t/a.json", r#"{"a": null, "b": null}"#)] {
        let database = Database::from_file(name, contents);
        database.execute("INSERT INTO t VALUES (1, 'x')");
        database.assert_rows("SELECT max(a), max(b) FROM t", &["1,x"]);
    }
}

#[test]
fn insert_needs_a_directory() {
    let database = Database::from_file("t.csv", "a\n1\n").with_flags(&["--table=g=*.csv"]);
    database.assert_error("INSERT INTO t VALUES (2)", "not a single file");
    database.assert_error("INSERT INTO g VALUES (2)", "not a glob");
}

#[test]
fn a_script_sees_its_own_writes() {
    for (table, definition) in [
        ("t", ""),
        ("v", "CREATE VIEW v AS SELECT * FROM t;"),
        ("e", "CREATE EXTERNAL TABLE e STORED AS CSV LOCATION 't/';"),
    ] {
        let count = format!("SELECT count(a) AS n FROM {table};");
        let script = format!(
            "{definition} {count} COPY (SELECT 2 AS a) TO 't/b.csv'; {count}
             INSERT INTO t SELECT a FROM t; {count}"
        );
        let expected = ["1", "count", "1", "n", "2", "count", "2", "n", "4"];
        Database::from_file("t/a.csv", "a\n1\n").assert_rows(&script, &expected);
    }
}

#[test]
fn a_write_can_change_the_schema() {
    let copy = "COPY (SELECT 19.99 AS a) TO 't/b.json'";
    let script = format!("SELECT max(a) FROM t; {copy}; SELECT max(a) AS m FROM t");
    let database = Database::from_file("t/a.json", "{\"a\": 1}");
    database.assert_rows(&script, &["1", "count", "1", "m", "19.99"]);

    let script = format!("CREATE VIEW v AS SELECT a FROM t; {copy}; SELECT max(a) FROM v");
    Database::from_file("t/a.json", "{\"a\": 1}").assert_error(&script, "changed the schema");
}

#[test]
fn partition_columns_may_be_stored_in_only_some_files() {
    for format in ["PARQUET", "CSV", "JSON"] {
        let database = Database::new(&[]);
        for (row, options) in [("'a' AS k, 1 AS v", ""), ("'b' AS k, 2 AS v", KEEP_COLUMNS)] {
            database.execute(&format!(
                "COPY (SELECT {row}) TO 't/' STORED AS {format} PARTITIONED BY (k) {options}"
            ));
        }
        database.assert_rows("SELECT k, v FROM t ORDER BY v", &["a,1", "b,2"]);
    }
}

#[test]
fn insert_stores_partition_columns_if_every_file_does() {
    for format in ["PARQUET", "CSV", "JSON"] {
        let database = Database::new(&[]);
        database.execute(&format!(
            "COPY (SELECT 7::INT AS k, 1 AS v) TO 't/' STORED AS {format} PARTITIONED BY (k)
             {KEEP_COLUMNS}"
        ));
        database.execute("INSERT INTO t VALUES (8, 2)");
        database.assert_rows("SELECT * FROM t ORDER BY v", &["7,1", "8,2"]);
        let partition = database.with_flags(&["--table=p=t/k=8"]);
        partition.assert_rows("SELECT k, v FROM p", &["8,2"]);
    }
}
