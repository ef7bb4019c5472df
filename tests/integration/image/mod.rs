//! The hub, the console and the agent, each in the image's files and nothing else, as their manifests run them.
//!
//! Each runs as the user that its manifest or the image names, and as one that OpenShift assigns. The tests that start
//! pods need root, bubblewrap, socat and iproute2, so `cargo test` ignores them and `.ci/run` asks for them.

mod account;
mod dockerfile;
mod network;
mod pod;
mod volume;

use std::collections::BTreeMap;

use reqwest::Url;
use serde_json::{Value, json};
use yardmaster::sandbox::{Balancer, Cluster};

use self::network::port_of;
use self::pod::PodRequest;
use crate::support::board::request;
use crate::support::console::{ACCOUNT, ACCOUNT_NAMESPACE, Session, bind_role, create_console_account, user};
use crate::support::deploy::{MANIFEST, documents, find, read, render_chart_with_flags};
use crate::support::provider::{CLIENT_SECRET, Provider};
use crate::support::rbac::until_may;
use crate::support::*;

/// The spec of a Deployment's pods, as the API server has stored it.
async fn pod_spec(cluster: &Cluster, namespace: &str, deployment: &str) -> Value {
    Objects::new(cluster, "apps/v1", namespace, "Deployment").get(deployment).await["spec"]["template"]["spec"].take()
}

/// Applies what the chart puts into `namespace` for one Deployment, and returns the spec of its pods. The pooled
/// clusters already have the chart's other objects.
async fn install(env: &TestEnv, namespace: &str, deployment: &str, values: &Value, flags: &[&str]) -> Value {
    let objects = render_chart_with_flags(namespace, values.clone(), flags).await.unwrap();
    let component = &find(&objects, "Deployment", deployment)["metadata"]["labels"]["app.kubernetes.io/name"];
    for object in &objects {
        let metadata = &object["metadata"];
        if metadata["namespace"] == namespace && metadata["labels"]["app.kubernetes.io/name"] == *component {
            env.hub_cluster().apply(&object.to_string()).await.unwrap();
        }
    }
    pod_spec(env.hub_cluster(), namespace, deployment).await
}

/// The spec of a Deployment's pods on plain Kubernetes, and on OpenShift.
async fn install_for_both(env: &TestEnv, namespace: &str, deployment: &str, values: &Value) -> [Value; 2] {
    let plain = install(env, namespace, deployment, values, &[]).await;
    [plain, openshift::admit(&install(env, namespace, deployment, values, &[openshift::HELM_FLAG]).await).unwrap()]
}

#[tokio::test]
#[ignore = "needs root; .ci/run runs it"]
async fn the_hub_leads_stands_by_and_hands_over_in_its_pod_after_its_token_is_rotated() {
    let env = TestEnv::new().await;
    let (cluster, namespace) = (env.hub_cluster(), env.hub_namespace.as_str());
    let [plain, assigned] = install_for_both(&env, namespace, "yardmaster", &json!({})).await;
    let workers =
        [&env.eu, &env.us].map(|it| documents(&it.kubeconfig())[0]["clusters"][0]["cluster"]["server"].take());
    let reaches = &workers.each_ref().map(text);
    let leader = PodRequest { cluster, namespace, name: "hub-plain", spec: plain, reaches }.start().await;
    let leases = Objects::new(cluster, "coordination.k8s.io/v1", namespace, "Lease");
    let until_led_by = async |pod: &str| {
        leases.until("yardmaster", pod, |lease| text(&lease["spec"]["holderIdentity"]).starts_with(pod)).await;
    };
    until_led_by("hub-plain").await;
    let mut standby = PodRequest { cluster, namespace, name: "hub-assigned", spec: assigned, reaches }.start().await;

    tokio::join!(leader.rotate_token(), standby.rotate_token());

    env.run_a_release_on("eu").await;
    until_led_by("hub-plain").await;
    leader.stop().await;
    until_led_by("hub-assigned").await;
    env.run_a_release_on("us").await;
    standby.until_probes_pass().await;
    let metrics = http_get(&standby.address("http"), "/metrics").await.1;
    assert!(metrics.contains("code=\"200\"") && !metrics.contains("code=\"401\""), "{metrics}");
    standby.stop().await;
}

