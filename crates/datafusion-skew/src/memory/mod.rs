//! Memory accounting and spilling for one operator.
//!
//! | Kind | Example | Under memory pressure |
//! |---|---|---|
//! | Buffered rows | An input that is read before any output | They spill once the pool is half full. |
//! | Working memory | The morsel that a task sorts | Morsels are sized to fit. A small one may overcommit the pool. |
//! | Build reservation | A join's hash table | It is refused above three quarters of the pool, and a Grace hash join runs. |
//!
//! Buffered rows leave half of the pool free because they cannot be evicted once they are in memory,
//! and tasks, stock operators and other queries need working memory.

mod budget;
mod buffer;
mod key_encoded;
mod spill;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use datafusion::physical_plan::metrics::SpillMetrics;
use parking_lot::Mutex;

pub(crate) use self::budget::MemoryBudget;
pub(crate) use self::buffer::{BufferedBatch, SpillableBuffer};
pub(crate) use self::spill::{SpillStore, SpilledBatch};
use crate::metrics::clock;

/// Working memory up to this size is never refused, since spilling could not make it smaller.
const MIN_WORKING_BYTES: usize = 8 << 20;
/// This is subtracted from the pool limit, which leaves a small pool to the stock operators. One stock
/// sort reserves 10 MB before its first row.
const STOCK_HEADROOM_BYTES: usize = 16 << 20;
/// An operator may buffer the pool limit divided by this even if the pool is over half full, so that
/// short queries do not spill.
const GUARANTEED_SHARE_DIVISOR: usize = 256;
/// The min and max of a task's memory budget in bytes. A pool with an unknown limit gets the max.
const TASK_BUDGET_RANGE: (usize, usize) = (16 << 10, 256 << 20);

/// One operator's account with the memory pool, and its spill files. It decides whether rows stay in
/// memory.
#[derive(Debug)]
pub(crate) struct OperatorMemory {
    pool: Arc<dyn MemoryPool>,
    pool_limit: Option<usize>,
    /// The working memory in bytes that one task should stay within, or `None` for an unbounded pool.
    pub(crate) task_budget: Option<usize>,
    /// `None` if spilling is disabled.
    pub(crate) spill_store: Option<SpillStore>,
    /// Its size is the larger of the two `totals`.
    pool_reservation: MemoryReservation,
    totals: Mutex<ReservationTotals>,
}

/// The bytes that an operator has reserved, by kind of reservation.
#[derive(Debug, Default)]
struct ReservationTotals {
    /// The total size of all [`Reservation`]s.
    reserved_bytes: usize,
    /// The total that a [`BuildReservation`] guarantees, or 0 if there is none.
    build_bytes: usize,
}

/// A part of an operator's reserved memory, which is returned to the pool on drop.
#[derive(Debug)]
pub(crate) struct Reservation {
    memory: Arc<OperatorMemory>,
    size: usize,
}

/// A guard that keeps pool memory reserved in advance for a join's build, so that the operator's
/// [`Reservation`]s can grow into it.
pub(crate) struct BuildReservation(Arc<OperatorMemory>);

impl OperatorMemory {
    fn new(
        operator_name: &str,
        context: &TaskContext,
        partition_count: usize,
        spills: SpillMetrics,
    ) -> Arc<Self> {
        let pool = Arc::clone(context.memory_pool());
        let (pool_limit, task_share) = match pool.memory_limit() {
            MemoryLimit::Finite(limit) => (Some(limit), Some(limit / (4 * partition_count))),
            MemoryLimit::Unknown => (None, Some(usize::MAX)),
            MemoryLimit::Infinite => (None, None),
        };
        Arc::new(Self {
            pool_limit,
            task_budget: task_share
                .map(|share| share.clamp(TASK_BUDGET_RANGE.0, TASK_BUDGET_RANGE.1)),
            spill_store: SpillStore::new(
                operator_name,
                &context.runtime_env().disk_manager,
                spills,
            ),
            // `FairSpillPool` would give a spilling consumer the share of a single stock partition.
            pool_reservation: MemoryConsumer::new(operator_name).register(&pool),
            totals: Mutex::default(),
            pool,
        })
    }

    /// Creates an empty reservation.
    pub(crate) fn new_reservation(self: &Arc<Self>) -> Reservation {
        Reservation { memory: Arc::clone(self), size: 0 }
    }

    /// Returns whether `byte_count` exceeds [`Self::task_budget`].
    pub(crate) fn exceeds_task_budget(&self, byte_count: usize) -> bool {
        self.task_budget.is_some_and(|budget| byte_count > budget)
    }

    /// Returns whether the operator may keep its reserved bytes plus `extra_bytes` in memory for a
    /// later stage. It always may if the pool has no known limit or spilling is disabled.
    pub(crate) fn can_buffer(&self, extra_bytes: usize) -> bool {
        let Some(limit) = self.pool_limit.filter(|_| self.spill_store.is_some()) else {
            return true;
        };
        let ReservationTotals { reserved_bytes, build_bytes } = *self.totals.lock();
        reserved_bytes + extra_bytes <= build_bytes.max(limit / GUARANTEED_SHARE_DIVISOR)
            || self.pool.reserved() + extra_bytes <= limit.saturating_sub(STOCK_HEADROOM_BYTES) / 2
    }

