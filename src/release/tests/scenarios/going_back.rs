//! Going back to an earlier release: its turn, its gates, and the pin that it leaves.

use serde_json::{Value, json};

use super::support::hub::TestHub;
use super::support::users::assert_has;
use crate::api::ActionPhase;
use crate::api::{Phase, RunPhase};
use crate::release::controller::input::Input;
use crate::runtime::watch::Change;

/// `build`, `preview` in staging, and then `migrate` and `deploy` in production, which has these further fields.
pub fn calendar(production: Value) -> Value {
    let mut environment = json!({"name": "production", "cluster": "us", "approval": "Required"});
    json_patch::merge(&mut environment, &production);
    json!({
        "environments": [{"name": "staging", "cluster": "eu"}, environment],
        "pipelines": [
            {"name": "build"},
            {"name": "preview", "environment": "staging"},
            {"name": "migrate", "environment": "production", "goBackPolicy": "Skip"},
            {"name": "deploy", "environment": "production", "rollbackRef": {"name": "undo"}},
        ],
    })
}

/// Takes a new release through staging. Its build returns `image`.
pub fn stage(hub: &mut TestHub, name: &str) {
    hub.merge(name, &[]);
    hub.end_stage_with(name, "build", RunPhase::Succeeded, json!({"image": format!("app:{name}")}));
    hub.complete(name, "preview");
}

pub fn ship(hub: &mut TestHub, name: &str) {
    stage(hub, name);
    hub.approve(name, "bob");
    hub.end_stage_with(name, "migrate", RunPhase::Succeeded, json!({"schema": name}));
    hub.complete(name, "deploy");
}

/// `v1` and then `v2` have gone to production.
pub fn hub_at_v2() -> TestHub {
    let mut hub = TestHub::with_calendar(calendar(json!({})));
    ["v1", "v2"].into_iter().for_each(|name| ship(&mut hub, name));
    hub
}

fn back_to(hub: &mut TestHub, release: &str) -> String {
    hub.go_back(release, json!({})).unwrap()
}

#[test]
fn going_back_runs_only_the_environments_stages_with_what_the_old_release_had() {
    let mut hub = hub_at_v2();
    let mut edited = calendar(json!({}));
    (edited["pipelines"][3]["pipelineRef"], edited["finally"]) =
        (json!({"name": "other"}), json!([{"name": "report"}]));
    hub.edit_calendar(edited);

    let back = back_to(&mut hub, "v1");
    assert_eq!(hub.stages(&back), "build:Skipped preview:Skipped migrate:Skipped deploy:Running");
    assert_eq!(hub.last_run_of(&back, "deploy"), hub.last_run_of("v1", "deploy"));
    hub.complete(&back, "deploy");
    assert_eq!((hub.phase(&back), hub.running()), (Phase::Completed, String::new()));
    assert_eq!(
        (&hub.status(&back)["version"], &hub.status(&back)["actions"][0]["by"]),
        (&json!("v1"), &json!("oncall"))
    );
    assert_has(hub.act("v2", "Rollback", json!({})).unwrap_err(), &format!("release {back} has "));
}

#[test]
fn what_was_approved_there_passes_windows_freezes_and_pauses_and_runs_no_finally_stage() {
    let mut calendar = calendar(json!({}));
    calendar["finally"] = json!([{"name": "report"}]);
    let mut hub = TestHub::with_calendar(calendar.clone());
    ship(&mut hub, "v1");
    hub.complete("v1", "report");
    (calendar["paused"], calendar["environments"][1]["window"]) =
        (json!(true), json!({"hours": [{"from": 9, "to": 10}]}));
    hub.edit_calendar(calendar);
    hub.apply_hard_freeze();
    hub.apply_worker("us", json!({"paused": true}));

    let back = back_to(&mut hub, "v1");
    hub.complete(&back, "deploy");
    assert!(hub.release(&back).is_settled());
}

#[test]
fn waiting_releases_stay_behind_the_pin_and_the_newest_enters_after_an_unpin() {
    let mut hub = hub_at_v2();
    stage(&mut hub, "v3");
    let back = back_to(&mut hub, "v1");
    assert_has(hub.unpin(&back).unwrap_err(), "it is still going back");
    hub.complete(&back, "deploy");
    hub.approve("v3", "bob");
    hub.act("v3", "Expedite", json!({})).unwrap();
    assert_has(hub.wait("v3"), "Pinned: oncall pinned environment production to v1 (errors): to let releases in again");
    let writes = hub.writes;
    hub.run_for_minutes(5);
    assert_eq!(hub.writes, writes);

    assert_has(hub.unpin("v2").unwrap_err(), "it pins no environment");
    hub.unpin(&back).unwrap();
    assert_eq!(hub.running(), "v3 migrate");
    assert_has(hub.act(&back, "Rollback", json!({})).unwrap_err(), "it was unpinned");
}

