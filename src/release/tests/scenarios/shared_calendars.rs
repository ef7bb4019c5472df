//! Calendars that other namespaces use, and waiting for another namespace's releases.

use serde_json::{Value, json};

use super::support::hub::TestHub;
use super::support::users::assert_has;
use crate::api::{RunPhase, labels};
use crate::fleet::Health;
use crate::release::controller::input::Input;
use crate::runtime::client::ApiError;
use crate::runtime::watch::Change;

fn share(hub: &mut TestHub, is_shared: bool, spec: Value) {
    let labels = json!({labels::SHARED: is_shared.to_string()});
    hub.apply_calendar_as(json!({"namespace": "platform", "name": "golden", "labels": labels}), spec);
}

fn one_stage() -> Value {
    json!({"pipelines": [{"name": "deploy"}]})
}

fn allow_run_after(hub: &mut TestHub, namespace: &str, allowed: &str) {
    let namespace =
        hub.store(json!({"metadata": {"name": namespace, "annotations": {labels::ALLOW_RUN_AFTER: allowed}}}));
    hub.observe(Input::Namespaces(Change::Applied(namespace)));
    hub.settle();
}

#[test]
fn each_namespace_has_its_own_runs_and_turns_once_the_calendar_is_shared() {
    let mut hub = TestHub::new();
    hub.create("team", "a1", json!({"calendar": "platform/golden"}));
    let while_missing = hub.wait("a1");
    share(&mut hub, false, one_stage());
    assert_eq!(hub.wait("a1"), while_missing);
    assert_has(while_missing, "CalendarNotFound");

    share(&mut hub, true, one_stage());
    hub.create("web", "b1", json!({"calendar": "platform/golden"}));
    hub.create("team", "a2", json!({"calendar": "platform/golden"}));
    assert_eq!((&*hub.running(), &*hub.stages("a2")), ("a1 deploy, b1 deploy", "deploy:Turn"));
    assert_eq!(Vec::from_iter(hub.created_runs.iter().map(|run| &*run.key.run.namespace)), ["team", "web"]);
}

#[test]
fn naming_the_own_namespace_makes_no_second_queue() {
    let mut hub = TestHub::with_calendar(one_stage());
    hub.merge("v1", &[]);
    hub.create("team", "v2", json!({"calendar": "team/shop"}));
    assert_eq!(hub.wait("v2"), "Turn: release v1 has the same name and goes first");
}

#[test]
fn the_default_release_name_leaves_out_the_name_of_a_shared_calendar() {
    let mut hub = TestHub::new();
    share(&mut hub, true, one_stage());
    hub.create("team", "golden-cart", json!({"calendar": "platform/golden", "releaseName": null}));
    assert_eq!(hub.status("golden-cart")["releaseName"], "cart");
}

