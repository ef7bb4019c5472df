//! Leader election between replicas, and stopping cleanly.

use serde_json::{Value, json};
use yardmaster::sandbox::{ApiCall, Relay, RelayFault};

use crate::support::*;

fn starts_deploy(call: &ApiCall) -> bool {
    call.method == "PATCH" && call.path.contains("/pipelineruns/checkout-deploy-")
}

/// A leader with a release under way, and a standby.
async fn two_replicas() -> (TestEnv, Hub, Hub, String) {
    let mut env = TestEnv::new().await;
    env.config["leaderElect"] = json!(true);
    let leader = env.start_hub().await;
    let standby = env.spawn_hub().await;
    standby.until_readyz("ok: standby").await;
    env.apply_calendar(&["build", "deploy"]).await;
    env.apply_release("checkout", &[("duration_build", FOREVER)]).await;
    let run = env.until_running("checkout", "build").await;
    assert_eq!((leader.metric("leader").await, standby.metric("leader").await), (Some(1.0), Some(0.0)));
    (env, leader, standby, run)
}

#[tokio::test]
async fn a_leader_that_is_asked_to_stop_frees_its_lease_and_the_standby_goes_on() {
    let (env, mut leader, standby, run) = two_replicas().await;
    let leases = Objects::new(env.hub_cluster(), "coordination.k8s.io/v1", &env.hub_namespace, "Lease");
    let holder = async || leases.get("yardmaster").await["spec"]["holderIdentity"].take();
    let before = holder().await;
    // A trapped request reaches the server even if the hub gives up waiting for it.
    let frees_the_lease = |call: &ApiCall| call.path.contains("/leases/") && call.body.contains(r#""op":"remove""#);
    let freeing = env.relay.trap(RelayFault::PauseReply, frees_the_lease);

    leader.signal("TERM").await;

    with_timeout("the leader frees its Lease", freeing.release()).await;
    assert_ne!(holder().await, before);
    assert!(leader.until_exit().await.success());
    standby.until_readyz("ok").await;
    env.eu.finish_run(&run).await;
    env.until_phase("checkout", "Completed").await;
    assert_eq!(env.started_stages("checkout"), ["build@eu", "deploy@eu"]);
}

#[tokio::test]
async fn a_frozen_leader_is_replaced_and_steps_down_when_it_wakes() {
    let (env, mut leader, _standby, run) = two_replicas().await;

    leader.signal("STOP").await;
    env.eu.finish_run(&run).await;
    env.until_phase("checkout", "Completed").await;
    leader.signal("CONT").await;

    assert!(!leader.until_exit().await.success());
    env.eu.until_cleaned_up().await;
    assert_eq!(env.started_stages("checkout"), ["build@eu", "deploy@eu"]);
}

#[tokio::test]
async fn a_leader_killed_before_it_hears_that_a_run_started_is_replaced_and_the_run_is_not_repeated() {
    let (env, leader, standby, run) = two_replicas().await;
    let start = env.eu.relay.trap(RelayFault::PauseReply, starts_deploy);
    env.eu.finish_run(&run).await;
    with_timeout("the leader starts the next stage", start.triggered()).await;

    leader.kill().await;

    standby.until_readyz("ok").await;
    env.until_phase("checkout", "Completed").await;
    env.eu.until_cleaned_up().await;
    assert_eq!(env.started_stages("checkout"), ["build@eu", "deploy@eu"]);
}

#[tokio::test]
async fn a_leader_frozen_in_the_middle_of_a_dispatch_repeats_nothing_when_it_wakes() {
    let (env, mut leader, _standby, run) = two_replicas().await;
    let create = env.eu.relay.trap(RelayFault::PauseRequest, |call| call.method == "POST");
    env.eu.finish_run(&run).await;
    with_timeout("the leader creates the next run", create.triggered()).await;

    leader.signal("STOP").await;
    env.until_phase("checkout", "Completed").await;
    // Once the runs are pruned, no name on the worker conflicts with the late request.
    for run in env.eu.until_cleaned_up().await {
        env.eu.runs.delete(text(&run["metadata"]["name"])).await;
    }
    with_timeout("the late request lands", create.release()).await;
    leader.signal("CONT").await;

    assert!(!leader.until_exit().await.success());
    env.eu.until_cleaned_up().await;
    assert_eq!(env.started_stages("checkout"), ["build@eu", "deploy@eu"]);
}

#[tokio::test]
async fn a_hub_puts_back_its_id_when_that_is_deleted() {
    let env = TestEnv::new().await;
    let _hub = env.start_hub().await;
    let config_maps = Objects::new(env.hub_cluster(), "v1", &env.hub_namespace, "ConfigMap");
    let before = config_maps.get("yardmaster-hub").await;

    config_maps.delete("yardmaster-hub").await;

    assert_eq!(config_maps.until("yardmaster-hub", "is back", |it| it.is_object()).await["data"], before["data"]);
}

/// A leader, and a standby that reaches the management cluster through a relay of its own.
async fn replicas_on_separate_relays() -> (TestEnv, Hub, Hub, Relay) {
    let mut env = TestEnv::new().await;
    env.config["leaderElect"] = json!(true);
    let leader = env.start_hub().await;
    let (relay, file) = (env.hub_cluster().relay().await.unwrap(), env.folder.path().join("standby"));
    std::fs::write(&file, relay.kubeconfig(env.hub_cluster().admin_token())).unwrap();
    env.config["kubeconfig"] = json!(file);
    let standby = env.spawn_hub().await;
    standby.until_readyz("ok: standby").await;
    (env, leader, standby, relay)
}

#[tokio::test]
async fn a_standby_watches_the_hub_and_the_workers_and_writes_nothing() {
    let (env, _leader, _standby, relay) = replicas_on_separate_relays().await;
    env.apply_calendar(&["build", "deploy"]).await;
    env.apply_release("checkout", &[]).await;
    env.until_phase("checkout", "Completed").await;

    until("both are connected", async || env.eu.relay.connections(), |count| *count == 2).await;
    let calls = relay.calls();
    assert!(calls.iter().any(|call| call.is_watch() && call.path.ends_with("/releaseevents")));
    assert_eq!(Vec::from_iter(calls.iter().filter(|call| call.is_write()).map(|call| &call.path)), [""; 0]);
}

#[tokio::test]
async fn a_standby_whose_watches_have_missed_a_freeze_learns_of_it_before_it_starts_anything() {
    let (env, leader, standby, relay) = replicas_on_separate_relays().await;
    env.apply_calendar(&["build", "deploy"]).await;
    env.apply_release("checkout", &[("duration_build", FOREVER)]).await;
    let run = env.until_running("checkout", "build").await;
    relay.silence_watches();
    env.freezes.apply("stop", json!({"spec": {"hard": true}})).await;
    env.eu.finish_run(&run).await;
    env.until_waiting("checkout", "Frozen").await;

    leader.signal("TERM").await;

    standby.until_readyz("ok").await;
    env.apply_release("search", &[]).await;
    env.until_waiting("search", "Frozen").await;
    assert_eq!([env.started_stages("checkout"), env.started_stages("search")].concat(), ["build@eu"]);
}

#[tokio::test]
async fn a_leader_that_may_not_list_freezes_is_not_ready_even_if_it_was_a_standby() {
    let (_env, leader, standby, relay) = replicas_on_separate_relays().await;
    let _refusal = relay.forbid(|call| call.path.ends_with("/releasefreezes"));

    leader.signal("TERM").await;

    let says_why = |(code, text): &(u16, String)| *code == 503 && text.contains("releasefreezes");
    until("it says why it is not ready", async || standby.get("/readyz").await, says_why).await;
}

#[tokio::test]
async fn a_standby_that_was_once_denied_a_namespace_does_not_take_it_for_denied_when_it_leads() {
    let mut env = TestEnv::new().await;
    (env.config["leaderElect"], env.config["workers"]) = (json!(true), json!({"probeInterval": "1s"}));
    let namespaces = json!([env.namespace, format!("{}-other", env.namespace)]);
    env.clusters.apply("eu", json!({"spec": {"secretRef": {"name": "eu"}, "namespaces": namespaces}})).await;
    let runs = format!("/namespaces/{}/pipelineruns", env.namespace);
    // The leader asks whether a denial has ended without a selector, so only a new watch makes this call.
    let lists_the_runs =
        move |call: &ApiCall| call.path.ends_with(&runs) && call.query.contains("labelSelector") && !call.is_watch();
    let namespace = format!("/namespaces/{}/", env.namespace);
    let denial = env.eu.relay.forbid(move |call| call.path.contains(&namespace));
    let is_denied = |worker: &Value| condition(worker, "NamespaceForbidden")["status"] == "True";
    let mut leader = env.start_hub().await;
    env.apply_calendar(&["deploy"]).await;
    env.clusters.until("eu", "denies the namespace", is_denied).await;
    env.eu.relay.take_calls();
    let _standby = env.spawn_hub().await;
    until("the standby is denied too", async || env.eu.relay.calls(), |calls| calls.iter().any(&lists_the_runs)).await;
    drop(denial);
    env.clusters.until("eu", "allows the namespace", |worker| !is_denied(worker)).await;
    env.relay.take_calls();

    let list = env.eu.relay.trap(RelayFault::PauseReply, lists_the_runs);
    leader.signal("TERM").await;
    leader.until_exit().await;
    with_timeout("the new leader lists the runs", list.triggered()).await;
    env.apply_release("checkout", &[]).await;
    let is_planned = |it: &Value| it["status"]["waiting"].is_object() || it["status"]["phase"] == "Completed";
    env.releases.until("checkout", "is planned", is_planned).await;
    list.release().await;

    env.until_phase("checkout", "Completed").await;
    let statuses = env.relay.calls().into_iter().filter(|call| call.path.ends_with("/status"));
    let stale = Vec::from_iter(statuses.map(|call| call.body).filter(|body| body.contains("NamespaceForbidden")));
    assert_eq!(stale, [""; 0]);
}