#[test]
fn an_unpin_that_was_refused_leaves_the_pin_if_its_release_goes_before_the_answer_is_stored() {
    let mut hub = hub_at_v2();
    let back = back_to(&mut hub, "v1");
    let metadata = json!({"namespace": "team", "name": "unpin", "uid": "unpin"});
    let unanswered = json!({"metadata": metadata, "spec": {"release": back, "action": "Unpin", "by": "ann"}});
    for is_gone in [false, true] {
        if is_gone {
            hub.complete(&back, "deploy");
            hub.remove_release(&back);
        }
        let action = hub.store(unanswered.clone());
        hub.observe(Input::Actions(Change::Applied(action)));
        hub.settle();
        assert_eq!(hub.answers.pop().unwrap().phase, ActionPhase::Refused);
    }

    stage(&mut hub, "v3");
    hub.approve("v3", "bob");
    assert_has(hub.wait("v3"), "Pinned");
}

#[test]
fn a_merge_that_enters_staging_does_not_overtake_a_release_that_goes_back_in_production() {
    let mut hub = hub_at_v2();
    let back = back_to(&mut hub, "v1");
    stage(&mut hub, "v3");
    hub.complete(&back, "deploy");
    assert_eq!(hub.phase(&back), Phase::Completed);
    assert!(!hub.status(&back).to_string().contains("overtakenBy"), "{}", hub.status(&back));
}

#[test]
fn a_release_that_waited_is_deployed_after_the_one_that_went_back_although_it_is_older() {
    let mut hub = hub_at_v2();
    stage(&mut hub, "v3");
    let back = back_to(&mut hub, "v1");
    hub.complete(&back, "deploy");
    hub.unpin(&back).unwrap();
    hub.approve("v3", "bob");
    hub.complete("v3", "migrate");
    hub.fail("v3", "deploy");
    assert_eq!(hub.last_run_of("v3", "deploy-rollback")["params"]["image"], "app:v1");

    hub.complete("v3", "deploy-rollback");
    hub.act("v3", "Retry", json!({})).unwrap();
    hub.approve("v3", "bob");
    hub.complete("v3", "deploy");
    ship(&mut hub, "v4");
    hub.act("v4", "Rollback", json!({})).unwrap();
    assert_eq!(hub.last_run_of("v4", "deploy-rollback")["params"]["image"], "app:v3");
}

#[test]
fn a_later_rollback_returns_to_a_release_that_went_back_with_stages_side_by_side() {
    let mut calendar = calendar(json!({}));
    calendar["pipelines"][2] = json!({"name": "migrate", "environment": "production"});
    calendar["pipelines"][3]["needs"] = json!(["preview"]);
    let mut hub = TestHub::with_calendar(calendar);
    ["v1", "v2"].into_iter().for_each(|name| ship(&mut hub, name));
    let back = back_to(&mut hub, "v1");
    hub.complete(&back, "migrate deploy");
    hub.unpin(&back).unwrap();

    ship(&mut hub, "v3");
    hub.act("v3", "Rollback", json!({})).unwrap();
    assert_eq!(hub.last_run_of("v3", "deploy-rollback")["params"]["image"], "app:v1");
}

#[test]
fn the_release_inside_finishes_its_run_and_is_then_superseded() {
    let mut hub = hub_at_v2();
    stage(&mut hub, "v3");
    hub.approve("v3", "bob");
    let back = back_to(&mut hub, "v1");
    assert_has(hub.wait(&back), "Turn: release v3 has a run or a rollback to finish in environment production");

    hub.complete("v3", "migrate");
    assert_eq!(hub.running(), format!("{back} deploy"));
    assert_has(hub.condition("v3", "Ready"), &format!("superseded by {back}"));
}

#[test]
fn the_release_inside_finishes_its_rollback_first() {
    let mut hub = hub_at_v2();
    hub.act("v2", "Rollback", json!({})).unwrap();
    let back = back_to(&mut hub, "v1");
    assert_eq!(hub.running(), "v2 deploy-rollback");
    hub.complete("v2", "deploy-rollback");
    assert_eq!(hub.running(), format!("{back} deploy"));
}

#[test]
fn a_failure_while_going_back_does_not_bring_the_bad_version_back() {
    let mut hub = hub_at_v2();
    let back = back_to(&mut hub, "v1");
    hub.fail(&back, "deploy");
    assert_eq!(hub.running(), "");
    assert_has(
        hub.act(&back, "Amend", json!({"params": [{"name": "a", "value": "b"}]})).unwrap_err(),
        "it must run as",
    );
    hub.act(&back, "Retry", json!({})).unwrap();
    assert_eq!(hub.running(), format!("{back} deploy"));
}

