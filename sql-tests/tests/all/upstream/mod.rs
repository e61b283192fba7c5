//! DataFusion's own SQL logic tests, with the extension on.
//!
//! Each file runs on stock first. Every record must give the same result in `auto` and in `force`,
//! unless a rule below or `upstream-exceptions.txt` excludes it. The expected results in the files
//! are not used, so the files may be from another DataFusion release.
//!
//! `UPSTREAM_DATA` names a directory with the data files of a DataFusion checkout. Without it, the
//! files that read those are skipped. `UPSTREAM_FILES` selects the files whose name contains it.

mod file;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use datafusion::sql::parser::{DFParser, Statement};
use datafusion::sql::sqlparser::ast;
use datafusion_skew::{Mode, PLANNING_ERROR_PREFIX};
use itertools::{Itertools, izip};
use libtest_mimic::Failed;
use parking_lot::Mutex;

use self::file::{Expectation, Failure, Outcome, QueryResult, TestStep};

const EXCEPTIONS: &str = include_str!("../../../upstream-exceptions.txt");
/// The maximum ratio of records excluded by `upstream-exceptions.txt` to records that pass.
const MAX_EXCEPTION_SHARE: f64 = 0.01;

const PASSED: &str = "passed";
const REWRITTEN: &str = "passed, and were rewritten";
const EXCLUDED: &str = "left out by the list";

