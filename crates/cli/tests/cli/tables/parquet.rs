//! Schema evolution between Parquet files.

use super::Database;

/// Returns two tables with one file for each of `values` in the column `a`, one in each order.
fn create_tables(values: [&str; 2]) -> Database {
    let database = Database::new(&[]);
    let copy_value = |(index, path): (usize, &str)| {
        format!("COPY (SELECT {} AS a) TO '{path}.parquet';", values[index])
    };
    let files = [(0, "forward/1"), (1, "forward/2"), (1, "backward/1"), (0, "backward/2")];
    database.execute(&files.map(copy_value).concat());
    database
}

#[test]
fn scalar_types_are_widened_in_either_order() {
    for (low, high, expected) in [
        ("3::INT", "30000000000", "3,30000000000"),
        ("-3", "7::INT", "-3,7"),
        ("-1", "18446744073709551615::BIGINT UNSIGNED", "-1,18446744073709551615"),
        ("0.5::FLOAT", "16777217", "0.5,16777217.0"),
        ("0.125::DECIMAL(4, 3)", "1000.5::DECIMAL(5, 1)", "0.125,1000.500"),
        ("1.25::DECIMAL(20, 2)", "7::INT", "1.25,7.00"),
        ("arrow_cast('a', 'Dictionary(Int8, Utf8)')", "arrow_cast('b', 'LargeUtf8')", "a,b"),
        (
            "DATE '2026-01-01'",
            "TIMESTAMP '2026-01-02 10:00:00'",
            "2026-01-01T00:00:00,2026-01-02T10:00:00",
        ),
        (
            "TIMESTAMP '2026-01-01 00:00:00.000001'",
            "arrow_cast('2026-01-02 10:00:00', 'Timestamp(ms)')",
            "2026-01-01T00:00:00.000001,2026-01-02T10:00:00",
        ),
    ] {
        let database = create_tables([low, high]);
        for table in ["forward", "backward"] {
            database.assert_rows(&format!("SELECT min(a), max(a) FROM {table}"), &[expected]);
            let high = expected.split_once(',').unwrap().1;
            let filter = format!("SELECT count(*) FROM {table} WHERE a = '{high}'");
            database.assert_rows(&filter, &["1"]);
        }
    }
}

#[test]
fn nested_fields_are_added_and_widened() {
    for (first, second, expression, expected) in [
        (
            "{x: 3::INT}",
            "{y: 'new', x: 30000000000}",
            "sum(a['x']), count(a['y'])",
            "30000000003,1",
        ),
        ("{x: 1}", "{y: 2}", "sum(a['x']), sum(a['y'])", "1,2"),
        ("[3::INT]", "[30000000000]", "sum(a[1])", "30000000003"),
        ("[{x: 1::INT}]", "[{x: 1.5, y: 2}]", "sum(a[1]['x']), sum(a[1]['y'])", "2.5,2"),
        ("MAP {'k': 3::INT}", "MAP {'k': 30000000000}", "sum(a['k'])", "30000000003"),
        ("arrow_cast([1], 'LargeList(Int32)')", "[2]", "sum(a[1])", "3"),
        ("NULL", "{x: 1}", "count(a), count(*)", "1,2"),
        ("NULL", "5", "min(a), max(a), count(a)", "5,5,1"),
    ] {
        let database = create_tables([first, second]);
        for table in ["forward", "backward"] {
            database.assert_rows(&format!("SELECT {expression} FROM {table}"), &[expected]);
        }
    }
}

#[test]
fn a_column_that_a_file_lacks_is_null() {
    let database = Database::new(&[]);
    database.write_file("t/1.parquet", "SELECT 1 AS a, 2 AS b");
    database.write_file("t/2.parquet", "SELECT 3 AS c, 4 AS a");
    database.assert_rows("SELECT * FROM t ORDER BY a", &["1,2,", "4,,3"]);
    database.assert_rows("SELECT a FROM t WHERE b IS NULL", &["4"]);
}

#[test]
fn incompatible_types_are_an_error_that_names_the_field() {
    let database = create_tables(["{x: 1}", "{x: true}"]);
    database.assert_error("SELECT * FROM forward", "\"a.x\" is Boolean in");
    create_tables(["1", "'one'"]).assert_error("SELECT * FROM forward", "forward/2.parquet");
}
