//! Tests of history limits and the archive, for releases that are retired.

use serde_json::{Value, json};

use super::{completed, controller_with, disk, object, release, run_operations};
use crate::api::labels::ARCHIVED;
use crate::backup::controller::messages::Operation;
use crate::backup::controller::retired_record::archived_annotation;
use crate::runtime::object::Object;

fn retired(name: &str, metadata: Value) -> (&'static str, Value) {
    ("retired", release(name, "Completed", json!({"metadata": metadata, "status": {"overtakenBy": "a9"}})))
}

/// The first operation on each retired release. `a9` is the only one that is not retired.
fn operations(history: Value, others: &[(&str, Value)]) -> String {
    let mut controller = controller_with(json!({"history": history}), &completed("a9"), others);
    let describe = |operation: &Operation| match operation {
        Operation::DeleteRetired(_, release) => Some(format!("delete {}", release.outline.key().name)),
        Operation::ArchiveRetired(_, it) => {
            Some(format!("archive {} with {}", it.outline.key().name, it.actions.len()))
        }
        Operation::RemoveRetiredLabel(release) => Some(format!("unlabel {}", release.key().name)),
        _ => None,
    };
    let started = run_operations(&mut controller, 10, |operation| describe(operation).is_some());
    let mut all = Vec::from_iter(started.iter().filter_map(|(_, operation)| describe(operation)));
    all.sort();
    all.join(", ")
}

#[test]
fn retired_releases_count_towards_the_limits_like_any_other() {
    let tracked = json!({"labels": {"argocd.argoproj.io/instance": "shop"}});
    let all = [retired("a1", tracked), retired("a2", json!({})), retired("a3", json!({}))];
    for (history, expected) in [
        (Value::Null, ""),
        (json!({"keep": 2}), "delete a2"),
        (json!({"ttl": "7s"}), "delete a2, delete a3"),
        (json!({"keep": 0, "bucket": "missing"}), ""),
    ] {
        assert_eq!(operations(history.clone(), &all), expected, "{history}");
    }
}

#[test]
fn a_retired_release_is_archived_again_if_its_bucket_was_created_again() {
    let (_, mut bucket) = disk();
    let annotation = archived_annotation(&serde_json::from_value(bucket.clone()).unwrap());
    let archived = retired("a1", json!({"annotations": {ARCHIVED: annotation}}));
    assert_eq!(operations(json!({"bucket": "disk"}), &[disk(), archived.clone()]), "");

    bucket["metadata"]["uid"] = json!("another");
    assert_eq!(operations(json!({"bucket": "disk"}), &[("bucket", bucket), archived]), "archive a1 with 0");
}

#[test]
fn a_refused_go_back_stays_in_sight_of_the_release_that_it_created() {
    let mut action = object("back", json!({"release": "a1", "action": "GoBack", "by": "ann"}));
    action["status"] = json!({"phase": "Refused", "message": ""});
    let others = [retired("a1", json!({})), ("action", action)];
    assert_eq!(operations(Value::Null, &others), "archive a1 with 1");

    let go_back = json!({"action": "back", "release": "a1", "environment": "production"});
    let created = release("a9", "Pending", json!({"spec": {"goBack": go_back}}));
    let mut controller = controller_with(json!({}), &[created], &others);
    assert!(run_operations(&mut controller, 10, |it| matches!(it, Operation::ArchiveRetired(..))).is_empty());
}

#[test]
fn a_release_that_could_still_run_loses_the_label() {
    assert_eq!(operations(json!({"keep": 0}), &[("retired", release("a1", "Running", json!({})))]), "unlabel a1");
}
