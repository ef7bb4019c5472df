//! Releases of one name that take turns in each environment.

use std::cell::Cell;
use std::sync::Arc;

use serde_json::{Value, json};

use super::support::hub::TestHub;
use super::support::objects::{at_second, from_json};
use super::support::users::assert_has;
use crate::api::{Phase, RunPhase, TemplateKind};
use crate::release::controller::input::Input;
use crate::release::model::templates::{TemplateSource, Templates};
use crate::runtime::object::Key;
use crate::runtime::object_watch::Lookup;

/// `build`, then `preview` in staging on `eu`, then `migrate` and `deploy` in production on `us`, which has these
/// further fields.
fn calendar(production: Value) -> Value {
    let mut environment = json!({"name": "production", "cluster": "us"});
    json_patch::merge(&mut environment, &production);
    let undo = json!({"name": "undo"});
    json!({
        "environments": [{"name": "staging", "cluster": "eu"}, environment],
        "pipelines": [
            {"name": "build"},
            {"name": "preview", "environment": "staging", "rollbackRef": undo},
            {"name": "migrate", "environment": "production", "when": "has(params.migrate)", "rollbackRef": undo},
            {"name": "deploy", "environment": "production", "rollbackRef": undo},
        ],
    })
}

fn gated() -> Value {
    calendar(json!({"approval": "Required"}))
}

/// Takes each of the releases through staging.
fn stage(hub: &mut TestHub, releases: &str) {
    for name in releases.split(' ') {
        hub.merge(name, &[]);
        hub.complete(name, "build preview");
    }
}

fn amend_version(hub: &mut TestHub, release: &str) {
    hub.act(release, "Amend", json!({"params": [{"name": "version", "value": "amended"}]})).unwrap();
}

/// The clock starts on a Thursday at midnight.
fn go_to_hour(hub: &mut TestHub, hour: i64) {
    hub.second = hour * 3600;
    hub.settle();
}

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
fn a_release_that_is_in_finishes_after_the_window_closes_but_a_retry_enters_again() {
    let mut hub = TestHub::with_calendar(calendar(json!({"window": {"hours": [{"from": 0, "to": 16}]}})));
    hub.merge("v1", &[("migrate", "yes")]);
    hub.complete("v1", "build preview");
    go_to_hour(&mut hub, 17);
    hub.complete("v1", "migrate");
    hub.fail("v1", "deploy");
    hub.act("v1", "Retry", json!({})).unwrap();
    assert_has(hub.wait("v1"), "WindowClosed");
}

#[test]
fn no_condition_skips_the_gate_and_an_amend_before_the_entry_counts() {
    let mut hub = TestHub::with_calendar(gated());
    stage(&mut hub, "v1");
    assert_eq!(hub.stages("v1"), "build:Completed preview:Completed migrate:Skipped deploy:Approval");
    assert_has(hub.act("v1", "Skip", json!({})).unwrap_err(), "needs approval");
    hub.act("v1", "Amend", json!({"params": [{"name": "migrate", "value": "yes"}]})).unwrap();
    assert_eq!(hub.stages("v1"), "build:Completed preview:Completed migrate:Approval deploy:NotStarted");
    hub.approve("v1", "bob");
    hub.complete("v1", "migrate deploy");
}

#[test]
fn one_of_two_approvals_is_not_enough_after_a_stage_that_started_before_an_amend() {
    let policy = json!({"count": 2});
    let in_an_environment = json!({
        "environments": [{"name": "production", "approval": "Required", "approvalPolicy": policy}],
        "pipelines": [{"name": "migrate", "environment": "production"}, {"name": "deploy", "environment": "production"}],
    });
    let in_a_chain = json!({"pipelines": [{"name": "migrate", "approval": "Required", "approvalPolicy": policy}, {"name": "deploy"}]});
    for spec in [in_an_environment, in_a_chain] {
        let mut hub = TestHub::with_calendar(spec);
        hub.merge("v1", &[]);
        ["bob", "cy"].into_iter().for_each(|name| hub.approve("v1", name));
        amend_version(&mut hub, "v1");
        let refusal = hub.act("v1", "Approve", json!({"digest": "old", "by": "bob"})).unwrap_err();
        hub.act("v1", "Approve", json!({"digest": refusal.rsplit(' ').next(), "by": "bob"})).unwrap();
        hub.complete("v1", "migrate");
        assert_has(hub.wait("v1"), "needs 2 approvals, has 1 (from bob)");
        hub.approve("v1", "cy");
        assert_eq!(hub.running(), "v1 deploy");
    }
}

