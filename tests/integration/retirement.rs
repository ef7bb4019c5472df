//! Releases that have left the hub's watches: all that is done with a finished release still works for them.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};
use yardmaster::sandbox::{ApiCall, RelayFault};

use crate::support::board::Board;
use crate::support::bucket::Bucket;
use crate::support::versions::*;
use crate::support::*;

const RETIRED: &str = "yardmaster.dev/retired";

fn is_retired(object: &Value) -> bool {
    object["metadata"]["labels"][RETIRED].is_string()
}

fn retired_names(objects: &[Value]) -> Vec<&str> {
    objects.iter().filter(|it| is_retired(it)).map(|it| text(&it["metadata"]["name"])).collect()
}

/// `cart-1` to `cart-4` have gone to production, each approved by an action. None is retired yet.
async fn four_releases() -> (TestEnv, Hub) {
    let (env, hub) = hub_with_calendar(json!({
        "environments": [{"name": "production", "cluster": "eu", "approval": "Required"}],
        "pipelines": [{"name": "deploy", "environment": "production", "rollback": "undo"}],
    }))
    .await;
    for id in ["cart-1", "cart-2", "cart-3", "cart-4"] {
        create_release(&env, id, &[]).await;
        env.approve(id).await;
        env.until_finished(id).await;
    }
    (env, hub)
}

/// Like [`four_releases`], but the first two are retired, with their reports and actions.
async fn two_of_four_retired() -> (TestEnv, Hub) {
    let (mut env, hub) = four_releases().await;
    hub.kill().await;
    (env.config["retireAfter"], env.config["backup"]) = (json!("1s"), json!({"revisionGracePeriod": "1s"}));
    let hub = env.start_hub().await;
    until_the_first_two_are_retired(&env).await;
    (env, hub)
}

async fn until_the_first_two_are_retired(env: &TestEnv) {
    env.releases.until_list("are retired", |all| retired_names(all) == ["cart-1", "cart-2"]).await;
    for objects in [&env.reports, &env.actions] {
        objects.until_list("are retired", |all| all.len() == 4 && retired_names(all).len() == 2).await;
    }
}

#[tokio::test]
async fn a_retired_release_is_listed_shown_and_gone_back_to_but_status_does_not_read_it() {
    let (env, _hub) = two_of_four_retired().await;

    let (relay, file) = (env.hub_cluster().relay().await.unwrap(), env.folder.path().join("relayed"));
    std::fs::write(&file, relay.kubeconfig(env.hub_cluster().admin_token())).unwrap();
    for (command, output) in [("status cart", "cart shop 4 ("), ("release list --attention", "No releases found")] {
        let mut command = env.cli_command(&format!("{command} -n {}", env.namespace));
        cli::CliOutput::of(command.env("KUBECONFIG", &file)).await.assert_exit(0, &[output]);
    }
    let lists = relay.calls().into_iter().filter(|call| call.path.ends_with("/releaseevents"));
    let queries = Vec::from_iter(lists.map(|call| call.query));
    assert!(
        queries.len() >= 2 && queries.iter().all(|query| query.contains("%21yardmaster.dev%2Fretired")),
        "{queries:?}"
    );

    for command in ["release list", "release list cart"] {
        env.cli(command).await.assert_exit(0, &["cart-1 1 shop Completed", "cart-4 4 shop Completed"]);
    }
    env.cli("release describe cart-1").await.assert_exit(0, &["cart-1 (retired)", "Completed"]);
    for command in ["release pause cart-1", "release resume cart-1"] {
        env.cli(command).await.assert_exit(7, &["has finished for good"]);
    }
    env.releases.merge("cart-3", json!({"spec": {"paused": true}})).await;
    env.cli("release resume cart-3").await.assert_exit(0, &[]);
    for name in ["cart-1", "cart-3"] {
        assert!(env.releases.get(name).await["spec"]["paused"].is_null());
    }
    env.cli("audit").await.assert_exit(0, &["cart-1 deploy Applied"]);
    assert_contains(&env.take_action("Retry", "cart-1", json!({})).await.unwrap_err(), "cart-2 has taken the turn");

    let output = env.cli("release rollback cart --to 1 --yes --reason errors").await.assert_exit(0, &[]);
    let back = output.stdout.lines().find(|line| line.contains("release watch")).unwrap().rsplit(' ').next().unwrap();
    env.until_phase(back, "Completed").await;
    assert_eq!(started_versions(&env.eu, back), ["deploy 1"]);
}

