//! `yardmaster run`: its settings, and the mistakes that stop it from starting.

use serde_json::json;
use tokio::process::Command;
use yardmaster::sandbox::{ApiCall, RelayFault};

use crate::support::*;

/// Asserts that the command fails, and returns its standard error.
async fn stderr_of_failure(command: &mut Command) -> String {
    let output = with_timeout("the command ends", command.output()).await.unwrap();
    assert_eq!(output.status.code(), Some(1));
    String::from_utf8(output.stderr).unwrap()
}

fn hub_command(env: &TestEnv) -> Command {
    let path = env.folder.path().join("config.yaml");
    std::fs::write(&path, env.config.to_string()).unwrap();
    let mut command = yardmaster();
    command.arg("run").env("YARDMASTER_CONFIG", path);
    command
}

#[tokio::test]
async fn flags_override_variables_which_override_the_config_file() {
    let mut env = TestEnv::new().await;
    // Only an administrator is told that a namespace does not exist.
    std::fs::write(text(&env.config["kubeconfig"]), env.hub_cluster().kubeconfig()).unwrap();
    env.config["namespace"] = json!("from-file");
    let variable = ("YARDMASTER_NAMESPACE", "from-variable");

    assert_contains(&stderr_of_failure(&mut hub_command(&env)).await, "no namespace from-file");
    assert_contains(&stderr_of_failure(hub_command(&env).envs([variable])).await, "no namespace from-variable");
    let as_text =
        stderr_of_failure(hub_command(&env).envs([variable]).args(["--namespace=from-flag", "--log-format=text"]))
            .await;
    assert_contains(&as_text, "ERROR the management cluster has no namespace from-flag");
}

#[tokio::test]
async fn a_hub_that_cannot_work_says_why_and_how_to_fix_it() {
    let mut env = TestEnv::new().await;
    let kubeconfig = env.folder.path().join("other");
    let cases = [
        (env.eu.cluster.kubeconfig(), "yardmaster crds | kubectl apply"),
        (env.relay.kubeconfig("wrong"), "refuses the hub"),
        ("users: [{token: s3cret".to_owned(), "is not a valid kubeconfig"),
    ];
    for (text, expected) in cases {
        std::fs::write(&kubeconfig, text).unwrap();
        let stderr = stderr_of_failure(hub_command(&env).arg("--kubeconfig").arg(&kubeconfig)).await;
        assert!(stderr.contains(expected) && !stderr.contains("s3cret"), "{stderr}");
    }

    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    assert_contains(
        &stderr_of_failure(hub_command(&env).arg(format!("--listen={}", taken.local_addr().unwrap()))).await,
        "cannot listen on",
    );
    env.config["defaultCluser"] = json!("eu");
    assert_contains(&stderr_of_failure(&mut hub_command(&env)).await, "unknown field `defaultCluser`");
}

#[tokio::test]
async fn a_starting_hub_lists_no_retired_report_and_waits_for_a_server_that_must_search_for_the_others() {
    let env = TestEnv::new().await;
    let is_its_list = |call: &ApiCall| {
        call.path.ends_with("/pipelinerunreports") && call.query.contains("labelSelector") && !call.is_watch()
    };
    let slow = env.relay.trap(RelayFault::PauseReply, is_its_list);
    let hub = env.spawn_hub().await;

    with_timeout("the hub lists", slow.triggered()).await;
    // Longer than the deadline of any other request.
    tokio::time::sleep(std::time::Duration::from_secs(17)).await;
    slow.release().await;

    hub.until_readyz("ok").await;
    let lists = env.relay.calls().into_iter().filter(is_its_list);
    let queries = Vec::from_iter(lists.map(|call| call.query.trim_start_matches('&').to_owned()));
    let selector = "labelSelector=%21yardmaster.dev%2Fretired%2C%21yardmaster.dev%2Frestoring";
    assert_eq!(queries, [format!("{selector}&limit=1000")]);
}

#[tokio::test]
async fn the_shipped_roles_are_enough_for_the_hub() {
    let mut env = TestEnv::new().await;
    env.config["leaderElect"] = json!(true);
    let hub = env.start_hub().await;
    let stages = json!([{"name": "deploy", "approval": "Required"}, {"name": "close", "runPolicy": "LeaderOnly"}]);
    env.apply_calendar_with(json!({"batchWindow": "0", "pipelines": stages})).await;
    env.apply_release_with("checkout", &[("duration_deploy", FOREVER)], json!({"group": "monday"})).await;
    env.approve("checkout").await;

    let run = env.until_running("checkout", "deploy").await;
    env.reports.until_list("appear", |reports| reports.len() == 1).await;
    env.eu.finish_run(&run).await;
    env.until_event(&env.namespace, "checkout", "Completed").await;
    env.reports
        .until_list("end", |reports| reports.iter().all(|report| report["status"]["phase"] == "Succeeded"))
        .await;
    env.releases.delete("checkout").await;
    env.secrets.merge("eu", json!({"metadata": {"labels": {"region": "other"}}})).await;
    env.secrets.delete("us").await;

    env.groups.until_list("are gone", <[_]>::is_empty).await;
    env.reports.until_list("are gone", <[_]>::is_empty).await;
    env.clusters
        .until_list("follow", |clusters| clusters.len() == 1 && clusters[0]["metadata"]["labels"]["region"] == "other")
        .await;
    assert!(!hub.metrics().await.contains("code=\"403\""), "{}", hub.log());
}