#[test]
fn the_digest_that_a_stage_shows_can_be_approved_while_a_stage_beside_it_runs() {
    let stages = json!([
        {"name": "assets", "environment": "production"},
        {"name": "migrate", "needs": [], "environment": "production"},
        {"name": "deploy", "environment": "production"},
    ]);
    let environments = json!([{"name": "production", "approval": "Required"}]);
    let mut hub = TestHub::with_calendar(json!({"environments": environments, "pipelines": stages}));
    hub.merge("v1", &[]);
    hub.approve("v1", "bob");
    amend_version(&mut hub, "v1");
    hub.complete("v1", "migrate");
    hub.approve("v1", "bob");
    assert_eq!(hub.running(), "v1 assets, v1 deploy");
}

#[test]
fn an_amend_does_not_reopen_a_skipped_environment_that_a_newer_release_has_entered() {
    let mut spec = gated();
    spec["pipelines"][1]["when"] = json!("has(params.preview)");
    let mut hub = TestHub::with_calendar(spec);
    hub.merge("v1", &[]);
    hub.merge("v2", &[("preview", "yes")]);
    ["v1", "v2"].into_iter().for_each(|name| hub.complete(name, "build"));
    amend_version(&mut hub, "v1");
    assert_eq!(hub.stages("v1"), "build:Completed preview:Skipped migrate:Skipped deploy:Approval");
}

#[test]
fn a_move_to_the_latest_calendar_is_refused_if_it_would_supersede_the_release() {
    let mut hub = TestHub::with_calendar(gated());
    ["v1", "v2"].into_iter().for_each(|name| hub.merge(name, &[("migrate", "yes")]));
    ["v1", "v2"].into_iter().for_each(|name| hub.complete(name, "build preview"));
    let mut longer = gated();
    longer["pipelines"].as_array_mut().unwrap().insert(2, json!({"name": "smoke", "environment": "staging"}));
    hub.edit_calendar(longer);
    let refusal = hub.act("v1", "Amend", json!({"latestCalendar": true})).unwrap_err();
    assert_has(refusal, "a new stage in environment staging, which release v2 has entered");
    hub.act("v2", "Amend", json!({"latestCalendar": true})).unwrap();
    assert_eq!((hub.phase("v1"), &*hub.running()), (Phase::Running, "v2 smoke"));
}

#[test]
fn a_release_that_was_overtaken_somewhere_cannot_move_to_a_calendar_without_environments() {
    let mut hub = TestHub::with_calendar(gated());
    ["v1", "v2"].into_iter().for_each(|name| hub.merge(name, &[("migrate", "yes")]));
    ["v1", "v2"].into_iter().for_each(|name| hub.complete(name, "build preview"));
    hub.edit_calendar(json!({"pipelines": [{"name": "build"}, {"name": "deploy"}]}));
    let refusal = hub.act("v1", "Amend", json!({"latestCalendar": true})).unwrap_err();
    assert_has(refusal, "release v2 has entered environment staging, and the calendar has no environments any more");
}

