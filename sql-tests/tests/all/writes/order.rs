//! A write keeps an order that the statement requests, and no other.

use std::fs::File;
use std::path::Path;

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::Int64Type;
use datafusion::common::Result;
use datafusion::parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use datafusion::physical_plan::collect;

use super::{SMALL_FILES, is_split_write, list_files, plan_split_write};
use crate::session::{create_session, run_query};

crate::trials!(
    an_incidental_order_keeps_the_split_write,
    a_requested_order_gives_the_files_of_stock,
    an_ordered_source_may_have_null_partition_values,
);

const RANGE_ROWS: &str = "SELECT value AS v, value % 2 AS k FROM range(2000)";

/// What a Parquet file has: its first column, and whether its footer declares a sort order.
#[derive(Debug, PartialEq)]
struct FileContents {
    values: Vec<i64>,
    has_sorting_columns: bool,
}

fn read_files(root: &Path) -> Result<Vec<FileContents>> {
    let mut contents = Vec::new();
    for path in list_files(root)?.into_values().flatten() {
        let reader = ParquetRecordBatchReaderBuilder::try_new(File::open(path)?)?;
        let has_sorting_columns = reader.metadata().row_group(0).sorting_columns().is_some();
        let mut values = Vec::new();
        for batch in reader.build()? {
            values.extend(batch?.column(0).as_primitive::<Int64Type>().values());
        }
        contents.push(FileContents { values, has_sorting_columns });
    }
    Ok(contents)
}

fn format_create_table(root: &Path, order_clause: &str) -> String {
    format!(
        "CREATE EXTERNAL TABLE written (v BIGINT, k BIGINT) STORED AS PARQUET PARTITIONED BY (k) \
         {order_clause} LOCATION '{}/'",
        root.display()
    )
}

fn format_write(root: &Path, rows: &str, is_insert: bool) -> String {
    match is_insert {
        true => format!("INSERT INTO written {rows}"),
        false => {
            format!("COPY ({rows}) TO '{}/' STORED AS PARQUET PARTITIONED BY (k)", root.display())
        }
    }
}

async fn an_incidental_order_keeps_the_split_write() -> Result<()> {
    let source_directory = tempfile::tempdir()?;
    let source = source_directory.path().join("sorted.parquet").display().to_string();
    let sources = [
        RANGE_ROWS,
        "SELECT v, k FROM sorted",
        "SELECT CAST(row_number() OVER (ORDER BY k, v) AS BIGINT) - 1 AS v, k FROM sorted",
    ];
    for (rows, is_insert, partitions) in itertools::iproduct!(sources, [false, true], [1, 4]) {
        let (root, session) = (tempfile::tempdir()?, create_session(&SMALL_FILES).await?);
        for sql in [
            format!("COPY ({RANGE_ROWS} ORDER BY v) TO '{source}'"),
            format!("CREATE EXTERNAL TABLE sorted STORED AS PARQUET LOCATION '{source}'"),
            format!("SET datafusion.execution.target_partitions = {partitions}"),
            format_create_table(root.path(), ""),
        ] {
            run_query(&session, &sql).await?;
        }
        assert!(read_files(source_directory.path())?[0].has_sorting_columns);
        let plan = plan_split_write(&session, &format_write(root.path(), rows, is_insert)).await?;
        collect(plan, session.task_ctx()).await?;

        let files = read_files(root.path())?;
        assert!(files.len() > 2 && files.iter().all(|file| !file.has_sorting_columns));
        let mut values: Vec<_> = files.into_iter().flat_map(|file| file.values).collect();
        values.sort_unstable();
        assert!(values.into_iter().eq(0..2000), "{rows}");
    }
    Ok(())
}

async fn a_requested_order_gives_the_files_of_stock() -> Result<()> {
    let order_by_queries = [
        // The optimizer removes this sort, because the source has the order.
        format!("{RANGE_ROWS} ORDER BY v"),
        format!("{RANGE_ROWS} ORDER BY v DESC"),
        format!("{RANGE_ROWS} ORDER BY v DESC LIMIT 1000"),
        // The sort key is not among the written columns.
        "SELECT value * 7 % 2003 AS v, value % 2 AS k FROM range(2000) ORDER BY value".into(),
        "SELECT value AS v, value % 2 AS k FROM range(2000) ORDER BY value * 7 % 2003".into(),
    ];
    let cases = itertools::iproduct!(&order_by_queries, [false, true])
        .map(|(rows, is_insert)| (rows.as_str(), is_insert, ""))
        .chain(["WITH ORDER (v)", "WITH ORDER (v DESC)"].map(|clause| (RANGE_ROWS, true, clause)));
    for ((rows, is_insert, order_clause), partitions) in itertools::iproduct!(cases, [1, 4]) {
        let mut files = Vec::new();
        for mode in ["off", "auto"] {
            let (root, session) = (tempfile::tempdir()?, create_session(&SMALL_FILES).await?);
            for sql in [
                format!("SET skew.mode = '{mode}'"),
                format!("SET datafusion.execution.target_partitions = {partitions}"),
                format_create_table(root.path(), order_clause),
            ] {
                run_query(&session, &sql).await?;
            }
            let (plan, _) =
                run_query(&session, &format_write(root.path(), rows, is_insert)).await?;
            assert!(!is_split_write(&plan), "{rows} {order_clause}");
            files.push(read_files(root.path())?);
        }
        assert!(files[0].len() == 2 && files[0] == files[1], "{rows} {order_clause}");
    }
    Ok(())
}

async fn an_ordered_source_may_have_null_partition_values() -> Result<()> {
    let (root, session) = (tempfile::tempdir()?, create_session(&[]).await?);
    let rows = "SELECT nullif(value % 2, 0) AS k, value AS v FROM range(10)";
    let plan = plan_split_write(&session, &format_write(root.path(), rows, false)).await?;
    collect(plan, session.task_ctx()).await?;
    let values: Vec<_> = read_files(root.path())?.into_iter().map(|file| file.values).collect();
    assert_eq!(values, [[1, 3, 5, 7, 9], [0, 2, 4, 6, 8]]);
    Ok(())
}
