//! Memory limits and spilling.

use std::sync::Arc;

use datafusion::common::{DataFusionError, Result};
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::memory_pool::{FairSpillPool, GreedyMemoryPool, MemoryPool};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionContext;
use datafusion_skew::SessionStateBuilderExt;
use datafusion_skew_slt_runner::find_difference;

use crate::session::{self, create_session, run_query};
use crate::timeout::wait_until;

crate::trials!(
    one_key_may_exceed_the_limit,
    full_disk_returns_an_error_and_removes_spill_files,
    memory_limit_without_spilling_returns_an_error,
    low_memory_without_spilling_falls_back_to_stock,
);

const MEMORY_LIMIT: usize = 256 << 10;
const SETTINGS: [&str; 2] = [
    "datafusion.execution.batch_size = 256",
    "datafusion.optimizer.enable_round_robin_repartition = false",
];
/// In `a`, key 0 has 480 kB of rows. In `b` it has as many, and in `c` one.
const TABLES: &str = "WITH
    a AS (SELECT CASE WHEN value % 4 > 0 THEN 0 ELSE value END AS k, value * 7919 % 40009 AS v FROM range(40000)),
    b AS (SELECT nullif(k, 8) AS k, v + 39990 AS v FROM a),
    c AS (SELECT value * 3 AS k, value AS v FROM range(60000))";

async fn create_limited_session(
    pool: Arc<dyn MemoryPool>,
    disk: DiskManagerBuilder,
    settings: &[&str],
) -> Result<SessionContext> {
    let runtime = RuntimeEnvBuilder::new().with_memory_pool(pool).with_disk_manager_builder(disk);
    session::create_session_from(
        session::create_builder().with_runtime_env(runtime.build_arc()?).with_skew(),
        settings,
    )
    .await
}

fn create_disabled_disk_manager() -> DiskManagerBuilder {
    DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled)
}

async fn one_key_may_exceed_the_limit() -> Result<()> {
    let queries = [
        ("split_broadcast", "SELECT a.v, c.v FROM a FULL JOIN c USING (k)"),
        ("split_broadcast", "SELECT a.v, b.v FROM a FULL JOIN b ON a.k = b.k AND a.v > b.v"),
        (
            "split_broadcast",
            "SELECT v FROM a WHERE NOT EXISTS (SELECT 1 FROM b WHERE a.k = b.k AND a.v > b.v)",
        ),
        ("split_broadcast", "SELECT v FROM b WHERE k NOT IN (SELECT k + 4 * (v % 2) FROM a)"),
        ("salted", "SELECT k, count(DISTINCT v), median(v * 0.5), sum(v) FROM a GROUP BY k"),
        ("salted", "SELECT k, median(CAST(k AS DOUBLE)) FROM a GROUP BY k"),
        ("plain", "SELECT v * 7919 % 50021, count(*), max(k) FROM c GROUP BY 1"),
        (
            "range_split",
            "SELECT v, lag(v, 9000) OVER w, sum(v) OVER w FROM a WINDOW w AS (PARTITION BY k ORDER BY v)",
        ),
        (
            "range_split",
            "SELECT v, count(*) OVER (ORDER BY v RANGE BETWEEN 5000 PRECEDING AND 9 FOLLOWING) FROM a",
        ),
        ("plain", "SELECT v, sum(v) OVER (PARTITION BY k) FROM a"),
    ];
    // Stock takes too long over the hot key's pairs, so the reference is the adaptive plan in memory.
    let unlimited = create_session(&[]).await?;
    for (strategy, sql) in queries {
        let sql = format!("{TABLES} {sql}");
        let expected = run_query(&unlimited, &sql).await?.1;
        let pools: [Arc<dyn MemoryPool>; 2] = [
            Arc::new(GreedyMemoryPool::new(MEMORY_LIMIT)),
            Arc::new(FairSpillPool::new(MEMORY_LIMIT)),
        ];
        for pool in pools {
            let session =
                create_limited_session(Arc::clone(&pool), DiskManagerBuilder::default(), &SETTINGS)
                    .await?;
            let (plan, rows) = run_query(&session, &sql).await?;
            assert_eq!(find_difference(&expected, &rows)?, None, "{sql}");
            let report = datafusion_skew::report(&plan);
            assert!(report.total(|task| task.disk_bytes_spilled) > 0, "{sql}");
            assert!(
                report.stages.iter().any(|stage| stage.strategy == strategy),
                "{sql}\n{report}"
            );
            drop(plan);
            wait_until(|| {
                pool.reserved() + session.runtime_env().disk_manager.used_disk_space() as usize == 0
            })
            .await;
        }
    }
    Ok(())
}

async fn full_disk_returns_an_error_and_removes_spill_files() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let disk = DiskManagerBuilder::default()
        .with_mode(DiskManagerMode::Directories(vec![directory.path().into()]))
        .with_max_temp_directory_size(100_000);
    let session =
        create_limited_session(Arc::new(GreedyMemoryPool::new(MEMORY_LIMIT)), disk, &SETTINGS)
            .await?;
    let error = run_query(&session, &format!("{TABLES} SELECT a.v FROM a JOIN c USING (k)"))
        .await
        .unwrap_err();
    let message = error.to_string();
    assert!(
        message.contains("SkewJoinExec cannot spill") && message.contains("disk space"),
        "{message}"
    );
    let spill_directory = session.runtime_env().disk_manager.temp_dir_paths().remove(0);
    wait_until(|| spill_directory.read_dir().unwrap().count() == 0).await;
    Ok(())
}

async fn memory_limit_without_spilling_returns_an_error() -> Result<()> {
    let session = create_limited_session(
        Arc::new(GreedyMemoryPool::new(100_000)),
        create_disabled_disk_manager(),
        &[],
    )
    .await?;
    let sql = "SELECT a.value FROM range(900000) a JOIN range(1000000) b USING (value)";
    let error = run_query(&session, sql).await.unwrap_err();
    assert!(matches!(error.find_root(), DataFusionError::ResourcesExhausted(_)), "{error}");
    assert!(error.to_string().contains("SkewJoinExec"), "{error}");
    Ok(())
}

async fn low_memory_without_spilling_falls_back_to_stock() -> Result<()> {
    let queries = [
        "SELECT tenant, count(DISTINCT item_id), array_agg(amount ORDER BY event_id) FROM events GROUP BY tenant",
        "SELECT channel, sum(score) FROM clicks c JOIN users u ON c.user_hot = u.user_id GROUP BY channel",
        "SELECT ts, lag(ts) OVER (PARTITION BY tenant ORDER BY ts) FROM events",
        "SELECT ts, count(*) OVER (ORDER BY ts) FROM events ORDER BY ts",
    ];
    for (sql, (limit, fits)) in itertools::iproduct!(queries, [(12 << 20, false), (1 << 30, true)])
    {
        let settings =
            ["skew.mode = 'force'", "datafusion.execution.sort_spill_reservation_bytes = 0"];
        let session = create_limited_session(
            Arc::new(GreedyMemoryPool::new(limit)),
            create_disabled_disk_manager(),
            &settings,
        )
        .await?;
        let observed = session::assert_same_as_stock(&session, sql).await?;
        assert_eq!(
            (observed.split_keys > 0, observed.strategies == ["stock"]),
            (fits, !fits),
            "{sql}"
        );
    }
    Ok(())
}
