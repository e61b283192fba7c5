//! The executor hooks, which rewrite and measure each task.

mod client_pool;
mod task;

use std::sync::Arc;
use std::time::Duration;

use ballista_core::JobId;
use ballista_core::execution_plans::{RangeShuffleReaderExec, ShuffleReaderExec};
use ballista_core::extension::SessionConfigExt;
use ballista_executor::execution_engine::{
    DefaultExecutionEngine, ExecutionEngine, QueryStageExecutor,
};
use ballista_executor::executor_process::ExecutorProcessConfig;
use datafusion::common::{Result, exec_err};
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::prelude::SessionConfig;
use datafusion_skew::distributed::TaskRewriter;
use datafusion_skew::{Mode, SkewConfig};

use self::client_pool::ClientPool;
use self::task::InstrumentedTask;
use crate::Plan;
use crate::task_directive::TaskDirective;

/// Adds the extension to an executor's `config`. Call it after setting your own overrides, which it
/// keeps.
///
/// Reports include hot key values only if the config producer's [`SkewConfig`] has `reveal_keys`
/// set.
pub fn install_executor(config: &mut ExecutorProcessConfig) {
    let stock = config.override_execution_engine.take().unwrap_or_else(|| {
        let client_pool = ClientPool::new(Duration::from_secs(config.client_ttl));
        Arc::new(DefaultExecutionEngine::with_client_pool(Arc::new(client_pool)))
    });
    config.override_execution_engine =
        Some(Arc::new(SkewExecutionEngine { stock, core_count: config.vcores }));
    let produce_config = crate::with_skew_settings(config.override_config_producer.take());
    config.override_config_producer =
        Some(Arc::new(move || produce_config().with_option_extension(TaskDirective::default())));
    config.override_physical_codec =
        Some(crate::codec::extend_codec(config.override_physical_codec.take()));
}

/// Rewrites each task's plan below its shuffle writer, and then delegates to the `stock` engine.
struct SkewExecutionEngine {
    stock: Arc<dyn ExecutionEngine>,
    core_count: usize,
}

fn is_shuffle_reader(node: &Plan) -> bool {
    node.is::<ShuffleReaderExec>() || node.is::<RangeShuffleReaderExec>()
}

impl ExecutionEngine for SkewExecutionEngine {
    fn create_query_stage_exec(
        &self,
        job_id: JobId,
        stage_id: usize,
        task_id: usize,
        output_partitions: Vec<usize>,
        plan: Plan,
        work_directory: &str,
        settings: &SessionConfig,
    ) -> Result<Arc<dyn QueryStageExecutor>> {
        let create_stock_task = |plan| {
            self.stock.create_query_stage_exec(
                job_id,
                stage_id,
                task_id,
                output_partitions,
                plan,
                work_directory,
                settings,
            )
        };
        let mut config = SkewConfig::of(settings.options());
        let ordered = match settings.options().extensions.get() {
            Some(TaskDirective::Fail(message)) => return exec_err!("{message}"),
            Some(TaskDirective::Rewrite { ordered }) => *ordered,
            // Ballista's parallel windows search for their nodes below the writer, and the search
            // stops at any unknown node.
            _ if config.mode == Mode::Off
                || settings.ballista_config().parallel_window_enabled() =>
            {
                return create_stock_task(plan);
            }
            _ => {
                config.mode = Mode::Observe;
                true
            }
        };
        let settings = settings.clone().with_option_extension(config.clone());
        let rewritten =
            TaskRewriter { requires_ordering: ordered, reads_shuffle: is_shuffle_reader }
                .rewrite(plan.children()[0], settings.options())?;
        let rewritten = replace_children_if_necessary(Arc::clone(&plan), vec![rewritten])?;
        let inner = create_stock_task(Arc::clone(&rewritten))?;
        Ok(Arc::new(InstrumentedTask::new(inner, plan, rewritten, config, self.core_count)))
    }

    fn remove_job(&self, job_id: &str) {
        self.stock.remove_job(job_id);
    }
}