#[test]
fn a_release_that_never_got_there_goes_through_the_gate_and_keeps_nobody_waiting() {
    let mut hub = hub_at_v2();
    stage(&mut hub, "v3");
    assert_has(hub.go_back("v3", json!({})).unwrap_err(), "release v3 is still on its way");
    hub.act("v3", "Reject", json!({})).unwrap();
    let back = back_to(&mut hub, "v3");
    assert_has(hub.wait(&back), "Approval: environment production, with stage deploy on us, needs 1 approval");
    assert_eq!(hub.status(&back)["goBack"]["gatedBecause"], "release v3 did not complete there, or was rolled back");

    ship(&mut hub, "v4");
    hub.approve(&back, "bob");
    hub.fail(&back, "deploy");
    assert_eq!(hub.last_run_of(&back, "deploy-rollback")["params"]["image"], "app:v4");
}

#[test]
fn nobody_is_asked_to_approve_going_back_to_an_environment_that_has_moved_since() {
    let mut hub = hub_at_v2();
    stage(&mut hub, "v3");
    hub.act("v3", "Cancel", json!({})).unwrap();
    let back = back_to(&mut hub, "v3");
    assert_has(hub.wait(&back), "Approval: ");
    hub.edit_calendar(calendar(json!({"cluster": "eu"})));
    assert_has(hub.wait(&back), "EnvironmentMoved: environment production has moved to other workers");
}

#[test]
fn a_release_from_before_the_gate_was_never_approved() {
    let mut hub = TestHub::with_calendar(calendar(json!({"approval": "None"})));
    stage(&mut hub, "v1");
    hub.complete("v1", "migrate deploy");
    hub.edit_calendar(calendar(json!({})));
    let back = back_to(&mut hub, "v1");
    assert_has(hub.wait(&back), "Approval: ");
}

#[test]
fn a_release_that_went_back_before_there_was_a_gate_was_never_approved_either() {
    let mut hub = TestHub::with_calendar(calendar(json!({"approval": "None"})));
    stage(&mut hub, "v1");
    hub.complete("v1", "migrate deploy");
    let first = back_to(&mut hub, "v1");
    hub.complete(&first, "deploy");
    hub.edit_calendar(calendar(json!({})));
    let second = back_to(&mut hub, &first);
    assert_has(hub.wait(&second), "Approval: ");
}

#[test]
fn a_gate_that_the_old_release_never_passed_is_asked_for_wherever_it_is_today() {
    let ungated = || calendar(json!({"approval": "None"}));
    let policy = json!({"approval": "Required", "approvalPolicy": {"count": 2}});
    let edits: [fn(&mut Value) -> &mut Value; 3] = [
        |stages| &mut stages[1],
        |stages| &mut stages[2],
        |stages| {
            stages[3]["name"] = json!("renamed");
            &mut stages[3]
        },
    ];
    for gated_stage in edits {
        let mut hub = TestHub::with_calendar(ungated());
        stage(&mut hub, "v1");
        hub.complete("v1", "migrate deploy");
        let first = back_to(&mut hub, "v1");
        hub.complete(&first, "deploy");
        let mut calendar = ungated();
        json_patch::merge(gated_stage(&mut calendar["pipelines"]), &policy);
        hub.edit_calendar(calendar);

        let back = back_to(&mut hub, &first);
        hub.approve(&back, "bob");
        assert_has(hub.wait(&back), "environment production, with stage deploy on us, needs 2 approvals, has 1");
        hub.approve(&back, "eve");
        assert_eq!(hub.running(), format!("{back} deploy"));
    }
}

#[test]
fn a_worker_that_is_gone_can_be_skipped_without_an_approval() {
    let mut hub = TestHub::with_calendar(calendar(json!({"cluster": null, "placement": "p"})));
    let placement = json!([{"cluster": "eu"}, {"cluster": "us"}]);
    hub.apply_policy(json!({"schedulingMode": "Duplicate", "placement": placement}));
    ship(&mut hub, "v1");
    let first_wave = json!([{"cluster": "gone", "preferences": {"priority": 1}}, {"cluster": "us"}]);
    hub.apply_policy(json!({"schedulingMode": "Duplicate", "placement": first_wave, "rollout": {}}));
    let back = back_to(&mut hub, "v1");
    hub.act(&back, "Skip", json!({"clusters": ["gone"]})).unwrap();
    assert_eq!(hub.unfinished_runs(), [format!("{back} deploy us")]);
}

