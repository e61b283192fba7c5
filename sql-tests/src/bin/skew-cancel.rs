//! Measures the time from dropping a query until its tasks end and its memory is released.
//!
//! ```sh
//! target/release/skew-cancel DATA_DIRECTORY QUERY.sql...
//! ```

use std::time::{Duration, Instant};

use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::SessionContext;
use datafusion_skew::SessionStateBuilderExt;
use datafusion_skew_sql_tests::register_tables;

/// Each query is cancelled at this many evenly spaced points of its run time.
const CANCELLATION_POINT_COUNT: u32 = 8;

#[tokio::main]
async fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let state = SessionStateBuilder::new().with_default_features().with_skew().build();
    let session = SessionContext::new_with_state(state);
    register_tables(&session, arguments.next().unwrap_or_default().as_ref()).await?;
    let (runtime, pool) = (tokio::runtime::Handle::current(), &session.runtime_env().memory_pool);
    for file in arguments {
        let sql = std::fs::read_to_string(&file)?;
        let run_query = async || session.sql(&sql).await?.collect().await;
        let (start, mut max_latency) = (Instant::now(), Duration::ZERO);
        run_query().await?;
        let query_duration = start.elapsed();
        for point in 1..=CANCELLATION_POINT_COUNT {
            let cancellation_time =
                Instant::now() + query_duration * point / (CANCELLATION_POINT_COUNT + 1);
            let _ = tokio::time::timeout_at(cancellation_time.into(), run_query()).await;
            while runtime.metrics().num_alive_tasks() + pool.reserved() > 0 {
                std::thread::sleep(Duration::from_millis(1));
            }
            max_latency = max_latency.max(cancellation_time.elapsed());
        }
        println!("{file}: at most {} ms", max_latency.as_millis());
    }
    Ok(())
}
