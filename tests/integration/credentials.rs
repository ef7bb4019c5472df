//! Client certificates, exec plugins and expiry, and that no credential is ever shown.

use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use jiff::{SignedDuration, Timestamp};
use rcgen::{KeyPair, SigningKey};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::json;
use yardmaster::sandbox::{Programs, Sandbox};

use crate::support::credentials::{
    add_exec_plugin, assert_not_leaked, edited_kubeconfig, server_entry, set_plugin_reply, tekton_only_token,
};
use crate::support::rbac::grant_all_verbs;
use crate::support::*;

fn expiry_series(cluster: &str) -> String {
    format!("cluster_credential_expiry_timestamp_seconds{{cluster=\"{cluster}\"}}")
}

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

/// The self-signed certificate again as X.509 version 1, which has neither a version field nor extensions.
fn as_version_1(certificate: &str, key: &str) -> String {
    let fields = |der: &[u8]| yasna::parse_der(der, |it| it.collect_sequence_of(|field| field.read_der())).unwrap();
    let sequence = |fields: &[Vec<u8>]| {
        yasna::construct_der(|it| it.write_sequence(|it| fields.iter().for_each(|field| it.next().write_der(field))))
    };
    let whole = fields(&CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap());
    let signed = sequence(&fields(&whole[0])[1..7]);
    let signature = KeyPair::from_pem(key).unwrap().sign(&signed).unwrap();
    let signature = yasna::construct_der(|it| it.write_bitvec_bytes(&signature, signature.len() * 8));
    let der = sequence(&[signed, whole[1].clone(), signature]);
    format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", BASE64.encode(der))
}

#[tokio::test]
async fn a_client_certificate_of_any_version_logs_in_from_a_kubeconfig_or_a_plugin() {
    let mut env = TestEnv::new().await;
    let sandbox = Sandbox::start(&Programs::ensure().await.unwrap()).await.unwrap();
    let worker = sandbox.add_worker("asia").await.unwrap();
    let [certificate, key] =
        ["cert", "private-key"].map(|part| read(sandbox.dir().join(format!("apiserver-0-tls-{part}-file.pem"))));
    let with = |user| edited_kubeconfig(&worker.kubeconfig(), json!({}), user);
    let with_key = |key: &str| {
        with(json!({"client-certificate-data": BASE64.encode(&certificate), "client-key-data": BASE64.encode(key)}))
    };
    let old = as_version_1(&certificate, &key);
    // The server reloads this file.
    std::fs::write(sandbox.dir().join("apiserver-0-client-ca-file.pem"), format!("{certificate}{old}")).unwrap();
    let old = with(json!({"client-certificate-data": BASE64.encode(old), "client-key-data": BASE64.encode(&key)}));
    env.register_worker("old", &old).await;
    env.register_worker("mixed", &with_key(&KeyPair::generate().unwrap().serialize_pem())).await;
    env.register_worker("asia", &with_key(&key)).await;
    env.register_worker("torn", &with_key(&key.replacen("-----\n", "", 1))).await;
    set_plugin_reply(&env, json!({"clientCertificateData": certificate, "clientKeyData": key}));
    let user = add_exec_plugin(&mut env, "certify", "cat reply");
    env.config["workers"]["execPlugins"][0]["servers"] = json!([server_entry(&worker.kubeconfig())]);
    env.register_worker("plugged", &with(user)).await;
    let hub = env.start_hub().await;

    let user = "rcgen self signed cert";
    assert_contains(&env.until_cluster("asia", "Forbidden").await, user);
    grant_all_verbs(&worker, "", json!({"kind": "User", "name": user}), "tekton.dev", &["pipelineruns"]).await;
    env.until_cluster("asia", "Connected").await;
    env.until_cluster("plugged", "Connected").await;
    env.until_cluster("old", "Connected").await;
    assert_contains(&env.until_cluster("mixed", "BadCredentials").await, "must be the key of its certificate");
    let file = env.folder.path().join("old");
    std::fs::write(&file, old).unwrap();
    let mut command = env.cli_command("release list --kubeconfig");
    cli::CliOutput::of(command.arg(file)).await.assert_exit(1, &[user]);
    assert!(env.until_cluster("torn", "BadCredentials").await.ends_with("no root certificates"));

    let not_after = "4096-01-01T00:00:00Z".parse::<Timestamp>().unwrap().as_second() as f64;
    assert_eq!(
        (hub.metric(&expiry_series("asia")).await, hub.metric(&expiry_series("plugged")).await),
        (Some(not_after), None)
    );
    assert_not_leaked(&env, &hub, &[key.lines().nth(1).unwrap(), &BASE64.encode(&key)]).await;
}

#[tokio::test]
async fn a_tokens_expiry_is_a_series_for_as_long_as_it_is_known() {
    let env = TestEnv::new().await;
    let hub = env.start_hub().await;

    let in_an_hour = || (Timestamp::now().as_second() + 3600) as f64;
    let (earliest, token, latest) = (in_an_hour(), tekton_only_token(&env, "hourly", "").await, in_an_hour());
    env.register_worker("eu", &env.eu.relay.kubeconfig(&token)).await;
    hub.until_metric(&expiry_series("eu"), |time| (earliest..=latest).contains(&time)).await;

    env.register_worker("eu", &env.eu.relay.kubeconfig(env.eu.cluster.admin_token())).await;
    until("the series is gone", async || hub.metric(&expiry_series("eu")).await, Option::is_none).await;
}

