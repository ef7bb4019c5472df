//! Connections that lead to another cluster, lose access to a namespace, are throttled or go silent.

use std::time::Duration;

use serde_json::{Value, json};
use yardmaster::sandbox::ApiCall;

use crate::support::credentials::tekton_only_token;
use crate::support::rbac::grant_all_verbs;
use crate::support::*;

const RBAC: &str = "rbac.authorization.k8s.io/v1";

/// Starts the release `checkout` on `eu`, and returns its run, which goes on until it is finished.
async fn start_a_run(env: &TestEnv) -> String {
    env.apply_calendar_with(json!({"pipelines": [{"name": "deploy", "rollback": "undo"}]})).await;
    env.apply_release("checkout", &[("duration", FOREVER)]).await;
    env.until_running("checkout", "deploy").await
}

async fn identity(env: &TestEnv) -> Value {
    env.clusters.get("eu").await["status"]["identity"].take()
}

/// Gives `eu` these credentials at a new address, and waits until they are in use.
async fn move_eu(env: &TestEnv, token: &str) -> yardmaster::sandbox::Relay {
    let (before, relay) = (identity(env).await, env.eu.cluster.relay().await.unwrap());
    env.register_worker("eu", &relay.kubeconfig(token)).await;
    until("it has moved", async || identity(env).await, |now| now["address"] != before["address"]).await;
    env.until_cluster("eu", "Connected").await;
    relay
}