#[tokio::test]
#[ignore = "needs root; .ci/run runs it"]
async fn the_console_signs_people_in_and_acts_for_them_in_its_pod_after_its_token_is_rotated() {
    let (env, front, issuer) = (TestEnv::new().await, Balancer::bind().await.unwrap(), Balancer::bind().await.unwrap());
    let (cluster, namespace) = (env.hub_cluster(), ACCOUNT_NAMESPACE);
    let oidc = json!({"issuerUrl": issuer.url(), "clientId": "console", "usernameClaim": "email"});
    let values = json!({"console": {"enabled": true, "config": {"url": front.url(), "oidc": oidc}}});
    create_console_account(&env).await;
    let [plain, assigned] = install_for_both(&env, namespace, ACCOUNT, &values).await;
    let secrets = json!({"stringData": {"cookie-key": "k".repeat(32), "client-secret": CLIENT_SECRET}});
    Objects::new(cluster, "v1", namespace, "Secret").apply(ACCOUNT, secrets).await;
    bind_role(&env, &env.namespace, "operate", &[user("console-plain"), user("console-assigned")]).await;
    let provider = Provider::start(&issuer.url(), &front.url(), "RS256").await;
    issuer.forward_to([provider.address.clone()]);
    let issuer_url = issuer.url();
    let (names, reaches) = (["console-plain", "console-assigned"], &[issuer_url.as_str()]);
    let start = |name, spec| PodRequest { cluster, namespace, name, spec, reaches }.start();
    let pods: [_; 2] = tokio::join!(start(names[0], plain), start(names[1], assigned)).into();

    tokio::join!(pods[0].rotate_token(), pods[1].rotate_token());

    for (name, mut pod) in names.into_iter().zip(pods) {
        front.forward_to([pod.address("http")]);
        env.apply_release(name, &[]).await;
        let (session, path) = (sign_in(&front.url(), name).await, format!("releases/{}/{name}/cancel", env.namespace));
        let dialog = until("the release is shown", async || session.get(&path).await, |it| it.status == 200).await;
        let form = format!("reason=test&shown={}", dialog.field("shown"));
        let is_recorded = |all: &[Value]| all.iter().any(|action| action["spec"]["by"] == user(name)["name"]);
        // No hub runs to decide the action, so a good reply comes only when the console gives up waiting for one.
        tokio::select! {
            _ = env.actions.until_list("include the cancel", is_recorded) => {}
            reply = session.send("POST", &path, &form) => assert!(is_recorded(&env.actions.list().await), "{reply:?}"),
        }
        pod.until_probes_pass().await;
        pod.stop().await;
    }
}

/// Follows the redirects to the provider and back, and logs in there.
async fn sign_in(console: &str, login: &str) -> Session {
    let (mut url, mut jar) = (Url::parse(&format!("{console}/sign-in")).unwrap(), BTreeMap::new());
    let cookies = |jar: &BTreeMap<_, String>| Vec::from_iter(jar.values().cloned()).join("; ");
    while url.path() != "/" {
        if url.path().starts_with("/login/") {
            url.query_pairs_mut().append_pair("login", login);
        }
        let reply = request("GET", url.as_str(), &[("Cookie", &cookies(&jar))], "").await;
        assert_eq!(reply.status, 303, "{url}: {reply:?}");
        for (name, value) in reply.head.lines().filter_map(|line| line.split_once(": ")) {
            if name.eq_ignore_ascii_case("location") {
                url = url.join(value).unwrap();
            } else if name.eq_ignore_ascii_case("set-cookie") {
                let cookie = value.split(';').next().unwrap();
                jar.insert(cookie.split('=').next().unwrap().to_owned(), cookie.to_owned());
            }
        }
    }
    Session { url: console.to_owned(), cookies: cookies(&jar) }
}