#[tokio::test]
async fn the_board_reads_a_release_from_months_ago_when_a_page_needs_it() {
    let (env, hub) = two_of_four_retired().await;
    hub.kill().await;
    let mut conditions = env.releases.get("cart-1").await["status"]["conditions"].take();
    conditions
        .as_array_mut()
        .unwrap()
        .iter_mut()
        .for_each(|it| it["lastTransitionTime"] = json!("2020-01-01T00:00:00Z"));
    env.releases.merge_status("cart-1", json!({"conditions": conditions})).await;
    let (board, namespace) = (Board::serve(&env).await, &env.namespace);

    let home =
        until("it has read the retired", async || board.get("").await.body, |it| it.contains("a week ago")).await;
    assert!(home.contains("/cart-2") && !home.contains("/cart-1"), "{home}");
    let name = "name=cart&calendar=shop";
    let history = board.get(&format!("services/{namespace}/history?{name}")).await.body;
    let positions = ["/cart-4", "/cart-3", "/cart-2", "/cart-1"].map(|link| history.rfind(link).unwrap());
    assert!(positions.is_sorted() && !history.contains("Deleted"), "{history}");
    assert_contains(&board.get(&format!("releases/{namespace}/cart-1")).await.body, "the release completed");
    let go_back = board.get(&format!("services/{namespace}/go-back?{name}&environment=production&to=cart-1")).await;
    assert!(
        go_back.body.contains("Go back to cart 1 in production") && !go_back.body.contains("archive"),
        "{}",
        go_back.body
    );
}

#[tokio::test]
async fn history_limits_archive_and_delete_retired_releases_and_their_revision_stays_until_then() {
    let (env, hub) = two_of_four_retired().await;
    let revisions = env.revisions();
    let revision = env.releases.get("cart-1").await["status"]["revision"].take();
    // Only the retired releases name it now, and a sweep is seen to have run.
    hub.kill().await;
    for release in ["cart-3", "cart-4"] {
        env.releases.merge_status(release, json!({"revision": null, "pipelineRuns": null})).await;
        env.releases.force_delete(release).await;
    }
    let records = Objects::yardmaster(env.hub_cluster(), &env.namespace, "DeploymentRecord");
    records.delete(text(&records.list().await[0]["metadata"]["name"])).await;
    env.set_template("deploy", &versioned_template("deploy", "another")).await;
    revisions.apply("unused", json!({"spec": {}})).await;
    let _hub = env.start_hub().await;
    revisions.until_gone("unused").await;
    revisions.get(text(&revision)).await;

    let bucket = Bucket::new(&env).await;
    bucket.register(&env, "Retain").await;
    edit_calendar(&env, json!({"history": {"keep": 0, "bucket": "offsite"}})).await;

    env.releases.until_list("are deleted", <[Value]>::is_empty).await;
    let record: Value = serde_json::from_slice(&bucket.get(&bucket.paths_with("/cart-1.").await[0]).await).unwrap();
    assert_eq!(record["actions"][0]["spec"]["action"], "Approve");
    assert_eq!(record["reports"][0]["status"]["phase"], "Succeeded");
    env.actions.until_list("have gone with them", |actions| retired_names(actions).is_empty()).await;
}

/// Like [`four_releases`], as a hub without retirement would have left them. The first two ended years ago.
async fn before_the_first_start() -> TestEnv {
    let (env, hub) = four_releases().await;
    env.reports.until_list("are written", |reports| reports.len() == 4).await;
    // Otherwise the next hub would remove the last release's finalizer, with a patch like the label's.
    env.releases
        .until_list("have no finalizer", |all| all.iter().all(|it| it["metadata"]["finalizers"].is_null()))
        .await;
    hub.kill().await;
    for (release, year) in [("cart-1", 2020), ("cart-2", 2021)] {
        let mut conditions = env.releases.get(release).await["status"]["conditions"].take();
        let time = json!(format!("{year}-01-01T00:00:00Z"));
        conditions.as_array_mut().unwrap().iter_mut().for_each(|it| it["lastTransitionTime"] = time.clone());
        env.releases.merge_status(release, json!({"conditions": conditions})).await;
    }
    Objects::new(env.hub_cluster(), "v1", &env.hub_namespace, "ConfigMap").delete("yardmaster-retirement").await;
    env
}

#[tokio::test]
async fn the_first_start_labels_old_releases_before_any_watch_lists_them() {
    let mut env = before_the_first_start().await;
    env.config["leaderElect"] = json!(true);
    env.relay.take_calls();

    let _hub = env.start_hub().await;

    until_the_first_two_are_retired(&env).await;
    assert_labelled_before_watched(&env, "releaseevents");
}

