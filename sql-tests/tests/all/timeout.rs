//! Timeouts for tests.

use std::time::Duration;

/// Awaits `future`, and panics if it takes more than 120 seconds.
pub(crate) async fn run_with_timeout<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(120), future)
        .await
        .expect("the future timed out after 120 s")
}

/// Polls `condition` until it is true, and panics on timeout.
pub(crate) async fn wait_until(mut condition: impl FnMut() -> bool) {
    let polling = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    run_with_timeout(polling).await;
}
