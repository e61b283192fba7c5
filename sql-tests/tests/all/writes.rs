//! Partitioned writes: directories, file sizes and rows.

pub(crate) mod atomicity;
mod mock_store;
pub(crate) mod order;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_plan::{ExecutionPlan, collect, displayable};
use datafusion::prelude::SessionContext;
use datafusion_skew_slt_runner::find_difference;
use itertools::Itertools;

use crate::session::{create_plan, create_session, run_query};

crate::trials!(
    a_hot_value_gets_bounded_files_and_a_cold_one_gets_one,
    directory_names_match_stock,
    the_null_directory_follows_the_setting,
    a_failed_write_leaves_only_the_existing_files,
);

const SMALL_FILES: [&str; 2] = ["skew.file_rows = 300", "datafusion.execution.batch_size = 64"];
const EVENTS: &str = "SELECT event_id AS id, amount, tenant FROM events";

/// Returns the files under `root`, grouped by their directory relative to it.
fn list_files(root: &Path) -> Result<BTreeMap<PathBuf, Vec<PathBuf>>> {
    let get_directory =
        |file: &PathBuf| file.parent().unwrap().strip_prefix(root).unwrap().to_path_buf();
    Ok(glob::glob(&format!("{}/**/*", root.display()))
        .unwrap()
        .map(Result::unwrap)
        .filter(|path| path.is_file())
        .sorted()
        .into_group_map_by(get_directory)
        .into_iter()
        .collect())
}

fn is_split_write(plan: &Arc<dyn ExecutionPlan>) -> bool {
    displayable(plan.as_ref()).indent(false).to_string().contains("SkewWriteExec")
}

/// Plans `sql`, and asserts that the plan has the split write.
async fn plan_split_write(session: &SessionContext, sql: &str) -> Result<Arc<dyn ExecutionPlan>> {
    let plan = create_plan(session, sql).await?;
    assert!(is_split_write(&plan), "{sql}");
    Ok(plan)
}

async fn create_table(session: &SessionContext, root: &Path, format: &str) -> Result<()> {
    let columns = "(id BIGINT NOT NULL, amount BIGINT, tenant VARCHAR) PARTITIONED BY (tenant)";
    session
        .sql(&format!(
            "CREATE EXTERNAL TABLE written {columns} STORED AS {format} LOCATION '{}/'",
            root.display()
        ))
        .await
        .map(drop)
}

async fn a_hot_value_gets_bounded_files_and_a_cold_one_gets_one() -> Result<()> {
    for (format, is_insert) in
        [("PARQUET", false), ("PARQUET", true), ("CSV", true), ("JSON", false)]
    {
        let (root, session) = (tempfile::tempdir()?, create_session(&SMALL_FILES).await?);
        create_table(&session, root.path(), format).await?;
        let copy = format!(
            "COPY ({EVENTS}) TO '{}/' STORED AS {format} PARTITIONED BY (tenant)",
            root.path().display()
        );
        let (plan, count) = run_query(
            &session,
            &if is_insert { format!("INSERT INTO written {EVENTS}") } else { copy },
        )
        .await?;
        assert!(format!("{count:?}").contains("2000"));

        let stage = datafusion_skew::report(&plan).stages.pop().unwrap();
        let (sizes, directories) = (&stage.operators[0].files, list_files(root.path())?);
        assert_eq!((stage.strategy.as_str(), stage.operators[0].split_keys), ("split_write", 1));
        assert!(sizes.iter().all(|size| (1..=300).contains(&size.rows)));
        let stored_sizes =
            directories.values().flatten().map(|file| file.metadata().unwrap().len());
        assert!(stored_sizes.sorted().eq(sizes.iter().map(|size| size.bytes).sorted()));
        assert!(
            directories
                .iter()
                .all(|(directory, files)| (files.len() > 1)
                    == directory.ends_with("tenant=tenant-0"))
        );

        session.sql("DROP TABLE written").await?;
        create_table(&session, root.path(), format).await?;
        let select_as_text = |rows| {
            format!(
                "SELECT concat_ws(',', id, amount, CAST(tenant AS VARCHAR)) AS row FROM ({rows})"
            )
        };
        let (expected, actual) = (
            run_query(&session, &select_as_text(EVENTS)).await?,
            run_query(&session, &select_as_text("SELECT * FROM written")).await?,
        );
        assert_eq!(find_difference(&expected.1, &actual.1)?, None);
    }
    Ok(())
}

