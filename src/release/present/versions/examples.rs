//! The history of the name `cart` for tests, from one line of text.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::history::{NameHistory, histories};
use crate::api::{DeploymentRecord, ReleaseCalendarSpec, ReleaseEvent, StageState, StageStatus};
use crate::release::model::completed_runs::CompletedRuns;
use crate::release::model::deployments::updated_record;

/// The start of that day of January 2027.
pub fn day(number: i64) -> Timestamp {
    "2026-12-31T00:00:00Z".parse::<Timestamp>().unwrap() + SignedDuration::from_hours(24 * number)
}

/// `build`, `preview` in staging, and then `migrate` and `deploy` in production, which needs approval.
pub fn calendar() -> ReleaseCalendarSpec {
    let stages = json!([
        {"name": "build"},
        {"name": "preview", "environment": "staging"},
        {"name": "migrate", "environment": "production", "goBackPolicy": "Skip"},
        {"name": "deploy", "environment": "production", "rollback": "undo"},
    ]);
    let environments = json!([{"name": "staging"}, {"name": "production", "approval": "Required"}]);
    serde_json::from_value(json!({"pipelines": stages, "environments": environments})).unwrap()
}

/// Releases with `;` between them. The nth is called `cart-n`, has version n, and runs on day n. Each has the words:
///
/// | Word | Meaning |
/// |---|---|
/// | `eu`, `eu!`, `eu?`, `eu~` | `deploy` completed, failed, runs or was skipped on that worker |
/// | `-eu`, `-eu!` | Its rollback completed, or failed |
/// | `migrate:eu` | `migrate` completed there. Without this, its `when` is false. |
/// | `import:eu` | The release is imported, and that worker has it |
/// | `back:1` | It goes back to that release, and pins production |
/// | `version:1`, `approved`, `single` | Another version; an approval for production; a `Single` policy |
/// | `building`, `wait:Reason`, `wait:Reason/digest` | It is still at `build`, or waits at `deploy` |
///
/// The record has every release that has ended.
pub fn history(text: &str) -> NameHistory {
    let releases = Vec::from_iter((1..).zip(text.split(';')).map(|(number, text)| Arc::new(release(number, text))));
    let add = |stored: Option<DeploymentRecord>, release: &Arc<ReleaseEvent>| {
        updated_record(stored.as_ref(), &CompletedRuns::own(release), |_| false).or(stored)
    };
    let mut record = releases.iter().filter(|release| release.is_settled()).fold(None, add);
    if let Some((record, back)) = record.as_mut().zip(releases.iter().rfind(|release| release.goes_back())) {
        let status = back.status.as_ref().unwrap();
        let pin = json!({
            "environment": "production", "stages": ["migrate", "deploy"], "release": status.key, "key": status.key,
            "version": status.version, "by": "ann", "time": status.first_seen,
        });
        record.spec.pins.push(serde_json::from_value(pin).unwrap());
    }
    histories(Vec::from_iter(record.map(Arc::new)), releases).remove(0)
}

pub fn without_releases(history: &NameHistory) -> NameHistory {
    NameHistory { releases: Vec::new(), ..history.clone() }
}