#[tokio::test]
async fn a_worker_that_is_pointed_at_another_cluster_is_not_ready_until_it_is_pointed_back() {
    let env = TestEnv::new().await;
    let hub = env.start_hub().await;
    let run = start_a_run(&env).await;
    let _relay = move_eu(&env, env.eu.cluster.admin_token()).await;
    let before = identity(&env).await;

    env.register_worker("eu", &env.us.kubeconfig()).await;

    assert_contains(&env.until_cluster("eu", "IdentityChanged").await, &run);
    let says_so = |it: &Value| text(&it["status"]["waiting"]["message"]).contains("cancel --force");
    env.releases.until("checkout", "names the way out", says_so).await;
    hub.kill().await;
    let hub = env.spawn_hub().await;
    let tries = || env.us.relay.calls().iter().filter(|call| call.path.ends_with(&run)).count();
    let earlier = tries();
    until("the next hub has looked twice", async || tries(), |now| *now >= earlier + 2).await;
    assert_eq!(hub.metric(r#"cluster_up{cluster="eu"}"#).await, Some(0.0));
    assert_eq!(identity(&env).await, before);

    env.eu.finish_run(&run).await;
    env.register_worker("eu", &env.eu.kubeconfig()).await;
    assert_eq!(attempts(&env.until_phase("checkout", "Completed").await), ["deploy@eu Completed"]);
    assert!(env.us.runs.list().await.is_empty());
}

#[tokio::test]
async fn a_pending_rollback_does_not_run_while_its_worker_points_at_another_cluster() {
    let env = TestEnv::new().await;
    let _hub = env.start_hub().await;
    env.apply_calendar_with(json!({"pipelines": [{"name": "deploy", "rollback": "undo"}]})).await;
    env.apply_release("checkout", &[("duration_deploy", FOREVER), ("outcome_deploy", "Failed")]).await;
    let run = env.until_running("checkout", "deploy").await;
    env.cli("release pause checkout").await.assert_exit(0, &[]);
    env.eu.finish_run(&run).await;
    env.until_phase("checkout", "Failed").await;

    env.register_worker("eu", &env.us.kubeconfig()).await;
    env.until_cluster("eu", "IdentityChanged").await;
    env.cli("release resume checkout").await.assert_exit(0, &[]);

    env.until_waiting("checkout", "ClusterNotReady").await;
    env.register_worker("eu", &env.eu.kubeconfig()).await;
    assert_eq!(attempts(&env.until_finished("checkout").await), ["deploy@eu Rollback", "undo@eu Completed"]);
    assert!(env.us.runs.list().await.is_empty());
}

#[tokio::test]
async fn a_cluster_without_a_uid_is_identified_by_its_runs_and_can_be_replaced_once_none_is_open() {
    let env = TestEnv::new().await;
    let token = tekton_only_token(&env, "limited", "").await;
    env.register_worker("eu", &env.eu.relay.kubeconfig(&token)).await;
    let _hub = env.start_hub().await;
    start_a_run(&env).await;
    let _relay = move_eu(&env, &token).await;
    assert!(identity(&env).await["uid"].is_null());

    env.register_worker("eu", &env.us.kubeconfig()).await;
    env.until_cluster("eu", "IdentityChanged").await;
    assert_eq!(attempts(&env.releases.get("checkout").await), ["deploy@eu Running"]);

    env.take_action("Cancel", "checkout", json!({"force": true})).await.unwrap();
    assert_eq!(records(&env.until_finished("checkout").await)[0]["reason"], "Abandoned");
    env.until_cluster("eu", "Connected").await;
    env.run_a_release_on("eu").await;
    assert_eq!(env.started_stages("on-eu"), ["deploy@us"]);
}

#[tokio::test]
async fn a_namespace_that_a_worker_loses_harms_no_other() {
    let mut env = TestEnv::new().await;
    env.config["watchPeriod"] = json!("2s");
    env.config["workers"] = json!({"probeInterval": "1s"});
    let (hub_cluster, worker, lost) = (env.hub_cluster(), &env.eu.cluster, format!("{}-lost", env.namespace));
    for cluster in [hub_cluster, worker] {
        Objects::new(cluster, "v1", "", "Namespace").apply(&lost, json!({})).await;
    }
    let account = json!({"kind": "ServiceAccount", "namespace": env.namespace, "name": "confined"});
    let grant =
        async || grant_all_verbs(worker, &lost, account.clone(), "tekton.dev", &["pipelineruns", "taskruns"]).await;
    let binding = grant().await;
    env.register_worker("eu", &env.eu.relay.kubeconfig(&tekton_only_token(&env, "confined", &env.namespace).await))
        .await;
    let spec = json!({"secretRef": {"name": "eu"}, "namespaces": [env.namespace, lost], "maxConcurrentRuns": 1});
    env.clusters.apply("eu", json!({"spec": spec})).await;
    let hub = env.start_hub().await;
    let templates = json!({"data": {"deploy": stage_template("deploy", "")}});
    Objects::new(hub_cluster, "v1", &lost, "ConfigMap").apply("stages", templates).await;
    let calendar = json!({"spec": {"pipelines": [{"name": "deploy"}], "templateRef": {"name": "stages"}}});
    Objects::yardmaster(hub_cluster, &lost, "ReleaseCalendar").apply("shop", calendar).await;
    let releases = Objects::yardmaster(hub_cluster, &lost, "ReleaseEvent");
    releases.apply("cart", json!({"spec": {"calendar": "shop", "params": params(&[("duration", FOREVER)])}})).await;
    let running = releases.until("cart", "runs", |it| attempts(it) == ["deploy@eu Running"]).await;

    // The sandbox cannot finish deleting a namespace. Losing the RoleBinding is all that the hub would see of that.
    Objects::new(worker, RBAC, &lost, "RoleBinding").delete(&binding).await;

    let waiting =
        releases.until("cart", "says why", |it| it["status"]["waiting"]["reason"] == "NamespaceForbidden").await;
    let command = format!("deploy/remove-finalizers {} --namespace {lost}", env.hub_id().await);
    for part in ["cancel --force", &command] {
        assert_contains(text(&waiting["status"]["waiting"]["message"]), part);
    }
    env.run_a_release_on("eu").await;
    env.clusters.until("eu", "says so", |it| condition(it, "NamespaceForbidden")["status"] == "True").await;
    env.cli("check").await.assert_exit(1, &[&command]);
    assert_eq!(hub.metric(r#"cluster_forbidden_namespaces{cluster="eu"}"#).await, Some(1.0));

    let (runs, done) =
        (Objects::new(worker, "tekton.dev/v1", &lost, "PipelineRun"), json!({"sandbox.yardmaster.dev/duration": "0s"}));
    runs.merge(text(&records(&running)[0]["name"]), json!({"metadata": {"annotations": done}})).await;
    let binding = grant().await;
    releases.until("cart", "completes", |it| attempts(it) == ["deploy@eu Completed"]).await;
    env.clusters.until("eu", "is whole", |it| condition(it, "NamespaceForbidden").is_null()).await;

    releases.apply("till", json!({"spec": {"calendar": "shop", "params": params(&[("duration", FOREVER)])}})).await;
    releases.until("till", "runs", |it| attempts(it) == ["deploy@eu Running"]).await;
    Objects::new(worker, RBAC, &lost, "RoleBinding").delete(&binding).await;
    releases.until("till", "waits", |it| it["status"]["waiting"]["reason"] == "NamespaceForbidden").await;
    env.cli(&format!("release cancel till --force -n {lost}")).await.assert_exit(0, &[]);
    releases.until("till", "has ended", |it| condition(it, "Finished")["status"] == "True").await;
}

#[tokio::test]
async fn a_namespace_is_reported_missing_only_once_the_worker_confirms_it() {
    let mut env = TestEnv::new().await;
    env.config["workers"] = json!({"probeInterval": "1s"});
    let absent = format!("{}-absent", env.namespace);
    Objects::new(env.hub_cluster(), "v1", "", "Namespace").apply(&absent, json!({})).await;
    env.register_worker("eu", &env.eu.relay.kubeconfig(&tekton_only_token(&env, "confined", &env.namespace).await))
        .await;
    env.clusters
        .apply("eu", json!({"spec": {"secretRef": {"name": "eu"}, "namespaces": [env.namespace, absent]}}))
        .await;
    let _hub = env.start_hub().await;
    let ours = |kind| Objects::yardmaster(env.hub_cluster(), &absent, kind);
    let stages = json!([{"name": "deploy", "pipelineRef": {"name": "deploy"}}]);
    ours("ReleaseCalendar").apply("shop", json!({"spec": {"pipelines": stages}})).await;
    ours("ReleaseEvent").apply("cart", json!({"spec": {"calendar": "shop"}})).await;
    let until_waiting = async |reason: &str| {
        ours("ReleaseEvent").until("cart", reason, |it| it["status"]["waiting"]["reason"] == reason).await
    };
    until_waiting("NamespaceForbidden").await;

    let account = json!({"kind": "ServiceAccount", "namespace": env.namespace, "name": "confined"});
    grant_all_verbs(&env.eu.cluster, "", account, "", &["namespaces"]).await;

    until_waiting("NamespaceNotFound").await;
}

#[tokio::test]
async fn a_429_is_waited_out_and_costs_neither_readiness_nor_a_list() {
    const PAUSE: u32 = 2;
    let mut env = TestEnv::new().await;
    env.config["watchPeriod"] = json!("2s");
    env.config["workers"] = json!({"probeInterval": "1s"});
    let _hub = env.start_hub().await;
    let is_probe: fn(&ApiCall) -> bool = |call| call.path == "/version";
    let is_watch: fn(&ApiCall) -> bool = |call| call.is_watch() && call.path.ends_with("/pipelineruns");
    let is_hub_watch: fn(&ApiCall) -> bool = |call| call.is_watch() && call.path.ends_with("/releasefreezes");
    let is_list = |call: &ApiCall| {
        call.query.contains("limit=") && ["/pipelineruns", "/releasefreezes"].iter().any(|it| call.path.ends_with(it))
    };
    env.run_a_release_on("eu").await;

    for (relay, matches) in [(&env.eu.relay, is_probe), (&env.eu.relay, is_watch), (&env.relay, is_hub_watch)] {
        let (before, (sender, mut refused)) = (relay.calls().len(), tokio::sync::mpsc::unbounded_channel());
        let _throttle = relay.throttle(PAUSE, move |call| matches(call) && sender.send(call.time).is_ok());
        let first = with_timeout("it is refused", refused.recv()).await.unwrap();
        let second = with_timeout("it tries again", refused.recv()).await.unwrap();
        with_timeout("it goes on", refused.recv()).await;
        assert!(second - first >= Duration::from_secs(PAUSE.into()));
        assert!(!relay.calls()[before..].iter().any(is_list));
    }

    let writes = env.relay.calls().into_iter().filter(|call| call.path.ends_with("/workerclusters/eu/status"));
    assert_eq!(writes.filter(|call| call.body.contains("Unreachable")).count(), 0);
}

#[tokio::test]
async fn once_one_connection_to_the_hub_cluster_is_found_silent_no_request_tries_the_others() {
    let mut env = TestEnv::new().await;
    env.config["watchPeriod"] = json!("4s");
    let hub = env.start_hub().await;
    env.run_a_release_on("eu").await;
    env.releases.until("on-eu", "has no finalizer", |it| items(&it["metadata"]["finalizers"]).is_empty()).await;
    hub.wait_for_collector_passes("eu", 1).await;

    env.relay.silence_connections();
    env.apply_release("checkout", &[]).await;

    env.until_phase("checkout", "Completed").await;
    assert!(!hub.log().contains("cannot store a decision; trying again"));
}

#[tokio::test]
async fn another_cluster_behind_the_same_address_and_credentials_is_noticed() {
    let mut env = TestEnv::new().await;
    env.config["workers"] = json!({"surveyInterval": "1s"});
    env.register_worker("eu", &env.eu.relay.kubeconfig(env.eu.cluster.admin_token())).await;
    let _hub = env.start_hub().await;
    start_a_run(&env).await;

    env.eu.relay.mount("", &env.us.relay).unwrap();

    env.until_cluster("eu", "IdentityChanged").await;
    assert_eq!(attempts(&env.releases.get("checkout").await), ["deploy@eu Running"]);
}
