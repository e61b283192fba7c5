//! Times queries through the library, as a worker for `benches/run.py`. Unlike `dfskew`, it has the
//! system's allocator and DataFusion's own file reader.
//!
//! ```sh
//! echo QUERY.sql | target/release/skew-time MODE DATA_DIRECTORY PARTITIONS
//! ```

use std::error::Error;
use std::time::Instant;

use datafusion::arrow::util::display::array_value_to_string;
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_skew::SessionStateBuilderExt;
use datafusion_skew_sql_tests::register_tables;
use itertools::Itertools;
use serde_json::{Value, json};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[tokio::main]
async fn main() -> Result<()> {
    let [mode, data_directory, partition_count] = std::env::args()
        .skip(1)
        .collect_array()
        .ok_or("expected the arguments MODE DATA_DIRECTORY PARTITIONS")?;
    let config = SessionConfig::new().with_target_partitions(partition_count.parse()?);
    let state = SessionStateBuilder::new().with_config(config).with_default_features().with_skew();
    let session = SessionContext::new_with_state(state.build());
    session.state_ref().write().config_mut().options_mut().set("skew.mode", &mode)?;
    if !data_directory.is_empty() {
        register_tables(&session, data_directory.as_ref()).await?;
    }
    println!("ready");
    for path in std::io::stdin().lines() {
        let response = time_query(&session, &path?).await;
        println!("{}", response.unwrap_or_else(|error| json!({"error": error.to_string()})));
    }
    Ok(())
}

/// Runs the query in the file `path`, and returns its duration and rows as JSON.
async fn time_query(session: &SessionContext, path: &str) -> Result<Value> {
    let (sql, start) = (std::fs::read_to_string(path)?, Instant::now());
    let batches = session.sql(&sql).await?.collect().await?;
    let seconds = start.elapsed().as_secs_f64();
    let rows = batches.iter().flat_map(|batch| {
        let row = |row| batch.columns().iter().map(|c| array_value_to_string(c, row)).try_collect();
        (0..batch.num_rows()).map(row)
    });
    let rows: Vec<Vec<_>> = rows.try_collect()?;
    Ok(json!({"seconds": seconds, "rows": rows}))
}