#[test]
fn a_failure_undoes_its_environment_and_keeps_the_next_release_out_until_then() {
    let mut hub = TestHub::with_calendar(calendar(json!({})));
    hub.merge("v1", &[("migrate", "yes")]);
    hub.complete("v1", "build preview migrate deploy");
    hub.merge("v2", &[("migrate", "yes")]);
    hub.complete("v2", "build preview migrate");
    stage(&mut hub, "v3");
    hub.fail("v2", "deploy");
    assert_eq!(hub.last_run_of("v2", "deploy-rollback")["params"]["version"], "v1");
    hub.complete("v2", "deploy-rollback");
    assert_eq!(hub.running(), "v2 migrate-rollback");
    hub.complete("v2", "migrate-rollback");
    assert_eq!(
        (&*hub.running(), &*hub.stages("v2")),
        ("v3 deploy", "build:Completed preview:Completed migrate:RolledBack deploy:RolledBack")
    );
    assert_has(hub.act("v2", "Retry", json!({})).unwrap_err(), "never go");
}

#[test]
fn a_reject_undoes_an_environment_only_at_a_gate_inside_it() {
    let mut spec = gated();
    spec["pipelines"][3]["approval"] = json!("Required");
    let mut hub = TestHub::with_calendar(spec);
    for name in ["v1", "v2", "v3"] {
        hub.merge(name, &[("migrate", "yes")]);
        hub.complete(name, "build preview");
    }
    hub.act("v3", "Reject", json!({})).unwrap();
    assert_eq!((hub.phase("v3"), &*hub.running()), (Phase::Cancelled, ""));
    for name in ["v1", "v2"] {
        hub.approve(name, "ann");
        hub.complete(name, "migrate");
        if name == "v1" {
            hub.approve(name, "ann");
            hub.complete(name, "deploy");
        }
    }
    hub.act("v2", "Reject", json!({})).unwrap();
    assert_eq!((hub.phase("v2"), &*hub.running()), (Phase::Cancelled, "v2 migrate-rollback"));
}

#[test]
fn production_is_rolled_back_whatever_newer_releases_do_in_staging() {
    let mut hub = TestHub::with_calendar(gated());
    for name in ["v1", "v2"] {
        stage(&mut hub, name);
        hub.approve(name, "ann");
        hub.complete(name, "deploy");
    }
    stage(&mut hub, "v3");
    assert_has(
        hub.act("v2", "Rollback", json!({"stage": "preview"})).unwrap_err(),
        "release v3 has entered environment staging",
    );
    hub.act("v2", "Rollback", json!({})).unwrap();
    hub.approve("v3", "ann");
    assert_eq!(hub.running(), "v2 deploy-rollback");
    hub.complete("v2", "deploy-rollback");
    assert_eq!(hub.running(), "v3 deploy");
}

#[test]
fn a_rollback_leaves_out_an_environment_that_a_newer_release_enters_meanwhile() {
    let mut spec = calendar(json!({}));
    spec["rollbackScope"] = json!("Release");
    let mut hub = TestHub::with_calendar(spec);
    stage(&mut hub, "v1");
    hub.complete("v1", "deploy");
    stage(&mut hub, "v2");
    hub.fail("v2", "deploy");
    hub.merge("v3", &[]);
    hub.complete("v3", "build");
    hub.complete("v2", "deploy-rollback");
    assert_eq!((&*hub.running(), hub.release("v2").is_settled()), ("v3 preview", true));
}

/// The regions `eu` and `us` follow `build` side by side. Only `us` needs approval.
fn two_regions() -> Value {
    let undo = json!({"name": "undo"});
    json!({
        "environments": [{"name": "eu", "cluster": "eu"}, {"name": "us", "cluster": "us", "approval": "Required"}],
        "pipelines": [
            {"name": "build"},
            {"name": "eu1", "environment": "eu", "rollbackRef": undo},
            {"name": "eu2", "environment": "eu"},
            {"name": "us1", "environment": "us", "needs": ["build"], "rollbackRef": undo},
            {"name": "announce", "needs": ["eu2"]},
        ],
    })
}

