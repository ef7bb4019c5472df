//! The `DeploymentRecord` of a calendar's shared stages, when the leaders that deployed are deleted.

use serde_json::{Value, json};

use super::support::hub::TestHub;
use super::support::objects::{at_second, from_json, release, run_record, sealed};
use crate::api::{DeploymentRecord, FORMAT, Phase, ReleaseEvent, labels};
use crate::release::controller::input::Input;
use crate::release::controller::job::Job;
use crate::release::model::writes::Write;
use crate::runtime::watch::Change;

fn merged(mut value: Value, changes: &Value) -> Value {
    json_patch::merge(&mut value, changes);
    value
}

fn run_led_by(leader: &str, second: i64) -> Value {
    merged(run_record("deploy", "Completed", json!({})), &json!({"leader": leader, "observedTime": at_second(second)}))
}

fn rollback_led_by(leader: &str, status: &str) -> Value {
    merged(run_led_by(leader, 25), &json!({"pipeline": "undo", "rollbackOf": "deploy", "status": status}))
}

fn member(id: &str) -> Value {
    json!({"name": format!("service-{id}"), "id": id, "key": id})
}

fn deleted_member(id: &str) -> Value {
    merged(member(id), &json!({"gone": true}))
}

fn add_group(hub: &mut TestHub, number: i64, status: Value) {
    let name = format!("g{number}");
    let group = hub.store(json!({
        "metadata": {"namespace": "team", "name": name, "uid": name},
        "spec": {"calendar": "shop", "group": "monday", "number": number},
        "status": merged(json!({"key": name, "phase": "Completed"}), &status),
    }));
    hub.observe(Input::Groups(Change::Applied(group)));
}

fn completed_member(name: &str, group: i64, shared_run: Value) -> ReleaseEvent {
    let mut member = sealed(release(name, &[], json!([merged(shared_run, &json!({"shared": true}))])));
    member.spec.group = Some("monday".into());
    let status = member.status.as_mut().unwrap();
    status.phase = Phase::Completed;
    status.group = from_json(json!({"name": format!("g{group}"), "number": group}));
    member
}

/// The releases in each `DeploymentRecord` that the hub writes after it has seen the release.
fn records_written_after(hub: &mut TestHub, release: ReleaseEvent) -> Vec<String> {
    hub.delayed_writes = Some(Vec::new());
    hub.apply_release(release);
    let mut written = Vec::new();
    for _ in 0..5 {
        hub.settle();
        for job in hub.delayed_writes.iter().flatten() {
            if let Job::Write(_, Write::DeploymentRecord(record), _) = job {
                written.push(Vec::from_iter(record.spec.deployments.iter().map(|it| it.release.as_str())).join(" "));
            }
        }
        hub.finish_delayed_writes();
    }
    written
}

#[test]
fn a_shared_record_keeps_what_a_group_returns_to_though_its_leader_is_deleted() {
    let entry = |name: &str, second| {
        let time = at_second(second);
        let targets = json!([{"stage": "deploy", "cluster": "eu", "time": time}]);
        json!({"release": name, "key": name, "time": time, "arrival": second, "completedRuns": 1, "targets": targets})
    };
    let owed = json!([{"stage": "deploy", "template": "undo", "cluster": "eu"}]);
    let undone = json!([run_led_by("v2", 20), rollback_led_by("other", "Completed")]);
    for (since, expected) in [
        (json!({}), "v3 v2"),
        (json!({"round": 1, "rollbacksOwed": owed}), "v3 v2 v1"),
        (json!({"round": 1, "pipelineRuns": undone}), "v3 v2 v1"),
    ] {
        // v1 and v2 led earlier groups, and are deleted. v3 has just led a third.
        let mut hub = TestHub::new();
        hub.second = 60;
        let deployments = [entry("v2", 20), entry("v1", 10)];
        let record = hub.store(json!({
            "metadata": {"namespace": "team", "name": DeploymentRecord::name_for("shop", "")},
            "spec": {"format": FORMAT, "calendar": "shop", "releaseName": "", "deployments": deployments},
        }));
        hub.observe(Input::DeploymentRecords(Change::Applied(record)));
        let second =
            json!({"members": [deleted_member("v2"), member("other")], "pipelineRuns": [run_led_by("v2", 20)]});
        add_group(&mut hub, 2, merged(second, &since));
        let third = json!({"leader": "v3", "members": [member("v3")], "pipelineRuns": [run_led_by("v3", 30)]});
        add_group(&mut hub, 3, third);

        let written = records_written_after(&mut hub, completed_member("v3", 3, run_led_by("v3", 30)));

        assert_eq!(written, [expected], "after {since}");
    }
}

#[test]
fn a_member_stays_while_it_leads_the_rollback_of_what_a_deleted_leader_deployed() {
    for (status, is_held) in [("Running", true), ("Completed", false)] {
        let mut hub = TestHub::new();
        hub.second = 60;
        let runs = [run_led_by("v1", 10), rollback_led_by("v2", status)];
        let members = [deleted_member("v1"), member("v2")];
        add_group(&mut hub, 1, json!({"leader": "v2", "round": 1, "members": members, "pipelineRuns": runs}));

        hub.apply_release(completed_member("v2", 1, run_led_by("v1", 10)));
        hub.settle();

        assert_eq!(hub.release("v2").has_finalizer(labels::RELEASE_FINALIZER), is_held, "{status}");
    }
}
