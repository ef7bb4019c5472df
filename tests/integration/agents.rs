//! Workers that dial home. The tests of outages, crashes and logs run through a tunnel too.

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use yardmaster::sandbox::Balancer;

use crate::support::agents::{Agent, Route};
use crate::support::deploy::{documents, find};
use crate::support::nginx::Nginx;
use crate::support::*;

/// A hub that accepts agents, and has no credentials for the cluster `us`.
async fn env_without_us() -> TestEnv {
    let mut env = TestEnv::new().await;
    env.secrets.delete("us").await;
    env.accept_agents().await;
    env
}

fn decoded(secret: &Value, key: &str) -> String {
    String::from_utf8(BASE64.decode(text(&secret["data"][key])).unwrap()).unwrap()
}

async fn record_of(env: &TestEnv, worker: &str) -> Value {
    serde_json::from_str(&decoded(&env.secrets.get(worker).await, "yardmaster-agent.json")).unwrap()
}

async fn join_as_edge(env: &TestEnv) -> (Agent, Vec<Value>) {
    let manifests = env.invite("edge").await;
    env.install_agent(&env.us, &manifests).await;
    let agent = Agent::spawn(&mut env.agent_command(&env.us, "edge"));
    agent.until_logged("rotated the credential").await;
    env.until_cluster("edge", "Connected").await;
    (agent, manifests)
}

async fn assert_a_release_completes(env: &TestEnv, name: &str, worker: &str) {
    env.apply_release(name, &[("_cluster", worker)]).await;
    env.until_phase(name, "Completed").await;
}

#[tokio::test]
async fn a_release_behind_nginx_outlasts_a_restart_of_the_agent_of_nginx_and_of_the_hub() {
    let (mut env, front) = (env_without_us().await, Balancer::bind().await.unwrap());
    env.config["tunnels"]["tlsFolder"] = Value::Null;
    env.config["tunnels"]["url"] = json!(format!("https://{}", front.address));
    let start_nginx = async || {
        let nginx = Nginx::start(env.folder.path(), env.agent_service().address).await;
        front.forward_to([nginx.address.to_string()]);
        nginx
    };
    let (hub, nginx, name) = (env.spawn_hub().await, start_nginx().await, format!("edge-{}", env.namespace));
    let manifests = env.invite(&format!("{name} --label tier=edge")).await;
    assert_contains(&env.until_cluster(&name, "AwaitingAgent").await, "valid until");
    for manifest in &manifests {
        env.us.cluster.apply(&manifest.to_string()).await.unwrap();
    }
    let pod = &find(&manifests, "Deployment", &format!("yardmaster-agent-{name}"))["spec"]["template"]["spec"];
    let start_agent =
        || Agent::spawn(env.command_on(&env.us).args(items(&pod["containers"][0]["args"]).iter().map(text)));
    let agent = start_agent();
    env.apply_calendar(&["build", "test", "deploy"]).await;
    env.apply_release("shop", &[("_cluster", &name), ("duration", FOREVER)]).await;

    let run = env.until_running("shop", "build").await;
    drop(agent);
    assert_contains(&env.until_waiting("shop", "ClusterNotReady").await, "Unreachable");
    env.us.finish_run(&run).await;
    let _agent = start_agent();

    let run = env.until_running("shop", "test").await;
    drop(nginx);
    env.us.finish_run(&run).await;
    let _nginx = start_nginx().await;

    let run = env.until_running("shop", "deploy").await;
    hub.kill().await;
    env.us.finish_run(&run).await;
    let _hub = env.spawn_hub().await;

    env.until_phase("shop", "Completed").await;
    assert_eq!(env.started_stages("shop"), ["build@us", "test@us", "deploy@us"]);
    env.reports.until_list("are all collected", |reports| reports.len() == 3).await;
    assert_eq!(env.clusters.get(&name).await["metadata"]["labels"]["tier"], "edge");
}

#[tokio::test]
async fn an_invitation_works_once_for_one_name_until_it_expires() {
    let env = env_without_us().await;
    let _hub = env.spawn_hub().await;
    let (_agent, used) = join_as_edge(&env).await;
    let expired = env.invite("late --valid-for 1s").await;
    let expiry: Timestamp = text(&record_of(&env, "late").await["expiresAt"]).parse().unwrap();
    let mut for_another = env.invite("mine").await;
    env.invite("yours").await;
    let secret = for_another.iter_mut().find(|object| object["kind"] == "Secret").unwrap();
    secret["data"]["worker"] = json!(BASE64.encode("yours"));
    until("the invitation has expired", async || Timestamp::now(), |now| *now > expiry).await;

    for (name, manifests, why) in
        [("edge", used, "invitation is used"), ("late", expired, "expired at"), ("mine", for_another, "another name")]
    {
        env.install_agent(&env.eu, &manifests).await;
        Agent::spawn(&mut env.agent_command(&env.eu, name)).until_logged(why).await;
    }

    for name in ["late", "mine", "yours"] {
        assert_eq!(record_of(&env, name).await["state"], "Invited", "{name}");
    }
    env.until_cluster("edge", "Connected").await;
}

