//! Deleting the ReleaseRevisions that no object refers to.

use serde_json::{Value, json};
use yardmaster::sandbox::{ApiCall, RelayFault};

use crate::support::*;

async fn add_secret(env: &TestEnv, name: &str) {
    env.secrets.apply(name, json!({"metadata": {"labels": {"yardmaster.dev/revision": "true"}}})).await;
}

async fn add_revisions(env: &TestEnv, names: &[&str]) {
    for name in names {
        env.revisions().apply(name, json!({"spec": {}})).await;
        add_secret(env, name).await;
    }
}

async fn names(objects: &Objects) -> Vec<String> {
    objects.list().await.iter().map(|object| text(&object["metadata"]["name"]).to_owned()).collect()
}

/// Creates an object with the label that hides it from the hub's watches, so that only a live list shows it.
async fn add_unwatched(env: &TestEnv, kind: &str, spec: Value, status: Value) -> Objects {
    let objects = Objects::yardmaster(env.hub_cluster(), &env.namespace, kind);
    objects.apply("unseen", json!({"metadata": {"labels": {"yardmaster.dev/restoring": "x"}}, "spec": spec})).await;
    if status.is_object() {
        objects.merge_status("unseen", status).await;
    }
    objects
}

fn deployment_record(format: u32, revision: &str) -> Value {
    let deployment = json!({
        "release": "cart", "key": "k", "time": "2020-01-01T00:00:00Z", "arrival": 1, "completedRuns": 1, "revision": revision,
    });
    json!({"format": format, "calendar": "shop", "releaseName": "cart", "deployments": [deployment]})
}

/// True for the last list of a sweep for unused revisions. The watch's own list has a selector, and the check at
/// start-up has a limit of one.
fn ends_a_sweep(call: &ApiCall) -> bool {
    call.path.ends_with("/deploymentrecords")
        && !call.query.contains("labelSelector")
        && call.query.contains("limit=250")
}

async fn env_with_short_grace_period() -> TestEnv {
    let mut env = TestEnv::new().await;
    env.config["backup"] = json!({"revisionGracePeriod": "1s"});
    env
}

#[tokio::test]
async fn a_revision_goes_with_its_secret_once_live_lists_show_that_nothing_names_it() {
    let env = env_with_short_grace_period().await;
    let named = ["of-calendar", "of-group", "of-record", "of-release"];
    add_revisions(&env, &named).await;
    add_revisions(&env, &["unused"]).await;
    add_secret(&env, "orphan").await;
    let (calendar, naming) =
        (json!({"pipelines": [{"name": "a", "pipelineRef": {"name": "a"}}]}), |it| json!({"revision": it}));
    let group = json!({"calendar": "shop", "group": "g", "number": 1});
    let unseen = [
        add_unwatched(&env, "ReleaseCalendar", calendar, naming(named[0])).await,
        add_unwatched(&env, "ReleaseGroup", group, naming(named[1])).await,
        add_unwatched(&env, "DeploymentRecord", deployment_record(2, named[2]), Value::Null).await,
        add_unwatched(&env, "ReleaseEvent", json!({"calendar": "shop"}), naming(named[3])).await,
    ];

    let hub = env.start_hub().await;

    let secrets = [&["eu"][..], &named, &["us"]].concat();
    until("the unused have gone", async || names(&env.secrets).await, |left| *left == secrets).await;
    assert_eq!(names(&env.revisions()).await, named);

    let records = Objects::yardmaster(env.hub_cluster(), &env.namespace, "DeploymentRecord");
    records.apply("seen", json!({"spec": deployment_record(2, "of-record")})).await;
    for objects in unseen {
        objects.delete("unseen").await;
    }
    until("one is left", async || names(&env.secrets).await, |left| left == &["eu", "of-record", "us"]).await;
    assert_eq!(names(&env.revisions()).await, ["of-record"]);

    hub.wait_for_collector_passes("eu", 2).await;
    env.relay.take_calls();
    hub.wait_for_collector_passes("eu", 3).await;
    assert!(!env.relay.calls().iter().any(ends_a_sweep), "an idle hub lists nothing");
}

#[tokio::test]
async fn no_revision_goes_after_a_failed_list_or_while_a_later_version_may_name_it() {
    let env = env_with_short_grace_period().await;
    add_revisions(&env, &["unused"]).await;
    let later = add_unwatched(&env, "DeploymentRecord", deployment_record(99, "another"), Value::Null).await;
    let hub = env.start_hub().await;
    until("a sweep is called off", async || hub.log(), |log| log.contains("a later version's deploymentrecords")).await;
    assert_eq!(names(&env.revisions()).await, ["unused"]);
    hub.kill().await;

    later.delete("unseen").await;
    let [first, second] =
        [RelayFault::DropReply, RelayFault::PauseRequest].map(|fault| env.relay.trap(fault, ends_a_sweep));
    let _hub = env.spawn_hub().await;
    with_timeout("a list fails", first.triggered()).await;
    with_timeout("the hub tries again", second.triggered()).await;
    assert_eq!(names(&env.revisions()).await, ["unused"]);

    second.release().await;
    env.revisions().until_list("have gone", <[Value]>::is_empty).await;
}
