//! Releases that record what was deployed before Yardmaster.

use serde_json::{Value, json};

use super::going_back::{calendar, hub_at_v2, stage};
use super::support::hub::TestHub;
use super::support::objects::params;
use super::support::users::assert_has;
use crate::api::Phase;

fn import(hub: &mut TestHub, name: &str, environments: Value) -> String {
    let imported = json!({"environments": environments, "results": params(&[("image", "app:legacy")])});
    hub.create("team", name, json!({"params": params(&[("version", "v0")]), "imported": imported}));
    hub.condition(name, "Ready")
}

#[test]
fn an_import_runs_nothing_and_gives_a_first_rollback_its_target() {
    let mut hub = TestHub::with_calendar(calendar(json!({"cluster": null, "placement": "p"})));
    hub.apply_policy(json!({"schedulingMode": "Duplicate"}));
    assert_eq!(import(&mut hub, "old", json!([])), "True the release was imported");
    assert_eq!(hub.starts, 0);
    assert_has(hub.act("old", "Rollback", json!({})).unwrap_err(), "it was imported");
    hub.remove_release("old");

    stage(&mut hub, "v1");
    hub.approve("v1", "bob");
    hub.complete("v1", "migrate");
    hub.fail("v1", "deploy");
    assert_eq!(hub.running(), "v1 deploy-rollback, v1 deploy-rollback");
    let restored = &hub.last_run_of("v1", "deploy-rollback")["params"];
    assert_eq!((&restored["version"], &restored["image"]), (&json!("v0"), &json!("app:legacy")));
}

#[test]
fn an_import_is_refused_where_anything_is_on_record() {
    let mut hub = hub_at_v2();
    assert_has(import(&mut hub, "old", json!([])), "has release v2 of app on record already");

    let mut hub = TestHub::with_calendar(calendar(json!({})));
    stage(&mut hub, "v1");
    assert_has(import(&mut hub, "all", json!([])), "environment staging has release v1");
    assert_has(import(&mut hub, "typo", json!(["prodution"])), "did you mean production?");
    assert_eq!(import(&mut hub, "old", json!(["production"])), "True the release was imported");
    assert_has(import(&mut hub, "again", json!(["production"])), "environment production has release old");

    hub.approve("v1", "bob");
    hub.complete("v1", "migrate deploy");
    hub.act("v1", "Rollback", json!({})).unwrap();
    assert_eq!(hub.last_run_of("v1", "deploy-rollback")["params"]["version"], "v0");
}

#[test]
fn an_import_supersedes_no_release_in_a_calendar_without_environments() {
    let deploy = json!({"name": "deploy", "approval": "Required", "rollbackRef": {"name": "undo"}});
    let mut hub = TestHub::with_calendar(json!({"concurrentPolicy": "Delete", "pipelines": [deploy]}));
    hub.merge("v1", &[]);
    import(&mut hub, "old", json!([]));
    assert_eq!((hub.phase("old"), hub.phase("v1")), (Phase::Completed, Phase::Pending));
    hub.approve("v1", "bob");
    hub.fail("v1", "deploy");
    assert_eq!(hub.last_run_of("v1", "deploy-rollback")["params"]["image"], "app:legacy");
}

#[test]
fn going_back_to_an_import_needs_approval() {
    let mut hub = TestHub::with_calendar(calendar(json!({})));
    import(&mut hub, "old", json!([]));
    let back = hub.go_back("old", json!({})).unwrap();
    hub.approve(&back, "bob");
    assert_eq!(hub.last_run_of(&back, "deploy")["params"]["image"], "app:legacy");
}
