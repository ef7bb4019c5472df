//! `release logs` and `RunLog`s, through a real API server and a stand-in for the kubelet behind it.

use serde_json::{Value, json};
use yardmaster::sandbox::{ApiCall, RelayFault};

use crate::support::agents::{Route, test_on_each_route};
use crate::support::bucket::Bucket;
use crate::support::cli::{CliOutput, RunningCommand};
use crate::support::credentials::tekton_only_token;
use crate::support::node::{Node, SECRET};
use crate::support::process::run;
use crate::support::rbac::{may, until_may};
use crate::support::*;

test_on_each_route!(a_person_without_a_context_reads_and_follows_a_running_attempt_through_the_hub,);

fn run_logs(env: &TestEnv) -> Objects {
    Objects::yardmaster(env.hub_cluster(), &env.namespace, "RunLog")
}

fn has_an_outcome(log: &Value) -> bool {
    ["Collected", "Failed"].contains(&text(&log["status"]["phase"]))
}

/// Waits for the RunLog that the hub creates by itself when a run fails.
async fn until_automatic_log(env: &TestEnv) -> Value {
    let is_it = |log: &Value| has_an_outcome(log) && log["status"]["automatic"] == true;
    run_logs(env).until_list("include the hub's", |all| all.iter().any(is_it)).await.into_iter().find(is_it).unwrap()
}

async fn request_log(env: &TestEnv, name: &str, spec: Value) -> Value {
    run_logs(env).apply(name, json!({"spec": spec})).await;
    run_logs(env).until(name, "has an outcome", has_an_outcome).await["status"].take()
}

/// The steps that have a pod. The simulator's own task has none.
fn steps(status: &Value) -> Vec<&Value> {
    items(&status["steps"]).iter().filter(|step| step["pod"].is_string()).collect()
}

/// A `yardmaster` command for a user who has `role` in the test's namespace, and no context for any worker.
async fn command_with_role(env: &TestEnv, role: &str, arguments: &str) -> tokio::process::Command {
    let (hub, namespace) = (env.hub_cluster(), &env.namespace);
    let binding = json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": format!("yardmaster-{role}")},
        "subjects": [{"kind": "ServiceAccount", "name": role}],
    });
    Objects::new(hub, "v1", namespace, "ServiceAccount").apply(role, json!({})).await;
    Objects::new(hub, "rbac.authorization.k8s.io/v1", namespace, "RoleBinding").apply(role, binding).await;
    until_may(hub, &format!("{namespace}:{role}"), namespace, "get releaseevents.yardmaster.dev").await;
    let file = env.folder.path().join(role);
    if !file.exists() {
        std::fs::write(&file, env.relay.kubeconfig(&token_for(hub, namespace, role).await)).unwrap();
    }
    let mut command = env.cli_command(&format!("{arguments} -n {namespace}"));
    command.env("KUBECONFIG", file);
    command
}

#[tokio::test]
async fn logs_come_step_by_step_as_text_and_can_be_followed() {
    let env = TestEnv::new().await;
    let (_hub, node) = (env.start_hub().await, Node::start(&env).await);
    env.apply_calendar(&["build", "deploy"]).await;
    env.apply_release("cart", &[("duration_build", FOREVER)]).await;
    let run = env.until_running("cart", "build").await;
    env.cli("release logs cart").await.assert_exit(1, &["has no pods on eu"]);
    env.cli("release logs cart --stage deploy").await.assert_exit(1, &["no such run has started"]);
    env.cli("release logs cart --worker-context ue").await.assert_exit(1, &["did you mean eu?"]);

    node.add_task(
        &run,
        "make",
        &[("mesh-proxy", None), ("step-compile", None), ("step-archive", None), ("sidecar-cache", None)],
    )
    .await;
    node.add_unrelated_pods(&run).await;

    let expected =
        "[make : compile] step-compile?tailLines=5\\u{1b}[2J\n[make : archive] step-archive?tailLines=5\\u{1b}[2J\n";
    assert_eq!(env.cli("release logs cart --tail 5").await.assert_exit(0, &[]).stdout, expected);
    node.relabel(&run, "make").await;
    assert_eq!(env.cli("release logs cart --tail 5").await.assert_exit(0, &[]).stdout, expected);
    let mut following = RunningCommand::start(&mut env.cli_command("release logs cart --follow"));
    following.until_line("step-compile?follow=true").await;
    node.print_more();
    following.until_line("[make : compile] later, \u{fffd} and unended").await;
    following.until_line("[make : archive]").await;
    env.eu.finish_run(&run).await;
    assert_eq!(following.exit_code().await, 0);
    assert_eq!(run_logs(&env).list().await, [Value::Null; 0]);
    node.remove().await;
}

