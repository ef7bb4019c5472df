//! Builds the objects that scenarios begin with. All are in the namespace `team`.

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::api::{ReleaseCalendar, ReleaseEvent, labels};
use crate::release::model::definition::Definition;
use crate::release::model::writes::ReleaseMetadata;

pub fn from_json<T: DeserializeOwned>(json: Value) -> T {
    serde_json::from_str(&json.to_string()).unwrap()
}

pub fn at_second(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

pub fn params(values: &[(&str, &str)]) -> Value {
    values.iter().map(|(name, value)| json!({"name": name, "value": value})).collect()
}

/// The calendar `shop`, with these params and the stages `build` and `deploy`.
pub fn calendar(values: &[(&str, &str)]) -> ReleaseCalendar {
    let stages = ["build", "deploy"].map(|name| json!({"name": name, "pipelineRef": {"name": name}}));
    let metadata = json!({"namespace": "team", "name": "shop", "resourceVersion": "1"});
    from_json(json!({"metadata": metadata, "spec": {"pipelines": stages, "params": params(values)}}))
}

/// A release of `shop` with these params and run records. Its release name is `service-<name>`.
pub fn release(name: &str, values: &[(&str, &str)], records: Value) -> ReleaseEvent {
    from_json(json!({
        "metadata": {"namespace": "team", "name": name, "uid": name, "resourceVersion": "1"},
        "spec": {"calendar": "shop", "params": params(values)},
        "status": {
            "key": name, "releaseName": format!("service-{name}"), "sequence": 1,
            "firstSeen": "1970-01-01T00:00:00Z", "time": "1970-01-01T00:00:00Z", "pipelineRuns": records,
        },
    }))
}

/// The release as it is once its first run has been claimed, sealed with [`calendar`].
pub fn sealed(mut release: ReleaseEvent) -> ReleaseEvent {
    let (execution, revision) =
        (&mut release.status.as_mut().unwrap().execution, Definition::live(&calendar(&[]), None).name);
    execution.pipeline_runs.iter_mut().for_each(|record| record.revision = Some(revision.clone()));
    execution.revision = Some(revision);
    ReleaseMetadata {
        is_sealed: true,
        is_held: false,
        is_retired: false,
        finalizers: vec![labels::RELEASE_FINALIZER.into()],
    }
    .applied_to(&release)
}

/// The record of a stage's first attempt, on the worker `eu`.
pub fn run_record(stage: &str, status: &str, results: Value) -> Value {
    json!({
        "pipeline": stage, "attempt": 1, "cluster": "eu", "name": "run", "uid": "u", "status": status,
        "results": results,
    })
}