fn release(number: i64, text: &str) -> ReleaseEvent {
    let (name, words) = (format!("cart-{number}"), Vec::from_iter(text.split_whitespace()));
    let value_of = |key: &str| words.iter().find_map(|word| word.strip_prefix(key)?.strip_prefix(':'));
    let version = value_of("version").or(value_of("back")).map_or(number.to_string(), str::to_owned);
    let wait = value_of("wait").map(|it| it.split_once('/').map_or((it, None), |(reason, it)| (reason, Some(it))));
    let phase = match () {
        () if wait.is_some() || text.contains("building") || text.contains('?') => "Running",
        () if text.contains('!') => "Failed",
        () => "Completed",
    };
    let mut spec =
        json!({"calendar": "shop", "releaseName": "cart", "params": [{"name": "version", "value": version}]});
    let mut status = json!({
        "phase": phase, "key": name, "sequence": number, "arrival": number, "firstSeen": day(number),
        "version": version, "pipelineRuns": records(number, &version, &words),
    });
    if let Some(old) = value_of("back").map(|number| format!("cart-{number}")) {
        let order = json!({"time": day(number - 1), "arrival": number - 1, "goBacks": 1});
        spec["goBack"] = json!({"action": "goback", "release": old, "environment": "production"});
        status["goBack"] = json!({"release": old, "environment": "production", "order": order});
    }
    spec["imported"] = json!(value_of("import").map(|_| json!({})));
    if words.contains(&"approved") {
        let gate = "environment/production";
        status["approvals"] =
            json!([{"gate": gate, "stage": "deploy", "digest": "1", "runDigest": "1", "by": ["bob"]}]);
    }
    let metadata = json!({"namespace": "team", "name": name, "creationTimestamp": day(number)});
    let mut release: ReleaseEvent =
        serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap();
    let status = release.status.as_mut().unwrap();
    if words.contains(&"single") {
        let placement = json!({
            "stage": "deploy", "policy": "any", "mode": "Single", "replicas": 1, "decisions": 1, "explanation": "",
            "inputs": crate::api::PlacementInputs::default(),
        });
        status.execution.placements.push(serde_json::from_value(placement).unwrap());
    }
    for stage in calendar().pipelines {
        let waiting = wait.filter(|_| stage.name == "deploy");
        let waiting = waiting.map(|(reason, digest)| json!({"reason": reason, "message": "", "digest": digest}));
        status.stages.push(StageStatus {
            state: StageState::of(&status.execution, status.phase, &stage.name, waiting.is_some()),
            waiting: waiting.map(|it| serde_json::from_value(it).unwrap()),
            has_rollback: stage.rollback.is_some(),
            name: stage.name,
            environment: stage.environment,
            state_in_group: None,
            needs: None,
            finally: false,
            verify: false,
        });
    }
    release
}

fn records(number: i64, version: &str, words: &[&str]) -> Vec<Value> {
    let has = |prefix: &str| words.iter().any(|word| word.starts_with(prefix));
    let run = |stage: &str, worker: &str, status: &str| {
        let mut record = json!({"pipeline": stage, "attempt": 1, "cluster": worker, "status": status});
        (record["uid"], record["revision"]) = (json!("1"), json!("first"));
        record
    };
    let skip = |stage: &str, worker: &str, reason: &str| {
        let mut record = run(stage, worker, "Skipped");
        (record["uid"], record["reason"]) = (Value::Null, json!(reason));
        record
    };
    if has("building") {
        return vec![run("build", "ci", "Running")];
    }
    let mut records = match has("back:") || has("import:") {
        true => vec![skip("build", "", "RanBefore"), skip("migrate", "", "NotNeeded")],
        false if has("migrate:") => vec![run("build", "ci", "Completed")],
        false => vec![run("build", "ci", "Completed"), skip("migrate", "", crate::api::end_reasons::CONDITION_FALSE)],
    };
    records[0]["results"] = json!({"image": format!("cart:{version}")});
    let is_a_run = |word: &&&str| !word.contains(':') && !["approved", "single"].contains(*word);
    let worker_of = |word: &str| word.trim_matches(['-', '!', '?', '~']).to_owned();
    let workers = BTreeSet::from_iter(words.iter().filter(is_a_run).map(|word| worker_of(word)));
    records.extend(words.iter().filter_map(|word| Some(run("migrate", word.strip_prefix("migrate:")?, "Completed"))));
    records.extend(words.iter().filter_map(|word| Some(skip("deploy", word.strip_prefix("import:")?, "Imported"))));
    for word in words.iter().filter(is_a_run) {
        let worker = worker_of(word);
        let mut record = match word.chars().last() {
            Some('!') => run("deploy", &worker, "Failed"),
            Some('?') => run("deploy", &worker, "Running"),
            Some('~') => skip("deploy", &worker, "Skipped"),
            _ => run("deploy", &worker, "Completed"),
        };
        if word.starts_with('-') {
            (record["pipeline"], record["rollbackOf"]) = (json!("undo"), json!("deploy"));
        } else if workers.len() > 1 && !has("single") {
            record["replica"] = json!(workers.iter().position(|it| *it == worker));
            record["replicas"] = json!(workers.len());
        }
        records.push(record);
    }
    for (hour, record) in (1..).zip(&mut records) {
        record["environment"] = json!((record["pipeline"] != "build").then_some("production"));
        let end = day(number) + SignedDuration::from_hours(hour);
        record["observedTime"] = json!((record["status"] != "Running").then_some(end));
    }
    records
}