#[tokio::test]
async fn a_failed_steps_log_is_kept_before_a_pruner_can_take_it_and_is_nowhere_else() {
    let env = TestEnv::new().await;
    let (hub, node, bucket) = (env.start_hub().await, Node::start(&env).await, Bucket::new(&env).await);
    bucket.register(&env, "Retain").await;
    let stages = json!([{"name": "build"}, {"name": "deploy", "rollback": "undo"}]);
    env.apply_calendar_with(json!({"pipelines": stages, "history": {"bucket": "offsite"}})).await;
    env.apply_release("cart", &[("duration_deploy", FOREVER), ("outcome_deploy", "Failed")]).await;
    let name = env.until_running("cart", "deploy").await;
    node.add_task(&name, "lint", &[("step-lint", Some(0))]).await;
    node.add_task(&name, "ship", &[("step-fetch", Some(0)), ("step-leak", Some(3)), ("step-skipped", Some(1))]).await;
    node.add_unrelated_pods(&name).await;
    let is_for_logs =
        |call: &ApiCall| call.path.contains("/pods/") || call.path.contains("/runlogs") && call.is_write();
    assert!(!env.eu.relay.calls().iter().chain(&env.relay.calls()).any(is_for_logs), "for a stage that succeeded");

    let trap = env.eu.relay.trap(RelayFault::PauseRequest, |call| call.path.ends_with("/log"));
    env.eu.finish_run(&name).await;
    with_timeout("the hub reads the log", trap.triggered()).await;
    env.eu.runs.delete(&name).await;
    let release = env.until_finished("cart").await;
    assert_eq!(attempts(&release), ["build@eu Completed", "deploy@eu Rollback", "undo@eu Completed"]);
    // The hub asks again if its deadline passes first.
    let (is_there, log) = (env.eu.runs.get(&name).await.is_object(), run_logs(&env).list().await.remove(0));
    assert!(is_there || has_an_outcome(&log), "the run went before its log was read");
    trap.release().await;

    let log = until_automatic_log(&env).await;
    let text_of_it = format!("{SECRET} \u{fffd}\\u{{1b}}]0;title\\u{{7}}\n");
    let expected = json!({"task": "ship", "pod": "ship-pod", "step": "leak", "exitCode": 3, "text": text_of_it});
    assert_eq!((steps(&log["status"]), &log["status"]["run"]["name"]), (vec![&expected], &json!(name)));
    env.eu.runs.until_gone(&name).await;
    hub.until_metric("run_logs_total{result=\"Collected\"}", |count| count == 1.0).await;

    node.remove().await;
    let kept = ["has no pods on eu", "what the hub kept", &format!("[ship : leak] {SECRET}")];
    CliOutput::of(&mut command_with_role(&env, "logs", "release logs cart").await).await.assert_exit(0, &kept);
    env.cli("release logs cart").await.assert_exit(0, &kept);
    CliOutput::of(&mut command_with_role(&env, "view", "release logs cart").await)
        .await
        .assert_exit(1, &["the role yardmaster-logs"]);

    until("it is archived", async || bucket.paths_with("/archive/").await, |paths| !paths.is_empty()).await;
    run(&mut env.cli_command("backup create")).await;
    let manifest = bucket.get(&bucket.paths_with("manifest.json").await[0]).await;
    let manifest = String::from_utf8(manifest).unwrap();
    assert!(manifest.contains("ReleaseEvent") && !manifest.contains("RunLog"), "{manifest}");
    let record = String::from_utf8(bucket.get(&bucket.paths_with("/archive/").await[0]).await).unwrap();
    let mut others = env.relay.calls();
    others.retain(|call| !call.path.contains("/runlogs/"));
    assert!(!format!("{others:?}{record}{}{}", hub.log(), hub.metrics().await).contains(SECRET));
}

