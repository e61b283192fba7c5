//! One seed: its tables, its settings, and the comparison of its queries.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{Result, exec_err};
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_skew::{PLANNING_ERROR_PREFIX, SessionStateBuilderExt, SkewConfig};
use datafusion_skew_slt_runner::{
    Observations, PlanInspector, REWRITES, collect_with_schema, find_difference,
};
use futures::FutureExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::Arguments;
use crate::fault_injection::FaultInjector;
use crate::queries::QueryGenerator;
use crate::round_trip::RoundTripRule;
use crate::tables::{self, ColumnTypes, LARGE_ROW_COUNT};
use crate::typed_queries::list_queries;
use crate::types::list_types;

/// A query that exceeds this timeout is reported as a failure.
const QUERY_TIMEOUT: Duration = Duration::from_secs(120);
/// The `skew.*` settings that a seed may disable, in addition to the [`REWRITES`].
const OPERATOR_SETTINGS: [&str; 4] = ["joins", "aggregates", "windows", "pre_aggregated"];

/// Stock nodes that can violate their declared properties even if their inputs do not: for
/// `ROLLUP`, for a running `max` that starts with NULLs, for an outer join's NULL-padded side, and
/// for a merge on a prefix of its inputs' ordering. Their rows are still compared.
const NODES_WITH_INVALID_PROPERTIES: [&str; 4] =
    ["AggregateExec", "BoundedWindowAggExec", "SortMergeJoinExec", "SortPreservingMergeExec"];

/// The result of comparing one query with stock DataFusion.
pub(crate) enum Outcome {
    Equal { forced: bool, observed: Observations },
    StockFailed(String),
    Different(String),
}

/// The queries of one seed, with a stock session and a session under test over the same tables.
pub(crate) struct TestCase {
    description: String,
    queries: Vec<String>,
    stock: InspectedSession,
    skew: InspectedSession,
    forced: bool,
    fault_injector: Option<FaultInjector>,
}

/// A session, and the inspector that records its plans.
struct InspectedSession {
    session: SessionContext,
    inspector: PlanInspector,
}

impl TestCase {
    /// Generates the settings, tables and queries of `seed`.
    pub(crate) fn generate(seed: u64, arguments: &Arguments) -> Result<Self> {
        let &Arguments { scramble, adverse, typed, large, round_trip, .. } = arguments;
        let rng = &mut StdRng::seed_from_u64(seed);
        let forced = !large && (typed || rng.random_bool(0.5));
        let mut settings = Vec::new();
        let mut choose_setting = |rng: &mut StdRng, key: &str, values: &[&str]| {
            settings.extend(values.choose(rng).map(|value| (key.to_string(), value.to_string())));
        };
        choose_setting(rng, "datafusion.execution.target_partitions", &["1", "2", "3", "7", "16"]);
        choose_setting(
            rng,
            "datafusion.execution.batch_size",
            &["1", "2", "5", "16", "64", "8192"],
        );
        choose_setting(
            rng,
            "datafusion.optimizer.hash_join_single_partition_threshold",
            &["0", "1048576"],
        );
        choose_setting(
            rng,
            "datafusion.optimizer.prefer_hash_join",
            &["true", "true", "true", "true", "false"],
        );
        choose_setting(rng, "datafusion.optimizer.join_reordering", &["true", "false"]);
        choose_setting(rng, "skew.mode", &[if forced { "force" } else { "auto" }]);
        choose_setting(rng, "skew.min_rows", &["0", "20", "100000"]);
        choose_setting(rng, "skew.salts", &["0", "0", "1", "3"]);
        if scramble || (!forced && rng.random_bool(0.3)) {
            choose_setting(rng, "skew.scramble", &[&(seed + 1).to_string()]);
        }
        for setting in OPERATOR_SETTINGS.into_iter().chain(REWRITES) {
            if !typed && rng.random_bool(0.08) {
                choose_setting(rng, &format!("skew.{setting}"), &["false"]);
            }
        }
        if large {
            // Only the number of partitions differs from the defaults.
            settings.truncate(1);
        }

        // The reference uses the simplest plan, because stock's specialized paths have their own
        // bugs.
        let stock = InspectedSession::new(
            Arc::default(),
            &[
                ("skew.mode".into(), "off".into()),
                ("datafusion.execution.target_partitions".into(), "1".into()),
                ("datafusion.optimizer.enable_dynamic_filter_pushdown".into(), "false".into()),
            ],
            false,
        )?;
        let types = choose_types(seed);
        if !large && [&types.key, &types.value].iter().any(|t| t.to_string().contains("Dictionary"))
        {
            // DataFusion's sort copies every batch's dictionary into every batch that it returns, so
            // its memory grows with the square of their number.
            settings.push(("datafusion.execution.batch_size".into(), "64".into()));
        }
        let fault_injector =
            adverse.then(|| FaultInjector::generate(StdRng::from_rng(rng))).transpose()?;
        let runtime =
            fault_injector.as_ref().map(|fault_injector| Arc::clone(&fault_injector.runtime));
        let skew = InspectedSession::new(runtime.unwrap_or_default(), &settings, round_trip)?;
        for name in ["a", "b", "c"] {
            let row_count = match name {
                "a" if large => LARGE_ROW_COUNT,
                _ if large => 30,
                _ if typed => 90,
                _ => tables::generate_row_count(rng),
            };
            let table = tables::generate_table(rng, &types, row_count, large || typed)?;
            stock.session.register_table(name, Arc::clone(&table))?;
            let wrapped_table = fault_injector
                .as_ref()
                .map(|injector| injector.wrap_table(&skew.session, Arc::clone(&table)));
            skew.session.register_table(name, wrapped_table.unwrap_or(Ok(table))?)?;
        }
        let description = format!(
            "--seed {seed}, k: {}, x: {}, {}, {settings:?}",
            types.key,
            types.value,
            skew.session.runtime_env().memory_pool
        );
        let queries = if typed {
            list_queries(&types)
        } else if large {
            list_queries(&types).sample(rng, arguments.queries).cloned().collect()
        } else {
            let mut generator = QueryGenerator::new(StdRng::from_rng(rng), types);
            (0..arguments.queries).map(|_| generator.generate_query()).collect()
        };
        Ok(Self { description, queries, stock, skew, forced, fault_injector })
    }

