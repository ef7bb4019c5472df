//! Workers and buckets that the hub reaches with its pod's cloud identity.

use std::collections::BTreeSet;

use jiff::SignedDuration;
use serde_json::{Value, json};
use yardmaster::sandbox::{ApiCall, Programs, S3Server, Sandbox};

use crate::support::bucket::Bucket;
use crate::support::cli::CliOutput;
use crate::support::cloud::{AKS_SERVER_ID, Cloud, EKS_CLUSTER, GROUP, POD_ROLE, SECRET};
use crate::support::credentials::{assert_not_leaked, edited_kubeconfig, server_entry};
use crate::support::rbac::grant_all_verbs;
use crate::support::*;

const ROLE: &str = "arn:aws:iam::210987654321:role/deploy";
const ACCOUNT: &str = "deploy@shop.iam.gserviceaccount.com";

/// The kubeconfig, with a user that runs this command line.
fn running(kubeconfig: &str, line: &str) -> String {
    let words: Vec<_> = line.split(' ').collect();
    let exec = json!({"apiVersion": "client.authentication.k8s.io/v1beta1", "command": words[0], "args": words[1..]});
    edited_kubeconfig(kubeconfig, json!({}), json!({"exec": exec}))
}

fn eks_command(cluster: &str) -> String {
    format!("aws --region ap-south-1 eks get-token --cluster-name {cluster} --output json")
}

fn aks_command() -> String {
    format!("kubelogin get-token --server-id {AKS_SERVER_ID} --client-id kubectl --tenant-id other --login devicecode")
}

/// Leaves the pod with Pod Identity alone.
fn remove_irsa(env: &mut TestEnv) {
    env.hub_variables.retain(|(name, _)| *name != "AWS_WEB_IDENTITY_TOKEN_FILE");
}

async fn until_message(env: &TestEnv, worker: &str, part: &str) {
    let says_it = |it: &Value| condition(it, "Ready")["message"].as_str().is_some_and(|text| text.contains(part));
    env.clusters.until(worker, &format!("says {part}"), says_it).await;
}

/// The line that a refusal says to add to `list`, as that list.
fn line_to_add(message: &str, list: &str) -> Value {
    let (_, line) = message.split_once(&format!("{list} in the hub's config: ")).expect(message);
    serde_saphyr::from_str(line).unwrap()
}

#[tokio::test]
async fn each_clouds_kubeconfig_logs_in_as_the_pod_and_its_token_is_renewed() {
    let mut env = TestEnv::new().await;
    let (cloud, mut sandbox) =
        (Cloud::start(&mut env).await, Sandbox::start(&Programs::ensure().await.unwrap()).await.unwrap());
    sandbox.authenticate_with_webhook(&cloud.webhook_kubeconfig());
    let worker = sandbox.add_worker("asia").await.unwrap();
    let relay = worker.relay().await.unwrap();
    let (kubeconfig, servers) = (relay.kubeconfig(""), json!([server_entry(&relay.kubeconfig(""))]));
    env.config["workers"] = json!({
        "eks": {"servers": servers, "roles": [ROLE]},
        "gke": {"servers": servers, "serviceAccounts": [ACCOUNT]},
        "aks": {"servers": servers},
    });
    let hub = env.start_hub().await;

    // Nobody has any rights yet, so the worker's refusal names the user.
    let logins = [
        (eks_command(EKS_CLUSTER), POD_ROLE),
        (format!("{} --role {ROLE}", eks_command(EKS_CLUSTER)), ROLE),
        ("gke-gcloud-auth-plugin".to_owned(), "google-hub"),
        (format!("gke-gcloud-auth-plugin --impersonate_service_account={ACCOUNT}"), ACCOUNT),
        (aks_command(), "azure-hub"),
    ];
    for (line, user) in &logins {
        env.register_worker("asia", &running(&kubeconfig, line)).await;
        until_message(&env, "asia", user).await;
    }
    env.register_worker("asia", &running(&kubeconfig, &eks_command("another"))).await;
    env.until_cluster("asia", "Unauthorized").await;
    assert_eq!(cloud.state().requests.len(), logins.len());
    assert_not_leaked(&env, &hub, &[SECRET, "k8s-aws-v1"]).await;
    hub.kill().await;

    remove_irsa(&mut env);
    Objects::new(&worker, "v1", "", "Namespace").apply(&env.namespace, json!({})).await;
    grant_all_verbs(&worker, "", json!({"kind": "Group", "name": GROUP}), "tekton.dev", &["*"]).await;
    env.register_worker("asia", &running(&kubeconfig, &logins[1].0)).await;
    cloud.state().lifetime = SignedDuration::from_secs(10);
    cloud.state().accepted.clear();
    let hub = env.start_hub().await;
    env.until_cluster("asia", "Connected").await;
    relay.take_calls();
    cloud.rotate_pod_token();
    let sessions = async || BTreeSet::from_iter(cloud.state().accepted.clone()).len();
    until("the first keys have expired", sessions, |count| *count >= 4).await;
    let lists_again = |call: &ApiCall| call.query.contains("yardmaster.dev%2Fhub") && !call.is_watch();
    assert!(!relay.calls().iter().any(lists_again), "a renewal broke the watch");
    env.run_a_release_on("asia").await;
    assert!(cloud.state().requests.iter().any(|path| path == "/v1/credentials"));
    assert_not_leaked(&env, &hub, &[SECRET, "k8s-aws-v1"]).await;
}

