//! The plan nodes as DataFusion and other rules see them: their types, `EXPLAIN` and metrics.

use std::sync::Arc;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{JoinType, Result};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::metrics::{MetricValue, MetricsSet};
use datafusion::physical_plan::{ExecutionPlan, displayable};
use datafusion_skew::{
    SessionStateBuilderExt, SkewAggregateExec, SkewAggregateJoinExec, SkewJoinExec,
    SkewMetricsExec, SkewWindowExec, SkewWriteExec,
};
use itertools::Itertools;

use crate::session::{self, create_plan, create_session, format_query_result, run_query};

crate::trials!(
    a_join_can_be_downcast,
    aggregates_can_be_downcast,
    windows_and_writes_can_be_downcast,
    a_measured_stock_node_keeps_its_type,
    explain_is_no_longer_than_stock,
    explain_analyze_has_the_standard_metrics,
    spills_are_counted,
);

type Plan = Arc<dyn ExecutionPlan>;

const JOIN: &str =
    "SELECT o.id, c.id FROM orders o FULL JOIN clicks c ON o.user_id = c.user_id AND o.ts < c.ts";
const AGGREGATE: &str =
    "SELECT tenant, median(latency) FILTER (WHERE ts > 5), count(*) FROM events GROUP BY tenant";
const AGGREGATE_OVER_JOIN: &str =
    "SELECT o.id, sum(c.amount) FROM orders o JOIN clicks c ON o.user_id = c.user_id GROUP BY o.id";
const WINDOW: &str =
    "SELECT ts, lag(amount) OVER (PARTITION BY tenant ORDER BY ts DESC) FROM events";

