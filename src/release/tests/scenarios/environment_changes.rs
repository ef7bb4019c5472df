//! Releases under way while their calendar, or what it names, changes.

use serde_json::{Value, json};

use super::support::environments::{amend_version, calendar, gated, stage};
use super::support::hub::TestHub;
use super::support::users::assert_has;
use crate::api::Phase;
use crate::fleet::Health;
use crate::release::what_is_deployed;

fn build_and_deploy(production: &Value) -> Value {
    let mut environment = json!({"name": "production"});
    json_patch::merge(&mut environment, production);
    let stages = ["deploy", "check"].map(|name| json!({"name": name, "environment": "production"}));
    json!({"environments": [environment], "pipelines": [{"name": "build"}, stages[0], stages[1]]})
}

#[test]
fn a_sealed_chain_obeys_the_window_and_the_approval_of_an_environment_that_is_added() {
    let mut hub =
        TestHub::with_calendar(json!({"pipelines": [{"name": "build"}, {"name": "deploy"}, {"name": "check"}]}));
    hub.merge("v1", &[]);
    hub.edit_calendar(build_and_deploy(&json!({"approval": "Required", "window": {"hours": [{"from": 9, "to": 10}]}})));
    hub.complete("v1", "build");
    assert_has(hub.wait("v1"), "WindowClosed");
    assert_has(hub.wait("v1"), "It also needs 1 approval, has 0");
    hub.second = 9 * 3600;
    hub.settle();
    hub.approve("v1", "ann");
    hub.second = 11 * 3600;
    hub.complete("v1", "deploy");
    assert_eq!(hub.running(), "v1 check");
}

#[test]
fn the_newest_candidate_goes_once_a_missing_worker_is_registered() {
    let mut hub = TestHub::with_calendar(build_and_deploy(&json!({"cluster": "asia"})));
    for name in ["v1", "v2"] {
        hub.merge(name, &[]);
        hub.complete(name, "build");
    }
    hub.apply_worker("asia", json!({}));
    hub.set_worker_health("asia", Health::Ready);
    hub.settle();
    assert_eq!(hub.running(), "v2 deploy");
}

#[test]
fn the_newest_candidate_goes_once_the_calendar_is_mended() {
    let mut hub = TestHub::with_calendar(build_and_deploy(&json!({})));
    hub.merge("v1", &[]);
    hub.merge("v2", &[]);
    let mut mistaken = build_and_deploy(&json!({}));
    mistaken["timeZone"] = json!("Europe/Berln");
    hub.edit_calendar(mistaken);
    hub.complete("v1", "build");
    hub.complete("v2", "build");
    hub.edit_calendar(build_and_deploy(&json!({})));
    assert_eq!(hub.running(), "v2 deploy");
}

