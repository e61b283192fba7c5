//! Which files belong to a table.

use super::Database;
use crate::fixtures::AIRLINES;

#[test]
fn names_and_layouts_of_other_tools_are_read() {
    let database = Database::new(&[
        ("Air Lines [2013].parquet", AIRLINES),
        ("Upper.PARQUET", AIRLINES),
        ("spark/part-0.snappy.parquet", AIRLINES),
        ("spark/_SUCCESS", b""),
        ("spark/LICENSE", b"not data"),
        ("spark/README.md", b"not data"),
        ("spark/.part-0.snappy.parquet.crc", b"crc"),
        ("spark/._part-0.snappy.parquet", b"a resource fork"),
        ("spark/_temporary/0/part-1.snappy.parquet", b"incomplete"),
        ("nested/2013/01/a.parquet", AIRLINES),
        ("nested/2013/02/a=1.pq", AIRLINES),
        ("nested/2013/_temporary/a.parquet", AIRLINES),
        ("hive/000000_0", AIRLINES),
        ("hive/added.parquet", AIRLINES),
        ("unused.parquet", b"corrupt, but no query names it"),
    ]);
    for (table, row_count) in [
        ("\"Air Lines [2013]\"", "16"),
        ("Upper", "16"),
        ("\"Upper\"", "16"),
        ("spark", "16"),
        ("nested", "32"),
        ("hive", "32"),
    ] {
        database.assert_rows(&format!("SELECT count(name) FROM {table}"), &[row_count]);
    }
    assert!(database.execute("SHOW TABLES").0.contains("unused"));
    database.assert_error("DROP TABLE spark; SELECT * FROM spark", "not found");
}

#[test]
fn a_glob_selects_files_and_directories() {
    for (flag, row_count) in [
        ("--table=t=d/*.parquet", "32"),
        ("--table=t=d/[a].parquet", "16"),
        ("--table=t=d/?.csv", "1"),
        ("--table=t=d/**/*.parquet", "64"),
        ("--table=t=d/*/a.parquet", "32"),
        ("--table=t=d/201[3]", "16"),
        ("--table=t=*/b.parquet", "16"),
    ] {
        let database = Database::new(&[
            ("d/a.parquet", AIRLINES),
            ("d/b.parquet", AIRLINES),
            ("d/_c.parquet", AIRLINES),
            ("d/c.csv", b"a\n1\n"),
            ("d/2013/a.parquet", AIRLINES),
            ("d/2014/a.parquet", AIRLINES),
        ]);
        database.with_flags(&[flag]).assert_rows("SELECT count(*) FROM t", &[row_count]);
    }
}

#[test]
fn a_location_without_one_format_is_an_error() {
    for (flag, cause) in [
        ("--table=t=d", "mixes .parquet and .csv"),
        ("--table=t=d/*.json", "has no data"),
        ("--table=t=d/empty.csv", "has no data"),
        ("--table=t=d/[a", "invalid glob"),
    ] {
        let files = [("d/a.parquet", AIRLINES), ("d/b.csv", b"a\n1\n"), ("d/empty.csv", b"")];
        Database::new(&files).with_flags(&[flag]).assert_error("SELECT * FROM t", cause);
    }
}

#[test]
fn compressed_and_uncompressed_files_form_one_table() {
    for format in ["csv", "json"] {
        let database = Database::new(&[]);
        database.write_file(&format!("t/k=1/a.{format}"), "SELECT 1 AS v");
        database.write_file(&format!("t/k=2/b.{format}.gz"), "SELECT 2 AS v");
        database.assert_rows("SELECT sum(v), sum(k) FROM t", &["3,3"]);
        database.assert_rows("SELECT v FROM t WHERE k = 2", &["2"]);
        database.assert_rows("SELECT count(*) FROM (SELECT * FROM t LIMIT 1)", &["1"]);
    }
}

#[test]
fn a_skipped_data_file_gets_a_warning() {
    let database = Database::new(&[("t/a.csv", b"a\n1\n"), ("t/a.csv.1", b"a\n2\n")]);
    database.assert_warning("SELECT * FROM t", "a.csv.1 is skipped");
}

#[test]
fn table_formats_are_rejected_by_name() {
    for (metadata_file, name) in [
        ("d/_delta_log/00000000000000000000.json", "Delta Lake"),
        ("d/metadata/v1.metadata.json", "Iceberg"),
        ("d/.hoodie/hoodie.properties", "Hudi"),
    ] {
        for flag in ["--table=t=d", "--table=t=d/**/*.parquet", "--table=t=d/data/k=1"] {
            let files = [(metadata_file, &b"{}"[..]), ("d/data/k=1/a.parquet", AIRLINES)];
            Database::new(&files).with_flags(&[flag]).assert_error("SELECT * FROM t", name);
        }
    }
}