#[test]
fn a_tenants_policy_does_not_place_a_shared_calendars_stages() {
    let mut hub = TestHub::new();
    share(&mut hub, true, json!({"params": [{"name": "_placement", "value": "p"}], "pipelines": [{"name": "deploy"}]}));
    hub.apply_policy(json!({}));
    hub.create("team", "v1", json!({"calendar": "platform/golden"}));
    assert_has(hub.wait("v1"), r#"no PlacementPolicy "p" in platform"#);
}

#[test]
fn a_name_starts_in_a_shared_calendar_only_once_it_has_finished_in_the_old_one() {
    let mut hub = TestHub::with_calendar(json!({"pipelines": [{"name": "deploy", "rollbackRef": {"name": "deploy"}}]}));
    share(&mut hub, true, one_stage());
    hub.apply_calendar_as(json!({"namespace": "team", "name": "nightly"}), one_stage());
    hub.merge("v1", &[]);
    hub.create("team", "n1", json!({"calendar": "nightly"}));
    assert_eq!(hub.running(), "n1 deploy, v1 deploy");
    hub.complete("n1", "deploy");

    hub.create("team", "v2", json!({"calendar": "platform/golden"}));
    hub.act("v2", "Expedite", json!({})).unwrap();
    assert_has(hub.wait("v2"), "Turn: release v1 has the same name and goes first, in calendar shop");
    hub.complete("v1", "deploy");
    assert_eq!(hub.running(), "v2 deploy");
    assert_has(hub.act("v1", "Rollback", json!({})).unwrap_err(), "release v2 has taken the turn");
}

#[test]
fn a_release_waits_for_another_namespaces_only_if_that_allows_it() {
    let mut hub = TestHub::with_calendar(one_stage());
    hub.apply_calendar_as(json!({"namespace": "payments", "name": "theirs"}), one_stage());
    hub.create("payments", "p1", json!({"calendar": "theirs", "releaseName": "payments"}));
    hub.create("team", "v1", json!({"runAfter": [{"name": "payments", "namespace": "payments", "optional": true}]}));
    allow_run_after(&mut hub, "payments", "web, teams");
    assert_has(hub.wait("v1"), "add team to its annotation yardmaster.dev/allow-run-after");
    assert!(!hub.status("v1").to_string().contains("p1"));

    allow_run_after(&mut hub, "payments", "web, team");
    assert_eq!(hub.wait("v1"), "Predecessor: release payments/p1 has yet to complete its stages");
    hub.fail("p1", "deploy");
    assert_has(hub.wait("v1"), "PredecessorFailed");
    hub.create(
        "team",
        "v2",
        json!({"releaseName": "b", "runAfter": [{"name": "payments", "namespace": "payments", "pipeline": "dploy"}]}),
    );
    assert_has(hub.wait("v2"), "did you mean deploy?");
}

#[test]
fn a_cycle_is_found_across_calendars_and_namespaces() {
    let mut hub = TestHub::with_calendar(one_stage());
    share(&mut hub, true, one_stage());
    ["team", "web"].into_iter().for_each(|namespace| allow_run_after(&mut hub, namespace, "*"));
    hub.create("team", "a1", json!({"runAfter": [{"name": "b", "namespace": "web", "calendar": "platform/golden"}]}));
    hub.create(
        "web",
        "b1",
        json!({"calendar": "platform/golden", "releaseName": "b", "runAfter": [{"name": "app", "namespace": "team"}]}),
    );
    assert_has(hub.wait("a1"), "Cycle: these releases wait for each other: a1 → web/b1 → a1");
    hub.edit_release("b1", |release| release.spec.run_after.clear());
    hub.complete("b1", "deploy");
    assert_eq!(hub.running(), "a1 deploy");
}

#[test]
fn other_namespaces_metrics_go_when_a_calendar_is_unshared_and_again_when_a_run_ends_after_that() {
    let mut hub = TestHub::new();
    [false, false, true, true].into_iter().for_each(|is_shared| share(&mut hub, is_shared, one_stage()));
    hub.create("team", "a1", json!({"calendar": "platform/golden"}));
    hub.create("platform", "p1", json!({"calendar": "golden"}));
    assert_eq!((&*hub.running(), hub.forgotten_metrics.len()), ("a1 deploy, p1 deploy", 0));

    share(&mut hub, false, one_stage());
    hub.complete("p1", "deploy");
    assert_eq!(std::mem::take(&mut hub.forgotten_metrics), ["users of platform/golden"]);
    hub.complete("a1", "deploy");
    hub.forgotten_metrics.dedup();
    assert_eq!(hub.forgotten_metrics, ["users of platform/golden"]);
}

#[test]
fn a_stray_run_in_a_names_old_calendar_holds_it_back_in_the_new_one() {
    let mut hub = TestHub::with_calendar(one_stage());
    share(&mut hub, true, one_stage());
    hub.merge("v1", &[]);
    hub.set_worker_health("eu", Health::Down(ApiError::Unanswered("timed out".into()).into()));
    hub.act("v1", "Cancel", json!({"force": true})).unwrap();
    assert!(hub.phase("v1").is_finished());
    hub.set_worker_health("eu", Health::Ready);

    hub.create("team", "v2", json!({"calendar": "platform/golden"}));
    assert_has(hub.wait("v2"), "of release v1 is still going on eu");
    hub.create("team", "w1", json!({"calendar": "platform/golden", "releaseName": "web"}));
    assert_eq!(hub.running(), "v1 deploy, w1 deploy");
    hub.complete("w1", "deploy");

    // The run counts until it has lost its finalizer, since its tasks may outlast it.
    hub.end_run("v1", "eu", RunPhase::Cancelled);
    assert_eq!(hub.running(), "");
    hub.prune_runs("deploy");
    hub.settle();
    assert_eq!(hub.running(), "v2 deploy");
}
