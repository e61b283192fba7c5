//! The dialects and column types of CSV files.

use super::{Database, encode_utf16};

#[test]
fn columns_are_matched_by_header() {
    let database = Database::new(&[
        ("t/a.csv", b"price,qty\n100,1\n"),
        ("t/b.csv", b"qty,price\n2,200\n"),
        ("t/c.csv", b"note;qty\nlate;0.5\n"),
        ("t/d.csv", b"price,qty\n"),
    ]);
    database
        .assert_rows("SELECT sum(price), sum(qty), count(note), count(*) FROM t", &["300,3.5,1,3"]);

    let respelled = Database::new(&[("t/a.csv", b"price\n1\n"), ("t/b.csv", b"Price\n2\n")]);
    respelled.assert_error("SELECT * FROM t", "\"Price\" where another file has \"price\"");
}

#[test]
fn the_last_row_can_widen_a_column() {
    for (early, late, expected) in [
        ("1", "19.99", "19.99"),
        ("", "7", "7"),
        ("1", "9007199254740993", "9007199254740993"),
        ("9", "12345678901234567890123", "12345678901234567890123"),
        ("2026-01-01", "2026-01-01 10:00:00", "2026-01-01T10:00:00"),
        ("2026-01-01 10:00:00", "2026-01-01 10:00:00.123456", "2026-01-01T10:00:00.123456"),
    ] {
        let early_rows = format!("x,a\n{}", format!("x,{early}\n").repeat(20_000));
        let one_file = Database::from_file("t.csv", format!("{early_rows}x,{late}\n"));
        one_file.assert_rows("SELECT max(a) FROM t", &[expected]);
        let late_file = format!("x,a\nx,{late}\n");
        let files = [("t/1.csv", early_rows.as_bytes()), ("t/2.csv", late_file.as_bytes())];
        Database::new(&files).assert_rows("SELECT max(a) FROM t", &[expected]);
    }
}

#[test]
fn no_digit_is_dropped() {
    let rows = ["10115,12345678901234567890123", "02134,12345678901234567890124", "00501,-1"];
    let database = Database::from_file("t.csv", format!("zip,id\n{}\n", rows.join("\n")));
    database.assert_rows("SELECT * FROM t", &rows);
    database.assert_rows("SELECT sum(id) FROM t", &["24691357802469135780246"]);

    for values in ["0.5\n9007199254740993\n".into(), format!("{}\n", "1".repeat(40))] {
        let database = Database::from_file("t.csv", format!("a\n{values}"));
        assert_eq!(database.execute("SELECT * FROM t").0, format!("a\n{values}"));
        database.assert_warning("SELECT * FROM t", "is read as text");
    }
}

#[test]
fn delimiters_and_line_endings_are_detected() {
    for contents in [
        "city;amount\nOslo;10\nLima, Peru;32\n",
        "city\tamount\nOslo\t10\nLima\t32",
        "city|amount\nOslo|10\n\nLima|32\n\n",
        "city,amount\nOslo;Bergen,10\na|b,32\n",
        "\"city, country\";\"amount\"\n\"Oslo\";\"10\"\n\"Lima\";\"32\"\n",
        "\u{feff}amount,city\r\n10,\"two\r\nlines\"\r\n32,\r\n",
        "city,amount\rOslo, 10\rLima,32 \r",
        "amount\n10\n32\n",
        ",amount\n0,10\n1,32\n",
    ] {
        Database::from_file("t.csv", contents).assert_rows("SELECT sum(amount) FROM t", &["42"]);
    }
    Database::from_file("t.tsv", "a,b\tc\n1,x\t2\n").assert_rows("SELECT c FROM t", &["2"]);
}

#[test]
fn a_file_is_split_between_partitions_only_at_record_boundaries() {
    let flags = ["--partitions=7", "--set=datafusion.optimizer.repartition_file_min_size=1"];
    for row in ["1,plain\n", "1,plain\r\n", "1,plain\r", "1,\"two\n2,lines\"\n"] {
        let database = Database::from_file("t.csv", format!("\u{feff}a,b\n{}", row.repeat(1000)));
        database.with_flags(&flags).assert_rows("SELECT sum(a), count(b) FROM t", &["1000,1000"]);
    }
}

#[test]
fn an_ambiguous_file_is_an_error_that_names_the_cause() {
    for (contents, cause) in [
        (encode_utf16("\u{feff}city,amount\nOslo,10\n"), "not UTF-8"),
        (encode_utf16("city,amount\nOslo,10\n"), "not UTF-8"),
        (b"city,amount\nOslo,1\nZ\xfcrich,10\n".into(), "row 3 is not UTF-8"),
        (b"city;amount\nOslo;10\nLima;1,5\n".into(), "decimal comma"),
        (b"city;amount\nOslo;1.234,5\n".into(), "decimal comma"),
        (b"city,amount\nOslo,\"1,234.5\"\n".into(), "thousands separator"),
        (b"Sales\n\ncity,amount\nOslo,10\n".into(), "title lines"),
        (b"Sales\ncity;amount\nOslo;10\n".into(), "title lines"),
        (b"Sales,,\ncity,amount,day\nOslo,10,1\n".into(), "title lines"),
        (b"a;b,c\n1;2,3\n".into(), "delimiter could be"),
        (b"a,b,a\n1,2,3\n".into(), "\"a\" twice"),
        (b"a,b\n1,2\n3\n".into(), "row 3 has 1 fields"),
        (b"a,b\n1,\"open\n2,next\n".into(), "quote in row 2"),
        (b"Oslo,10\nLima,32\n".into(), "has_header=false"),
        (b"\n\n".into(), "has no data"),
    ] {
        Database::from_file("t.csv", contents).assert_error("SELECT * FROM t", cause);
    }
}

#[test]
fn a_setting_says_whether_there_is_a_header() {
    Database::from_file("t.csv", "Oslo,10\nLima,32\n")
        .with_flags(&["--set=datafusion.catalog.has_header=false"])
        .assert_rows("SELECT sum(column_2) FROM t", &["42"]);
    Database::from_file("t.csv", "city,2026\nLima,32\n")
        .with_flags(&["--set=datafusion.catalog.has_header=true"])
        .assert_rows("SELECT \"2026\" FROM t", &["32"]);
}

#[test]
fn a_column_that_only_looks_typed_gets_a_warning() {
    for (contents, cause) in [
        ("a\n9\n10\nn/a\n", "row 4 of"),
        ("a\nkg\n9\n10\n", "row 2 of"),
        ("a\n31/01/2026\n01/02/2026\n", "not YYYY-MM-DD"),
        ("a\n2026-01-01\n0000-00-00\n", "row 3 of"),
        ("a\n$9\n-$10.50\n5 kg\n", "number with a unit"),
        ("a,b\n1,2\n,\n", "row of NULLs"),
        ("a,b\nx,2\ny,3\nTotal,5\n", "row of totals"),
        ("a, b\n1, x\n", "spaces next to a delimiter"),
    ] {
        Database::from_file("t.csv", contents).assert_warning("SELECT * FROM t", cause);
    }
}