#[tokio::test]
#[ignore = "needs root; .ci/run runs it"]
async fn the_agent_serves_the_hub_from_its_pod_after_its_token_is_rotated_and_from_the_next_pod() {
    let (env, edge) = tokio::join!(TestEnv::new(), async { shared_clusters().await.dedicated_worker("edge").await });
    let front = Balancer::bind().await.unwrap();
    // By name, so that the agent needs the image's resolver.
    let url = format!("https://localhost:{}", port_of(&front.url()));
    let (cluster, namespace) = (env.hub_cluster(), env.hub_namespace.as_str());
    let pair = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let files = json!({"tls.crt": pair.cert.pem(), "tls.key": pair.signing_key.serialize_pem()});
    env.secrets.apply("agents-tls", json!({"stringData": files})).await;
    let tunnels = json!({"enabled": true, "url": url, "ca": pair.cert.pem(), "tlsSecretName": "agents-tls"});
    let spec = install(&env, namespace, "yardmaster", &json!({"tunnels": tunnels}), &[]).await;
    until_may(cluster, &format!("{namespace}:yardmaster"), namespace, "update secrets").await;
    for unreachable in ["eu", "us"] {
        env.secrets.delete(unreachable).await;
    }
    let hub = PodRequest { cluster, namespace, name: "hub", spec, reaches: &[] }.start().await;
    front.forward_to([hub.address("tunnels")]);

    // A pod is ready before it leads, and only then is there a hub to invite a worker to.
    let invite = until("the hub invites", async || env.cli("cluster invite edge").await, |it| it.code == 0).await;
    for manifest in [invite.stdout, read("worker-rbac-resources.yaml")] {
        edge.apply(&manifest).await.unwrap();
    }
    Objects::new(&edge, "v1", "", "Namespace").apply(&env.namespace, json!({})).await;
    let (namespace, reaches) = ("yardmaster-worker", &[url.as_str()]);
    let spec = pod_spec(&edge, namespace, "yardmaster-agent-edge").await;
    let assigned = openshift::admit(&spec).unwrap();
    let first = PodRequest { cluster: &edge, namespace, name: "agent-plain", spec, reaches }.start().await;
    env.until_cluster("edge", "Connected").await;

    tokio::join!(first.rotate_token(), hub.rotate_token());

    env.run_a_release_on("edge").await;
    first.stop().await;
    let next = PodRequest { cluster: &edge, namespace, name: "agent-assigned", spec: assigned, reaches }.start().await;
    env.apply_release("again", &[("_cluster", "edge")]).await;
    env.until_phase("again", "Completed").await;
    assert_eq!(edge.starts().len(), 2);
    next.stop().await;
    hub.stop().await;
}

#[test]
fn the_chart_runs_the_image_as_the_images_own_user() {
    let ([_, last], objects) = (dockerfile::stages(), documents(MANIFEST));
    let context = &find(&objects, "Deployment", "yardmaster")["spec"]["template"]["spec"]["securityContext"];
    let instruction = ("USER".to_owned(), format!("{}:{}", context["runAsUser"], context["runAsGroup"]));
    assert!(last.contains(&instruction), "the Dockerfile lacks {instruction:?}");
}

#[test]
fn dockerignore_lets_through_all_that_the_dockerfile_copies_and_no_more() {
    let ignored = read("../.dockerignore");
    let mut let_through =
        Vec::from_iter(ignored.strip_prefix("*\n").unwrap().lines().map(|it| it.strip_prefix('!').unwrap()));
    let instructions = dockerfile::stages().concat();
    let copies = instructions.iter().filter(|(keyword, rest)| keyword == "COPY" && !rest.starts_with("--from"));
    let mut sources = Vec::from_iter(copies.flat_map(|(_, rest)| rest.split_whitespace().rev().skip(1)));
    sources.sort_unstable();
    let_through.sort_unstable();
    assert_eq!(sources, let_through);
}
