//! Query status, query history, Prometheus metrics, and the visibility of key values.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::physical_plan::{collect, execute_stream};
use datafusion::prelude::SessionContext;
use datafusion_skew::SkewCollector;
use datafusion_skew::report::Status;
use futures::TryStreamExt;

use crate::diagnosis::{
    HOT_WINDOW, LOW_MIN_ROWS, OBSERVE_SETTINGS, create_builder_revealing_keys,
    create_configured_builder, create_observe_session, register_slow_table, run_and_report,
};
use crate::session::{self, create_plan, format_query_result, run_query};

crate::trials!(
    report_is_available_in_every_query_status,
    keys_are_hidden_unless_the_embedder_reveals_them,
    settings_can_be_locked,
    history_is_bounded_and_per_session,
    prometheus_metrics_update_during_a_query,
);

async fn report_is_available_in_every_query_status() -> Result<()> {
    let session = create_observe_session().await?;
    register_slow_table(&session, 3600)?;
    let running = create_plan(&session, "SELECT key FROM scripted").await?;
    let state = |plan| {
        let report = datafusion_skew::report(plan);
        (report.status, report.total(|task| task.input_metrics.records_read))
    };
    let mut rows = execute_stream(Arc::clone(&running), session.task_ctx())?;
    rows.try_next().await?;
    assert_eq!(state(&running), (Status::Running, 1000));
    drop(rows);
    assert_eq!(state(&running), (Status::Cancelled, 1000));

    session.sql("SET datafusion.execution.target_partitions = 1").await?;
    let failing = create_plan(&session, "SELECT 1 / (key - 7) FROM scripted").await?;
    collect(Arc::clone(&failing), session.task_ctx()).await.unwrap_err();
    assert_eq!(state(&failing), (Status::Failed, 1000));
    assert_eq!(
        run_and_report(&session, "SELECT * FROM users LIMIT 1").await?.status,
        Status::Succeeded
    );
    Ok(())
}

async fn keys_are_hidden_unless_the_embedder_reveals_them() -> Result<()> {
    // The join's runtime filter has the key too.
    let sql = "SELECT a.ts FROM (SELECT ts, tenant FROM events WHERE event_id < 5) a JOIN events b USING (tenant)";
    for (reveal, mode) in itertools::iproduct!([false, true], ["observe", "auto"]) {
        let settings = [&format!("skew.mode = '{mode}'"), LOW_MIN_ROWS];
        let session = session::create_session_from(
            create_configured_builder(|skew| skew.reveal_keys = reveal),
            &settings,
        )
        .await?;
        let report = run_and_report(&session, sql).await?;
        let keys = format_query_result(&session, "SELECT * FROM skew_keys() WHERE hot").await?;
        assert!(keys.contains("tenant"), "{keys}");
        for output in [report.to_json().unwrap(), keys] {
            assert_eq!(output.contains("tenant-0"), reveal, "{output}");
        }
        let stages = format_query_result(&session, "SELECT * FROM skew_stages()").await?;
        assert!(!(stages + &report.to_event_log("id", "name")).contains("tenant-0"));
        session.sql("SET skew.reveal_keys = true").await.unwrap_err();
    }
    Ok(())
}

async fn settings_can_be_locked() -> Result<()> {
    let session =
        session::create_session_from(create_configured_builder(|skew| skew.locked = true), &[])
            .await?;
    for statement in ["SET skew.mode = 'off'", "SET skew.locked = false"] {
        assert!(session.sql(statement).await.unwrap_err().to_string().contains("locked"));
    }
    let _ = session.sql("RESET skew.mode").await;
    assert!(session.sql("SET skew.mode = 'off'").await.is_err());
    assert!(format_query_result(&session, "SHOW skew.mode").await?.contains("auto"));
    Ok(())
}

async fn history_is_bounded_and_per_session() -> Result<()> {
    let first_session =
        session::create_session_from(create_builder_revealing_keys(), &["skew.history = 2"])
            .await?;
    let second_session =
        SessionContext::new_with_state(SessionStateBuilder::from(first_session.state()).build());
    first_session.sql("CREATE VIEW seen AS SELECT DISTINCT query_id FROM skew_keys()").await?;
    for _ in 0..3 {
        run_query(&first_session, HOT_WINDOW).await?;
    }
    let ids = "SELECT array_agg(query_id ORDER BY query_id) FROM seen";
    for _ in 0..2 {
        assert!(format_query_result(&first_session, ids).await?.contains("[2, 3]"));
    }
    assert!(!format_query_result(&second_session, ids).await?.contains("[2"));
    run_query(&second_session, HOT_WINDOW).await?;
    assert!(
        format_query_result(&second_session, ids).await?.contains("| [1]")
            && format_query_result(&first_session, ids).await?.contains("[2, 3]")
    );
    Ok(())
}

async fn prometheus_metrics_update_during_a_query() -> Result<()> {
    let (collector, mut builder) =
        (Arc::<SkewCollector>::default(), create_builder_revealing_keys());
    builder.config().get_or_insert_default().set_extension(Arc::clone(&collector));
    let session = session::create_session_from(builder, &OBSERVE_SETTINGS).await?;
    let assert_metrics_contain = |lines: &[&str]| {
        let metrics = collector.render();
        assert!(
            lines.iter().all(|line| metrics.contains(line)) && !metrics.contains("tenant"),
            "{metrics}"
        );
    };
    register_slow_table(&session, 3600)?;
    let mut rows = session.sql("SELECT key FROM scripted").await?.execute_stream().await?;
    rows.try_next().await?;
    assert_metrics_contain(&["running_queries 1", "input_records_total 1000"]);
    drop(rows);
    run_query(&session, HOT_WINDOW).await?;
    assert_metrics_contain(&[
        "running_queries 0",
        "input_records_total 3000",
        "queries_total{status=\"cancelled\"} 1",
        "findings_total{cause=\"hot_key\",handled=\"false\"} 1",
    ]);
    Ok(())
}
