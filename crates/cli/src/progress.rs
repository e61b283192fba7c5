//! Progress indicators on standard error. They are drawn only if it is a terminal.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Creates a progress bar for `row_count` rows, which clears itself when dropped.
pub(crate) fn create_bar(message: &'static str, row_count: u64) -> ProgressBar {
    apply_style(
        ProgressBar::new(row_count),
        "{msg} {wide_bar} {human_pos}/{human_len} rows, {eta} left",
    )
    .with_message(message)
}

/// Creates a spinner for work of unknown size, which clears itself when dropped.
pub(crate) fn create_spinner() -> ProgressBar {
    apply_style(ProgressBar::new_spinner(), "{spinner} {elapsed} {wide_msg}")
}

/// The interval at which a spinner is redrawn. Work that ends sooner never shows one.
pub(crate) const TICK_INTERVAL: Duration = Duration::from_millis(250);

fn apply_style(bar: ProgressBar, template: &str) -> ProgressBar {
    let style =
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}
