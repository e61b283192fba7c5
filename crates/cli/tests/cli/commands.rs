//! The subcommands, their output and their errors.

use std::fs;
use std::io::{Read, Write};
use std::path::Path;
use std::process::Stdio;

use crate::fixtures::{AIRLINES, DATA_DIRECTORY, create_directory};
use crate::process::{create_command, decode_text, query_csv, run_and_get_error, run_successfully};

#[test]
fn scripts_may_have_comments_crlf_and_a_byte_order_mark() {
    let sql = "\u{feff}-- a; comment\r\nSET skew.mode = 'force';\r\nSELECT ';' AS a; /* ; */\r\nSELECT [1, 2] AS b WHERE true;\r\nSELECT 1 AS c WHERE false;\r\n-- the end";
    let directory = create_directory(&[("script.sql", sql.as_bytes())]);
    let expected = "a\n;\nb\n\"[1, 2]\"\nc\n";
    assert_eq!(
        run_successfully(directory.path(), &["run", "--format", "csv", "script.sql"]),
        expected
    );

    let mut piped = create_command(directory.path(), &["run", "--format", "csv"]);
    let mut child = piped.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(sql.as_bytes()).unwrap();
    assert_eq!(decode_text(&child.wait_with_output().unwrap().stdout), expected);
}

#[test]
fn each_error_is_one_line_that_names_its_cause() {
    let directory = create_directory(&[
        ("broken/a.parquet", AIRLINES),
        ("broken/b.parquet", b"this is not Parquet"),
        ("twice.parquet", AIRLINES),
        ("twice.csv", b"a\n1\n"),
        ("uneven/year=1/a.parquet", AIRLINES),
        ("uneven/b.parquet", AIRLINES),
    ]);
    for (arguments, cause) in [
        (&["-c", "SELECT * FROM missing"][..], "missing"),
        (&["-c", "SELECT * FROM broken"], "broken/b.parquet"),
        (&["-c", "SELECT * FROM twice"], "twice.csv or"),
        (&["-c", "SELECT * FROM uneven"], "partitioned by"),
        (&["-c", "SELECT 1;\nSELEC 2"], "SELEC"),
        (&["-c", "-- nothing"], "no SQL statement"),
        (&["-c", "SELECT 1", "--set", "skew.factor=lots"], "skew.factor must be"),
        (&["-c", "SELECT 1", "--mode", "fast"], "off, observe, auto or force"),
        (&["-c", "SELECT 1", "--partitions", "0"], "--partitions"),
        (&["-c", "SELECT 1", "--memory-limit", "big"], "300M"),
        (&["-c", "SELECT * FROM t", "--table", "t=nowhere"], "nowhere"),
        (&["nowhere.sql"], "nowhere.sql"),
    ] {
        let line =
            run_and_get_error(directory.path(), &[&["run", "--data", "."], arguments].concat());
        assert!(line.contains(cause), "no {cause} in {line}");
    }
}

#[test]
fn a_closed_pipe_is_not_an_error() {
    for format in ["table", "csv", "json"] {
        let mut unbounded = create_command(
            Path::new(DATA_DIRECTORY),
            &["run", "--format", format, "-c", "SELECT * FROM range(1000000000000)"],
        );
        let mut child = unbounded.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!((output.status.code(), decode_text(&output.stderr)), (Some(0), String::new()));
    }
}

#[test]
fn compare_checks_the_rows_and_saves_a_report() {
    let directory = create_directory(&[]);
    let sql = "SELECT email FROM events JOIN users ON user_hot = user_id";
    let options = [
        "compare",
        "--data",
        DATA_DIRECTORY,
        "--set",
        "skew.min_rows=100",
        "--report",
        "run.json",
        "-c",
    ];
    let output = run_successfully(directory.path(), &[&options[..], &[sql]].concat());
    for part in ["HashJoinExec", "strategy=split_broadcast", "rows: equal (2000)", "s stock"] {
        assert!(output.contains(part), "no {part} in {output}");
    }
    let report: serde_json::Value =
        serde_json::from_slice(&fs::read(directory.path().join("run.json")).unwrap()).unwrap();
    assert!(
        report["stages"]
            .as_array()
            .unwrap()
            .iter()
            .any(|stage| stage["strategy"] == "split_broadcast")
    );
    assert!(report["stages"][0]["tasks"][0]["executorCpuTime"].as_u64() > Some(0));
    assert!(
        report["unattributedCpuTime"].is_u64()
            && report["criticalPath"]["balancedCpuTime"].is_u64()
    );

    assert!(
        run_and_get_error(directory.path(), &["compare", "-c", "SELECT random()"])
            .contains("the rows differ")
    );
    assert!(
        run_and_get_error(directory.path(), &["compare", "-c", "COPY (SELECT 1) TO 'x.csv'"])
            .contains("writes files")
    );
}