/// Record counts by mode and category, and a description of each difference from stock.
#[derive(Default)]
struct OutcomeCounts {
    records: BTreeMap<(String, &'static str), usize>,
    differences: Vec<String>,
    skipped_files: usize,
}

pub(crate) fn run() -> Result<(), Failed> {
    let source = find_test_files()?;
    let data = std::env::var_os("UPSTREAM_DATA").map(std::fs::canonicalize).transpose()?;
    let _root = enter_working_directory(&source, data.as_deref())?;
    let name_filter = std::env::var("UPSTREAM_FILES").unwrap_or_default();
    let files: Vec<_> = glob::glob(&format!("{}/**/*.slt", source.display()))?.try_collect()?;
    let files = files
        .into_iter()
        .filter(|file| file.to_string_lossy().contains(&name_filter))
        .sorted()
        .collect_vec();

    let (total, queue, counts) =
        (files.len(), Mutex::new(files), Mutex::new(OutcomeCounts::default()));
    let run_worker = || {
        while let Some(file) = { queue.lock().pop() } {
            let name = file.strip_prefix(&source).unwrap();
            let steps = file::read_steps(&file, &source);
            let needs_data = steps.iter().any(|step| step.sql.contains("'../"));
            if name.starts_with("tpch") || (needs_data && data.is_none()) {
                counts.lock().skipped_files += 1;
                continue;
            }
            let run = |mode| crate::block_on(1, || file::run_steps(name, &steps, mode));
            let stock = run(Mode::Off);
            for mode in [Mode::Auto, Mode::Force] {
                for (step, stock, skew) in izip!(&steps, &stock, run(mode)) {
                    counts.lock().add(mode, step, stock, &skew);
                }
            }
        }
    };
    std::thread::scope(|scope| (0..2).for_each(|_| drop(scope.spawn(run_worker))));

    let OutcomeCounts { records, differences, skipped_files } = counts.into_inner();
    println!(
        "\nDataFusion's suite: {} files ran, {skipped_files} were skipped",
        total - skipped_files
    );
    records.iter().for_each(|((mode, category), count)| {
        println!("  {mode:<5} {count:>6} records {category}")
    });
    let count = |category| {
        records.iter().filter(|((_, kind), _)| *kind == category).map(|(_, n)| n).sum::<usize>()
    };
    if !differences.is_empty() {
        return Err(
            format!("{} differences:\n{}", differences.len(), differences.join("\n")).into()
        );
    }
    if name_filter.is_empty() {
        assert!(
            count(REWRITTEN) > 0
                && count(EXCLUDED) as f64 <= MAX_EXCEPTION_SHARE * count(PASSED) as f64
        );
    }
    Ok(())
}

impl OutcomeCounts {
    fn add(&mut self, mode: Mode, step: &TestStep, stock: &Outcome, skew: &Outcome) {
        // A stock node may violate its own properties. A planning error is always the extension's.
        let violation = skew.observed.violations.iter().find(|violation| {
            stock.observed.violations.is_empty() || violation.contains(PLANNING_ERROR_PREFIX)
        });
        let is_excluded =
            EXCEPTIONS.lines().any(|line| line.split(' ').next() == Some(&step.location));
        let kind = match (&stock.result, &skew.result, violation) {
            (Err(Failure::Panic), ..) => "left out: stock panics",
            (Err(expected), Err(actual), None) if expected == actual => match step.expectation {
                Expectation::Error => PASSED,
                _ => "fail on stock too, with the same error",
            },
            (Ok(expected), Ok(actual), None) if expected == actual => match skew.observed.rewritten
            {
                true => REWRITTEN,
                false => PASSED,
            },
            (Ok(_), Ok(_), None) if prints_plan_or_settings(&step.sql) => {
                "left out: they print a plan or the settings"
            }
            (Ok(expected), Ok(actual), None)
                if has_same_rows(expected, actual) && allows_other_row_order(step, stock, skew) =>
            {
                "have the expected rows, in another order that SQL allows"
            }
            (Ok(expected), Ok(actual), None)
                if expected.rows.len() == actual.rows.len() && limits_unordered_rows(step) =>
            {
                "left out: a LIMIT with no ORDER BY took other rows"
            }
            (_, actual, None) if is_excluded && *actual != Err(Failure::Panic) => EXCLUDED,
            (expected, actual, _) => {
                let TestStep { location, sql, .. } = step;
                self.differences.push(format!(
                    "DIFFERENT {location} in {mode}: {sql}\n  stock: {expected:?}\n  ours: {actual:?}\n  violation: {violation:?}"
                ));
                "differ"
            }
        };
        *self.records.entry((mode.to_string(), kind)).or_default() += 1;
    }
}

fn prints_plan_or_settings(sql: &str) -> bool {
    let sql = sql.trim_start().to_lowercase();
    sql.starts_with("explain")
        || sql.starts_with("show all")
        || sql.contains("information_schema.df_settings")
}

fn has_same_rows(expected: &QueryResult, actual: &QueryResult) -> bool {
    expected.columns == actual.columns
        && expected.rows.iter().sorted().eq(actual.rows.iter().sorted())
}

/// Returns whether the query has no `ORDER BY`, or differs only in ties: its result declares the
/// same ordering as stock's, and that ordering was verified.
fn allows_other_row_order(step: &TestStep, stock: &Outcome, skew: &Outcome) -> bool {
    let keys = |outcome: &Outcome| {
        let keys = outcome.observed.ordering.as_ref()?;
        Some(keys.iter().map(ToString::to_string).collect::<HashSet<_>>())
    };
    parse_outer_query(&step.sql).is_some_and(|query| query.order_by.is_none())
        || (keys(skew).is_some() && keys(skew) == keys(stock))
}

fn limits_unordered_rows(step: &TestStep) -> bool {
    parse_outer_query(&step.sql).is_some_and(|q| q.order_by.is_none() && q.limit_clause.is_some())
}

fn parse_outer_query(sql: &str) -> Option<Box<ast::Query>> {
    let Statement::Statement(statement) = DFParser::parse_sql(sql).ok()?.pop_back()? else {
        return None;
    };
    let ast::Statement::Query(query) = *statement else { return None };
    Some(query)
}

/// Returns the directory of `.slt` files in cargo's copy of the `datafusion-sqllogictest` crate.
fn find_test_files() -> Result<PathBuf, Failed> {
    let mut cargo = Command::new(env!("CARGO"));
    let output = cargo
        .args(["metadata", "--format-version=1", "--locked"])
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()?;
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let package = packages.find(|package| package["name"] == "datafusion-sqllogictest");
    let manifest = package
        .and_then(|package| package["manifest_path"].as_str())
        .ok_or("cargo metadata lists no package datafusion-sqllogictest")?;
    Ok(Path::new(manifest).with_file_name("test_files"))
}

/// Recreates the layout of a DataFusion checkout with symbolic links in a writable temporary
/// directory, and changes the working directory to it.
fn enter_working_directory(
    source: &Path,
    data: Option<&Path>,
) -> Result<tempfile::TempDir, Failed> {
    use std::os::unix::fs::symlink;

    let root = tempfile::tempdir()?;
    let working_directory = root.path().join("datafusion/sqllogictest");
    std::fs::create_dir_all(working_directory.join("test_files"))?;
    for entry in source.read_dir()? {
        let entry = entry?;
        symlink(entry.path(), working_directory.join("test_files").join(entry.file_name()))?;
    }
    for directory in ["datafusion/core", "parquet-testing", "testing"] {
        data.map(|data| symlink(data.join(directory), root.path().join(directory))).transpose()?;
    }
    std::env::set_current_dir(working_directory)?;
    Ok(root)
}
