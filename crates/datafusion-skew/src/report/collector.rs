//! Prometheus metrics. Every label value is from a fixed list, so none can contain user data.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Weak};

use datafusion_skew_report::{Cause, Report, Stage, Status};
use itertools::Itertools;
use parking_lot::Mutex;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

use super::query::QueryExecution;

/// A metric's name, its help text, and the function that reads its value from a `T`.
type MetricDefinition<T> = (&'static str, &'static str, fn(&T) -> f64);

/// Counters over all queries, running ones included.
const TOTAL_COUNTERS: [MetricDefinition<Report>; 5] = [
    ("task_cpu_seconds", "CPU time of all tasks.", |r| r.critical_path.total_cpu_time as f64 / 1e9),
    ("input_records", "Rows read from tables.", |r| {
        r.total(|t| t.input_metrics.records_read) as f64
    }),
    ("shuffle_read_bytes", "Bytes read from earlier stages.", |r| {
        r.total(|t| t.shuffle_read_metrics.read_bytes) as f64
    }),
    ("shuffle_write_bytes", "Bytes written for later stages.", |r| {
        r.total(|t| t.shuffle_write_metrics.write_bytes) as f64
    }),
    ("disk_spilled_bytes", "Bytes spilled to disk.", |r| r.total(|t| t.disk_bytes_spilled) as f64),
];

/// Gauges of the stage with the largest partition, among the running queries and the query that
/// ended last.
const LARGEST_STAGE_GAUGES: [MetricDefinition<Stage>; 4] = [
    ("partition_max_bytes", "The largest partition of any stage.", |s| {
        s.balance.partition_size.max as f64
    }),
    ("partition_max_over_median", "That partition over its stage's median.", |s| {
        s.balance.partition_size.max_over_median
    }),
    ("partition_peak_over_mean", "That partition over its stage's mean.", |s| {
        s.balance.partition_size.peak_over_mean
    }),
    ("task_time_cv", "The variation of that stage's task times.", |s| s.balance.task_time.cv),
];

/// Metrics of all queries, for a `prometheus-client` registry. They are read from the running
/// queries at each scrape. Any number of sessions can share one.
///
/// ```
/// # use std::sync::Arc;
/// # use datafusion::{execution::SessionStateBuilder, prelude::SessionConfig};
/// # use datafusion_skew::{SessionStateBuilderExt, SkewCollector};
/// let collector = Arc::new(SkewCollector::default());
/// let mut registry = prometheus_client::registry::Registry::default();
/// registry.register_collector(Box::new(collector.clone()));
/// let config = SessionConfig::new().with_extension(collector);
/// let state = SessionStateBuilder::new().with_config(config).with_skew().build();
/// ```
#[derive(Debug, Default)]
pub struct SkewCollector(Mutex<CollectorState>);

/// The running queries, and the accumulated metrics of those that have ended.
#[derive(Debug, Default, Clone)]
struct CollectorState {
    /// Keyed by [`get_query_key`].
    running_queries: BTreeMap<usize, Weak<QueryExecution>>,
    /// The values at the last scrape, kept so that a counter never decreases when a query ends.
    last_scraped_totals: [f64; TOTAL_COUNTERS.len()],
    ended_totals: [f64; TOTAL_COUNTERS.len()],
    query_counts: [u64; Status::ALL.len()],
    /// Indexed by cause, and then by whether the finding was handled.
    finding_counts: [[u64; 2]; Cause::ALL.len()],
    lost_seconds: [f64; Cause::ALL.len()],
    /// The stage with the largest partition in the query that ended last.
    last_ended_stage: Option<Stage>,
}

/// Returns an address that identifies `query`, even while it is being dropped.
fn get_query_key(query: &QueryExecution) -> usize {
    Arc::as_ptr(&query.final_report).addr()
}

/// Returns the stage that has the largest partition.
fn find_largest_stage<'a>(stages: impl Iterator<Item = &'a Stage>) -> Option<&'a Stage> {
    stages.max_by_key(|stage| stage.balance.partition_size.max)
}

impl SkewCollector {
    pub(crate) fn record_query_start(&self, query: &Arc<QueryExecution>) {
        self.0.lock().running_queries.insert(get_query_key(query), Arc::downgrade(query));
    }

    pub(crate) fn record_query_end(&self, query: &QueryExecution, report: &Report) {
        let state = &mut *self.0.lock();
        state.running_queries.remove(&get_query_key(query));
        Self::accumulate_report(state, report);
    }

    /// Counts a query that has ended outside this process, such as on a cluster.
    pub fn add(&self, report: &Report) {
        Self::accumulate_report(&mut self.0.lock(), report);
    }