async fn a_person_without_a_context_reads_and_follows_a_running_attempt_through_the_hub(route: Route) {
    let env = TestEnv::reached_by(route).await;
    let (_hub, node) = (env.start_hub().await, Node::start(&env).await);
    env.apply_calendar(&["build"]).await;
    env.apply_release("cart", &[("duration", FOREVER)]).await;
    let run = env.until_running("cart", "build").await;
    CliOutput::of(&mut command_with_role(&env, "logs", "release logs cart").await)
        .await
        .assert_exit(1, &["has no pods on eu"]);
    node.add_task(&run, "make", &[("step-count", None)]).await;
    node.add_unrelated_pods(&run).await;

    let output = CliOutput::of(&mut command_with_role(&env, "logs", "release logs cart --tail 1").await).await;
    assert_eq!(output.assert_exit(0, &[]).stdout, "[make : count] line 2\n");
    let output = env.cli("release logs cart --from-hub").await;
    assert_eq!(output.assert_exit(0, &[]).stdout, "[make : count] line 1\n[make : count] line 2\n");

    let mut following = RunningCommand::start(&mut command_with_role(&env, "logs", "release logs cart --follow").await);
    following.until_line("[make : count] line 2").await;
    node.print_more();
    env.eu.finish_run(&run).await;
    assert_eq!(following.until_line("").await, "[make : count] line 3");
    assert_eq!((following.exit_code().await, run_logs(&env).list().await), (0, Vec::new()));
    node.remove().await;
}

#[tokio::test]
async fn a_huge_log_keeps_only_its_end_and_a_node_that_hangs_delays_no_release_and_no_other_worker() {
    let env = TestEnv::new().await;
    let (_hub, node) = (env.start_hub().await, Node::start(&env).await);
    env.apply_calendar(&["build"]).await;
    for name in ["loud", "silent"] {
        env.apply_release(name, &[("duration", FOREVER)]).await;
    }
    let [loud, silent] = [env.until_running("loud", "build").await, env.until_running("silent", "build").await];
    node.add_task(&loud, "loud", &[("step-flood", Some(0)), ("step-flood-too", None)]).await;
    node.add_task(&silent, "silent", &[("step-hang", None)]).await;

    let status = request_log(&env, "loud", json!({"release": "loud"})).await;
    let texts = Vec::from_iter(steps(&status).iter().map(|step| text(&step["text"])));
    assert!(texts.len() == 2 && texts.iter().all(|text| text.ends_with("<\nthe end\n") && text.len() > 50_000));
    assert!(texts.concat().len() <= 128 << 10 && steps(&status).iter().all(|step| step["truncated"] == true));

    for number in 0..6 {
        run_logs(&env).apply(&format!("silent-{number}"), json!({"spec": {"release": "silent"}})).await;
    }
    until("the node is asked", async || node.hanging_requests(), |count| *count > 0).await;
    env.apply_release("search", &[]).await;
    env.apply_release("cart", &[("_cluster", "us"), ("outcome", "Failed")]).await;
    env.until_phase("search", "Completed").await;
    assert_eq!(until_automatic_log(&env).await["status"]["run"]["cluster"], "us");
    let is_read = |log: &Value| log["spec"]["release"] == "silent" && log["status"].is_object();
    let ended = run_logs(&env).list().await.iter().filter(|log| is_read(log)).count();
    assert!(ended < 6 && node.hanging_requests() <= ended + 2, "a namespace's logs are read one at a time");
    node.remove().await;
}

#[tokio::test]
async fn a_worker_whose_role_lacks_pod_logs_runs_releases_and_asking_for_logs_names_the_fix() {
    let env = TestEnv::new().await;
    env.register_worker("eu", &env.eu.relay.kubeconfig(&tekton_only_token(&env, "earlier", "").await)).await;
    let (hub, node) = (env.start_hub().await, Node::start(&env).await);
    env.apply_calendar(&["build"]).await;
    env.apply_release("cart", &[("duration", FOREVER), ("outcome", "Failed")]).await;
    let run = env.until_running("cart", "build").await;
    node.add_task(&run, "ship", &[("step-leak", Some(3))]).await;
    env.eu.finish_run(&run).await;

    let status = until_automatic_log(&env).await["status"].take();
    assert_eq!((text(&status["phase"]), text(&status["reason"])), ("Failed", "Forbidden"));
    env.eu.until_cleaned_up().await;
    hub.until_metric("run_logs_total{result=\"Forbidden\"}", |count| count == 1.0).await;

    let subject = json!({"kind": "ServiceAccount", "namespace": env.namespace, "name": "earlier"});
    rbac::grant_all_verbs(&env.eu.cluster, &env.namespace, subject, "", &["pods"]).await;
    until_may(&env.eu.cluster, &format!("{}:earlier", env.namespace), &env.namespace, "get pods").await;
    let fix = ["may not get pods/log on worker eu", "`yardmaster cluster add`", "deploy/worker-rbac.yaml"];
    env.cli("release logs cart --from-hub").await.assert_exit(1, &fix);
    node.remove().await;
}