    pub(crate) async fn run(mut self) -> Result<Vec<Outcome>> {
        let mut outcomes = Vec::new();
        for sql in std::mem::take(&mut self.queries) {
            outcomes.push(self.compare_with_stock(&sql).await?);
        }
        Ok(outcomes)
    }

    async fn compare_with_stock(&mut self, sql: &str) -> Result<Outcome> {
        let describe_failure =
            |failure: &dyn std::fmt::Display| format!("{failure}\n{}\n{sql}", self.description);
        let expected = match self.stock.run_query(sql).await {
            (Ok(rows), _) => rows,
            (Err(error), _) => return Ok(Outcome::StockFailed(describe_failure(&error))),
        };
        let (failure, observed) = self.skew.find_failure(sql, &expected).await?;
        if let Some(fault_injector) = &mut self.fault_injector {
            let mut fault_failure = fault_injector.find_leak().await;
            if failure.is_none() {
                let faulted_run = fault_injector
                    .run_with_fault(self.skew.find_failure(sql, &expected))
                    .await
                    .transpose()?;
                self.skew.inspector.take_observations();
                let failure = faulted_run.and_then(|(failure, _)| failure);
                fault_failure = fault_failure
                    .or(failure.filter(|failure| !fault_injector.is_injected_failure(failure)));
            }
            if let Some(fault_failure) = fault_failure.or(fault_injector.find_leak().await) {
                return Ok(Outcome::Different(describe_failure(&fault_failure)));
            }
        }
        let Some(failure) = failure else {
            return Ok(Outcome::Equal { forced: self.forced, observed });
        };

        // Stock may also fail under these settings. An identical failure is not the extension's.
        let mut state = self.skew.session.state();
        state.config_mut().options_mut().set("skew.mode", "off")?;
        let same_settings = InspectedSession {
            session: SessionContext::new_with_state(state),
            inspector: self.skew.inspector.clone(),
        };
        Ok(match same_settings.find_failure(sql, &expected).await?.0 {
            Some(stock_failure) if stock_failure == failure => {
                Outcome::StockFailed(describe_failure(&failure))
            }
            _ => Outcome::Different(describe_failure(&failure)),
        })
    }
}

/// Returns the column types of `seed`. Each cycle of `list_types().len()` seeds uses every type
/// once as the key and once as the value. Successive cycles cover all pairs.
fn choose_types(seed: u64) -> ColumnTypes {
    let types = list_types();
    let (cycle, index) = (seed as usize / types.len(), seed as usize % types.len());
    ColumnTypes {
        key: types[(index + cycle + 1) % types.len()].clone(),
        value: types[index].clone(),
    }
}

impl InspectedSession {
    fn new(
        runtime: Arc<RuntimeEnv>,
        settings: &[(String, String)],
        round_trip: bool,
    ) -> Result<Self> {
        let mut config = SessionConfig::new().with_option_extension(SkewConfig::default());
        settings.iter().try_for_each(|(key, value)| config.options_mut().set(key, value))?;
        let inspector = PlanInspector::default();
        let mut state = SessionStateBuilder::new()
            .with_config(config)
            .with_runtime_env(runtime)
            .with_default_features()
            .with_skew();
        if round_trip {
            state = state.with_physical_optimizer_rule(Arc::new(RoundTripRule));
        }
        let state = state.with_physical_optimizer_rule(Arc::new(inspector.clone()));
        Ok(Self { session: SessionContext::new_with_state(state.build()), inspector })
    }

    async fn run_query(&self, sql: &str) -> (Result<Vec<RecordBatch>>, Observations) {
        let rows = async {
            let plan = self.session.sql(sql).await?.create_physical_plan().await?;
            collect_with_schema(plan, self.session.task_ctx()).await
        };
        let rows = AssertUnwindSafe(rows).catch_unwind();
        let rows = match tokio::time::timeout(QUERY_TIMEOUT, rows).await {
            Ok(Ok(rows)) => rows,
            Ok(Err(_)) => exec_err!("the query panicked"),
            Err(_) => exec_err!("the query timed out after {QUERY_TIMEOUT:?}"),
        };
        (rows, self.inspector.take_observations())
    }

    /// Runs `sql`, and describes its error, its difference from `expected` or its property
    /// violation, if any.
    async fn find_failure(
        &self,
        sql: &str,
        expected: &[RecordBatch],
    ) -> Result<(Option<String>, Observations)> {
        let (rows, observed) = self.run_query(sql).await;
        let failure = match rows {
            Ok(rows) => {
                // Parents inherit an invalid property, so the first violation names its source.
                let mut violations = observed.violations.iter();
                let violation = (violations.clone().next()).filter(|violation| {
                    !NODES_WITH_INVALID_PROPERTIES.iter().any(|node| violation.starts_with(node))
                });
                let planning_error = violations.find(|text| text.contains(PLANNING_ERROR_PREFIX));
                find_difference(expected, &rows)?.or(planning_error.or(violation).cloned())
            }
            Err(error) => Some(error.find_root().to_string()),
        };
        Ok((failure, observed))
    }
}