    /// Adds the `report` of a query that has ended to the counters in `state`.
    fn accumulate_report(state: &mut CollectorState, report: &Report) {
        state
            .ended_totals
            .iter_mut()
            .zip(TOTAL_COUNTERS)
            .for_each(|(total, (.., read_value))| *total += read_value(report));
        state.query_counts[report.status as usize] += 1;
        for finding in &report.findings {
            state.finding_counts[finding.cause as usize][usize::from(finding.done.is_some())] += 1;
            state.lost_seconds[finding.cause as usize] += finding.time_lost as f64 / 1e9;
        }
        state.last_ended_stage = find_largest_stage(report.stages.iter()).cloned();
    }

    /// Returns the metrics in Prometheus' classic text format, for a file or for a service that has
    /// no registry.
    pub fn render(self: &Arc<Self>) -> String {
        let (mut registry, mut text) =
            (prometheus_client::registry::Registry::default(), String::new());
        registry.register_collector(Box::new(Arc::clone(self)));
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
        // The library writes OpenMetrics, whose headers name a counter without its suffix.
        let counters =
            text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.strip_suffix(" counter"));
        let add_total_suffix =
            |text: String, name| text.replace(&format!(" {name} "), &format!(" {name}_total "));
        counters.fold(text.replace("# EOF\n", ""), add_total_suffix)
    }
}

type Labels = Vec<(&'static str, String)>;

/// Encodes the metric `datafusion_skew_{name}`, with one sample for each of `values`.
fn encode_metric_family(
    encoder: &mut DescriptorEncoder,
    (name, help, kind): (&str, &str, MetricType),
    values: impl IntoIterator<Item = (Labels, f64)>,
) -> fmt::Result {
    let name = format!("datafusion_skew_{name}");
    let mut family = encoder.encode_descriptor(&name, help, None, kind)?;
    values.into_iter().try_for_each(|(labels, value)| {
        let metric = family.encode_family(&labels)?;
        match kind {
            MetricType::Counter => ConstCounter::new(value).encode(metric),
            _ => ConstGauge::new(value).encode(metric),
        }
    })
}

impl Collector for SkewCollector {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        use MetricType::{Counter, Gauge};
        // Reports are built without holding the lock, which a query needs in order to end.
        let state = self.0.lock().clone();
        let running = state.running_queries.values().filter_map(Weak::upgrade);
        let running = running.map(|query| query.build_report()).collect_vec();
        let mut encode_unlabeled = |name, help, kind, value| {
            encode_metric_family(&mut encoder, (name, help, kind), [(vec![], value)])
        };
        for (index, (name, help, read_value)) in TOTAL_COUNTERS.into_iter().enumerate() {
            let total = state.ended_totals[index] + running.iter().map(read_value).sum::<f64>();
            let last_scraped = &mut self.0.lock().last_scraped_totals[index];
            *last_scraped = last_scraped.max(total);
            encode_unlabeled(name, help, Counter, *last_scraped)?;
        }
        let stages = || running.iter().flat_map(|report| &report.stages);
        let stage = find_largest_stage(stages().chain(&state.last_ended_stage));
        for (name, help, read_value) in LARGEST_STAGE_GAUGES {
            encode_unlabeled(name, help, Gauge, stage.map_or(0.0, read_value))?;
        }
        encode_unlabeled(
            "running_queries",
            "Queries that are running.",
            Gauge,
            running.len() as f64,
        )?;
        let alert_count = stages().filter(|stage| stage.balance.alert).count() as f64;
        encode_unlabeled(
            "alerting_stages",
            "Stages of running queries that pass both alert settings.",
            Gauge,
            alert_count,
        )?;

        let ended = Status::ALL.into_iter().filter(|&status| status != Status::Running);
        let ended =
            ended.map(|s| (vec![("status", s.to_string())], state.query_counts[s as usize] as f64));
        encode_metric_family(
            &mut encoder,
            ("queries", "Queries that have ended.", Counter),
            ended,
        )?;
        let make_label = |cause: Cause| ("cause", cause.to_string());
        let findings =
            Cause::ALL.into_iter().cartesian_product([false, true]).map(|(cause, is_handled)| {
                let count = state.finding_counts[cause as usize][usize::from(is_handled)];
                (vec![make_label(cause), ("handled", is_handled.to_string())], count as f64)
            });
        encode_metric_family(
            &mut encoder,
            ("findings", "Findings of queries that have ended.", Counter),
            findings,
        )?;
        let lost_seconds =
            Cause::ALL.map(|cause| (vec![make_label(cause)], state.lost_seconds[cause as usize]));
        encode_metric_family(
            &mut encoder,
            ("lost_seconds", "The time that those findings lost.", Counter),
            lost_seconds,
        )?;
        let unhandled_findings = Cause::ALL.map(|cause| {
            let findings = running.iter().flat_map(|report| &report.findings);
            (
                vec![make_label(cause)],
                findings.filter(|f| f.cause == cause && f.done.is_none()).count() as f64,
            )
        });
        encode_metric_family(
            &mut encoder,
            ("running_findings", "Findings of running queries that are not handled.", Gauge),
            unhandled_findings,
        )
    }
}
