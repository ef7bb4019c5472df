//! Tests of history where several namespaces use one calendar, or wait for each other's releases.

use serde_json::{Value, json};

use super::{at, completed, controller_with, deleted, disk, listed, object, release, run_operations};
use crate::api::labels::{ARCHIVE_FINALIZER, SHARED};
use crate::backup::controller::messages::{Input, Operation};
use crate::backup::controller::state::BackupController;
use crate::runtime::controller::Controller;
use crate::runtime::watch::Change;

/// The releases, moved to another namespace that uses the calendar `team/shop`.
fn in_namespace(namespace: &str, mut releases: Vec<Value>) -> Vec<Value> {
    let edit = json!({"metadata": {"namespace": namespace}, "spec": {"calendar": "team/shop"}});
    releases.iter_mut().for_each(|release| json_patch::merge(release, &edit));
    releases
}

fn applied<T: serde::de::DeserializeOwned>(mut object: Value, version: u8) -> Change<T> {
    object["metadata"]["resourceVersion"] = json!(version.to_string());
    Change::Applied(serde_json::from_value(object).unwrap())
}

fn set_calendar(controller: &mut BackupController, history: Value, is_shared: bool, version: u8) {
    let mut calendar = object("shop", json!({"history": history, "pipelines": [{"name": "s"}]}));
    calendar["metadata"]["labels"] = json!({SHARED: is_shared.to_string()});
    controller.observe(Input::Calendars(applied(calendar, version)), at(0));
}

/// Lets the controller find the expired releases, and stops before it deletes one.
fn find_expired(controller: &mut BackupController) {
    while controller.expired.is_empty() {
        assert!(controller.decide(at(5)).unwrap().is_empty());
    }
}

#[test]
fn the_limits_of_a_shared_calendar_count_each_namespace_by_itself() {
    let releases = [
        completed("a1 a2"),
        in_namespace("cart", completed("b3 b4 b5")),
        in_namespace("pay", completed("b6 b7 b8 b9")),
    ];
    let mut controller = controller_with(json!({}), &releases.concat(), &[]);
    set_calendar(&mut controller, json!({"keep": 2}), true, 2);
    assert_eq!(deleted(controller, 10), "b3 b6 b7");
}

#[test]
fn a_calendar_that_is_no_longer_shared_deletes_nothing_in_other_namespaces() {
    let mut controller = controller_with(json!({}), &in_namespace("cart", completed("a1 a2 a3")), &[]);
    set_calendar(&mut controller, json!({"keep": 0}), true, 2);
    find_expired(&mut controller);
    set_calendar(&mut controller, json!({"keep": 0}), false, 3);
    assert_eq!(deleted(controller, 10), "");
}

#[test]
fn a_calendar_that_is_not_shared_archives_only_the_releases_that_were_promised_its_bucket() {
    let promised = json!({"metadata": {"finalizers": [ARCHIVE_FINALIZER]}, "status": {"reportTo": {"bucket": "disk"}}});
    let releases = in_namespace("cart", vec![release("a1", "Completed", promised), release("a2", "Failed", json!({}))]);
    let mut controller = controller_with(json!({"history": {"bucket": "disk"}}), &releases, &[disk()]);
    let stored = run_operations(&mut controller, 10, |operation| {
        matches!(operation, Operation::Archive(..) | Operation::RemoveArchiveFinalizer(..))
    });
    assert_eq!(Vec::from_iter(stored.iter().map(|(key, _)| key.to_string())), ["ReleaseEvent cart/a1"]);
    assert_eq!(controller.stores.users_of(&"disk".to_owned()), ["ReleaseCalendar team/shop", "ReleaseEvent cart/a1"]);
}

#[test]
fn a_schedules_limits_apply_to_its_releases_of_a_shared_calendar() {
    let own = json!({"metadata": {"labels": {"yardmaster.dev/schedule": "a"}}});
    let releases = Vec::from_iter(["a1", "a2", "a3"].map(|name| release(name, "Completed", own.clone())));
    let mut controller = controller_with(json!({}), &in_namespace("cart", releases), &[]);
    set_calendar(&mut controller, Value::Null, true, 2);
    assert!(run_operations(&mut controller, 5, |_| true).is_empty());

    let template = json!({"spec": {"calendar": "team/shop"}});
    let mut schedule =
        object("a", json!({"schedule": "@daily", "successfulHistoryLimit": 2, "eventTemplate": template}));
    schedule["metadata"]["namespace"] = json!("cart");
    controller.observe(Input::ReleaseSchedules(listed(&[schedule])), at(6));
    assert_eq!(deleted(controller, 10), "a1");
}

#[test]
fn a_predecessor_stays_while_a_release_of_another_namespace_is_bound_to_it() {
    let successor = |phase, bindings: Value| {
        let spec = json!({"calendar": "other", "runAfter": [{"name": "a", "namespace": "team"}]});
        let edit = json!({"metadata": {"namespace": "cart"}, "spec": spec, "status": {"runAfter": bindings}});
        release("b4", phase, edit)
    };
    let bound = json!([{"name": "a", "namespace": "team", "release": "a1", "key": "a1", "sequence": 1, "fixed": true}]);
    let cases = [
        ("not allowed to bind", vec![successor("Pending", json!([]))], "a1 a2"),
        ("bound", vec![successor("Running", bound.clone())], "a2"),
        ("finished since", vec![successor("Running", bound.clone()), successor("Completed", bound)], "a1 a2"),
    ];
    for (case, states, expected) in cases {
        let mut controller = controller_with(json!({"history": {"keep": 0}}), &completed("a1 a2 a3"), &[]);
        find_expired(&mut controller);
        for (version, state) in (2..).zip(states) {
            controller.observe(Input::Releases(applied(state, version)), at(5));
        }
        assert_eq!(deleted(controller, 10), expected, "{case}");
    }
}

#[test]
fn a_bucket_serves_only_the_calendars_of_its_namespaces() {
    let disk_for = |namespace: &str| {
        let (kind, mut bucket) = disk();
        bucket["spec"]["namespaces"] = json!([namespace]);
        (kind, bucket)
    };
    let mut controller = controller_with(json!({}), &in_namespace("cart", completed("a1 a2")), &[disk_for("cart")]);
    set_calendar(&mut controller, json!({"keep": 0, "bucket": "disk"}), true, 2);
    let is_for_a_release = |it: &Operation| matches!(it, Operation::Archive(..) | Operation::DeleteRelease(..));
    assert!(run_operations(&mut controller, 10, is_for_a_release).is_empty());
    assert_eq!(controller.stores.users_of(&"disk".to_owned()), [""; 0]);

    let mut opened = disk_for("team").1;
    opened["metadata"]["resourceVersion"] = json!("1000000000");
    opened["status"] = json!(controller.stores.buckets.objects().next().unwrap().status);
    opened["status"]["usedBy"] = json!(["ReleaseCalendar team/shop"]);
    controller.observe(Input::Buckets(Change::Applied(serde_json::from_value(opened).unwrap())), at(11));
    assert_eq!(run_operations(&mut controller, 20, is_for_a_release).len(), 2);
}
