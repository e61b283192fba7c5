//! SIGINT and SIGTERM, which cancel the running query so that its spill and output files are removed.

use std::ffi::c_int;
use std::pin::pin;
use std::sync::{Once, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level;

use crate::failure::ExitReason;

/// How often a waiting query checks for a signal.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A signal this soon after the first is a duplicate. GNU `timeout` signals its child and then the
/// process group, and wrapper programs forward a Ctrl-C that the terminal has already delivered.
const DUPLICATE_WINDOW: Duration = Duration::from_secs(1);

static FIRST_SIGNAL_TIME: OnceLock<Instant> = OnceLock::new();

/// Makes the first signal set [`is_signalled`], and a later one terminate the process.
///
/// The handlers stay until exit. Otherwise a signal just after a write has succeeded would give an
/// exit status that says it had not.
pub(crate) fn install_handlers() {
    static INSTALLATION: Once = Once::new();
    INSTALLATION.call_once(|| {
        if let Ok(mut signals) = Signals::new([SIGINT, SIGTERM]) {
            std::thread::spawn(move || signals.forever().for_each(handle_signal));
        }
    });
}

fn handle_signal(signal: c_int) {
    if FIRST_SIGNAL_TIME.get_or_init(Instant::now).elapsed() > DUPLICATE_WINDOW {
        let _ = low_level::emulate_default_handler(signal);
    }
}

pub(crate) fn is_signalled() -> bool {
    FIRST_SIGNAL_TIME.get().is_some()
}

/// Returns the result of `future`, or drops it and fails with [`ExitReason::Interrupted`] on a signal.
pub(crate) async fn run_until_signal<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    let mut future = pin!(future);
    while !is_signalled() {
        if let Ok(result) = tokio::time::timeout(POLL_INTERVAL, &mut future).await {
            return result;
        }
    }
    Err(ExitReason::Interrupted.into())
}
