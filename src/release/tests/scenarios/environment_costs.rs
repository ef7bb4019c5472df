//! How many runs, decisions and writes environments cost.

use std::cell::Cell;

use serde_json::json;

use super::support::environments::{calendar, gated, go_to_hour, stage};
use super::support::hub::TestHub;
use super::support::users::assert_has;
use crate::api::RunPhase;

#[test]
fn an_entry_on_a_worker_with_one_slot_replaces_no_run() {
    let mut hub = TestHub::with_calendar(gated());
    hub.apply_worker("us", json!({"maxConcurrentRuns": 1}));
    stage(&mut hub, "v1 v2 v3");
    hub.approve("v3", "ann");
    assert_eq!((&*hub.running(), hub.created_runs.len()), ("v3 deploy", 7));
}

#[test]
fn the_decisions_of_an_entry_grow_in_step_with_the_candidates_that_it_supersedes() {
    let decisions_for = |candidates: usize| {
        let mut hub = TestHub::with_calendar(calendar(json!({"window": {"hours": [{"from": 20, "to": 22}]}})));
        (1..=candidates).for_each(|number| stage(&mut hub, &format!("v{number}")));
        hub.second = 20 * 3600;
        let decisions = Cell::new(0);
        hub.settle_until(|_| {
            decisions.set(decisions.get() + 1);
            false
        });
        assert_eq!(hub.running(), format!("v{candidates} deploy"));
        decisions.get()
    };
    let (few, many) = (decisions_for(20), decisions_for(60));
    assert!(many < few * 7 / 2, "{few} decisions for 20 candidates, and {many} for 60");
}

#[test]
fn forty_names_with_ten_candidates_each_leave_the_hub_silent() {
    let mut hub = TestHub::with_calendar(json!({
        "environments": [{"name": "production", "approval": "Required", "window": {"hours": [{"from": 0, "to": 16}]}}],
        "pipelines": [{"name": "build"}, {"name": "deploy", "environment": "production"}],
    }));
    let names = Vec::from_iter((0..400).map(|number| format!("r{number}")));
    for (number, name) in names.iter().enumerate() {
        hub.create("team", name, json!({"releaseName": format!("service-{}", number % 40)}));
        hub.end_stage_with(name, "build", RunPhase::Succeeded, json!({}));
    }
    assert!(names.iter().all(|name| hub.wait(name).starts_with("Approval")));
    let before = (hub.writes, hub.sent_requests.len(), hub.created_runs.len());
    (8..16).for_each(|hour| go_to_hour(&mut hub, hour));
    assert_eq!((hub.writes, hub.sent_requests.len(), hub.created_runs.len()), before);
}

#[test]
fn a_retried_rollout_that_waits_for_its_soak_outside_the_environment_is_silent() {
    let mut hub = TestHub::with_calendar(json!({
        "environments": [{"name": "production", "placement": "p"}],
        "pipelines": [{"name": "deploy", "environment": "production"}],
    }));
    let us_first = json!([{"cluster": "eu"}, {"cluster": "us", "preferences": {"priority": 1}}]);
    hub.apply_policy(json!({"schedulingMode": "Duplicate", "placement": us_first, "rollout": {"soak": "30m"}}));
    hub.merge("v1", &[]);
    hub.end_run("v1", "us", RunPhase::Succeeded);
    hub.act("v1", "Cancel", json!({})).unwrap();
    hub.act("v1", "Retry", json!({})).unwrap();
    assert_has(hub.wait("v1"), "Soaking");

    let writes = hub.writes;
    hub.settle();
    assert_eq!(hub.writes, writes);
}