#[tokio::test]
async fn a_server_that_is_not_listed_is_refused_before_any_request_with_the_line_to_add() {
    let mut env = TestEnv::new().await;
    let (cloud, relay) = (Cloud::start(&mut env).await, env.us.cluster.relay().await.unwrap());
    let commands =
        [("eks", eks_command(EKS_CLUSTER)), ("gke", "gke-gcloud-auth-plugin".into()), ("aks", aks_command())];
    for (name, line) in &commands {
        env.register_worker(name, &running(&relay.kubeconfig(""), line)).await;
    }
    let hub = env.start_hub().await;
    for (name, _) in &commands {
        let message = env.until_cluster(name, "BadCredentials").await;
        env.config["workers"][name]["servers"] = line_to_add(&message, &format!("workers.{name}.servers"));
    }
    assert!(cloud.state().requests.is_empty() && relay.calls().is_empty());
    hub.kill().await;

    // This worker has no webhook, so it receives the tokens and does not know them.
    let _hub = env.start_hub().await;
    for (name, _) in &commands {
        env.until_cluster(name, "Unauthorized").await;
    }
}

#[tokio::test]
async fn a_cloud_that_refuses_or_hangs_is_named_and_delays_no_other_worker() {
    let mut env = TestEnv::new().await;
    let (cloud, kubeconfig) = (Cloud::start(&mut env).await, env.us.cluster.kubeconfig());
    let listed = json!({"servers": [server_entry(&kubeconfig)]});
    env.config["workers"] = json!({"eks": listed, "gke": listed, "aks": listed});
    env.hub_variables.retain(|(name, _)| *name != "AZURE_CLIENT_ID");
    cloud.distrust_pod();
    env.register_worker("eks", &running(&kubeconfig, &eks_command(EKS_CLUSTER))).await;
    env.register_worker("aks", &running(&kubeconfig, &aks_command())).await;
    let hub = env.start_hub().await;
    until_message(&env, "eks", "AWS STS refused (AccessDenied, HTTP 403)").await;
    assert_contains(&env.until_cluster("aks", "CloudIdentityFailed").await, "AZURE_CLIENT_ID is not set");

    cloud.state().hangs = true;
    let names = Vec::from_iter((0..10).map(|number| format!("gke-{number}")));
    for name in &names {
        env.register_worker(name, &running(&kubeconfig, "gke-gcloud-auth-plugin")).await;
    }
    env.run_a_release_on("eu").await;
    for name in &names {
        until_message(&env, name, "metadata server did not answer within 10s").await;
    }
    assert!(
        cloud.state().requests.iter().filter(|path| path.starts_with("/computeMetadata")).count() < names.len() / 2
    );
    assert_not_leaked(&env, &hub, &[SECRET]).await;
}

#[tokio::test]
async fn a_listed_bucket_needs_no_stored_key_and_serves_only_its_namespaces() {
    let mut env = TestEnv::new().await;
    let (cloud, bucket) = (Cloud::start(&mut env).await, Bucket::new(&env).await);
    remove_irsa(&mut env);
    cloud.state().gives_s3_keys = true;
    let provider = json!({"type": "s3", "endpoint": bucket.endpoint, "bucket": bucket.name});
    bucket.buckets.apply("offsite", json!({"spec": {"provider": provider, "namespaces": ["other"]}})).await;
    let hub = env.spawn_hub().await;
    let refused = condition(&bucket.until_reason("InvalidConfiguration").await, "Ready")["message"].clone();
    assert!(cloud.state().requests.is_empty());
    hub.kill().await;

    env.config["backup"]["awsIdentityBuckets"] = line_to_add(text(&refused), "backup.awsIdentityBuckets");
    cloud.distrust_pod();
    let hub = env.start_hub().await;
    let refused = condition(&bucket.until_reason("WrongCredentials").await, "Ready")["message"].clone();
    assert_contains(text(&refused), "the EKS Pod Identity agent refused");
    cloud.rotate_pod_token();
    bucket.until_reason("Works").await;

    env.apply_calendar_with(json!({"pipelines": [{"name": "build"}], "history": {"bucket": "offsite"}})).await;
    env.apply_release("checkout", &[]).await;
    env.until_phase("checkout", "Completed").await;
    hub.wait_for_collector_passes("eu", 2).await;
    let archiving = condition(&env.calendars.get("shop").await, "Archiving")["message"].clone();
    assert_contains(text(&archiving), "offsite does not exist for namespace");
    assert_eq!(bucket.paths().await, Some(Vec::new()));

    bucket.buckets.merge("offsite", json!({"spec": {"namespaces": [env.namespace]}})).await;
    until("it is archived", async || bucket.paths_with("/archive/").await, |paths| !paths.is_empty()).await;
    env.cli("backup list").await.assert_exit(1, &["offsite has no Secret", "AWS_ACCESS_KEY_ID"]);
    let (mut command, (id, secret)) = (env.cli_command("backup create"), S3Server::ADMIN);
    CliOutput::of(command.env("AWS_ACCESS_KEY_ID", id).env("AWS_SECRET_ACCESS_KEY", secret)).await.assert_exit(0, &[]);
    assert_not_leaked(&env, &hub, &[SECRET, secret]).await;
}
