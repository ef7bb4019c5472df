//! Tests that history limits spare what a stage or a rollback reads as `_previous`.

use serde_json::{Value, json};

use super::{at, completed, controller_with, deleted, release};
use crate::api::labels::SEALED;

fn deleted_of(releases: &[Value]) -> String {
    deleted(controller_with(json!({"history": {"keep": 0}}), releases, &[]), 10)
}

#[test]
fn the_last_release_to_complete_a_stage_in_an_environment_stays_although_it_was_superseded() {
    let with_attempt = |name, phase, outcome: &str, overtaken_by: Option<&str>| {
        let status = json!({
            "stages": [{"name": "s", "state": "Completed", "environment": "staging"}],
            "pipelineRuns": [{"pipeline": "s", "attempt": 1, "status": outcome}],
            "overtakenBy": overtaken_by,
        });
        release(name, phase, json!({"status": status}))
    };
    for (phase, outcome, expected) in
        [("Running", "Running", "a1 a3"), ("Failed", "Failed", "a1 a3"), ("Completed", "Completed", "a1 a2 a3")]
    {
        let releases = [
            with_attempt("a1", "Superseded", "Completed", Some("a2")),
            with_attempt("a2", "Superseded", "Completed", Some("a3")),
            with_attempt("a3", "Failed", "Failed", Some("a4")),
            with_attempt("a4", phase, outcome, None),
        ];
        assert_eq!(deleted_of(&releases), expected, "{phase}");
    }
}

#[test]
fn the_release_that_deployed_last_stays_although_a_newer_one_was_imported() {
    let releases = [
        release("a1", "Completed", json!({"status": {"firstSeen": at(1)}})),
        release("a2", "Completed", json!({"status": {"firstSeen": at(2)}})),
        release("a3", "Completed", json!({"spec": {"imported": {}}})),
        release("a4", "Failed", json!({})),
    ];
    assert_eq!(deleted_of(&releases), "a1 a3");
}

#[test]
fn a_release_from_an_earlier_version_stays_until_its_deployment_is_recorded() {
    let run = json!({"pipeline": "s", "attempt": 1, "uid": "run", "status": "Completed"});
    for (annotations, expected) in [(json!({}), "a2"), (json!({SEALED: "a1"}), "a1 a2")] {
        let old = json!({"metadata": {"annotations": annotations}, "status": {"pipelineRuns": [run]}});
        assert_eq!(deleted_of(&[vec![release("a1", "Completed", old)], completed("a2 a3")].concat()), expected);
    }
}
