//! A split write publishes all of its files or none.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::Int64Type;
use datafusion::common::Result;
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::object_store::local::LocalFileSystem;
use datafusion::object_store::memory::InMemory;
use datafusion::object_store::path::Path;
use datafusion::physical_plan::{ExecutionPlan, collect, execute_stream};
use datafusion::prelude::SessionContext;
use datafusion_skew::{SessionStateBuilderExt, WriteTracker};
use futures::{FutureExt, TryStreamExt};
use itertools::{Itertools, iproduct};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;

use super::mock_store::MockStore;
use super::plan_split_write;
use crate::scripted::{self, PartitionEnd};
use crate::session::{create_builder, create_session_from, run_query};
use crate::timeout::{run_with_timeout, wait_until};

crate::trials!(
    a_write_dropped_at_20_random_moments_leaves_the_table_unchanged,
    stock_readers_ignore_the_files_of_an_unfinished_write,
    a_write_needs_only_the_put_permission,
    a_publish_failure_removes_the_published_files,
    a_publish_failure_names_the_files_that_cannot_be_deleted,
    a_write_dropped_while_it_publishes_leaves_all_files_or_none,
    a_cancelled_write_does_not_publish,
    a_store_error_keeps_its_cause,
    small_files_above_the_memory_budget_become_uploads,
);

const ROW_COUNT: i64 = 6000;
/// One hot value, whose files are multipart uploads, and 80 cold ones, whose files are single puts.
const ROWS: &str = "SELECT value AS v, CASE WHEN value % 3 > 0 THEN -1 ELSE value / 3 % 80 END AS k \
                    FROM range(6000)";
const SETTINGS: [&str; 3] = [
    "skew.file_rows = 400",
    "datafusion.execution.batch_size = 128",
    "datafusion.execution.objectstore_writer_buffer_size = 1500",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum StoreKind {
    Local,
    Memory,
}

const STORE_KINDS: [StoreKind; 2] = [StoreKind::Local, StoreKind::Memory];

/// A table location on a mock store, and a session that writes to it.
struct Fixture {
    session: SessionContext,
    store: MockStore,
    url: ListingTableUrl,
    directory: TempDir,
}

impl Fixture {
    async fn new(kind: StoreKind) -> Result<Self> {
        Self::with_runtime(kind, RuntimeEnvBuilder::new()).await
    }

    async fn with_runtime(kind: StoreKind, runtime: RuntimeEnvBuilder) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let (store, url) = match kind {
            StoreKind::Local => {
                (MockStore::new(LocalFileSystem::new()), format!("{}/", directory.path().display()))
            }
            StoreKind::Memory => (MockStore::new(InMemory::new()), "mock://bucket/table/".into()),
        };
        let session = create_session_from(
            create_builder().with_runtime_env(runtime.build_arc()?).with_skew(),
            &SETTINGS,
        )
        .await?;
        let url = ListingTableUrl::parse(url)?;
        session.register_object_store(url.object_store().as_ref(), Arc::new(store.clone()));
        Ok(Self { session, store, url, directory })
    }

    async fn plan_write(&self, rows: &str, format: &str) -> Result<Arc<dyn ExecutionPlan>> {
        let sql = format!("COPY ({rows}) TO '{}' STORED AS {format} PARTITIONED BY (k)", self.url);
        plan_split_write(&self.session, &sql).await
    }

    async fn run_write(&self, format: &str) -> Result<Arc<dyn ExecutionPlan>> {
        let plan = self.plan_write(ROWS, format).await?;
        run_with_timeout(collect(Arc::clone(&plan), self.session.task_ctx())).await?;
        Ok(plan)
    }

    async fn start_write(
        &self,
        rows: &str,
        format: &str,
    ) -> Result<(SendableRecordBatchStream, Arc<WriteTracker>)> {
        let tracker = Arc::new(WriteTracker::default());
        let mut state = self.session.state();
        state.config_mut().set_extension(Arc::clone(&tracker));
        Ok((execute_stream(self.plan_write(rows, format).await?, state.task_ctx())?, tracker))
    }

    async fn list_files(&self) -> Result<Vec<(Path, u64)>> {
        Ok(self.store.list_files(self.url.prefix()).await?)
    }

    /// Counts the rows that stock DataFusion finds in a table with the given `definition`.
    async fn count_rows(&self, definition: &str, settings: &[&str]) -> Result<i64> {
        let session = create_session_from(create_builder(), settings).await?;
        session
            .register_object_store(self.url.object_store().as_ref(), Arc::new(self.store.clone()));
        session
            .sql(&format!("CREATE EXTERNAL TABLE t {definition} LOCATION '{}'", self.url))
            .await?;
        let batches = run_query(&session, "SELECT count(*) FROM t").await?.1;
        Ok(batches[batches.len() - 1].column(0).as_primitive::<Int64Type>().value(0))
    }

    /// Asserts that the store has only `expected_files`: no upload, and no temporary directory.
    async fn assert_files(&self, expected_files: &[(Path, u64)]) -> Result<()> {
        assert_eq!(self.list_files().await?, expected_files);
        assert_eq!(self.store.state.open_upload_count.load(SeqCst), 0);
        for entry in self.directory.path().read_dir()? {
            assert!(entry?.file_name().to_string_lossy().starts_with("k="));
        }
        Ok(())
    }
}

