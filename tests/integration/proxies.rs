//! Proxies, server names and path prefixes.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Result};
use tokio::net::{TcpListener, TcpStream};

use crate::support::agents::Agent;
use crate::support::credentials::{assert_not_leaked, edited_kubeconfig, server_of};
use crate::support::deploy::find;
use crate::support::*;

const PASSWORD: &str = "s3cret@/";
const LOGIN: &str = "me:s3cret%40%2F@";

/// Speaks HTTP CONNECT and SOCKS5. Whatever it is asked for, it connects to one server.
struct Proxy {
    address: String,
    asked_for: Arc<Mutex<Vec<String>>>,
}

impl Proxy {
    async fn start(to: &str, wants_login: bool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy = Self { address: listener.local_addr().unwrap().to_string(), asked_for: Arc::default() };
        let (to, asked_for) = (to.trim_start_matches("https://").to_owned(), proxy.asked_for.clone());
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let (to, asked_for) = (to.clone(), asked_for.clone());
                tokio::spawn(async move {
                    let target = match client.read_u8().await? {
                        5 => accept_socks(&mut client, wants_login).await?,
                        _ => accept_http_connect(&mut client, wants_login).await?,
                    };
                    if let Some(target) = target {
                        asked_for.lock().push(format!("https://{target}"));
                        tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(to).await?).await?;
                    }
                    Result::Ok(())
                });
            }
        });
        proxy
    }
}

async fn accept_http_connect(client: &mut TcpStream, wants_login: bool) -> Result<Option<String>> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(client.read_u8().await?.into());
    }
    let is_authorized = !wants_login || head.contains(&BASE64.encode(format!("me:{PASSWORD}")));
    client.write_all(format!("HTTP/1.1 {} -\r\n\r\n", if is_authorized { 200 } else { 407 }).as_bytes()).await?;
    Ok(head.split(' ').nth(1).filter(|_| is_authorized).map(str::to_owned))
}

async fn accept_socks(client: &mut TcpStream, wants_login: bool) -> Result<Option<String>> {
    async fn counted(client: &mut TcpStream) -> Result<Vec<u8>> {
        let mut bytes = vec![0; client.read_u8().await?.into()];
        client.read_exact(&mut bytes).await.map(|_| bytes)
    }
    let _methods = counted(client).await?;
    client.write_all(&[5, if wants_login { 2 } else { 0 }]).await?;
    if wants_login {
        let _version = client.read_u8().await?;
        let is_authorized = [counted(client).await?, counted(client).await?] == [b"me", PASSWORD.as_bytes()];
        client.write_all(&[1, u8::from(!is_authorized)]).await?;
        if !is_authorized {
            return Ok(None);
        }
    }
    assert_eq!(client.read_u32().await?.to_be_bytes(), [5, 1, 0, 1]);
    let target = format!("{}:{}", std::net::Ipv4Addr::from(client.read_u32().await?), client.read_u16().await?);
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await.map(|()| Some(target))
}

#[tokio::test]
async fn a_worker_is_reached_through_its_proxy_with_or_without_a_login() {
    let env = TestEnv::new().await;
    // Only a proxy can get through to this address.
    let closed = env.eu.cluster.relay().await.unwrap();
    closed.cut();
    let (real, hidden) = (server_of(&env.eu.kubeconfig()), server_of(&closed.kubeconfig("")));
    let hub = env.start_hub().await;
    let register = async |name: &str, url: String| {
        let cluster = json!({"server": hidden, "proxy-url": url});
        env.register_worker(name, &edited_kubeconfig(&env.eu.kubeconfig(), cluster, Value::Null)).await;
    };
    for scheme in ["http", "socks5"] {
        for (name, login) in [(format!("{scheme}-open"), ""), (format!("{scheme}-guarded"), LOGIN)] {
            let proxy = Proxy::start(&real, !login.is_empty()).await;
            register(&name, format!("{scheme}://{login}{}", proxy.address)).await;
            env.until_cluster(&name, "Connected").await;
            env.run_a_release_on(&name).await;
            assert!(proxy.asked_for.lock().iter().all(|target| *target == hidden));
        }
        register(scheme, format!("{scheme}://me:s3cret-stale@{}", Proxy::start(&real, true).await.address)).await;
        let message = env.until_cluster(scheme, "Unreachable").await;
        assert_contains(
            &message,
            if scheme == "http" { "proxy authorization required" } else { "credentials not accepted" },
        );
    }
    assert_not_leaked(&env, &hub, &["s3cret", &BASE64.encode(format!("me:{PASSWORD}"))]).await;
}

