//! Tests of which releases history keeps, and of how the work in one bucket is paced.

mod finalizers_and_revisions;
mod previous;
mod retired;
mod shared_calendars;

use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::messages::{Input, Job, Operation, ReconcileKey, Reply};
use super::state::BackupController;
use crate::api::{BackupBucket, BackupSchedule, StorageFault};
use crate::backup::StorageError;
use crate::runtime::controller::Controller;
use crate::runtime::object::Version;
use crate::runtime::watch::Change;

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn listed<T: DeserializeOwned>(objects: &[Value]) -> Change<T> {
    Change::Listed(objects.iter().map(|object| serde_json::from_value(object.clone()).unwrap()).collect(), Version(1))
}

fn object(name: &str, spec: Value) -> Value {
    json!({"metadata": {"namespace": "team", "name": name, "uid": name, "resourceVersion": "1"}, "spec": spec})
}

/// `a3` is the third release named `a`, and finished at second 3.
fn release(name: &str, phase: &str, edit: Value) -> Value {
    let (series, number) = name.split_at(1);
    let (number, mut release) =
        (number.parse::<i64>().unwrap(), object(name, json!({"calendar": "shop", "releaseName": series})));
    let finished =
        json!({"type": "Finished", "status": "True", "reason": "", "message": "", "lastTransitionTime": at(number)});
    release["status"] = json!({
        "phase": phase, "key": name, "releaseName": series, "sequence": number, "time": at(number),
        "conditions": [finished],
    });
    json_patch::merge(&mut release, &edit);
    release
}

fn completed(names: &str) -> Vec<Value> {
    names.split(' ').map(|name| release(name, "Completed", json!({}))).collect()
}

fn controller_with(mut calendar: Value, releases: &[Value], others: &[(&str, Value)]) -> BackupController {
    let of = |kind: &str| {
        others.iter().filter(|(its, _)| *its == kind).map(|(_, object)| object.clone()).collect::<Vec<_>>()
    };
    calendar["pipelines"] = json!([{"name": "s", "rollback": calendar["undo"], "rollbackRef": calendar["undoRef"]}]);
    let revision_use = super::revisions::RevisionUse::new(std::time::Duration::from_hours(1));
    let mut controller = BackupController { revision_use, ..BackupController::default() };
    let inputs = [
        Input::Buckets(listed(&of("bucket"))),
        Input::Secrets(listed(&of("secret"))),
        Input::Retired(listed(&of("retired"))),
        Input::BackupSchedules(listed(&of("backups"))),
        Input::ReleaseSchedules(listed(&of("schedule"))),
        Input::Calendars(listed(&[object("shop", calendar)])),
        Input::Releases(listed(releases)),
        Input::Groups(listed(&of("group"))),
        Input::Actions(listed(&of("action"))),
        Input::Reports(listed(&[])),
        Input::Revisions(listed(&of("revision"))),
        Input::DeploymentRecords(listed(&of("deployment"))),
    ];
    inputs.into_iter().for_each(|input| drop(controller.observe(input, at(0))));
    controller
}

/// Completes the operations that are due at that second. Those that `is_slow` picks stay in flight, and are returned.
fn run_operations(
    controller: &mut BackupController,
    second: i64,
    mut is_slow: impl FnMut(&Operation) -> bool,
) -> Vec<(ReconcileKey, Operation)> {
    static VERSION: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(2);
    let version = || Some(VERSION.fetch_add(1, std::sync::atomic::Ordering::Relaxed).to_string());
    let mut slow = Vec::new();
    while let Some(jobs) = controller.decide(at(second)) {
        let Some(Job::Perform(key, operation)) = jobs.into_iter().next() else { continue };
        let reply = match operation {
            operation if is_slow(&operation) => {
                slow.push((key, operation));
                continue;
            }
            Operation::WriteBucketStatus(seen, status) => {
                let mut bucket = BackupBucket { status: Some(*status), ..(*seen).clone() };
                bucket.metadata.resource_version = version();
                Reply::Bucket(Arc::new(bucket))
            }
            Operation::WriteScheduleStatus(seen, status) => {
                let mut schedule = BackupSchedule { status: Some(*status), ..(*seen).clone() };
                schedule.metadata.resource_version = version();
                Reply::Schedule(Arc::new(schedule))
            }
            _ => Reply::Nothing,
        };
        controller.observe(Input::Finished(key, Ok(reply)), at(second));
    }
    slow
}

