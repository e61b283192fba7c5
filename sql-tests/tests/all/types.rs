//! Columns that overflow their type when the rows of many batches are combined.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::Result;
use datafusion::datasource::MemTable;
use datafusion::prelude::SessionContext;
use datafusion_skew_slt_runner::find_difference;
use itertools::iproduct;

use crate::session::{assert_same_as_stock, create_session, format_query_result, run_query};

crate::trials!(
    narrow_dictionaries_that_overflow_are_rewritten,
    a_16_bit_dictionary_can_have_over_65536_values,
    a_run_end_key_can_have_an_empty_grouping_set,
    a_build_side_can_have_over_2_gib_in_one_column,
);

/// Registers the table `t`: 1,000 rows in batches of 100. `x` has `data_type`, and 700 values.
fn register_table(session: &SessionContext, data_type: &DataType) -> Result<()> {
    let create_batch = |start: i64| -> Result<RecordBatch> {
        let ids = || start..start + 100;
        let strings = StringArray::from_iter_values(ids().map(|id| format!("value {}", id % 700)));
        let keys = Int64Array::from_iter_values(ids().map(|id| id % 7 / 5 * id));
        Ok(RecordBatch::try_from_iter([
            ("id", Arc::new(Int64Array::from_iter_values(ids())) as ArrayRef),
            ("k", Arc::new(keys)),
            ("x", cast(&strings, data_type)?),
        ])?)
    };
    let batches = (0..1000).step_by(100).map(create_batch).collect::<Result<Vec<_>>>()?;
    let partitions = batches.chunks(5).map(<[_]>::to_vec).collect();
    session.register_table("t", Arc::new(MemTable::try_new(batches[0].schema(), partitions)?))?;
    Ok(())
}

/// Stock DataFusion fails on most of these, so the reference is the same table with plain strings.
async fn narrow_dictionaries_that_overflow_are_rewritten() -> Result<()> {
    let dictionary = |values| DataType::Dictionary(Box::new(DataType::Int8), Box::new(values));
    let list = |item| DataType::List(Arc::new(Field::new_list_field(item, true)));
    let types = [
        (dictionary(DataType::Utf8), DataType::Utf8),
        (dictionary(DataType::LargeUtf8), DataType::Utf8),
        (list(dictionary(DataType::Utf8)), list(DataType::Utf8)),
    ];
    let queries = [
        "SELECT l.x, r.x AS y FROM t l JOIN t r ON l.id = r.id + 300",
        "SELECT l.id, r.x FROM t l FULL JOIN t r ON l.x = r.x",
        "SELECT l.id, r.x FROM t l JOIN t r ON l.k = r.k AND l.x > r.x AND l.id % 10 = r.id % 10",
        "SELECT l.x, count(*) FROM t l JOIN t r ON l.k = r.k GROUP BY l.x",
        "SELECT k, count(DISTINCT x), count(x) FROM t GROUP BY k",
        "SELECT x, median(id) FROM t GROUP BY x",
        "SELECT id, x, lag(x) OVER (PARTITION BY k ORDER BY id) AS y FROM t",
        "SELECT id, rank() OVER (PARTITION BY k ORDER BY x) FROM t",
        "SELECT x, count(*) OVER (PARTITION BY x) FROM t",
    ];
    for ((narrow_type, plain_type), mode) in iproduct!(&types, ["force", "auto"]) {
        let stock = create_session(&["skew.mode = 'off'"]).await?;
        // Without a round-robin exchange, no stock operator concatenates batches.
        let settings = ["datafusion.optimizer.enable_round_robin_repartition = false"];
        let skew = create_session(&[settings[0], &format!("skew.mode = '{mode}'")]).await?;
        register_table(&stock, plain_type)?;
        register_table(&skew, narrow_type)?;
        for sql in queries {
            let (expected, (plan, actual)) =
                (run_query(&stock, sql).await?.1, run_query(&skew, sql).await?);
            let schema = expected[0].schema();
            let convert = |batch: &RecordBatch| -> Result<RecordBatch> {
                assert_eq!(batch.schema(), plan.schema());
                let columns = batch.columns().iter().zip(schema.fields());
                let columns = columns.map(|(column, field)| cast(column, field.data_type()));
                Ok(RecordBatch::try_new(Arc::clone(&schema), columns.collect::<Result<_, _>>()?)?)
            };
            let actual = actual.iter().map(convert).collect::<Result<Vec<_>>>()?;
            assert_eq!(
                find_difference(&expected, &actual)?,
                None,
                "{narrow_type} in {mode}: {sql}"
            );
            let stages = datafusion_skew::report(&plan).stages;
            let mut operators = stages.iter().flat_map(|stage| &stage.operators).peekable();
            assert!(operators.peek().is_some(), "{sql}");
            assert!(operators.all(|operator| operator.strategy != "stock"), "{narrow_type}: {sql}");
        }
    }
    Ok(())
}

