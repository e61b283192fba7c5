//! DataFusion's `elapsed_compute`: the wall time that an operator's polls take, without those of its
//! inputs.
//!
//! An input is polled from inside the operator's poll, so a thread-local total of the time spent in
//! inputs is subtracted.

use std::cell::Cell;
use std::time::{Duration, Instant};

use datafusion::physical_plan::metrics::Time;

thread_local! {
    /// The time that the innermost [`measure_compute_time`] has spent in [`exclude_from_compute_time`].
    static EXCLUDED_TIME: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// Runs one `poll` of an operator, and adds its duration to `elapsed_compute`.
pub(crate) fn measure_compute_time<T>(elapsed_compute: &Time, poll: impl FnOnce() -> T) -> T {
    let (outer_excluded_time, start) = (EXCLUDED_TIME.take(), Instant::now());
    let result = poll();
    let excluded_time = EXCLUDED_TIME.replace(outer_excluded_time);
    elapsed_compute.add_duration(start.elapsed().saturating_sub(excluded_time));
    result
}

/// Runs one `poll` of an input, whose duration the enclosing [`measure_compute_time`] leaves out.
pub(crate) fn exclude_from_compute_time<T>(poll: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = poll();
    EXCLUDED_TIME.set(EXCLUDED_TIME.get() + start.elapsed());
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_inputs_time_is_counted_only_for_the_input() {
        let (operator_time, input_time) = (Time::new(), Time::new());
        let (delay, start) = (Duration::from_millis(20), Instant::now());
        measure_compute_time(&operator_time, || {
            exclude_from_compute_time(|| {
                measure_compute_time(&input_time, || std::thread::sleep(delay));
            });
        });
        assert!(input_time.value() >= delay.as_nanos() as usize);
        assert!(operator_time.value() + input_time.value() <= start.elapsed().as_nanos() as usize);
    }
}
