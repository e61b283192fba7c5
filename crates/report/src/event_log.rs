//! Formats the report as a Spark event log, for Spark's History Server and compatible tools.
//!
//! A query is an application with one job, on one executor. The log holds no key values.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::{Metrics, Report, Stage, Status, Task};

/// The release of Spark whose format is followed.
const SPARK_VERSION: &str = "4.0.0";
const EXECUTOR_ID: &str = "driver";
const HOST: &str = "localhost";

impl Report {
    /// Returns the report as JSON lines. Spark expects it in a file named `app_id`.
    pub fn to_event_log(&self, app_id: &str, app_name: &str) -> String {
        let (start, end) = (self.start_time, self.start_time + self.duration());
        let mut events = vec![
            format_event("LogStart", json!({"Spark Version": SPARK_VERSION})),
            format_event(
                "ExecutorAdded",
                json!({"Timestamp": start, "Executor ID": EXECUTOR_ID, "Executor Info":
                    {"Host": HOST, "Total Cores": self.partitions, "Log Urls": {}}}),
            ),
            format_event(
                "EnvironmentUpdate",
                json!({"JVM Information": {}, "Spark Properties": {"spark.app.name": app_name},
                    "Hadoop Properties": {}, "System Properties": {}, "Classpath Entries": {}}),
            ),
            format_event(
                "ApplicationStart",
                json!({"App Name": app_name, "App ID": app_id, "Timestamp": start, "User": "datafusion"}),
            ),
            format_event(
                "JobStart",
                json!({"Job ID": 0, "Submission Time": start, "Properties": {},
                    "Stage Infos": self.stages.iter().map(|stage| build_stage_info(stage, start)).collect_vec(),
                    "Stage IDs": self.stages.iter().map(|stage| stage.stage_id).collect_vec()}),
            ),
        ];
        let mut task_ids = 0..;
        for stage in &self.stages {
            let info = build_stage_info(stage, start);
            events.push(format_event(
                "StageSubmitted",
                json!({"Stage Info": info, "Properties": {}}),
            ));
            for (task, id) in stage.tasks.iter().zip(&mut task_ids) {
                events.extend(format_task_events(stage, task, id, start));
            }
            let mut info = info;
            info["Completion Time"] = (start + stage.get_time_range().end).into();
            events.push(format_event("StageCompleted", json!({"Stage Info": info})));
        }
        let result = match self.status {
            Status::Succeeded => json!({"Result": "JobSucceeded"}),
            other => json!({"Result": "JobFailed",
                "Exception": {"Message": format!("status: {other}"), "Stack Trace": []}}),
        };
        events.push(format_event(
            "JobEnd",
            json!({"Job ID": 0, "Completion Time": end, "Job Result": result}),
        ));
        events.push(format_event("ApplicationEnd", json!({"Timestamp": end})));
        events.concat()
    }
}

/// Formats one line of the log. Spark filters lines by prefix, so the event's name must come first.
fn format_event(name: &str, fields: Value) -> String {
    format!("{{\"Event\":\"SparkListener{name}\",{}\n", &fields.to_string()[1..])
}

fn build_stage_info(stage: &Stage, query_start_millis: u64) -> Value {
    json!({
        "Stage ID": stage.stage_id, "Stage Attempt ID": 0, "Stage Name": stage.name,
        "Number of Tasks": stage.tasks.len(), "RDD Info": [], "Parent IDs": [], "Accumulables": [],
        "Details": format!("{}: {}", stage.strategy, stage.reason),
        "Submission Time": query_start_millis + stage.get_time_range().start, "Resource Profile Id": 0,
    })
}

/// Formats the `TaskStart` and `TaskEnd` events of `task`.
fn format_task_events(
    stage: &Stage,
    task: &Task,
    task_id: u64,
    query_start_millis: u64,
) -> [String; 2] {
    let launch_millis = query_start_millis + task.launch_offset;
    let attempt = task.attempts.map_or(0, |attempts| attempts.saturating_sub(1));
    let build_task_info = |finish_millis: u64| {
        json!({"Stage ID": stage.stage_id, "Stage Attempt ID": 0, "Task Info": {
            "Task ID": task_id, "Index": task.index, "Attempt": attempt, "Partition ID": task.index,
            "Launch Time": launch_millis, "Executor ID": EXECUTOR_ID, "Host": HOST,
            "Locality": "PROCESS_LOCAL", "Speculative": false, "Getting Result Time": 0,
            "Finish Time": finish_millis, "Failed": false, "Killed": false, "Accumulables": [],
        }})
    };
    let writes_shuffle = stage.exchange.shuffle_records_written > 0;
    let mut end = build_task_info(launch_millis + task.metrics.duration);
    end["Task Type"] = if writes_shuffle { "ShuffleMapTask" } else { "ResultTask" }.into();
    end["Task End Reason"] = json!({"Reason": "Success"});
    end["Task Metrics"] = build_task_metrics(&task.metrics);
    [format_event("TaskStart", build_task_info(0)), format_event("TaskEnd", end)]
}

fn build_task_metrics(task: &Metrics<u64>) -> Value {
    let (read, write) = (&task.shuffle_read_metrics, &task.shuffle_write_metrics);
    json!({
        "Executor Deserialize Time": 0, "Executor Deserialize CPU Time": 0,
        "Executor Run Time": task.executor_run_time, "Executor CPU Time": task.executor_cpu_time,
        "Peak Execution Memory": task.peak_execution_memory,
        "Result Size": 0, "JVM GC Time": 0, "Result Serialization Time": 0,
        "Memory Bytes Spilled": task.memory_bytes_spilled,
        "Disk Bytes Spilled": task.disk_bytes_spilled,
        "Shuffle Read Metrics": {
            "Remote Blocks Fetched": 0, "Local Blocks Fetched": u64::from(read.read_records > 0),
            "Fetch Wait Time": read.fetch_wait_time, "Remote Bytes Read": 0,
            "Remote Bytes Read To Disk": 0, "Local Bytes Read": read.read_bytes,
            "Total Records Read": read.read_records,
        },
        "Shuffle Write Metrics": {
            "Shuffle Bytes Written": write.write_bytes, "Shuffle Write Time": write.write_time,
            "Shuffle Records Written": write.write_records,
        },
        "Input Metrics": {
            "Bytes Read": task.input_metrics.bytes_read,
            "Records Read": task.input_metrics.records_read,
        },
        "Output Metrics": {
            "Bytes Written": task.output_metrics.bytes_written,
            "Records Written": task.output_metrics.records_written,
        },
        "Updated Blocks": [],
    })
}
