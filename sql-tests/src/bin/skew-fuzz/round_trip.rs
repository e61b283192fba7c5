//! Sending each plan through datafusion-proto.

use std::sync::{Arc, LazyLock};

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::execution::TaskContext;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionContext;
use datafusion_proto::bytes::{physical_plan_from_bytes, physical_plan_to_bytes};
use datafusion_skew::SkewRule;

/// Has the built-in functions, which a decoded plan refers to by name.
static DECODING_CONTEXT: LazyLock<Arc<TaskContext>> =
    LazyLock::new(|| SessionContext::new().task_ctx());

/// Encodes a rewritten plan, decodes it, and rewrites it again.
#[derive(Debug)]
pub(crate) struct RoundTripRule;

impl PhysicalOptimizerRule for RoundTripRule {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        options: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let decoded = physical_plan_from_bytes(&physical_plan_to_bytes(plan)?, &DECODING_CONTEXT)?;
        SkewRule::new().optimize(decoded, options)
    }

    fn name(&self) -> &str {
        "RoundTripRule"
    }

    fn schema_check(&self) -> bool {
        true
    }
}
