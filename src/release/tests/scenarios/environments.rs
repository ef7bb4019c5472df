//! Releases of one name that take turns in each environment.

use serde_json::{Value, json};

use super::support::environments::{calendar, gated, go_to_hour, stage};
use super::support::hub::TestHub;
use super::support::objects::from_json;
use super::support::users::assert_has;
use crate::api::Phase;

#[test]
fn one_release_builds_while_one_is_in_staging_and_one_in_production() {
    let mut hub = TestHub::with_calendar(calendar(json!({})));
    stage(&mut hub, "v7");
    ["v8", "v9"].into_iter().for_each(|name| hub.merge(name, &[]));
    hub.complete("v8", "build");
    assert_eq!(hub.running(), "v7 deploy, v8 preview, v9 build");
    assert!(hub.unfinished_runs().contains(&"v7 deploy us".to_owned()));
    hub.complete("v9", "build");
    assert_eq!(hub.wait("v9"), "Turn: release v8 is in environment staging");
    hub.complete("v8", "preview");
    assert_eq!(
        (&*hub.running(), &*hub.wait("v8")),
        ("v7 deploy, v9 preview", "Turn: release v7 is in environment production")
    );
}

#[test]
fn the_newest_approved_candidate_goes_and_supersedes_only_the_older_ones() {
    let mut hub = TestHub::with_calendar(calendar(
        json!({"approval": "Required", "window": {"hours": [{"from": "09:30", "to": 16}]}}),
    ));
    stage(&mut hub, "v1");
    hub.approve("v1", "ann");
    stage(&mut hub, "v2 v3");
    hub.approve("v2", "ann");
    assert_has(
        hub.wait("v1"),
        "WindowClosed: the window of environment production is closed until Thu 1970-01-01 09:30",
    );
    go_to_hour(&mut hub, 10);
    assert_eq!((&*hub.running(), hub.phase("v1")), ("v2 deploy", Phase::Superseded));
    assert_has(hub.condition("v1", "Ready"), "superseded by v2");
    assert_has(hub.wait("v3"), "Approval: environment production, with stage deploy on us, needs 1 approval");
    assert_eq!(
        (hub.status("v1")["overtakenBy"].take(), hub.status("v2")["overtakenBy"].take()),
        (json!("v2"), Value::Null)
    );
}

#[test]
fn the_newest_goes_when_one_event_lets_several_enter() {
    let mut hub = TestHub::with_calendar(calendar(json!({})));
    ["v1", "v2"].into_iter().for_each(|name| hub.merge(name, &[]));
    let mut paused = calendar(json!({}));
    paused["paused"] = json!(true);
    hub.edit_calendar(paused);
    ["v1", "v2"].into_iter().for_each(|name| hub.complete(name, "build"));
    hub.edit_calendar(calendar(json!({})));
    assert_eq!((&*hub.running(), hub.phase("v1")), ("v2 preview", Phase::Superseded));
}

#[test]
fn a_newer_release_that_is_paused_or_not_expedited_keeps_nobody_out() {
    let window = json!({"window": {"hours": [{"from": 9, "to": 16}]}});
    let mut hub = TestHub::with_calendar(calendar(window));
    stage(&mut hub, "v1 v2 v3");
    hub.act("v1", "Expedite", json!({})).unwrap();
    hub.complete("v1", "deploy");
    hub.edit_release("v3", |release| release.spec.paused = true);
    go_to_hour(&mut hub, 9);
    assert_eq!(hub.running(), "v2 deploy");
}

#[test]
fn a_release_enters_only_once_all_that_the_environment_needs_is_done() {
    let stages = json!([
        {"name": "scan"},
        {"name": "migrate", "needs": [], "environment": "prod", "afterPolicy": "Ignore"},
        {"name": "deploy", "needs": ["migrate", "scan"], "environment": "prod"},
    ]);
    let mut hub = TestHub::with_calendar(json!({"environments": [{"name": "prod"}], "pipelines": stages}));
    hub.merge("v1", &[]);
    assert_eq!(hub.running(), "v1 scan");
    hub.edit_release("v1", |release| release.spec.run_after = from_json(json!([{"name": "payments"}])));
    hub.complete("v1", "scan");
    assert_eq!(hub.stages("v1"), "scan:Completed migrate:PredecessorNotFound deploy:NotStarted");
}

#[test]
fn a_sequential_environment_takes_every_release_even_one_that_builds_slowly() {
    let mut hub = TestHub::with_calendar(calendar(json!({"order": "Sequential"})));
    ["v1", "v2", "v3"].into_iter().for_each(|name| hub.merge(name, &[]));
    ["v3", "v2"].into_iter().for_each(|name| hub.complete(name, "build"));
    assert_has(hub.wait("v3"), "Turn: release v2 goes first in environment staging");
    hub.complete("v1", "build");
    ["v1", "v2", "v3"].into_iter().for_each(|name| hub.complete(name, "preview"));
    ["v1", "v2", "v3"].into_iter().for_each(|name| hub.complete(name, "deploy"));
}

#[test]
fn a_finally_stage_runs_in_an_environment_only_for_its_newest_release_and_keeps_others_out() {
    let mut spec = gated();
    spec["finally"] =
        json!([{"name": "tidy", "environment": "staging"}, {"name": "unlock", "environment": "production"}]);
    let mut hub = TestHub::with_calendar(spec);
    stage(&mut hub, "v1 v2");
    hub.act("v1", "Cancel", json!({})).unwrap();
    assert_has(hub.stages("v1"), "tidy:Skipped unlock:Skipped");
    hub.act("v2", "Cancel", json!({})).unwrap();
    hub.merge("v3", &[]);
    hub.complete("v3", "build");
    assert_eq!(hub.running(), "v2 tidy");
    hub.complete("v2", "tidy");
    assert_eq!(hub.running(), "v3 preview");
}

#[test]
fn a_release_cannot_choose_its_own_worker_and_the_calendar_can() {
    let mut spec = calendar(json!({}));
    spec["params"] = json!([{"name": "_cluster", "value": "eu"}, {"name": "_cluster_preview", "value": "us"}]);
    let mut hub = TestHub::with_calendar(spec);
    hub.merge("v1", &[("_cluster_deploy", "eu")]);
    assert_has(hub.wait("v1"), "InvalidParams: the calendar has environments");
    hub.merge("v2", &[]);
    hub.complete("v2", "build");
    assert_eq!(hub.unfinished_runs(), ["v2 preview us"]);
}

#[test]
fn in_a_sequential_environment_a_release_names_the_nearest_that_goes_first() {
    let mut hub = TestHub::with_calendar(calendar(json!({"order": "Sequential"})));
    stage(&mut hub, "v1 v2 v3");
    assert_has(hub.wait("v2"), "release v1 is in environment production");
    assert_has(hub.wait("v3"), "release v2 goes first in environment production");
}