/// Returns the topmost node of `plan` that downcasts to `T`.
fn find_node<T: ExecutionPlan>(plan: &Plan) -> Plan {
    let mut found = None;
    let visit = |node: &Plan| {
        found = node.is::<T>().then(|| Arc::clone(node));
        Ok(if found.is_some() { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    };
    plan.apply(visit).unwrap();
    found.unwrap_or_else(|| panic!("no {} in {}", T::static_name(), format_plan(plan)))
}

fn format_plan(plan: &Plan) -> String {
    displayable(plan.as_ref()).indent(false).to_string()
}

async fn a_join_can_be_downcast() -> Result<()> {
    let node = find_node::<SkewJoinExec>(&create_plan(&create_session(&[]).await?, JOIN).await?);
    let join = node.downcast_ref::<SkewJoinExec>().unwrap();
    assert_eq!(*join.join_type(), JoinType::Full);
    let [(left_key, right_key)] = join.on() else { panic!("{:?}", join.on()) };
    assert!([left_key, right_key].iter().all(|key| key.to_string().starts_with("user_id@")));
    assert!(join.filter().unwrap().expression().to_string().contains("ts@"));
    assert!(join.left().schema().index_of("user_id").is_ok());
    Ok(())
}

async fn aggregates_can_be_downcast() -> Result<()> {
    let session = create_session(&[]).await?;
    let node = find_node::<SkewAggregateExec>(&create_plan(&session, AGGREGATE).await?);
    let aggregate = node.downcast_ref::<SkewAggregateExec>().unwrap();
    assert_eq!(aggregate.group_expr().expr()[0].1, "tenant");
    let names = aggregate.aggr_expr().iter().map(|call| call.fun().name().to_owned()).collect_vec();
    assert_eq!(names, ["median", "count"]);
    assert_eq!(aggregate.filter_expr().iter().map(Option::is_some).collect_vec(), [true, false]);

    let node =
        find_node::<SkewAggregateJoinExec>(&create_plan(&session, AGGREGATE_OVER_JOIN).await?);
    let fused = node.downcast_ref::<SkewAggregateJoinExec>().unwrap();
    assert_eq!((*fused.join_type(), fused.on().len()), (JoinType::Inner, 1));
    assert_eq!(fused.aggr_expr()[0].fun().name(), "sum");
    assert!(fused.group_expr().expr()[0].0.data_type(fused.join_schema())?.is_integer());
    Ok(())
}

async fn windows_and_writes_can_be_downcast() -> Result<()> {
    let session = create_session(&[]).await?;
    let node = find_node::<SkewWindowExec>(&create_plan(&session, WINDOW).await?);
    let window = node.downcast_ref::<SkewWindowExec>().unwrap();
    assert!(window.partition_keys()[0].to_string().starts_with("tenant@"));
    assert!(window.sort_keys()[0].options.descending);
    assert_eq!(window.function_names().collect_vec(), ["lag"]);

    let sql = "COPY events TO 'unused/' STORED AS CSV PARTITIONED BY (tenant)";
    let node = find_node::<SkewWriteExec>(&create_plan(&session, sql).await?);
    assert_eq!(node.downcast_ref::<SkewWriteExec>().unwrap().partition_columns(), ["tenant"]);
    Ok(())
}

async fn a_measured_stock_node_keeps_its_type() -> Result<()> {
    let plan = create_plan(&create_session(&["skew.mode = 'observe'"]).await?, JOIN).await?;
    let join = find_node::<HashJoinExec>(&plan);
    assert!(SkewMetricsExec::from_plan(&join).is_some());
    assert_eq!(join.children().len(), 2);
    Ok(())
}

async fn explain_is_no_longer_than_stock() -> Result<()> {
    for sql in [JOIN, AGGREGATE, AGGREGATE_OVER_JOIN, WINDOW] {
        let mut plans = Vec::new();
        for mode in ["off", "observe", "auto"] {
            let session = create_session(&[&format!("skew.mode = '{mode}'")]).await?;
            plans.push(format_plan(&create_plan(&session, sql).await?));
        }
        let [off, observe, auto] = [0, 1, 2].map(|index| plans[index].lines().count());
        assert!(observe == off && auto <= off, "{}", plans.join("\n"));
        assert!(plans[1].contains("skew.mode is observe") && plans[2].contains("Skew"));
    }
    Ok(())
}

/// Returns the metrics of the topmost adaptive node of `plan`.
fn get_adaptive_metrics(mut plan: &Plan) -> MetricsSet {
    while !plan.name().starts_with("Skew") {
        plan = plan.children()[0];
    }
    plan.metrics().unwrap()
}

async fn explain_analyze_has_the_standard_metrics() -> Result<()> {
    let session = create_session(&[]).await?;
    for sql in [JOIN, AGGREGATE, AGGREGATE_OVER_JOIN, WINDOW] {
        let (plan, batches) = run_query(&session, sql).await?;
        let metrics = get_adaptive_metrics(&plan);
        let row_count = batches.iter().map(|batch| batch.num_rows()).sum();
        assert_eq!(metrics.output_rows(), Some(row_count), "{sql}");
        assert!(metrics.elapsed_compute() > Some(0), "{sql}");
        let sum = |is_match: fn(&MetricValue) -> bool| {
            metrics.sum(|metric| is_match(metric.value())).map(|value| value.as_usize())
        };
        assert!(sum(|value| matches!(value, MetricValue::OutputBytes(_))) >= Some(8 * row_count));
        assert!(sum(|value| matches!(value, MetricValue::OutputBatches(_))) > Some(0));
        assert_eq!(metrics.spill_count(), Some(0), "{sql}");

        let text = format_query_result(&session, &format!("EXPLAIN ANALYZE {sql}")).await?;
        let line = text.lines().find(|line| line.contains("Skew")).unwrap();
        for name in
            ["output_rows", "elapsed_compute", "output_bytes", "output_batches", "spilled_bytes"]
        {
            assert!(line.contains(&format!("{name}=")), "no {name} in {line}");
        }
    }
    Ok(())
}

async fn spills_are_counted() -> Result<()> {
    let runtime = RuntimeEnvBuilder::new().with_memory_limit(8 << 20, 1.0).build_arc()?;
    let builder = session::create_builder().with_runtime_env(runtime).with_skew();
    let session = session::create_session_from(builder, &[]).await?;
    let sql = "SELECT value % 7, median(value) FROM range(100000) GROUP BY 1";
    let (plan, _) = run_query(&session, sql).await?;
    let metrics = get_adaptive_metrics(&plan);
    assert!(metrics.spill_count() > Some(0) && metrics.spilled_rows() > Some(0));
    let reported_bytes = datafusion_skew::report(&plan).total(|task| task.disk_bytes_spilled);
    assert_eq!(metrics.spilled_bytes(), Some(reported_bytes as usize));
    Ok(())
}
