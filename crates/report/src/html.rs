//! Renders the report as one HTML page, with no scripts or external resources. The template escapes
//! all text.

use askama::Template;
use itertools::Itertools;

use crate::text::{format_count, nanos_to_seconds};
use crate::{KeyProfile, Report, Stage};

/// The maximum number of operators that get charts. Those with the most work are chosen.
const MAX_CHARTED_OPERATORS: usize = 12;

/// The data of `templates/report.html`.
#[derive(Template)]
#[template(path = "report.html")]
struct Page<'a> {
    report: &'a Report,
    operators: Vec<OperatorCharts<'a>>,
}

/// The charts of one operator.
struct OperatorCharts<'a> {
    keys: &'a KeyProfile,
    /// The operator's stage with the most CPU time.
    stage: &'a Stage,
    /// Each partition's estimated work under hash partitioning.
    before: Vec<Bar>,
    /// Each task's measured CPU time.
    after: Vec<Bar>,
    plot: RankFrequencyPlot,
}

/// A partition's share of the work. Lengths are percentages of the chart.
struct Bar {
    height: f64,
    share: f64,
}

/// Frequency against rank on logarithmic axes. Positions are percentages of the chart.
struct RankFrequencyPlot {
    points: Vec<(f64, f64)>,
    rank_ticks: Vec<(f64, String)>,
    row_ticks: Vec<(f64, String)>,
}

impl Report {
    /// Renders the findings, the keys, a task timeline and the plan as a self-contained page.
    pub fn to_html(&self) -> String {
        let charts = self.keys.iter().enumerate().filter_map(|(profile_index, keys)| {
            let stage = self.find_busiest_stage(profile_index)?;
            let [before, after] = build_bar_charts([
                &keys.hashed_work,
                &stage.collect_metric(|task| task.executor_cpu_time),
            ]);
            let is_charted = !keys.columns.is_empty()
                || self.findings.iter().any(|finding| finding.key_profile == Some(profile_index));
            is_charted.then(|| OperatorCharts {
                keys,
                stage,
                before,
                after,
                plot: RankFrequencyPlot::from_profile(keys),
            })
        });
        let charts = charts.k_largest_by_key(MAX_CHARTED_OPERATORS, |charts| charts.keys.work);
        Page { report: self, operators: charts.collect() }.to_string()
    }

    /// Converts `millis` to a percentage of the query's duration.
    fn to_percent_of_duration(&self, millis: &u64) -> f64 {
        100.0 * *millis as f64 / self.duration().max(1) as f64
    }
}

/// Converts two series to bar charts of shares, on a common scale.
fn build_bar_charts(series: [&[u64]; 2]) -> [Vec<Bar>; 2] {
    let shares = series.map(|values| {
        let total = values.iter().map(|&value| value as f64).sum::<f64>().max(1.0);
        values.iter().map(|&value| 100.0 * value as f64 / total).collect_vec()
    });
    let peak = shares.iter().flatten().copied().fold(1.0, f64::max);
    let make_bar = |share| Bar { height: 100.0 * share / peak, share };
    shares.map(|shares| shares.into_iter().map(make_bar).collect())
}

impl RankFrequencyPlot {
    fn from_profile(keys: &KeyProfile) -> Self {
        let log = |value: u64| (value.max(1) as f64).log10();
        let count_decades = |max: Option<u64>| log(max.unwrap_or(1)).ceil().max(1.0);
        let rank_decades = count_decades(keys.frequencies.last().map(|&(rank, _)| rank as u64));
        let row_decades = count_decades(keys.frequencies.first().map(|&(_, rows)| rows));
        let make_ticks = |decades: f64| {
            let make_tick = |power| {
                (
                    100.0 * f64::from(power) / decades,
                    format_count(10u64.saturating_pow(power)).replace(".0", ""),
                )
            };
            (0..=decades as u32).map(make_tick).collect()
        };
        let make_point = |&(rank, rows): &(usize, u64)| {
            (100.0 * log(rank as u64) / rank_decades, 100.0 * log(rows) / row_decades)
        };
        Self {
            points: keys.frequencies.iter().map(make_point).collect(),
            rank_ticks: make_ticks(rank_decades),
            row_ticks: make_ticks(row_decades),
        }
    }
}

impl Page<'_> {
    fn format_seconds(&self, nanos: impl std::borrow::Borrow<u64>) -> String {
        format!("{:.3} s", nanos_to_seconds(*nanos.borrow()))
    }
}
