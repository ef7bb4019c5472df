//! A namespace that a worker lacks delays no other namespace's releases.

use serde_json::json;

use super::support::hub::TestHub;
use super::support::users::assert_has;
use crate::release::controller::input::Input;
use crate::release::effects::request::{Answer, Request};
use crate::runtime::client::ApiError;

/// The worker `eu` has two slots, and lacks the namespace `team`. It has told the release `asks` so, and the create of
/// the release `waits` has timed out.
fn hub_with_a_create_in_doubt() -> TestHub {
    let mut hub = TestHub::with_calendar(json!({"pipelines": [{"name": "deploy"}]}));
    hub.apply_worker("eu", json!({"maxConcurrentRuns": 2}));
    (hub.worker_without_the_namespace, hub.delayed_requests) = ("eu", Some(Vec::new()));
    for name in ["asks", "waits"] {
        hub.create("team", name, json!({"releaseName": name}));
    }
    let requests = hub.delayed_requests.as_mut().unwrap();
    assert!(matches!(requests[..], [(_, Request::Create(_)), (_, Request::Create(_))]));
    let (owner, create) = requests.pop().unwrap();
    hub.answer_delayed_requests();
    hub.delayed_requests = None;
    hub.observe(Input::Answered(owner, create.id(), Answer::Failed(ApiError::Unanswered("timed out".into()))));
    hub
}

#[test]
fn a_release_that_waits_for_its_namespace_keeps_no_slot_for_a_create_that_timed_out() {
    let mut hub = hub_with_a_create_in_doubt();
    hub.apply_calendar_as(json!({"namespace": "web", "name": "shop"}), json!({"pipelines": [{"name": "deploy"}]}));
    for name in ["cart", "search"] {
        hub.create("web", name, json!({"releaseName": name, "paused": true}));
    }
    assert_has(hub.wait("waits"), "NamespaceNotFound");

    for name in ["cart", "search"] {
        let mut release = hub.release(name);
        release.spec.paused = false;
        hub.apply_release(release);
    }
    // A little later, `waits` would try again in any case, since a full worker keeps `asks` from trying.
    let deadline = hub.second + 3;
    hub.settle_until(|hub| hub.second > deadline);

    assert_eq!(hub.unfinished_runs().len(), 2, "{}; {}", hub.wait("cart"), hub.wait("search"));
}
