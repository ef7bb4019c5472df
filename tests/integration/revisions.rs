//! Removing the revisions that nothing names.

use serde_json::{Value, json};
use yardmaster::sandbox::{Call, Fault};

use crate::support::*;

fn revisions(story: &Story) -> Objects {
    Objects::ours(story.hub_cluster(), &story.system, "ReleaseRevision")
}

async fn add_secret(story: &Story, name: &str) {
    story.secrets.apply(name, json!({"metadata": {"labels": {"yardmaster.dev/revision": "true"}}})).await;
}

async fn add_revisions(story: &Story, names: &[&str]) {
    for name in names {
        revisions(story).apply(name, json!({"spec": {}})).await;
        add_secret(story, name).await;
    }
}

async fn names(objects: &Objects) -> Vec<String> {
    objects.list().await.iter().map(|object| text(&object["metadata"]["name"]).to_owned()).collect()
}

/// With the label that keeps it from the hub's watches, so that only a live list shows it.
async fn add_unseen(story: &Story, kind: &str, spec: Value, status: Value) -> Objects {
    let objects = Objects::ours(story.hub_cluster(), &story.team, kind);
    objects.apply("unseen", json!({"metadata": {"labels": {"yardmaster.dev/restoring": "x"}}, "spec": spec})).await;
    if status.is_object() {
        objects.merge_status("unseen", status).await;
    }
    objects
}

fn record(format: u32, revision: &str) -> Value {
    let deployment = json!({
        "release": "cart", "key": "k", "time": "2020-01-01T00:00:00Z", "arrival": 1, "completedRuns": 1, "revision": revision,
    });
    json!({"format": format, "calendar": "shop", "releaseName": "cart", "deployments": [deployment]})
}

/// The last list of a sweep. The hub's own list has a selector, and its first look a limit of one.
fn ends_a_sweep(call: &Call) -> bool {
    call.path.ends_with("/deploymentrecords")
        && !call.query.contains("labelSelector")
        && call.query.contains("limit=250")
}

async fn begin() -> Story {
    let mut story = Story::begin().await;
    story.config["backup"] = json!({"revisionGracePeriod": "1s"});
    story
}

#[tokio::test]
async fn a_revision_goes_with_its_secret_once_live_lists_show_that_nothing_names_it() {
    let story = begin().await;
    let named = ["of-calendar", "of-group", "of-record", "of-release"];
    add_revisions(&story, &named).await;
    add_revisions(&story, &["unused"]).await;
    add_secret(&story, "orphan").await;
    let (calendar, naming) =
        (json!({"pipelines": [{"name": "a", "pipelineRef": {"name": "a"}}]}), |it| json!({"revision": it}));
    let group = json!({"calendar": "shop", "group": "g", "number": 1});
    let unseen = [
        add_unseen(&story, "ReleaseCalendar", calendar, naming(named[0])).await,
        add_unseen(&story, "ReleaseGroup", group, naming(named[1])).await,
        add_unseen(&story, "DeploymentRecord", record(2, named[2]), Value::Null).await,
        add_unseen(&story, "ReleaseEvent", json!({"calendar": "shop"}), naming(named[3])).await,
    ];

    let hub = story.start_hub().await;

    let secrets = [&["eu"][..], &named, &["us"]].concat();
    until("the unused have gone", async || names(&story.secrets).await, |left| *left == secrets).await;
    assert_eq!(names(&revisions(&story)).await, named);

    let records = Objects::ours(story.hub_cluster(), &story.team, "DeploymentRecord");
    records.apply("seen", json!({"spec": record(2, "of-record")})).await;
    for objects in unseen {
        objects.delete("unseen").await;
    }
    until("one is left", async || names(&story.secrets).await, |left| left == &["eu", "of-record", "us"]).await;
    assert_eq!(names(&revisions(&story)).await, ["of-record"]);

    hub.let_passes_go_by("eu", 2).await;
    story.relay.take_calls();
    hub.let_passes_go_by("eu", 3).await;
    assert!(!story.relay.calls().iter().any(ends_a_sweep), "an idle hub lists nothing");
}

#[tokio::test]
async fn no_revision_goes_after_a_failed_list_or_while_a_later_version_may_name_it() {
    let story = begin().await;
    add_revisions(&story, &["unused"]).await;
    let later = add_unseen(&story, "DeploymentRecord", record(99, "another"), Value::Null).await;
    let hub = story.start_hub().await;
    until("a sweep is called off", async || hub.log(), |log| log.contains("a later version's deploymentrecords")).await;
    assert_eq!(names(&revisions(&story)).await, ["unused"]);
    hub.kill().await;

    later.delete("unseen").await;
    let [first, second] = [Fault::DropReply, Fault::HoldRequest].map(|fault| story.relay.trap(fault, ends_a_sweep));
    let _hub = story.spawn_hub().await;
    soon("a list fails", first.sprung()).await;
    soon("the hub tries again", second.sprung()).await;
    assert_eq!(names(&revisions(&story)).await, ["unused"]);

    second.release().await;
    revisions(&story).until_list("have gone", <[Value]>::is_empty).await;
}