    /// Reserves `extra_bytes` in advance for a join's build. Returns `None` if the join should spill
    /// instead. A build within the task budget, or one that cannot spill, is always accepted.
    pub(crate) fn try_reserve_build(
        self: &Arc<Self>,
        extra_bytes: usize,
    ) -> Option<BuildReservation> {
        let totals = &mut *self.totals.lock();
        if self.spill_store.is_some() && self.exceeds_task_budget(extra_bytes) {
            let fits = self.pool_limit.is_none_or(|limit| {
                self.pool.reserved() + extra_bytes
                    <= limit.saturating_sub(STOCK_HEADROOM_BYTES) / 4 * 3
            });
            (fits && self.pool_reservation.try_resize(totals.reserved_bytes + extra_bytes).is_ok())
                .then_some(())?;
            totals.build_bytes = totals.reserved_bytes + extra_bytes;
        }
        Some(BuildReservation(Arc::clone(self)))
    }

    /// Resizes one [`Reservation`] from `old_size` to `new_size` bytes. With `allow_overcommit`, it
    /// exceeds the pool limit instead of failing.
    fn resize_reservation(
        &self,
        old_size: usize,
        new_size: usize,
        allow_overcommit: bool,
    ) -> Result<()> {
        let totals = &mut *self.totals.lock();
        let total = (totals.reserved_bytes - old_size + new_size).max(totals.build_bytes);
        match self.pool_reservation.try_resize(total) {
            Err(_) if allow_overcommit => self.pool_reservation.resize(total),
            result => result?,
        }
        totals.reserved_bytes = totals.reserved_bytes - old_size + new_size;
        clock::record_memory_change(new_size as isize - old_size as isize);
        Ok(())
    }
}

impl Reservation {
    pub(crate) fn memory(&self) -> &Arc<OperatorMemory> {
        &self.memory
    }

    /// Resizes to `byte_count` bytes of working memory. If the operator can spill, a size within the
    /// task budget or [`MIN_WORKING_BYTES`] overcommits a full pool instead of failing.
    pub(crate) fn resize(&mut self, byte_count: usize) -> Result<()> {
        let OperatorMemory { spill_store, task_budget, .. } = &*self.memory;
        let overcommit_limit = MIN_WORKING_BYTES.max(task_budget.unwrap_or(0));
        self.set_size(byte_count, spill_store.is_some() && byte_count <= overcommit_limit)
    }

    pub(crate) fn grow(&mut self, byte_count: usize) -> Result<()> {
        self.resize(self.size + byte_count)
    }

    pub(crate) fn shrink(&mut self, byte_count: usize) {
        let _ = self.set_size(self.size - byte_count, true);
    }

    /// Grows by `byte_count` bytes of buffered rows. Returns false if they should spill instead.
    pub(crate) fn try_grow_buffered(&mut self, byte_count: usize) -> bool {
        self.memory.can_buffer(byte_count) && self.set_size(self.size + byte_count, false).is_ok()
    }

    /// Moves `byte_count` bytes to a new reservation.
    pub(crate) fn split(&mut self, byte_count: usize) -> Self {
        self.size -= byte_count;
        Self { memory: Arc::clone(&self.memory), size: byte_count }
    }

    /// Takes over the bytes of `other`, which must belong to the same operator.
    pub(crate) fn merge(&mut self, mut other: Self) {
        self.size += std::mem::take(&mut other.size);
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }

    fn set_size(&mut self, byte_count: usize, allow_overcommit: bool) -> Result<()> {
        if byte_count != self.size {
            self.memory.resize_reservation(self.size, byte_count, allow_overcommit)?;
            self.size = byte_count;
        }
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink(self.size);
    }
}

impl Drop for BuildReservation {
    fn drop(&mut self) {
        let totals = &mut *self.0.totals.lock();
        totals.build_bytes = 0;
        self.0.pool_reservation.resize(totals.reserved_bytes);
    }
}

#[cfg(test)]
mod tests {
    use datafusion::execution::runtime_env::RuntimeEnvBuilder;

    use super::*;

    const MIB: usize = 1 << 20;

    /// Creates an operator's memory with a task budget of 20 MiB, in a pool with 64 MiB after the
    /// headroom for stock operators.
    fn create_memory() -> Arc<OperatorMemory> {
        let runtime =
            RuntimeEnvBuilder::new().with_memory_limit(80 * MIB, 1.0).build_arc().unwrap();
        OperatorMemory::new(
            "test",
            &TaskContext::default().with_runtime(runtime),
            1,
            SpillMetrics::new(&Default::default(), 0),
        )
    }

    #[test]
    fn buffered_rows_stop_at_half_of_the_pool() {
        let memory = create_memory();
        let mut reservation = memory.new_reservation();
        assert!(reservation.try_grow_buffered(32 * MIB));
        assert!(!reservation.try_grow_buffered(1));
        drop(reservation.split(10 * MIB));
        assert_eq!(memory.pool.reserved(), 22 * MIB);
        drop(reservation);
        assert_eq!(memory.pool.reserved(), 0);
    }

    #[test]
    fn working_memory_overcommits_only_within_the_task_budget() {
        let memory = create_memory();
        let (mut whole_pool, mut reservation) =
            (memory.new_reservation(), memory.new_reservation());
        whole_pool.resize(80 * MIB).unwrap();
        reservation.resize(20 * MIB).unwrap();
        assert!(reservation.grow(1).is_err());
        assert_eq!(memory.pool.reserved(), 100 * MIB);
    }

    #[test]
    fn build_reservation_is_limited_to_three_quarters_of_the_pool() {
        let memory = create_memory();
        assert!(memory.try_reserve_build(48 * MIB + 1).is_none());
        let (build_reservation, mut reservation) =
            (memory.try_reserve_build(48 * MIB).unwrap(), memory.new_reservation());
        assert!(reservation.try_grow_buffered(40 * MIB));
        assert_eq!(memory.pool.reserved(), 48 * MIB);
        drop(build_reservation);
        assert_eq!(memory.pool.reserved(), 40 * MIB);
    }
}