/// Polls `stream`, which must yield nothing, until `condition` holds.
async fn poll_until(stream: &mut SendableRecordBatchStream, condition: impl FnMut() -> bool) {
    tokio::select! {
        result = stream.try_next() => panic!("the write ended early: {result:?}"),
        () = wait_until(condition) => {}
    }
}

async fn a_write_dropped_at_20_random_moments_leaves_the_table_unchanged() -> Result<()> {
    let mut rng = StdRng::seed_from_u64(0);
    for (kind, format) in iproduct!(STORE_KINDS, ["PARQUET", "CSV"]) {
        let fixture = Fixture::new(kind).await?;
        let start_time = Instant::now();
        fixture.run_write(format).await?;
        let mut max_delay = start_time.elapsed();
        let mut expected_files = fixture.list_files().await?;
        let mut drop_count = 0;
        while drop_count < 20 {
            let delay = max_delay.mul_f64(rng.random());
            let (mut stream, tracker) = fixture.start_write(ROWS, format).await?;
            if let Ok(result) = tokio::time::timeout(delay, stream.try_next()).await {
                result?;
                (expected_files, max_delay) = (fixture.list_files().await?, delay);
                continue;
            }
            drop(stream);
            drop_count += 1;
            run_with_timeout(tracker.wait_for_cleanup()).await;
            fixture.assert_files(&expected_files).await?;
            wait_until(|| fixture.session.runtime_env().memory_pool.reserved() == 0).await;
        }
    }
    Ok(())
}

async fn stock_readers_ignore_the_files_of_an_unfinished_write() -> Result<()> {
    const RECURSIVE: &str = "datafusion.execution.listing_table_ignore_subdirectory = false";
    for kind in STORE_KINDS {
        let fixture = Fixture::new(kind).await?;
        fixture.run_write("CSV").await?;
        let expected_files = fixture.list_files().await?;
        let upload_count = &fixture.store.state.upload_count;
        upload_count.store(0, SeqCst);
        scripted::register_table(&fixture.session, 100, 128, &[PartitionEnd::Pending; 2])?;
        let rows = "SELECT key * 1000000 AS v, key AS k FROM scripted";
        let (mut stream, tracker) = fixture.start_write(rows, "CSV").await?;
        poll_until(&mut stream, || upload_count.load(SeqCst) >= 50).await;
        if kind == StoreKind::Local {
            assert!(fixture.list_files().await?.len() > expected_files.len());
        }

        let partitioned = "(v BIGINT, k BIGINT) STORED AS CSV PARTITIONED BY (k)";
        assert_eq!(fixture.count_rows(partitioned, &[]).await?, ROW_COUNT);
        assert_eq!(fixture.count_rows(partitioned, &[RECURSIVE]).await?, ROW_COUNT);
        assert_eq!(fixture.count_rows("(v BIGINT) STORED AS CSV", &[]).await?, ROW_COUNT);
        assert_eq!(fixture.count_rows("STORED AS CSV", &[]).await?, ROW_COUNT);
        assert_eq!(fixture.count_rows("STORED AS CSV", &[RECURSIVE]).await?, ROW_COUNT);

        drop(stream);
        run_with_timeout(tracker.wait_for_cleanup()).await;
        fixture.assert_files(&expected_files).await?;
    }
    Ok(())
}

async fn a_write_needs_only_the_put_permission() -> Result<()> {
    for format in ["PARQUET", "CSV", "JSON"] {
        let fixture = Fixture::new(StoreKind::Memory).await?;
        let state = &fixture.store.state;
        state.is_put_only.store(true, SeqCst);
        let plan = fixture.run_write(format).await?;
        state.is_put_only.store(false, SeqCst);

        let stage = datafusion_skew::report(&plan).stages.pop().unwrap();
        let reported_sizes = stage.operators[0].files.iter().map(|file| file.bytes);
        let stored_sizes = fixture.list_files().await?.into_iter().map(|(_, size)| size);
        assert_eq!(reported_sizes.sorted().collect_vec(), stored_sizes.sorted().collect_vec());
        assert!((1..state.publish_count.load(SeqCst)).contains(&state.upload_count.load(SeqCst)));
        assert_eq!(fixture.count_rows(&format!("STORED AS {format}"), &[]).await?, ROW_COUNT);
    }
    Ok(())
}

