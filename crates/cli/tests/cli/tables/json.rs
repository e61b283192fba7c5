//! The layouts and field types of JSON files.

use super::{Database, encode_utf16};

#[test]
fn the_last_record_can_add_or_widen_a_field() {
    for (early, late, expression, expected) in [
        (r#"{"a": 1}"#, r#"{"a": 19.99}"#, "max(a)", "19.99"),
        (r#"{"a": 1}"#, r#"{"a": 1, "b": true}"#, "count(b)", "1"),
        (r#"{"a": null}"#, r#"{"a": {"b": 3}}"#, "max(a['b'])", "3"),
        (r#"{"a": {"b": 1}}"#, r#"{"a": {"b": 1.5, "c": 2}}"#, "max(a['b'] + a['c'])", "3.5"),
        (r#"{"a": [null]}"#, r#"{"a": [1, 2.5]}"#, "max(a[1] + a[2])", "3.5"),
        (r#"{"a": []}"#, r#"{"a": [null, {"b": 4}]}"#, "max(a[2]['b'])", "4"),
        (r#"{"a": 9}"#, r#"{"a": 18446744073709551615}"#, "max(a)", "18446744073709551615"),
        (r#"{"a": 9}"#, r#"{"a": 12345678901234567890123}"#, "max(a)", "12345678901234567890123"),
        (r#"{"a": 9}"#, r#"{"a": 1e30}"#, "max(a)", "1e30"),
    ] {
        let (early_records, sql) =
            (format!("{early}\n").repeat(40_000), format!("SELECT {expression} FROM t"));
        Database::from_file("t.jsonl", format!("{early_records}{late}"))
            .assert_rows(&sql, &[expected]);
        let files = [("t/1.jsonl", early_records.as_bytes()), ("t/2.json", late.as_bytes())];
        Database::new(&files).assert_rows(&sql, &[expected]);
    }
}

#[test]
fn values_without_a_common_type_are_read_as_their_text() {
    for (first, second) in [("1.50", "\"n/a\""), ("true", "1"), ("0.5", "9007199254740993")] {
        let database =
            Database::from_file("t.jsonl", format!("{{\"a\":{first}}}\n{{\"a\":{second}}}"));
        let expected = format!("a\n{first}\n{}\n", second.trim_matches('"'));
        assert_eq!(database.execute("SELECT a FROM t").0, expected);
        database.assert_warning("SELECT a FROM t", "\"a\" is read as text");
    }
}

#[test]
fn only_dates_that_do_not_sort_as_strings_get_a_warning() {
    let sql = "SELECT a FROM t";
    Database::from_file("t.json", r#"{"a": "31/01/2026"}"#).assert_warning(sql, "not YYYY-MM-DD");
    Database::from_file("t.json", r#"{"a": "2026-01-31"}"#).assert_rows(sql, &["2026-01-31"]);
}

#[test]
fn every_layout_is_read() {
    let flags = ["--partitions=7", "--set=datafusion.optimizer.repartition_file_min_size=1"];
    for contents in [
        "{\"a\": 10}\r\n\r\n{\"a\": 32}",
        "{\"a\": 10}\r{\"a\": 32}\r",
        "\u{feff}{\"a\": 10}\n{\"a\": 32}\n",
        "{\n  \"a\": 10\n}\n{\n  \"a\": 32\n}\n",
        "[{\"a\": 10, \"b\": \"],\"}, {\"a\": 32}]",
        "\u{feff}\n[\n  {\n    \"a\": 10\n  },\n  {\n    \"a\": 32\n  }\n]\n",
    ] {
        let database = Database::from_file("t.json", contents).with_flags(&flags);
        database.assert_rows("SELECT sum(a) FROM t", &["42"]);
        database.assert_rows("SELECT count(*) FROM t", &["2"]);
    }
}

#[test]
fn a_record_may_be_larger_than_the_buffer() {
    let contents = format!("{{\"a\": 1}}\n{{\"b\": \"{}\"}}\n", "é".repeat(1_000_000));
    Database::from_file("t.json", contents)
        .assert_rows("SELECT max(length(b)) FROM t", &["1000000"]);
}

#[test]
fn an_invalid_file_is_an_error_that_names_the_cause() {
    let distinct_keys: String = (0..30_000).map(|key| format!("{{\"{key}\": 1}}\n")).collect();
    for (contents, cause) in [
        (encode_utf16("\u{feff}{\"a\": 1}\n"), "not UTF-8"),
        (b"{\"a\": 1}\n{\"a\": \"Z\xfcrich\"}\n".into(), "record 2 is not UTF-8"),
        (b"{\"a\": 1}\n{\"a\": ".into(), "record 2 is not valid JSON"),
        (b"[{\"a\": 1}".into(), "closing bracket"),
        (b"[{\"a\": 1}]\n[{\"a\": 2}]".into(), "trailing content"),
        (b"[1, 2]".into(), "not an object"),
        (b"[]".into(), "has no data"),
        (
            b"{\"a\": {\"b\": 1}}\n{\"a\": {\"b\": [1]}}".into(),
            "\"a\".\"b\" has both arrays and scalars",
        ),
        ("{\"a\": ".repeat(10_000).into(), "recursion limit"),
        (distinct_keys.into(), "distinct keys"),
    ] {
        Database::from_file("t.json", contents).assert_error("SELECT * FROM t", cause);
    }
}