fn deleted(mut controller: BackupController, second: i64) -> String {
    let mut names = Vec::new();
    run_operations(&mut controller, second, |operation| {
        if let Operation::DeleteRelease(_, record) = operation {
            names.push(record.release.name_any());
        }
        false
    });
    names.sort();
    names.join(" ")
}

#[test]
fn a_release_is_deleted_once_it_is_past_keep_or_ttl() {
    let cases = [
        (Value::Null, ""),
        (json!({}), ""),
        (json!({"keep": 3}), "a1 a2"),
        (json!({"keep": 0}), "a1 a2 a3"),
        (json!({"ttl": "9s"}), "a1"),
        (json!({"keep": 4, "ttl": "8s"}), "a1 a2"),
        (json!({"keep": 0, "bucket": "missing"}), ""),
    ];
    for (history, expected) in cases {
        assert_eq!(
            deleted(controller_with(json!({"history": history}), &completed("a1 a2 a3 a4 b5"), &[]), 10),
            expected,
            "{history}"
        );
    }
}

#[test]
fn a_release_that_may_still_be_needed_is_not_deleted() {
    let overtaken = json!({"status": {"overtakenBy": "a3"}});
    let binding = json!([{"name": "a", "release": "a1", "key": "a1", "sequence": 1, "fixed": true}]);
    let in_group = json!({"status": {"group": {"name": "g", "number": 1}}});
    let group = |phase| {
        let mut group = object("g", json!({"calendar": "shop", "group": "g", "number": 1}));
        group["status"] = json!({"phase": phase});
        vec![("group", group)]
    };
    let first = |edit: Value| [vec![release("a1", "Completed", edit)], completed("a2 a3")].concat();
    let with = |extra: Value| [completed("a1 a2 a3"), vec![extra]].concat();
    let cases = [
        ("an open group's member", first(in_group.clone()), group("Running"), "a2"),
        ("a finished group's member", first(in_group), group("Completed"), "a1 a2"),
        ("tracked", first(json!({"metadata": {"annotations": {"argocd.argoproj.io/tracking-id": "x"}}})), vec![], "a2"),
        ("the latest by its time", first(json!({"status": {"time": at(9)}})), vec![], "a2"),
        (
            "owing a rollback",
            first(json!({"status": {"rollbacksOwed": [{"stage": "s", "template": "t", "cluster": "c"}]}})),
            vec![],
            "a2",
        ),
        (
            "owing a finally stage",
            first(json!({"status": {"ending": {"outcome": "Completed", "owed": ["teardown"]}}})),
            vec![],
            "a2",
        ),
        (
            "acted on",
            completed("a1 a2 a3"),
            vec![("action", object("x", json!({"release": "a1", "action": "Retry", "by": "ann"})))],
            "a2",
        ),
        ("a predecessor", with(release("b4", "Running", json!({"status": {"runAfter": binding}}))), vec![], "a2"),
        ("a possible one", with(release("b4", "Pending", json!({"spec": {"runAfter": [{"name": "a"}]}}))), vec![], ""),
        ("the last that completed", with(release("a4", "Failed", json!({}))), vec![], "a1 a2"),
    ];
    for (case, releases, others, expected) in cases {
        assert_eq!(
            deleted(controller_with(json!({"history": {"keep": 0}}), &releases, &others), 10),
            expected,
            "{case}"
        );
    }
    let series = [
        release("a1", "Completed", overtaken.clone()),
        release("a2", "Completed", overtaken),
        release("a3", "Completed", json!({})),
    ];
    for (field, rollback) in [("undo", json!("undo")), ("undoRef", json!({"name": "deploy"}))] {
        let controller = controller_with(json!({"history": {"keep": 0}, field: rollback}), &series, &[]);
        assert_eq!(deleted(controller, 10), "a1", "what a rollback goes back to, with {field}");
    }
}