async fn a_publish_failure_removes_the_published_files() -> Result<()> {
    for (kind, failing_number) in iproduct!(STORE_KINDS, [1, 10, 85]) {
        let fixture = Fixture::new(kind).await?;
        fixture.run_write("CSV").await?;
        let expected_files = fixture.list_files().await?;
        fixture.store.state.publish_count.store(0, SeqCst);
        fixture.store.state.failing_publish_number.store(failing_number, SeqCst);
        let message = fixture.run_write("CSV").await.unwrap_err().to_string();
        assert!(message.contains("injected failure") && !message.contains("deleted"), "{message}");
        fixture.assert_files(&expected_files).await?;
    }
    Ok(())
}

async fn a_publish_failure_names_the_files_that_cannot_be_deleted() -> Result<()> {
    let fixture = Fixture::new(StoreKind::Memory).await?;
    fixture.store.state.is_put_only.store(true, SeqCst);
    fixture.store.state.failing_publish_number.store(10, SeqCst);
    let message = fixture.run_write("CSV").await.unwrap_err().to_string();
    let files = fixture.list_files().await?;
    let (write_id, _) = files[0].0.filename().unwrap().split_once('-').unwrap();
    for expected in ["injected failure", &format!("{} of ", files.len()), write_id] {
        assert!(message.contains(expected), "{message}");
    }
    Ok(())
}

async fn a_write_dropped_while_it_publishes_leaves_all_files_or_none() -> Result<()> {
    for (kind, is_put_only) in
        [(StoreKind::Local, false), (StoreKind::Memory, false), (StoreKind::Memory, true)]
    {
        let fixture = Fixture::new(kind).await?;
        let state = &fixture.store.state;
        state.is_put_only.store(is_put_only, SeqCst);
        state.is_paused.store(true, SeqCst);
        let (mut stream, tracker) = fixture.start_write(ROWS, "CSV").await?;
        poll_until(&mut stream, || state.publish_count.load(SeqCst) > 0).await;
        assert!(!tracker.try_cancel());
        drop(stream);
        assert!(tracker.wait_for_cleanup().now_or_never().is_none());
        state.is_paused.store(false, SeqCst);
        run_with_timeout(tracker.wait_for_cleanup()).await;
        if is_put_only {
            state.is_put_only.store(false, SeqCst);
            assert_eq!(fixture.count_rows("STORED AS CSV", &[]).await?, ROW_COUNT);
        } else {
            fixture.assert_files(&[]).await?;
        }
    }
    Ok(())
}

async fn a_cancelled_write_does_not_publish() -> Result<()> {
    let fixture = Fixture::new(StoreKind::Memory).await?;
    let (mut stream, tracker) = fixture.start_write(ROWS, "CSV").await?;
    assert!(tracker.try_cancel());
    assert!(
        run_with_timeout(stream.try_next()).await.unwrap_err().to_string().contains("cancelled")
    );
    assert_eq!(fixture.store.state.publish_count.load(SeqCst), 0);
    fixture.assert_files(&[]).await
}

async fn a_store_error_keeps_its_cause() -> Result<()> {
    for (kind, format) in iproduct!(STORE_KINDS, ["PARQUET", "CSV"]) {
        let fixture = Fixture::new(kind).await?;
        fixture.store.state.is_read_only.store(true, SeqCst);
        let plan = fixture.plan_write("SELECT 1 AS v, 2 AS k", format).await?;
        let error = run_with_timeout(collect(plan, fixture.session.task_ctx())).await.unwrap_err();
        assert!(error.to_string().contains("access denied"), "{error}");
        fixture.assert_files(&[]).await?;
    }
    Ok(())
}

async fn small_files_above_the_memory_budget_become_uploads() -> Result<()> {
    const FILE_COUNT: usize = 2000;
    let runtime = RuntimeEnvBuilder::new().with_memory_limit(128 << 20, 1.0);
    let fixture = Fixture::with_runtime(StoreKind::Memory, runtime).await?;
    let (state, pool) = (&fixture.store.state, &fixture.session.runtime_env().memory_pool);
    state.is_paused.store(true, SeqCst);
    let rows = format!("SELECT value AS v, value AS k FROM range({FILE_COUNT})");
    let (mut stream, _) = fixture.start_write(&rows, "CSV").await?;
    poll_until(&mut stream, || state.publish_count.load(SeqCst) > 0).await;

    let buffered_count = FILE_COUNT - state.upload_count.load(SeqCst);
    assert!((1..FILE_COUNT / 2).contains(&buffered_count), "{buffered_count}");
    assert!(pool.reserved() >= buffered_count * 8192);
    state.is_paused.store(false, SeqCst);
    run_with_timeout(stream.try_next()).await?;
    assert_eq!((fixture.list_files().await?.len(), pool.reserved()), (FILE_COUNT, 0));
    Ok(())
}