async fn a_16_bit_dictionary_can_have_over_65536_values() -> Result<()> {
    let sql = "SELECT id % 2 AS odd, count(DISTINCT x) AS xs, count(DISTINCT k) AS ks
        FROM (SELECT value AS id, value % 50000 AS k,
            arrow_cast(CAST(value AS VARCHAR), 'Dictionary(UInt16, Utf8)') AS x FROM range(150000))
        GROUP BY 1";
    let session = create_session(&[]).await?;
    assert!(assert_same_as_stock(&session, sql).await?.rewritten);
    assert_eq!(format_query_result(&session, sql).await?.matches("| 75000 | 25000 |").count(), 2);
    Ok(())
}

async fn a_run_end_key_can_have_an_empty_grouping_set() -> Result<()> {
    let session = create_session(&["skew.mode = 'force'"]).await?;
    let run_ends = Arc::new(Field::new("run_ends", DataType::Int32, false));
    let values = Arc::new(Field::new("values", DataType::Utf8, true));
    register_table(&session, &DataType::RunEndEncoded(run_ends, values))?;
    let sql = "SELECT x, k, count(DISTINCT id) FILTER (WHERE id > 500), count(DISTINCT k)
        FROM t GROUP BY ROLLUP (x, k)";
    assert!(assert_same_as_stock(&session, sql).await?.rewritten);
    Ok(())
}

async fn a_build_side_can_have_over_2_gib_in_one_column() -> Result<()> {
    let settings = [
        "datafusion.execution.batch_size = 64",
        "datafusion.optimizer.join_reordering = false",
        "skew.swap_sides = false",
    ];
    let session = create_session(&settings).await?;
    // The build side's batches share one array, so only the join's table takes new memory.
    let strings =
        StringArray::from_iter_values((0..64).map(|n| format!("{}{n:02}", "x".repeat(1 << 20))));
    for data_type in [DataType::Utf8, DataType::Binary] {
        let values = cast(&strings, &data_type)?;
        let create_batch = |index: i64| {
            let ids = Arc::new(Int64Array::from_iter_values(64 * index..64 * (index + 1)));
            RecordBatch::try_from_iter([("id", ids as ArrayRef), ("s", Arc::clone(&values))])
        };
        let batches = (0..33).map(create_batch).collect::<Result<Vec<_>, _>>()?;
        session.deregister_table("wide")?;
        session.register_table(
            "wide",
            Arc::new(MemTable::try_new(batches[0].schema(), vec![batches])?),
        )?;

        let sql = "SELECT id, s FROM wide JOIN (VALUES (3), (2111)) v(n) ON id = n";
        let (plan, rows) = run_query(&session, sql).await?;
        let id_column: ArrayRef = Arc::new(Int64Array::from(vec![3, 2111]));
        let indices = Int64Array::from(vec![3, 63]);
        let columns = vec![id_column, datafusion::arrow::compute::take(&values, &indices, None)?];
        assert!(
            find_difference(&[RecordBatch::try_new(plan.schema(), columns)?], &rows)?.is_none()
        );
        let stages = datafusion_skew::report(&plan).stages;
        let operators = stages.iter().flat_map(|stage| &stage.operators);
        let build_bytes = operators
            .flat_map(|operator| &operator.statistics)
            .map(|input| input.partitions.iter().map(|size| size.bytes).sum::<u64>());
        assert!(build_bytes.max() > Some(i32::MAX as u64));
    }
    Ok(())
}