async fn directory_names_match_stock() -> Result<()> {
    let rows = "SELECT * FROM (VALUES (1, '../up', DATE '2013-01-31', true, -5), (2, NULL, NULL, NULL, NULL), \
                (3, 'a/b=c %d ü', DATE '0001-01-01', false, 0), (4, '', DATE '2013-01-31', true, 1)) t(id, s, d, b, n)";
    let mut directories = Vec::new();
    // Stock refuses to write a NULL.
    for (mode, filter) in [("off", "WHERE id <> 2"), ("auto", "")] {
        let (root, session) =
            (tempfile::tempdir()?, create_session(&[&format!("skew.mode = '{mode}'")]).await?);
        let sql = format!(
            "COPY ({rows} {filter}) TO '{}/' STORED AS PARQUET PARTITIONED BY (s, d, b, n)",
            root.path().display()
        );
        assert_eq!(is_split_write(&run_query(&session, &sql).await?.0), mode == "auto");
        directories.push(list_files(root.path())?.into_keys().collect_vec());
    }
    let null_directory = PathBuf::from_iter(
        ["s", "d", "b", "n"].map(|name| format!("{name}=__HIVE_DEFAULT_PARTITION__")),
    );
    let extra_directories =
        directories[1].iter().filter(|directory| !directories[0].contains(directory)).collect_vec();
    assert_eq!((directories[1].len(), extra_directories), (4, vec![&null_directory]));
    Ok(())
}

async fn the_null_directory_follows_the_setting() -> Result<()> {
    let write_value = async |name: &str, value: &str| {
        let setting =
            format!("datafusion.execution.listing_table_hive_default_partition_name = '{name}'");
        let (root, session) = (tempfile::tempdir()?, create_session(&[&setting]).await?);
        let sql = format!(
            "COPY (SELECT 1 AS id, {value}::VARCHAR AS s) TO '{}/' STORED AS CSV PARTITIONED BY (s)",
            root.path().display()
        );
        collect(plan_split_write(&session, &sql).await?, session.task_ctx()).await?;
        list_files(root.path()).map(|files| files.into_keys().collect_vec())
    };
    assert_eq!(write_value("none", "NULL").await?, [Path::new("s=none")]);
    assert_eq!(write_value("", "''").await?, [Path::new("s=")]);
    assert!(write_value("none", "'none'").await.unwrap_err().to_string().contains("back as NULL"));
    assert!(write_value("", "NULL").await.unwrap_err().to_string().contains("has a NULL"));
    Ok(())
}

async fn a_failed_write_leaves_only_the_existing_files() -> Result<()> {
    let (root, session) = (tempfile::tempdir()?, create_session(&SMALL_FILES).await?);
    create_table(&session, root.path(), "PARQUET").await?;
    let (plan, _) = run_query(&session, &format!("INSERT INTO written {EVENTS}")).await?;
    assert_eq!(datafusion_skew::report(&plan).stages.pop().unwrap().strategy, "split_write");
    std::fs::write(root.path().join("tenant=blocked"), "not a directory")?;
    let expected = list_files(root.path())?;
    for (rows, cause) in [
        ("id, 1 / (id - 1990), tenant", "Divide by zero"),
        ("nullif(id, 1990), amount, tenant", "null"),
        ("id, amount, CASE WHEN id = 1990 THEN 'blocked' ELSE tenant END", "blocked"),
    ] {
        let sql = format!("INSERT INTO written SELECT {rows} FROM ({EVENTS})");
        let error =
            collect(plan_split_write(&session, &sql).await?, session.task_ctx()).await.unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(list_files(root.path())?, expected);
    }
    Ok(())
}