#[test]
fn a_superseded_release_finishes_the_environment_that_it_is_in_and_can_go_back_there() {
    let mut hub = TestHub::with_calendar(two_regions());
    hub.merge("v1", &[]);
    hub.complete("v1", "build eu1 eu2 announce");
    for name in ["v2", "v3"] {
        hub.merge(name, &[]);
        hub.complete(name, "build");
    }
    hub.approve("v3", "ann");
    hub.edit_release("v3", |release| release.spec.paused = true);
    hub.complete("v2", "eu1 eu2");
    assert_eq!((hub.phase("v2"), &*hub.running()), (Phase::Superseded, "v3 us1"));

    hub.act("v2", "Rollback", json!({})).unwrap();
    hub.complete("v2", "eu1-rollback");
    hub.act("v2", "Retry", json!({})).unwrap();
    hub.complete("v2", "eu1");
    assert_eq!(hub.phase("v2"), Phase::Superseded);
    assert_has(hub.act("v2", "Retry", json!({})).unwrap_err(), "release v3 has entered environment us");
}

#[test]
fn after_a_failure_another_environment_that_was_entered_is_finished() {
    let mut hub = TestHub::with_calendar(two_regions());
    hub.merge("v1", &[]);
    hub.complete("v1", "build");
    hub.approve("v1", "ann");
    hub.fail("v1", "us1");
    hub.complete("v1", "eu1 eu2");
    assert_eq!(hub.stages("v1"), "build:Completed eu1:Completed eu2:Completed us1:Failed announce:NotStarted");
    assert_eq!(hub.phase("v1"), Phase::Failed);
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
fn releases_take_turns_whole_while_their_environments_differ() {
    let mut hub = TestHub::with_calendar(gated());
    stage(&mut hub, "v1");
    let mut longer = gated();
    longer["pipelines"].as_array_mut().unwrap().push(json!({"name": "check", "environment": "production"}));
    hub.edit_calendar(longer);
    stage(&mut hub, "v2");

    hub.edit_calendar(calendar(json!({"approval": "Required", "cluster": "eu"})));
    hub.merge("v3", &[]);
    assert_has(
        hub.wait("v3"),
        "Turn: release v2 has the same name and goes first, as the calendar's environments have changed",
    );
    hub.act("v2", "Cancel", json!({})).unwrap();
    hub.approve("v1", "ann");
    hub.complete("v1", "deploy");
    hub.complete("v3", "build");
    assert_has(hub.act("v1", "Rollback", json!({})).unwrap_err(), "release v3 has taken the turn");
}

#[test]
fn an_approval_that_is_added_to_an_environment_holds_the_releases_that_are_sealed() {
    let mut hub = TestHub::with_calendar(calendar(json!({})));
    hub.merge("v1", &[]);
    hub.edit_calendar(gated());
    hub.complete("v1", "build preview");
    assert_has(hub.wait("v1"), "Approval");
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
fn holidays_that_cannot_be_read_close_the_window_and_not_the_calendar() {
    let mut hub = TestHub::with_calendar(calendar(
        json!({"window": {"holidays": [{"configMap": "company", "key": "days.ics"}]}}),
    ));
    let set_holidays = |hub: &mut TestHub, data: Option<Value>| {
        let files = data.map(|data| Templates::from_config_map(&from_json(json!({"metadata": {}, "data": data}))));
        let source = TemplateSource { kind: TemplateKind::ConfigMap, key: Key::new("team", "company") };
        hub.observe(Input::Templates(source, files.map_or(Lookup::Missing, |files| Lookup::Found(Arc::new(files)))));
        hub.settle();
    };
    set_holidays(&mut hub, None);
    stage(&mut hub, "v1");
    assert_has(
        hub.wait("v1"),
        "HolidaysUnreadable: the window of environment production is closed, as days.ics in ConfigMap team/company",
    );

    let new_year = "BEGIN:VCALENDAR\nBEGIN:VEVENT\nUID:1\nSUMMARY:New Year\nDTSTART;VALUE=DATE:19700101\nEND:VEVENT\nEND:VCALENDAR\n";
    set_holidays(&mut hub, Some(json!({"day.ics": new_year})));
    assert_has(hub.wait("v1"), "did you mean day.ics?");
    set_holidays(&mut hub, Some(json!({"days.ics": new_year})));
    assert_has(hub.wait("v1"), "closed until Fri 1970-01-02 00:00:00 UTC (holiday: New Year)");
    let listed =
        json!({"name": "New Year", "from": at_second(0), "to": at_second(86_400), "environment": "production"});
    assert_eq!(json!(hub.calendar_status.holidays), json!([listed]));
    go_to_hour(&mut hub, 24);
    assert_eq!(hub.running(), "v1 deploy");
}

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
fn a_failed_rollback_leaves_that_of_an_unrelated_environment_to_run() {
    let stage = |name| json!({"name": name, "needs": [], "environment": name, "rollbackRef": {"name": "undo"}});
    let environments = ["eu", "us"].map(|name| json!({"name": name, "cluster": name}));
    let mut hub =
        TestHub::with_calendar(json!({"environments": environments, "pipelines": [stage("eu"), stage("us")]}));
    hub.merge("v1", &[]);
    hub.complete("v1", "eu us");
    hub.merge("v2", &[]);
    ["eu", "us", "us-rollback"].into_iter().for_each(|stage| hub.fail("v2", stage));
    hub.complete("v2", "eu-rollback");
    assert_has(hub.condition("v2", "RolledBack"), "False");
}

#[test]
fn a_retry_in_production_passes_a_rolled_back_staging_that_a_newer_release_has() {
    let mut hub = TestHub::with_calendar(gated());
    for name in ["v1", "v2"] {
        hub.merge(name, &[]);
        hub.complete(name, "build");
        hub.end_stage_with(name, "preview", RunPhase::Succeeded, json!({"url": name}));
        hub.approve(name, "ann");
        hub.complete(name, "deploy");
    }
    hub.act("v2", "Rollback", json!({})).unwrap();
    hub.complete("v2", "deploy-rollback preview-rollback");
    stage(&mut hub, "v3");
    hub.act("v2", "Retry", json!({})).unwrap();
    hub.approve("v2", "ann");
    assert_eq!((&*hub.running(), &hub.last_run_of("v2", "deploy")["params"]["url"]), ("v2 deploy", &json!("v2")));
    hub.complete("v2", "deploy");
    assert_eq!((hub.phase("v2"), hub.phase("v3")), (Phase::Completed, Phase::Running));
}

#[test]
fn a_rollback_that_could_do_nothing_is_refused() {
    let mut spec = gated();
    spec["pipelines"][1].as_object_mut().unwrap().remove("rollbackRef");
    let mut hub = TestHub::with_calendar(spec);
    stage(&mut hub, "v1");
    assert_has(hub.act("v1", "Rollback", json!({})).unwrap_err(), "nothing is left that ran and has a rollback");
    let refusal = hub.act("v1", "Rollback", json!({"stage": "production"})).unwrap_err();
    assert_has(refusal, "production is an environment: name one of its stages instead (deploy, migrate)");
    hub.approve("v1", "ann");
    hub.complete("v1", "deploy");
    assert_has(hub.act("v1", "Rollback", json!({})).unwrap_err(), "nothing to go back to");
    assert!(hub.release("v1").is_deployed());
}

#[test]
fn an_approval_of_an_environment_does_not_count_for_the_gate_of_its_first_stage() {
    let mut calendar = gated();
    calendar["pipelines"][3]["approval"] = json!("Required");
    let mut hub = TestHub::with_calendar(calendar);
    stage(&mut hub, "v1");
    let digest = hub.status("v1")["waiting"]["digest"].take();
    hub.act("v1", "Approve", json!({"digest": digest, "by": "ann"})).unwrap();
    assert_has(hub.act("v1", "Approve", json!({"digest": digest, "by": "bob"})).unwrap_err(), "that digest is not");
    assert_has(hub.wait("v1"), "Approval: stage deploy on us needs 1 approval");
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

#[test]
fn in_a_sequential_environment_a_release_names_the_nearest_that_goes_first() {
    let mut hub = TestHub::with_calendar(calendar(json!({"order": "Sequential"})));
    stage(&mut hub, "v1 v2 v3");
    assert_has(hub.wait("v2"), "release v1 is in environment production");
    assert_has(hub.wait("v3"), "release v2 goes first in environment production");
}