#[test]
fn a_script_that_sets_the_mode_is_still_compared_with_stock() {
    let sql = "SET skew.mode = 'force'; SELECT email FROM events JOIN users ON user_hot = user_id";
    let output =
        run_successfully(Path::new(DATA_DIRECTORY), &["compare", "--data", ".", "-c", sql]);
    let (stock, rewritten) = output.split_once("plan in force:").unwrap();
    assert!(!stock.contains("Skew") && rewritten.contains("Skew"), "{output}");
}

#[test]
fn a_report_in_mode_off_has_the_query_status() {
    let directory = create_directory(&[]);
    for (sql, status) in [("SELECT 1", "succeeded"), ("SELECT 1 / value FROM range(2)", "failed")] {
        let run = ["run", "--mode", "off", "--report", "run.json", "-c", sql];
        create_command(directory.path(), &run).output().unwrap();
        let report: serde_json::Value =
            serde_json::from_slice(&fs::read(directory.path().join("run.json")).unwrap()).unwrap();
        assert_eq!(report["status"], status, "{sql}");
    }
}

#[test]
fn generate_is_seeded_and_preserves_other_files() {
    let directory = create_directory(&[("mine/events/existing.parquet", AIRLINES)]);
    let compute_digest = |seed| {
        run_successfully(directory.path(), &["generate", ".", "--rows", "1000", "--seed", seed]);
        query_csv(
            directory.path(),
            "SELECT count(*), bit_xor(user_zipf + ts), (SELECT count(*) FROM clicks) AS c FROM events",
        )
    };
    let first = compute_digest("1");
    assert!(first.contains("\n1000,") && first.ends_with(",250\n"), "{first}");
    assert_ne!(compute_digest("2"), first);
    assert_eq!(compute_digest("1"), first);
    assert!(
        run_and_get_error(directory.path(), &["generate", "mine", "--rows", "1000"])
            .contains("existing.parquet")
    );
    assert!(
        run_and_get_error(directory.path(), &["generate", ".", "--rows", "0"]).contains("from 64")
    );
}

#[test]
fn the_demo_ends_with_rows_times_and_balance() {
    let output = run_successfully(Path::new(DATA_DIRECTORY), &["demo", "--rows", "400000"]);
    assert!(output.contains("split_broadcast") && output.contains("salted"), "{output}");
    let last: Vec<_> = output.trim_end().lines().rev().take(3).collect();
    assert!(
        last[2].starts_with("rows: equal")
            && last[1].starts_with("time:")
            && last[0].starts_with("task balance")
    );
}

#[test]
fn test_completes_expected_rows_and_then_checks_them() {
    let file = "query I\nSELECT count(*) FROM flights JOIN airlines USING (carrier)\n----\n\nonlyif force\nstatement ok\nASSERT STRATEGY pre_aggregated\n";
    let directory = create_directory(&[("mine.slt", file.as_bytes())]);
    let test = [
        "test",
        "mine.slt",
        "--data",
        DATA_DIRECTORY,
        "--partitions",
        "2",
        "--tiny-batch-size",
        "500",
    ];
    assert!(run_and_get_error(directory.path(), &test).contains("1 of 1 files failed"));
    assert!(
        run_successfully(directory.path(), &[&test[..], &["--complete"]].concat())
            .ends_with("1 passed, 0 failed\n")
    );

    let completed = fs::read_to_string(directory.path().join("mine.slt")).unwrap();
    assert!(completed.contains("----\n2583\n"), "{completed}");
    fs::write(
        directory.path().join("mine.slt"),
        completed.replace("pre_aggregated", "range_search"),
    )
    .unwrap();
    assert!(run_and_get_error(directory.path(), &test).contains("1 of 1 files failed"));
}