#[test]
fn an_amend_is_refused_if_it_would_leave_a_rollback_outside_the_environments() {
    let undo = json!({"name": "undo"});
    let stages = json!([{"name": "build", "rollbackRef": undo}, {"name": "deploy", "approval": "Required"}]);
    let without_environments = json!({"pipelines": stages});
    let mut with_another = build_and_deploy(&json!({}));
    with_another["environments"] = json!([{"name": "test"}, {"name": "production"}]);
    let try_out = json!({"name": "try", "environment": "test", "rollbackRef": undo});
    with_another["pipelines"].as_array_mut().unwrap().insert(1, try_out);

    for (calendar, done, stage) in [(without_environments, "build", "build"), (with_another, "build try", "try")] {
        let mut hub = TestHub::with_calendar(calendar);
        hub.merge("v1", &[]);
        hub.complete("v1", done);
        hub.edit_calendar(build_and_deploy(&json!({})));
        let refusal = hub.act("v1", "Amend", json!({"latestCalendar": true})).unwrap_err();
        assert_has(refusal, &format!("stage {stage} has run outside the calendar's environments"));
    }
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
fn a_release_that_skipped_an_environment_does_not_follow_a_newer_one_into_it_once_it_is_renamed() {
    let with_first = |environment: &str, stage: &str| {
        json!({
            "environments": [{"name": environment, "cluster": "asia"}, {"name": "production", "approval": "Required"}],
            "pipelines": [{"name": stage, "environment": environment}, {"name": "deploy", "environment": "production"}],
        })
    };
    let mut hub = TestHub::with_calendar(with_first("staging", "preview"));
    hub.merge("v1", &[]);
    hub.act("v1", "Skip", json!({"stage": "preview"})).unwrap();
    hub.apply_worker("asia", json!({}));
    hub.set_worker_health("asia", Health::Ready);
    hub.merge("v2", &[]);
    assert_eq!((hub.running().as_str(), hub.release("v1").execution().revision.as_ref()), ("v2 preview", None));

    hub.edit_calendar(with_first("test", "try"));

    assert_eq!(hub.release("v1").phase(), Phase::Superseded);
}

#[test]
fn a_release_does_not_wait_for_a_predecessor_of_its_own_name_that_it_supersedes() {
    for optional in [true, false] {
        let mut hub = TestHub::with_calendar(build_and_deploy(&json!({"approval": "Required"})));
        hub.merge("v1", &[]);
        hub.complete("v1", "build");
        hub.create("team", "v2", json!({"runAfter": [{"name": "app", "pipeline": "build", "optional": optional}]}));
        hub.second += 60;
        hub.settle();
        hub.complete("v2", "build");
        hub.approve("v2", "ann");
        hub.complete("v2", "deploy");
        assert_eq!((hub.release("v1").phase(), hub.running().as_str()), (Phase::Superseded, "v2 check"));
    }
}

#[test]
fn a_worker_is_said_to_have_the_release_that_ran_a_stage_last_even_out_of_turn() {
    let mut hub = TestHub::with_calendar(build_and_deploy(&json!({"approval": "Required"})));
    for name in ["v1", "v2"] {
        hub.merge(name, &[]);
    }
    for name in ["v2", "v1"] {
        hub.second += 10;
        hub.complete(name, "build");
    }

    let deployed = what_is_deployed(None, &["v1", "v2"].map(|name| hub.release(name)), None);

    assert_eq!(Vec::from_iter(deployed.iter().map(|it| (&*it.stage, &*it.release))), [("build", "v1")]);
}

#[test]
fn a_stage_that_ran_out_of_turn_and_then_gets_a_rollback_returns_to_what_ran_last() {
    let mut hub = TestHub::with_calendar(build_and_deploy(&json!({"approval": "Required"})));
    for name in ["v1", "v2"] {
        hub.merge(name, &[]);
    }
    for name in ["v2", "v1"] {
        hub.second += 10;
        hub.complete(name, "build");
    }
    for name in ["v1", "v2"] {
        hub.act(name, "Cancel", json!({})).unwrap();
    }
    hub.edit_calendar(json!({"pipelines": [{"name": "build", "rollbackRef": {"name": "undo"}}]}));

    hub.merge("v3", &[]);
    hub.fail("v3", "build");

    assert_eq!(hub.last_run_of("v3", "build-rollback")["params"]["version"], "v1");
}

#[test]
fn a_release_that_must_end_by_itself_does_not_make_way_for_a_hotfix_that_waits_for_it() {
    let with_report = |mut spec: Value| {
        spec["finally"] = json!([{"name": "report"}]);
        spec
    };
    let mut hub =
        TestHub::with_calendar(with_report(build_and_deploy(&json!({"cluster": "us", "approval": "Required"}))));
    for name in ["v1", "v2"] {
        hub.merge(name, &[]);
        hub.complete(name, "build");
    }
    hub.edit_calendar(with_report(build_and_deploy(&json!({"cluster": "eu", "approval": "Required"}))));
    hub.act("v1", "Amend", json!({"latestCalendar": true})).unwrap();
    hub.act("v2", "Expedite", json!({})).unwrap();
    hub.approve("v2", "ann");

    hub.approve("v1", "ann");

    hub.complete("v1", "deploy check report");
    assert_eq!(hub.running(), "v2 deploy");
}

#[test]
fn a_release_names_the_nearest_that_goes_first_once_that_one_is_retried() {
    let mut hub = TestHub::with_calendar(build_and_deploy(&json!({"cluster": "us", "order": "Sequential"})));
    ["v1", "v2", "v3"].into_iter().for_each(|name| hub.merge(name, &[]));
    hub.fail("v2", "build");
    hub.complete("v3", "build");
    assert_has(hub.wait("v3"), "release v1 goes first");

    hub.act("v2", "Retry", json!({})).unwrap();

    assert_has(hub.wait("v3"), "release v2 goes first");
}

#[test]
fn a_release_does_not_make_way_for_a_hotfix_that_waits_for_an_older_one() {
    let on = |cluster: &str, finally: Value| {
        let mut spec = build_and_deploy(&json!({"cluster": cluster, "approval": "Required"}));
        spec["finally"] = finally;
        spec
    };
    let mut hub = TestHub::with_calendar(on("us", json!([])));
    for name in ["v1", "v2", "v3"] {
        hub.merge(name, &[]);
        hub.complete(name, "build");
    }
    for (name, finally) in [("v1", json!([{"name": "report"}])), ("v2", json!([]))] {
        hub.edit_calendar(on("eu", finally));
        hub.act(name, "Amend", json!({"latestCalendar": true})).unwrap();
    }
    hub.act("v3", "Expedite", json!({})).unwrap();

    ["v3", "v2"].into_iter().for_each(|name| hub.approve(name, "ann"));

    hub.complete("v1", "report");
    assert_eq!(hub.running(), "v3 deploy");
}