#[tokio::test]
async fn the_hubs_proxy_variables_neither_add_a_proxy_nor_take_one_away() {
    let env = TestEnv::new().await;
    let (eu, us) = (server_of(&env.eu.kubeconfig()), server_of(&env.us.kubeconfig()));
    let (own, ambient) = (Proxy::start(&eu, false).await, Proxy::start(&us, false).await);
    let proxied = json!({"proxy-url": format!("http://{}", own.address)});
    env.register_worker("eu", &edited_kubeconfig(&env.eu.kubeconfig(), proxied, Value::Null)).await;
    // The certificate is for 127.0.0.1 alone.
    let mut by_name = json!({"server": us.replace("127.0.0.1", "localhost")});
    env.register_worker("misnamed", &edited_kubeconfig(&env.us.kubeconfig(), by_name.clone(), Value::Null)).await;
    by_name["tls-server-name"] = json!("127.0.0.1");
    env.register_worker("us", &edited_kubeconfig(&env.us.kubeconfig(), by_name, Value::Null)).await;

    let config = env.folder.path().join("config.yaml");
    std::fs::write(&config, env.config.to_string()).unwrap();
    let variables = [("HTTPS_PROXY", format!("http://{}", ambient.address)), ("NO_PROXY", "127.0.0.1".to_owned())];
    let _hub = yardmaster().args(["run", "--log-level=error", "--config"]).arg(config).envs(variables).spawn().unwrap();

    env.until_cluster("eu", "Connected").await;
    env.until_cluster("us", "Connected").await;
    assert_contains(&env.until_cluster("misnamed", "Unreachable").await, "not valid for name");
    assert!(own.asked_for.lock().contains(&eu) && ambient.asked_for.lock().is_empty());
}

#[tokio::test]
async fn workers_that_differ_only_in_their_path_prefix_stay_distinct() {
    let env = TestEnv::new().await;
    let gateway = env.hub_cluster().relay().await.unwrap();
    let kubeconfig = gateway.kubeconfig(env.eu.cluster.admin_token());
    for (name, worker, slash) in [("eu", &env.eu, ""), ("us", &env.us, "/")] {
        gateway.mount(&format!("/k8s/clusters/{name}"), &worker.relay).unwrap();
        let cluster = json!({"server": format!("{}/k8s/clusters/{name}{slash}", server_of(&kubeconfig))});
        env.register_worker(name, &edited_kubeconfig(&kubeconfig, cluster, Value::Null)).await;
    }
    let _hub = env.start_hub().await;
    let mut identities = Vec::new();
    for name in ["eu", "us"] {
        env.run_a_release_on(name).await;
        assert_eq!(env.started_stages(&format!("on-{name}")), [format!("deploy@{name}")]);
        let cluster = env.clusters.until(name, "is identified", |it| it["status"]["identity"].is_object()).await;
        assert!(condition(&cluster, "Duplicate").is_null());
        identities.push(cluster["status"]["identity"].clone());
    }
    assert!(["address", "uid"].iter().all(|field| identities[0][field] != identities[1][field]));
}

#[tokio::test]
async fn an_agent_dials_through_a_proxy_and_the_hub_shows_it_a_renewed_certificate() {
    let mut env = TestEnv::new().await;
    env.accept_agents().await;
    let renewed = rcgen::generate_simple_self_signed(["hub.test".to_owned()]).unwrap();
    env.config["tunnels"]["url"] = json!("https://hub.test");
    env.config["tunnels"]["ca"] = json!(renewed.cert.pem());
    let (_hub, proxy) = (env.start_hub().await, Proxy::start(&env.agent_service().address.to_string(), true).await);
    let manifests = env.invite(&format!("us --replace --https-proxy http://{LOGIN}{}", proxy.address)).await;
    env.install_agent(&env.us, &manifests).await;
    let variable = &manifests.last().unwrap()["spec"]["template"]["spec"]["containers"][0]["env"][0];
    let source = &variable["valueFrom"]["secretKeyRef"];
    let stored = &find(&manifests, "Secret", text(&source["name"]))["data"][text(&source["key"])];
    let value = String::from_utf8(BASE64.decode(text(stored)).unwrap()).unwrap();
    let agent = Agent::spawn(env.agent_command(&env.us, "us").env(text(&variable["name"]), value));
    agent.until_logged("invalid peer certificate").await;

    std::fs::write(env.folder.path().join("tls.crt"), renewed.cert.pem()).unwrap();
    std::fs::write(env.folder.path().join("tls.key"), renewed.signing_key.serialize_pem()).unwrap();

    env.run_a_release_on("us").await;
    assert_eq!(proxy.asked_for.lock().last().unwrap(), "https://hub.test:443");
    assert!(!agent.log().contains("s3cret"));
}