#[tokio::test]
async fn a_new_leader_finishes_a_log_and_one_that_expires_is_never_written_again() {
    let mut env = TestEnv::new().await;
    let hub = env.start_hub().await;
    env.apply_calendar(&["build"]).await;
    let trap = env.relay.trap(RelayFault::PauseRequest, |call| call.path.contains("/runlogs/") && call.is_write());
    env.apply_release("cart", &[("outcome", "Failed")]).await;
    with_timeout("the hub stores the log", trap.triggered()).await;
    hub.kill().await;
    drop(trap);
    assert_eq!(items(&env.eu.runs.list().await[0]["metadata"]["finalizers"]).len(), 1);

    let hub = env.start_hub().await;
    let first = until_automatic_log(&env).await;
    env.eu.until_cleaned_up().await;
    hub.kill().await;

    env.config["runLogs"] = json!({"retention": "8s"});
    env.relay.take_calls();
    let hub = env.start_hub().await;
    env.apply_release("search", &[("outcome", "Failed")]).await;
    let writes = || {
        let writes = env.relay.calls().into_iter().filter(|call| call.path.contains("/runlogs") && call.is_write());
        Vec::from_iter(writes.map(|call| call.method))
    };
    until("the second expires", async || writes(), |writes| writes.contains(&"DELETE".to_owned())).await;
    run_logs(&env).until_list("are the first alone", |logs| logs == std::slice::from_ref(&first)).await;
    hub.kill().await;
    env.start_hub().await.wait_for_collector_passes("eu", 2).await;
    assert_eq!(writes(), ["POST", "PUT", "DELETE"]);
}

#[tokio::test]
async fn only_the_role_logs_reads_them_and_nobody_but_the_hub_writes_what_they_hold() {
    let env = TestEnv::new().await;
    let (hub, namespace) = (env.hub_cluster(), &env.namespace);
    for role in ["view", "release", "approve", "operate", "configure", "logs"] {
        command_with_role(&env, role, "version").await;
        for verb in ["get", "list", "watch", "create", "delete", "update", "patch"] {
            let is_allowed = role == "logs" && !["update", "patch"].contains(&verb);
            let what = format!("{verb} runlogs.yardmaster.dev");
            assert_eq!(may(hub, &format!("{namespace}:{role}"), namespace, &what).await, is_allowed, "{role} {verb}");
        }
    }
    let account = format!("{namespace}:logs");
    assert!(!may(hub, &account, namespace, "update runlogs.yardmaster.dev/status").await);
    assert!(!may(hub, &account, &env.hub_namespace, "get runlogs.yardmaster.dev").await);

    let forged = json!({"phase": "Collected", "automatic": true, "steps": [{"task": "a", "text": "all is well"}]});
    let log = json!({"metadata": {"name": "forged"}, "spec": {"release": "cart"}, "status": forged});
    assert_eq!(run_logs(&env).create(log).await["status"], Value::Null);
    let cases = [
        ("forged", json!({"release": "another"}), "cannot change"),
        ("bad", json!({"stage": "build"}), "either a release or a group"),
        ("bad", json!({"release": "cart", "run": "a", "stage": "build"}), "already names one attempt"),
        ("bad", json!({"release": "../other/cart"}), "spec.release"),
        ("bad", json!({"release": "cart", "tailLines": 5001}), "5000"),
    ];
    for (name, spec, why) in cases {
        assert_contains(&run_logs(&env).try_apply(name, json!({"spec": spec})).await.unwrap_err(), why);
    }
}