#[tokio::test]
async fn a_plugins_token_is_renewed_while_the_worker_stays_ready() {
    let mut env = TestEnv::new().await;
    let (old, new) = (tekton_only_token(&env, "old", "").await, tekton_only_token(&env, "new", "").await);
    let script = "echo \"$* $PROFILE $KUBERNETES_EXEC_INFO\" >> calls; cat reply";
    let user = add_exec_plugin(&mut env, "cloud", script);
    env.register_worker("eu", &edited_kubeconfig(&env.eu.kubeconfig(), json!({}), user)).await;
    let offer = |token: &str, seconds| {
        set_plugin_reply(
            &env,
            json!({"token": token, "expirationTimestamp": Timestamp::now() + SignedDuration::from_secs(seconds)}),
        );
    };
    offer(&old, 3600);
    let calls = || read(env.folder.path().join("calls"));
    let hub = env.start_hub().await;
    assert_contains(&calls(), r#"aws --cluster-name eu prod {"apiVersion":"client.authentication.k8s.io/v1","#);
    assert_eq!(hub.metric(&expiry_series("eu")).await, None);
    hub.kill().await;

    offer(&old, 15);
    let hub = env.start_hub().await;
    let sessions = || env.eu.relay.calls().iter().filter(|call| call.path.ends_with("/kube-system")).count();
    until("the session has begun", async || sessions(), |count| *count >= 2).await;
    offer(&new, 3600);
    until("the next has begun", async || sessions(), |count| *count >= 3).await;
    env.eu.objects("v1", "ServiceAccount").delete("old").await;
    env.run_a_release_on("eu").await;

    assert_eq!(calls().lines().count(), 3);
    let uid = env.clusters.get("eu").await["metadata"]["uid"].take();
    let events = Objects::new(env.hub_cluster(), "v1", "default", "Event").list().await;
    assert!(!events.iter().any(|event| event["involvedObject"]["uid"] == uid && event["type"] == "Warning"));
    assert_not_leaked(&env, &hub, &[&old, &new]).await;
}

#[tokio::test]
async fn a_plugin_that_hangs_floods_or_fails_harms_only_its_worker_and_leaks_nothing() {
    let mut env = TestEnv::new().await;
    env.config["workers"]["execTimeout"] = json!("2s");
    set_plugin_reply(&env, json!({"token": "s3cret", "expirationTimestamp": "2001-01-01T00:00:00Z"}));
    let cases = [
        ("hangs", "echo s3cret; sleep 600 & echo $! >> children; wait", "did not end within 2s"),
        ("floods", "yes s3cret", "wrote more than"),
        ("fails", "echo s3cret; echo s3cret >&2; exit 3", "exit status: 3"),
        ("babbles", "echo '{\"status\": \"s3cret\"}'", "did not write an ExecCredential"),
        ("stale", "cat reply", "have expired"),
        ("absent", "", "cannot be started"),
    ];
    for (name, script, _) in cases {
        let user = add_exec_plugin(&mut env, name, script);
        env.register_worker(name, &edited_kubeconfig(&env.us.kubeconfig(), json!({}), user)).await;
    }
    let file = |env: &TestEnv, name: &str| -> PathBuf { env.folder.path().join(name) };
    std::fs::remove_file(file(&env, "absent")).unwrap();
    let mut greedy = add_exec_plugin(&mut env, "greedy", "touch ran");
    greedy["exec"]["args"] = json!(["aws", "--cluster-name", "--debug=s3cret"]);
    env.register_worker("greedy", &edited_kubeconfig(&env.us.kubeconfig(), json!({}), greedy)).await;
    let hub = env.start_hub().await;

    env.run_a_release_on("eu").await;
    for (name, _, cause) in cases {
        assert_contains(&env.until_cluster(name, "ExecFailed").await, cause);
    }
    assert_contains(&env.until_cluster("greedy", "BadCredentials").await, "value of --cluster-name");
    assert!(!file(&env, "ran").exists());
    assert_not_leaked(&env, &hub, &["s3cret"]).await;

    env.secrets.delete("hangs").await;
    env.clusters.until_gone("hangs").await;
    let states = async || {
        let children = read(file(&env, "children")).lines().collect::<Vec<_>>().join(",");
        assert!(!children.is_empty());
        let states = tokio::process::Command::new("ps").args(["-o", "stat=", "-p", &children]).output().await;
        String::from_utf8(states.unwrap().stdout).unwrap()
    };
    until("its children have ended", states, |states| states.lines().all(|state| state.trim().starts_with('Z'))).await;
}

#[tokio::test]
async fn a_plugin_gets_its_clusters_extension_and_never_runs_for_a_server_that_is_not_listed() {
    let mut env = TestEnv::new().await;
    set_plugin_reply(&env, json!({"token": env.eu.token}));
    let mut user = add_exec_plugin(&mut env, "login", "echo \"$KUBERNETES_EXEC_INFO\" >> calls; cat reply");
    user["exec"]["provideClusterInfo"] = json!(true);
    env.config["workers"]["execPlugins"][0]["servers"] = json!([server_entry(&env.eu.kubeconfig())]);
    let extension = json!({"name": "client.authentication.k8s.io/exec", "extension": {"audience": "shop"}});
    for (name, worker) in [("eu", &env.eu), ("us", &env.us)] {
        let cluster = json!({"extensions": [extension]});
        env.register_worker(name, &edited_kubeconfig(&worker.kubeconfig(), cluster, user.clone())).await;
    }
    let _hub = env.spawn_hub().await;

    env.until_cluster("eu", "Connected").await;
    assert_contains(&env.until_cluster("us", "BadCredentials").await, "a server that is not listed");
    let only_call: serde_json::Value = serde_json::from_str(&read(env.folder.path().join("calls"))).unwrap();
    assert_eq!(only_call["spec"]["cluster"]["config"], json!({"audience": "shop"}));
    assert!(env.us.relay.calls().is_empty());
}
