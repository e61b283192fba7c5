//! Records metrics for stages, tasks and keys.

pub(crate) mod clock;
mod compute_time;
mod key_sampler;
mod stage;
mod wait_timer;

pub use clock::SpawnTracer;
pub(crate) use compute_time::{exclude_from_compute_time, measure_compute_time};
pub(crate) use key_sampler::KeySampler;
pub use key_sampler::profile_keys;
pub(crate) use stage::{
    DataFlow, DecisionSlot, OperatorMetrics, StageMetrics, StageRecord, TaskRecord,
};
pub(crate) use wait_timer::WaitTimer;