#[track_caller]
fn assert_labelled_before_watched(env: &TestEnv, plural: &str) {
    let calls = env.relay.calls();
    let last_label = calls.iter().rposition(|call| is_patch_of(call, plural));
    let first_watch = calls.iter().position(|call| call.is_watch() && call.path.ends_with(plural));
    assert!(last_label.is_some() && last_label < first_watch, "{plural}: {last_label:?} {first_watch:?}");
}

fn is_patch_of(call: &ApiCall, plural: &str) -> bool {
    call.method == "PATCH" && call.path.contains(&format!("/{plural}/"))
}

#[tokio::test]
async fn the_first_start_labels_again_after_a_failed_list_or_patch() {
    let env = before_the_first_start().await;
    env.relay.take_calls();
    let is_page = |call: &ApiCall| call.path.ends_with("/deploymentrecords") && !call.query.ends_with("limit=1");
    let _list = env.relay.trap(RelayFault::DropReply, is_page);
    let kinds = ["releaseevents", "releaseactions", "pipelinerunreports"];
    let _refusals = kinds.map(|plural| {
        let is_first = AtomicBool::new(true);
        env.relay.forbid(move |call| is_patch_of(call, plural) && is_first.swap(false, Ordering::Relaxed))
    });

    let _hub = env.start_hub().await;

    until_the_first_two_are_retired(&env).await;
    kinds.into_iter().for_each(|plural| assert_labelled_before_watched(&env, plural));
}

#[tokio::test]
async fn a_release_that_refuses_its_label_does_not_keep_the_first_start_from_running_stages() {
    let env = before_the_first_start().await;
    let _refusal = env.relay.forbid(|call| call.method == "PATCH" && call.path.ends_with("/releaseevents/cart-1"));

    let _hub = env.start_hub().await;

    create_release(&env, "cart-5", &[]).await;
    env.approve("cart-5").await;
    env.until_phase("cart-5", "Completed").await;
}

#[tokio::test]
async fn the_first_start_is_ready_and_runs_stages_while_it_labels_old_reports() {
    // The hub sends 16 patches at a time, and gives each up after 15 s. So this many outlast any wait of a test.
    const UNANSWERED_PATCHES: usize = 128;
    let env = before_the_first_start().await;
    let is_old = |report: &Value| report["metadata"]["ownerReferences"][0]["name"] == "cart-1";
    let report = env.reports.list().await.into_iter().find(is_old).unwrap();
    let mut patches = Vec::new();
    for number in 0..UNANSWERED_PATCHES {
        let metadata =
            json!({"name": format!("old-{number}"), "ownerReferences": report["metadata"]["ownerReferences"]});
        env.reports.create(json!({"metadata": metadata, "spec": report["spec"]})).await;
        let labels_one = |call: &ApiCall| call.method == "PATCH" && call.path.contains("/pipelinerunreports/old-");
        patches.push(env.relay.trap(RelayFault::PauseRequest, labels_one));
    }

    let hub = env.spawn_hub().await;
    with_timeout("the hub labels a report", patches[0].triggered()).await;

    hub.until_readyz("ok").await;
    create_release(&env, "cart-5", &[]).await;
    env.approve("cart-5").await;
    env.until_phase("cart-5", "Completed").await;
    assert_eq!(started_versions(&env.eu, "cart-5"), ["deploy 5"]);
}

#[tokio::test]
async fn a_retired_release_that_comes_back_without_its_status_loses_the_label_and_is_held() {
    let (env, _hub) = two_of_four_retired().await;
    let copy = exported(&env.releases.get("cart-1").await);
    env.releases.delete("cart-1").await;
    env.releases.until_gone("cart-1").await;

    env.releases.create(copy).await;

    assert!(!is_retired(&until_blocked_by(&env, "cart-1", "Held").await));
    assert_eq!(started_versions(&env.eu, "cart-1"), ["deploy 1"]);
}

#[tokio::test]
async fn one_teams_large_releases_do_not_stand_for_all_in_the_size_of_the_history() {
    let env = TestEnv::new().await;
    for (namespace, count, bytes) in [(&env.hub_namespace, 55, 100_000), (&env.namespace, 300, 0)] {
        let releases = Objects::yardmaster(env.hub_cluster(), namespace, "ReleaseEvent");
        let release = json!({"metadata": {"annotations": {"notes": "x".repeat(bytes)}}, "spec": {"calendar": "shop"}});
        for number in 0..count {
            releases.apply(&format!("cart-{number}"), release.clone()).await;
        }
    }

    assert_contains(&env.cli("check").await.stdout, "take about 6 MiB of etcd");
}