#[test]
fn an_edit_of_its_time_changes_no_param() {
    let deploy = json!({"name": "deploy", "environment": "production"});
    let mut hub = TestHub::with_calendar(json!({"environments": [{"name": "production"}], "pipelines": [deploy]}));
    hub.merge("v1", &[]);
    hub.complete("v1", "deploy");
    hub.merge("v2", &[]);
    let back = back_to(&mut hub, "v1");
    hub.edit_release(&back, |release| release.spec.time = None);
    hub.complete("v2", "deploy");
    assert_eq!(hub.last_run_of(&back, "deploy"), hub.last_run_of("v1", "deploy"));
}

#[test]
fn going_back_again_supersedes_the_first_try_and_replaces_its_pin() {
    let mut hub = hub_at_v2();
    let first = back_to(&mut hub, "v1");
    let second = back_to(&mut hub, "v2");
    assert_eq!(hub.running(), format!("{first} deploy"));
    hub.complete(&first, "deploy");
    hub.complete(&second, "deploy");
    assert_has(hub.unpin(&first).unwrap_err(), "it pins no environment");

    let third = back_to(&mut hub, &first);
    assert_eq!(hub.last_run_of(&third, "deploy"), hub.last_run_of("v1", "deploy"));
}

#[test]
fn a_pin_outlasts_its_release_and_an_edit_of_the_environment() {
    let mut hub = hub_at_v2();
    let back = back_to(&mut hub, "v1");
    hub.complete(&back, "deploy");
    hub.remove_release(&back);
    hub.edit_calendar(json!({"pipelines": [{"name": "deploy"}]}));
    hub.merge("v3", &[]);
    assert_has(hub.wait("v3"), "Pinned: ");
    hub.unpin(&back).unwrap();
    assert_eq!(hub.running(), "v3 deploy");
    assert_has(hub.unpin(&back).unwrap_err(), "there is no release");
}

#[test]
fn a_release_that_goes_back_is_nobodys_predecessor() {
    let mut hub = hub_at_v2();
    let back = back_to(&mut hub, "v1");
    hub.complete(&back, "deploy");
    ["v1", "v2"].into_iter().for_each(|name| hub.remove_release(name));
    hub.create("team", "web", json!({"releaseName": "web", "runAfter": [{"name": "app"}]}));
    assert_has(hub.wait("web"), "PredecessorNotFound: ");
}

#[test]
fn checks_and_soaks_between_waves_do_not_hold_up_what_was_approved() {
    let verify = json!({"duration": "1s", "checks": [{"name": "up", "provider": "p", "min": 1, "query": "up"}]});
    let mut calendar = calendar(json!({"cluster": null, "placement": "p"}));
    calendar["pipelines"][2] = json!({"name": "check", "environment": "production", "verify": verify});
    let mut hub = TestHub::with_calendar(calendar);
    let placement = json!([{"cluster": "eu", "preferences": {"priority": 1}}, {"cluster": "us"}]);
    let policy = |rollout: Value| json!({"schedulingMode": "Duplicate", "placement": placement, "rollout": rollout});
    hub.apply_policy(policy(json!({})));
    stage(&mut hub, "v1");
    hub.approve("v1", "bob");
    hub.complete("v1", "deploy deploy");

    hub.apply_policy(policy(json!({"soak": "1h", "verify": verify})));
    hub.metric = Some(Ok(0.0));
    let back = back_to(&mut hub, "v1");
    hub.complete(&back, "deploy deploy");
    assert_eq!(hub.phase(&back), Phase::Completed);
}

#[test]
fn an_optional_predecessor_that_going_back_supersedes_is_still_awaited() {
    let mut hub = hub_at_v2();
    stage(&mut hub, "v3");
    hub.approve("v3", "bob");
    hub.create("team", "api-1", json!({"releaseName": "api", "runAfter": [{"name": "app", "optional": true}]}));
    hub.second += 60;
    hub.settle();

    back_to(&mut hub, "v1");
    hub.complete("v3", "migrate");

    assert_eq!(hub.release("v3").phase(), Phase::Superseded);
    assert_has(
        hub.wait("api-1"),
        "there is no release named app in place of v3: create it, or remove it from runAfter",
    );
}

#[test]
fn a_pin_is_written_only_if_a_live_read_shows_its_release_unchanged() {
    let mut hub = hub_at_v2();
    back_to(&mut hub, "v1");
    let names_the_release = |it: &String| it.starts_with("ReleaseVersion") && it.contains("back-to-v1");
    assert!(hub.preconditions_of_records.iter().any(names_the_release), "{:?}", hub.preconditions_of_records);
}
