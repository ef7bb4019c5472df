//! What a release may go back to, and what it takes from there.

use std::sync::Arc;

use serde_json::{Value, json};

use super::going_back::{calendar, hub_at_v2, ship, stage};
use super::support::hub::TestHub;
use super::support::users::assert_has;
use crate::api::{DefinitionKind, Phase};
use crate::release::controller::input::Input;
use crate::release::effects::request::ArchivedRelease;
use crate::runtime::watch::Change;

/// Moves `v1` to the archive, with the revisions.
fn archive_v1(hub: &mut TestHub, mut calendar: Value) {
    calendar["history"] = json!({"bucket": "offsite"});
    calendar["pipelines"][3]["pipelineRef"] = json!({"name": "other"});
    hub.edit_calendar(calendar);
    let bucket =
        hub.store(json!({"metadata": {"name": "offsite"}, "spec": {"provider": {"type": "s3", "bucket": "b"}}}));
    hub.observe(Input::Buckets(Change::Applied(bucket)));
    hub.archived =
        Some(Arc::new(ArchivedRelease { release: Arc::new(hub.release("v1")), revisions: hub.revisions.clone() }));
    hub.remove_release("v1");
    hub.remove_revisions();
}

fn from_the_archive() -> Value {
    json!({"archived": {"calendar": "shop"}})
}

fn follow_deploy(hub: &mut TestHub, text: &str) {
    let metadata = json!({"namespace": "team", "name": "deploy", "resourceVersion": (1000 + hub.second).to_string()});
    let pipeline =
        Arc::new(serde_json::from_value(json!({"metadata": metadata, "spec": {"description": text}})).unwrap());
    hub.observe(Input::Followed(DefinitionKind::Pipeline, Ok(Change::Applied(pipeline))));
}

#[test]
fn a_release_that_a_user_writes_to_look_like_one_that_goes_back_runs_nothing() {
    let mut hub = hub_at_v2();
    let back = hub.go_back("v1", json!({})).unwrap();
    hub.complete(&back, "deploy");
    let mut copied = json!(hub.release(&back).spec);
    hub.create("team", "copy", copied.clone());
    copied["goBack"]["action"] = json!("none");
    hub.create("team", "invented", copied);
    for name in ["copy", "invented"] {
        assert_has(hub.condition(name, "Ready"), "False the hub did not accept the release: the hub did not create it");
        assert_has(hub.act(name, "Retry", json!({})).unwrap_err(), "it runs nothing");
    }
    assert_eq!(hub.running(), "");
}

#[test]
fn a_go_back_that_cannot_work_says_why() {
    let mut hub = hub_at_v2();
    hub.merge("v3", &[]);
    hub.fail("v3", "build");
    let cases = [
        ("v0", json!({}), "there is no release team/v0"),
        ("v1", json!({"releaseUID": "another"}), "is not the one meant"),
        ("v0", from_the_archive(), "has no history.bucket"),
        ("v1", json!({"environment": "prodution"}), "did you mean production?"),
        ("v3", json!({}), "it never completed stage build, which environment production needs"),
    ];
    for (release, fields, expected) in cases {
        assert_has(hub.go_back(release, fields).unwrap_err(), expected);
    }
    let mut opted_out = calendar(json!({}));
    opted_out["pipelines"][3]["goBackPolicy"] = json!("Skip");
    let mut redirected = calendar(json!({}));
    redirected["params"] = json!([{"name": "_cluster_deploy", "value": "eu"}]);
    let edits = [
        (redirected, "environment production has moved to other workers"),
        (calendar(json!({"cluster": "eu"})), "environment production has moved to other workers"),
        (opted_out, "no stage of environment production would run"),
        (json!({"pipelines": [{"name": "deploy"}]}), "its calendar has no environments"),
    ];
    for (calendar, expected) in edits {
        hub.edit_calendar(calendar);
        assert_has(hub.go_back("v1", json!({})).unwrap_err(), expected);
    }
}

#[test]
fn an_archived_release_goes_through_the_gate_with_its_own_revision() {
    let mut hub = hub_at_v2();
    let (as_it_ran, revision) = (hub.last_run_of("v1", "deploy"), hub.status("v1")["revision"].clone());
    archive_v1(&mut hub, calendar(json!({})));
    let stale = json!({"archived": {"calendar": "shop", "recordUID": "before-a-restore"}});
    assert_has(hub.go_back("v1", stale).unwrap_err(), "the DeploymentRecord has been replaced");

    let back = hub.go_back("v1", from_the_archive()).unwrap();
    assert_eq!(hub.status(&back)["goBack"]["gatedBecause"], "release v1 is known only from the archive");
    assert_eq!(hub.status(&back)["revision"], revision);
    hub.approve(&back, "bob");
    assert_eq!(hub.last_run_of(&back, "deploy"), as_it_ran);
}

#[test]
fn a_revision_that_was_changed_in_the_archive_does_not_get_its_old_name() {
    let mut hub = hub_at_v2();
    let revision = hub.status("v1")["revision"].clone();
    Arc::make_mut(&mut hub.revisions[0]).spec.calendar.as_mut().unwrap().pipelines[3].retries = 1;
    archive_v1(&mut hub, calendar(json!({})));
    let back = hub.go_back("v1", from_the_archive()).unwrap();
    assert_ne!(hub.status(&back)["revision"], revision);
}

#[test]
fn going_back_uses_the_followed_pipeline_of_that_time_with_or_without_a_gate() {
    for approval in ["Required", "None"] {
        let mut hub = TestHub::with_calendar(calendar(json!({"approval": approval})));
        follow_deploy(&mut hub, "old");
        stage(&mut hub, "v1");
        if approval == "Required" {
            hub.approve("v1", "bob");
        }
        hub.complete("v1", "migrate deploy");
        follow_deploy(&mut hub, "new");

        let back = hub.go_back("v1", json!({})).unwrap();
        let run = hub.created_runs.last().unwrap().clone();
        assert_eq!(run.identity.owner, back);
        assert_has(&*run.approved_definitions().unwrap().definitions[0].content, r#""description":"old""#);
    }
}

#[test]
fn going_back_takes_the_params_that_the_release_had_there_and_not_a_later_amendment() {
    let mut calendar = calendar(json!({}));
    calendar["pipelines"].as_array_mut().unwrap().push(json!({"name": "announce"}));
    let mut hub = TestHub::with_calendar(calendar);
    ship(&mut hub, "v1");
    hub.fail("v1", "announce");
    hub.act("v1", "Amend", json!({"params": [{"name": "version", "value": "unapproved"}]})).unwrap();
    assert_eq!((hub.phase("v1"), &hub.status("v1")["version"]), (Phase::Failed, &json!("unapproved")));

    let back = hub.go_back("v1", json!({})).unwrap();
    assert_eq!(hub.last_run_of(&back, "deploy")["params"]["version"], "v1");
}

#[test]
fn a_calendar_cannot_read_an_archive_that_is_for_other_namespaces() {
    let mut hub = hub_at_v2();
    archive_v1(&mut hub, calendar(json!({})));
    let spec = json!({"provider": {"type": "s3", "bucket": "b"}, "namespaces": ["other"]});
    let bucket = hub.store(json!({"metadata": {"name": "offsite"}, "spec": spec}));
    hub.observe(Input::Buckets(Change::Applied(bucket)));
    assert_has(hub.go_back("v1", from_the_archive()).unwrap_err(), "offsite does not exist for namespace team");
}
