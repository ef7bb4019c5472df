//! Which of a worker's errors fail a stage.

use serde_json::json;

use super::support::controller::{only_request, status_after_answer, synced_controller};
use super::support::hub::TestHub;
use super::support::objects::{release, run_record, sealed};
use super::support::users::assert_has;
use crate::release::effects::request::{Answer, Request};
use crate::runtime::client::ApiError;

#[test]
fn a_refused_create_fails_the_stage_only_if_the_worker_calls_the_run_invalid() {
    for (code, phase) in
        [(400, "Failed"), (422, "Failed"), (403, "Pending"), (404, "Pending"), (429, "Pending"), (500, "Pending")]
    {
        let mut controller = synced_controller(vec![release("a", &[], json!([]))]);
        let create = only_request(&mut controller, 0);
        let error = ApiError::Refused { code, message: "the worker's words".into(), missing: None };
        let status = status_after_answer(&mut controller, &create, Answer::Failed(error));
        assert_eq!(status["phase"], phase, "{code}");
        assert!(status["conditions"][0]["message"].as_str().unwrap().contains("the worker's words"), "{status}");
    }
}

#[test]
fn a_claimed_run_that_the_cache_lacks_is_read_and_a_failed_read_fails_nothing() {
    let mut controller =
        synced_controller(vec![sealed(release("a", &[], json!([run_record("build", "Running", json!({}))])))]);
    let read = only_request(&mut controller, 0);
    assert!(matches!(read, Request::Read(_)));

    let status = status_after_answer(&mut controller, &read, Answer::Failed(ApiError::Unanswered("timed out".into())));
    assert_eq!(
        (&status["waiting"]["reason"], &status["pipelineRuns"][0]["status"]),
        (&json!("WorkerError"), &json!("Running"))
    );
}

/// Releases of as many names, which all wait for the worker `eu` to get their namespace.
fn hub_waiting_for_a_namespace(releases: usize) -> TestHub {
    let mut hub = TestHub::with_calendar(json!({"pipelines": [{"name": "deploy"}]}));
    hub.worker_without_the_namespace = "eu";
    for name in (0..releases).map(|number| format!("r{number}")) {
        hub.create("team", &name, json!({"releaseName": name, "params": [{"name": "_cluster", "value": "eu"}]}));
    }
    hub
}

#[test]
fn many_releases_that_wait_for_one_namespace_ask_the_worker_no_more_often_than_one() {
    let creates_in_five_minutes = [1, 20].map(|releases| {
        let mut hub = hub_waiting_for_a_namespace(releases);
        hub.run_for_minutes(2);
        hub.refused_creates = 0;
        hub.run_for_minutes(5);
        (0..releases).for_each(|number| assert_has(hub.wait(&format!("r{number}")), "NamespaceNotFound"));
        hub.refused_creates
    });
    let [of_one, of_twenty] = creates_in_five_minutes;
    assert!(of_one > 0 && of_twenty <= of_one + 1, "{creates_in_five_minutes:?}");
}

#[test]
fn all_that_wait_for_a_namespace_start_once_it_exists_even_if_the_one_that_asked_is_gone() {
    let mut hub = hub_waiting_for_a_namespace(5);
    hub.remove_release("r0");
    hub.act("r1", "Cancel", json!({})).unwrap();
    hub.worker_without_the_namespace = "";
    hub.settle();
    assert_eq!(hub.unfinished_runs().len(), 3);
}
