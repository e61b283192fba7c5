//! Tiny memory limits, and failures and cancellations at random batches.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use datafusion::arrow::datatypes::DataType;
use datafusion::catalog::TableProvider;
use datafusion::common::{Result, ScalarValue, exec_err};
use datafusion::execution::memory_pool::{
    FairSpillPool, GreedyMemoryPool, MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use datafusion::prelude::{SessionContext, col};
use parking_lot::Mutex;
use rand::RngExt;
use rand::rngs::StdRng;
use tokio::sync::Notify;

/// The message of an injected error or panic.
const INJECTED_FAULT_MESSAGE: &str = "injected fault";
/// Memory limits in bytes. The last exceeds the headroom reserved for stock operators by 8 KiB.
const MEMORY_LIMITS: [usize; 5] = [1, 8 << 10, 64 << 10, 256 << 10, (16 << 20) + (8 << 10)];
/// The timeout for releasing memory and spill files. A dropped task ends at its next poll, which a
/// busy machine may delay.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy, Default)]
enum Fault {
    #[default]
    Error,
    Panic,
    Cancel,
}

/// Provides a small memory pool, and injects errors, panics and cancellations into table scans.
pub(crate) struct FaultInjector {
    pub(crate) runtime: Arc<RuntimeEnv>,
    trigger: Arc<FaultTrigger>,
    rng: StdRng,
}

/// Raises `fault` after the scans have produced a given number of batches.
#[derive(Default)]
struct FaultTrigger {
    fault: Mutex<Fault>,
    /// Decremented for each batch. The fault is raised when it reaches zero.
    remaining_batches: AtomicI64,
    cancelled: Notify,
}

impl FaultInjector {
    /// Creates an injector with a random memory limit and pool type.
    pub(crate) fn generate(mut rng: StdRng) -> Result<Self> {
        let limit = MEMORY_LIMITS[rng.random_range(0..MEMORY_LIMITS.len())];
        let pool: Arc<dyn MemoryPool> = match rng.random_bool(0.5) {
            true => Arc::new(GreedyMemoryPool::new(limit)),
            false => Arc::new(FairSpillPool::new(limit)),
        };
        let runtime = RuntimeEnvBuilder::new()
            .with_memory_pool(Arc::new(StockExemptPool(pool)))
            .build_arc()?;
        Ok(Self { runtime, trigger: Arc::default(), rng })
    }

    /// Returns a view of `table` that calls the fault trigger for each batch.
    pub(crate) fn wrap_table(
        &self,
        session: &SessionContext,
        table: Arc<dyn TableProvider>,
    ) -> Result<Arc<dyn TableProvider>> {
        let trigger = Arc::clone(&self.trigger);
        let count_batch = move |_: &[ColumnarValue]| {
            if trigger.remaining_batches.fetch_sub(1, Relaxed) == 1 {
                let fault = *trigger.fault.lock();
                match fault {
                    Fault::Error => return exec_err!("{INJECTED_FAULT_MESSAGE}"),
                    Fault::Panic => std::panic::resume_unwind(Box::new(INJECTED_FAULT_MESSAGE)),
                    Fault::Cancel => trigger.cancelled.notify_waiters(),
                }
            }
            Ok(ScalarValue::from(true).into())
        };
        let (arguments, volatile) = (vec![DataType::Int64], Volatility::Volatile);
        let trigger = create_udf(
            "trigger_fault",
            arguments,
            DataType::Boolean,
            volatile,
            Arc::new(count_batch),
        );
        Ok(session.read_table(table)?.filter(trigger.call(vec![col("id")]))?.into_view())
    }

    /// Runs `query` with a random fault. Returns `None` if the query was cancelled, either at a
    /// batch or after a random number of yields.
    pub(crate) async fn run_with_fault<T>(&mut self, query: impl Future<Output = T>) -> Option<T> {
        let fault = [Fault::Error, Fault::Panic, Fault::Cancel][self.rng.random_range(0..3)];
        *self.trigger.fault.lock() = fault;
        self.trigger.remaining_batches.store(1 << self.rng.random_range(0..6), Relaxed);
        let yield_count = matches!(fault, Fault::Cancel).then(|| self.rng.random_range(1..500));
        let delayed_cancellation = async {
            let Some(yield_count) = yield_count else { return std::future::pending().await };
            for _ in 0..yield_count {
                tokio::task::yield_now().await;
            }
        };
        let outcome = tokio::select! {
            biased;
            () = self.trigger.cancelled.notified() => None,
            outcome = query => Some(outcome),
            () = delayed_cancellation => None,
        };
        self.trigger.remaining_batches.store(0, Relaxed);
        outcome
    }

    /// Returns whether the last injected fault accounts for the message `failure`.
    pub(crate) fn is_injected_failure(&self, failure: &str) -> bool {
        let panics = matches!(*self.trigger.fault.lock(), Fault::Panic);
        failure.contains(INJECTED_FAULT_MESSAGE) || (panics && failure.contains("panicked"))
    }

    /// Describes the reserved bytes and spill files that remain after [`CLEANUP_TIMEOUT`], if any.
    pub(crate) async fn find_leak(&self) -> Option<String> {
        let count_spill_files = || self.runtime.disk_manager.spilling_progress().active_files_count;
        let get_usage = || (self.runtime.memory_pool.reserved(), count_spill_files());
        let wait_for_cleanup = async {
            while get_usage() != (0, 0) {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        let timed_out = tokio::time::timeout(CLEANUP_TIMEOUT, wait_for_cleanup).await.err();
        timed_out.map(|_| format!("leaked (reserved bytes, spill files): {:?}", get_usage()))
    }
}

/// A pool that counts stock operators' reservations but never rejects them, because they need more
/// than [`MEMORY_LIMITS`] allows.
#[derive(Debug)]
struct StockExemptPool(Arc<dyn MemoryPool>);

impl fmt::Display for StockExemptPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0)
    }
}

impl MemoryPool for StockExemptPool {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.0.register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.0.unregister(consumer);
    }

    fn grow(&self, reservation: &MemoryReservation, bytes: usize) {
        self.0.grow(reservation, bytes);
    }

    fn shrink(&self, reservation: &MemoryReservation, bytes: usize) {
        self.0.shrink(reservation, bytes);
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Result<()> {
        if reservation.consumer().name().starts_with("Skew") {
            return self.0.try_grow(reservation, bytes);
        }
        self.0.grow(reservation, bytes);
        Ok(())
    }

    fn reserved(&self) -> usize {
        self.0.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        self.0.memory_limit()
    }
}