#[tokio::test]
async fn a_cloned_agent_is_refused_and_the_hub_has_nothing_that_could_be_cloned() {
    let env = env_without_us().await;
    let hub = env.spawn_hub().await;
    let (agent, manifests) = join_as_edge(&env).await;
    let (original, joined) =
        (env.us.objects("v1", "Secret").get("yardmaster-agent-edge").await, record_of(&env, "edge").await);

    env.install_agent(&env.eu, &manifests).await;
    env.eu.objects("v1", "Secret").merge("yardmaster-agent-edge", json!({"data": original["data"]})).await;
    Agent::spawn(&mut env.agent_command(&env.eu, "edge")).until_logged("belongs to another cluster").await;
    // A copy of the whole cluster has the same UID too. The original then replaces the credential that they share.
    env.us.objects("v1", "Secret").apply("yardmaster-agent-copy", json!({"data": original["data"]})).await;
    let as_administrator = env.folder.path().join("copy");
    std::fs::write(&as_administrator, env.us.cluster.kubeconfig()).unwrap();
    let copy = Agent::spawn(env.agent_command(&env.us, "copy").env("KUBECONFIG", as_administrator));
    copy.until_logged("another agent is connected").await;
    copy.until_logged("invitation is used").await;

    assert_eq!(record_of(&env, "edge").await["tunnel"], joined["tunnel"]);
    assert_eq!(hub.metric("tunnels").await, Some(1.0));
    assert!(hub.metric(r#"tunnel_refusals_total{reason="OtherCluster"}"#).await >= Some(1.0));
    let written = format!("{joined}{}{}{}", env.clusters.get("edge").await, hub.log(), agent.log());
    let secrets = format!("{}\n{}", decoded(&original, "credentials"), decoded(&original, "invitation"));
    assert_eq!(secrets.lines().filter(|secret| !written.contains(secret)).count(), 3);
}

#[tokio::test]
async fn removing_a_worker_closes_its_tunnel_and_a_new_invitation_needs_no_restart() {
    let env = env_without_us().await;
    let hub = env.spawn_hub().await;
    let (agent, _) = join_as_edge(&env).await;
    env.cli("cluster invite edge").await.assert_exit(1, &["registered already", "--replace"]);

    env.cli("cluster remove edge").await.assert_exit(0, &["delete deployment,", "yardmaster-agent-edge"]);
    hub.until_metric("tunnels", |open| open == 0.0).await;
    agent.until_logged("its worker was removed").await;

    env.install_agent(&env.us, &env.invite("edge").await).await;
    env.until_cluster("edge", "Connected").await;
    env.invite("edge --replace").await;
    hub.until_metric("tunnels", |open| open == 0.0).await;
    env.until_cluster("edge", "AwaitingAgent").await;
}

#[tokio::test]
async fn an_agent_is_known_to_a_hub_that_is_restored_to_before_a_rotation() {
    let env = env_without_us().await;
    let _hub = env.spawn_hub().await;
    let (first, _) = join_as_edge(&env).await;
    let (snapshot, before) = (env.secrets.get("edge").await, record_of(&env, "edge").await);
    drop(first);
    let second = Agent::spawn(&mut env.agent_command(&env.us, "edge"));
    second.until_logged("rotated the credential").await;
    let rotated = record_of(&env, "edge").await["credentialDigest"].take();
    assert_ne!(rotated, before["credentialDigest"]);

    env.secrets.merge("edge", json!({"data": snapshot["data"]})).await;

    until("it is back", async || record_of(&env, "edge").await, |record| record["credentialDigest"] == rotated).await;
    env.run_a_release_on("edge").await;
}

#[tokio::test]
async fn any_replica_relays_for_the_leader_and_a_failover_needs_nobody() {
    let mut env = env_without_us().await;
    env.config["leaderElect"] = json!(true);
    env.apply_calendar(&["deploy"]).await;
    let first = env.spawn_hub().await;
    first.until_readyz("ok").await;
    env.config["shard"] = json!("far");
    let shard = env.spawn_hub().await;
    env.agent_service().forward_to(shard.agents_address.clone());
    let (agent, _) = join_as_edge(&env).await;
    assert_a_release_completes(&env, "by-a-shard", "edge").await;
    assert_eq!([first.metric("tunnels").await, shard.metric("tunnels").await], [Some(0.0), Some(1.0)]);

    env.config["shard"] = Value::Null;
    let standby = env.spawn_hub().await;
    shard.kill().await;
    assert_a_release_completes(&env, "by-a-standby", "edge").await;
    standby.until_readyz("ok: standby").await;

    first.signal("TERM").await;
    standby.until_readyz("ok").await;
    assert_a_release_completes(&env, "after-a-failover", "edge").await;
    assert_eq!(agent.log().matches("connected").count(), 2, "{}", agent.log());
}

#[tokio::test]
async fn pings_find_a_tunnel_that_a_firewall_has_forgotten() {
    let mut env = TestEnv::reached_by(Route::Tunnel).await;
    env.config["workers"] = json!({"requestTimeout": "4m", "probeInterval": "4m"});
    let hub = env.start_hub().await;
    let forgotten = [record_of(&env, "eu").await, record_of(&env, "us").await];

    env.agent_service().silence_connections();

    for (name, before) in ["eu", "us"].into_iter().zip(forgotten) {
        until("it has dialled again", async || record_of(&env, name).await, |it| it["tunnel"] != before["tunnel"])
            .await;
    }
    env.run_a_release_on("us").await;
    hub.until_metric("tunnels", |open| open == 2.0).await;
}

#[tokio::test]
async fn a_stranger_gets_no_request_to_the_cluster_no_room_and_no_time() {
    let mut env = env_without_us().await;
    env.config["tunnels"]["tlsFolder"] = Value::Null;
    let hub = env.spawn_hub().await;
    env.invite("edge").await;
    let address = hub.agents_address.as_ref().unwrap();
    let answer_to = async |request: String| {
        let (mut stream, mut answer) = (TcpStream::connect(address).await.unwrap(), String::new());
        let _ = stream.write_all(request.as_bytes()).await;
        let _ = with_timeout("the hub closes the connection", stream.read_to_string(&mut answer)).await;
        answer
    };
    let guess = |upgrade: &str| {
        format!(
            "GET /agents/edge/tunnel HTTP/1.0\r\nAuthorization: Bearer {}.guess\r\nYardmaster-Cluster-Uid: a\r\n\
             Yardmaster-Agent-Process: b\r\nSec-WebSocket-Key: c\r\n{upgrade}\r\n",
            "0".repeat(48)
        )
    };
    assert_eq!(http_get(address, "/healthz").await.0, 200);
    assert_eq!(http_get(address, "/metrics").await.0, 404);
    env.relay.take_calls();

    assert_contains(&answer_to(guess("Upgrade: websocket\r\n")).await, "403 Forbidden");
    assert_contains(&answer_to(guess("")).await, "a proxy must pass on the headers");
    assert!(!answer_to(format!("GET / HTTP/1.0\r\nPadding: {}\r\n\r\n", "a".repeat(1 << 20))).await.contains("200"));
    assert_eq!(answer_to("GET / HT".to_owned()).await, "");

    assert!(env.relay.calls().iter().all(|call| !call.path.ends_with("/secrets/edge")));
}

#[tokio::test]
async fn the_usual_mistakes_are_named() {
    let mut env = TestEnv::new().await;
    let hub = env.start_hub().await;
    assert_eq!(hub.agents_address, None);
    env.cli("cluster invite edge").await.assert_exit(1, &["accepts no agents", "tunnels.url"]);
    hub.kill().await;

    env.accept_agents().await;
    env.config["tunnels"]["agentImage"] = Value::Null;
    env.config["tunnels"]["ca"] = json!(crate::support::tls::loopback_acceptor().1);
    let hub = env.start_hub().await;
    env.secrets.until("yardmaster-tunnels", "exists", Value::is_object).await;
    env.cli("cluster invite edge").await.assert_exit(1, &["pass --image"]);
    env.cli("cluster invite eu --image ym").await.assert_exit(1, &["registered already"]);
    env.cli("cluster invite yardmaster-tunnels --image ym").await.assert_exit(1, &["is not this worker's"]);
    env.cli("cluster invite edge --image ym --valid-for 0s").await.assert_exit(1, &["more than 0s"]);
    env.cli("cluster invite edge --https-proxy proxy:3128").await.assert_exit(2, &["write it like http://"]);
    let refused = env.cli("cluster invite edge --image ym --label a=b!").await.assert_exit(1, &["cannot store"]);
    assert_eq!(refused.stdout, "");

    let confined = documents(&env.cli("cluster invite small --image ym --namespaces shop").await.stdout);
    assert!(
        confined.iter().all(|it| it["kind"] != "ClusterRoleBinding" || it["roleRef"]["name"] != "yardmaster-worker")
    );
    assert_eq!(env.clusters.get("small").await["spec"]["namespaces"], json!(["shop"]));

    env.install_agent(&env.us, &env.invite("edge --image ym").await).await;
    Agent::spawn(&mut env.agent_command(&env.us, "edge"))
        .until_logged("`tunnels.ca` must vouch for that address")
        .await;

    hub.kill().await;
    env.config["tunnels"] = Value::Null;
    let _hub = env.start_hub().await;
    assert_contains(&env.until_cluster("edge", "BadCredentials").await, "has no tunnels.url");
}