#[test]
fn the_newest_release_in_an_environment_stays_even_if_it_is_superseded() {
    let production = |more: Value| {
        let mut entry = json!({"name": "production", "entered": at(1)});
        json_patch::merge(&mut entry, &more);
        json!([{"name": "staging", "entered": at(1), "overtakenBy": "a3"}, entry])
    };
    let cases = [
        (json!({"environments": production(json!({}))}), "a2"),
        (json!({"environments": production(json!({"overtakenBy": "a3"}))}), "a1 a2"),
        (json!({"environments": production(json!({"entered": null}))}), "a1 a2"),
        (json!({"environments": production(json!({})), "overtakenBy": "a3"}), "a1 a2"),
    ];
    for (status, expected) in cases {
        let releases = [vec![release("a1", "Superseded", json!({"status": status}))], completed("a2 a3")].concat();
        assert_eq!(deleted(controller_with(json!({"history": {"keep": 0}}), &releases, &[]), 10), expected, "{status}");
    }
}

#[test]
fn a_schedules_limits_count_its_own_releases_by_outcome() {
    let own = json!({"metadata": {"labels": {"yardmaster.dev/schedule": "a", "app.kubernetes.io/instance": "chart"}}});
    let phases = ["Failed", "Cancelled", "Completed", "Completed", "Completed", "Completed"];
    let mut releases: Vec<_> =
        (2..).zip(phases).map(|(number, phase)| release(&format!("a{number}"), phase, own.clone())).collect();
    releases.extend([
        release("a1", "Completed", json!({})),
        release("b1", "Failed", own),
        release("b2", "Completed", json!({})),
    ]);
    let schedule = object("a", json!({"schedule": "@daily", "eventTemplate": {"spec": {"calendar": "shop"}}}));
    assert_eq!(deleted(controller_with(json!({}), &releases, &[("schedule", schedule)]), 10), "a2 a4");
}

fn cluster_scoped(name: &str, spec: Value) -> Value {
    let metadata = json!({
        "name": name, "resourceVersion": "1", "generation": 1, "creationTimestamp": at(0),
        "finalizers": ["yardmaster.dev/bucket"],
    });
    json!({"metadata": metadata, "spec": spec})
}

fn disk() -> (&'static str, Value) {
    ("bucket", cluster_scoped("disk", json!({"provider": {"type": "filesystem", "path": "/disk"}})))
}

#[test]
fn a_backlog_is_archived_a_few_at_a_time_waits_after_a_failure_and_ends_idle() {
    let mut controller =
        controller_with(json!({"history": {"bucket": "disk"}}), &completed("a1 a2 a3 a4 a5 a6 a7 a8 a9"), &[disk()]);
    let is_archive = |operation: &Operation| matches!(operation, Operation::Archive(..));
    let in_flight = run_operations(&mut controller, 10, is_archive);
    assert_eq!(in_flight.len(), 4);
    for (key, _) in in_flight {
        controller.observe(
            Input::Finished(key, Err(StorageError::new(StorageFault::Unreachable, "down".into()).into())),
            at(10),
        );
    }
    assert!(
        run_operations(&mut controller, 10, |operation| !matches!(operation, Operation::WriteBucketStatus(..)))
            .is_empty()
    );

    let mut archived = 0;
    run_operations(&mut controller, 60, |operation| (archived += usize::from(is_archive(operation)), false).1);

    assert_eq!((archived, controller.next_due()), (9, None));
}

#[test]
fn jobs_in_one_bucket_run_one_at_a_time_and_each_runs_once_for_all_its_missed_slots() {
    let (hourly, is_a_job) = (json!({"schedule": "@hourly"}), |operation: &Operation| {
        matches!(operation, Operation::RunScheduledJob { .. })
    });
    let schedule =
        |name| ("backups", cluster_scoped(name, json!({"bucket": "disk", "backup": hourly, "check": hourly})));
    let (mut controller, mut done) =
        (controller_with(json!({}), &[], &[disk(), schedule("one"), schedule("other")]), 0);
    while let [(key, _)] = &run_operations(&mut controller, 3 * 3600, is_a_job)[..] {
        controller.observe(Input::Finished(key.clone(), Ok(Reply::JobEnded(Ok(String::new())))), at(3 * 3600));
        done += 1;
    }
    assert_eq!((done, controller.next_due()), (4, Some(at(4 * 3600))));
}
