//! Two replicas of `yardmaster console` behind one address, with the chart's account and a real provider.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Child;
use yardmaster::sandbox::Balancer;

use super::board::{Reply, request};
use super::browser::Browser;
use super::deploy::{find, render_chart_in};
use super::provider::{CLIENT_SECRET, Provider};
use super::rbac::until_may;
use super::{Objects, TestEnv, http_get, items, text, token_for, until, with_timeout, yardmaster};

pub const ACCOUNT: &str = "yardmaster-console";
/// The admission policies of the test's cluster are those of a hub in this namespace.
pub const ACCOUNT_NAMESPACE: &str = "yardmaster-system";
const RBAC: &str = "rbac.authorization.k8s.io/v1";

pub struct Console {
    pub url: String,
    issuer: Balancer,
    provider: Option<Provider>,
    _front: Balancer,
    _replicas: Vec<Child>,
}

/// The chart's values for a console.
pub fn chart_values() -> Value {
    let config = json!({"url": "https://ym.test", "oidc": {"issuerUrl": "https://id.test", "clientId": "console"}});
    json!({"console": {"enabled": true, "config": config}})
}

/// Applies the console's account and roles from the chart, and returns a token.
pub async fn create_console_account(env: &TestEnv) -> String {
    let (hub, objects) = (env.hub_cluster(), render_chart_in(ACCOUNT_NAMESPACE, chart_values()).await.unwrap());
    let places = [
        ("ServiceAccount", ACCOUNT_NAMESPACE),
        ("ClusterRole", ""),
        ("ClusterRoleBinding", ""),
        ("Role", &env.hub_namespace),
        ("RoleBinding", &env.hub_namespace),
    ];
    for (kind, namespace) in places {
        let mut object = find(&objects, kind, ACCOUNT).clone();
        object["metadata"] = json!({});
        Objects::new(hub, text(&object["apiVersion"]), namespace, kind).apply(ACCOUNT, object.clone()).await;
    }
    for what in ["list releaseevents.yardmaster.dev", "list leases.coordination.k8s.io yardmaster"] {
        until_may(hub, &format!("{ACCOUNT_NAMESPACE}:{ACCOUNT}"), &env.hub_namespace, what).await;
    }
    token_for(hub, ACCOUNT_NAMESPACE, ACCOUNT).await
}

impl Console {
    pub async fn start(env: &TestEnv) -> Self {
        Self::start_with(env, json!({})).await
    }

    pub async fn start_with(env: &TestEnv, more_config: Value) -> Self {
        let (front, issuer, folder) =
            (Balancer::bind().await.unwrap(), Balancer::bind().await.unwrap(), env.folder.path());
        let mut config = json!({
            "url": front.url(),
            "listen": "127.0.0.1:0",
            "kubeconfig": folder.join("console.kubeconfig"),
            "namespace": env.hub_namespace,
            "secretsFolder": folder,
            "oidc": {"issuerUrl": issuer.url(), "clientId": "console", "usernameClaim": "email", "groupsClaim": "groups"},
            "log": {"format": "json"},
        });
        json_patch::merge(&mut config, &more_config);
        for (name, contents) in [
            ("console.kubeconfig", env.relay.kubeconfig(&create_console_account(env).await)),
            ("cookie-key", "k".repeat(32)),
            ("client-secret", format!("{CLIENT_SECRET}\n")),
            ("console.yaml", config.to_string()),
        ] {
            std::fs::write(folder.join(name), contents).unwrap();
        }
        let provider = Provider::start(&issuer.url(), &front.url(), "RS256").await;
        issuer.forward_to([provider.address.clone()]);
        let (replicas, addresses): (Vec<_>, Vec<_>) =
            <[_; 2]>::from(tokio::join!(start_replica(env), start_replica(env))).into_iter().unzip();
        front.forward_to(addresses);
        Self { url: front.url(), issuer, provider: Some(provider), _front: front, _replicas: replicas }
    }

    pub fn stop_provider(&mut self) {
        self.issuer.forward_to([]);
        self.provider = None;
    }

    pub async fn start_provider_with_a_new_key(&mut self, algorithm: &str) {
        let provider = self.provider.insert(Provider::start(&self.issuer.url(), &self.url, algorithm).await);
        self.issuer.forward_to([provider.address.clone()]);
    }

    /// Opens `path` in a browser without cookies, and logs in at the provider that this leads to.
    pub async fn sign_in(&self, browser: &Browser, login: &str, path: &str) {
        browser.open("about:blank").await;
        browser.call("Network.clearBrowserCookies", json!({})).await;
        browser.call("Page.navigate", json!({"url": format!("{}/{path}", self.url)})).await;
        browser.fill("login", login).await;
        browser.click("button", "Log in").await;
        browser.until("location.origin", &self.url).await;
    }

    /// The browser's cookies, for requests without it.
    pub async fn session_of(&self, browser: &Browser) -> Session {
        let all = browser.call("Network.getCookies", json!({"urls": [self.url]})).await;
        let pairs = items(&all["cookies"]).iter().map(|it| format!("{}={}", text(&it["name"]), text(&it["value"])));
        Session { url: self.url.clone(), cookies: Vec::from_iter(pairs).join("; ") }
    }
}

async fn start_replica(env: &TestEnv) -> (Child, String) {
    let mut command = yardmaster();
    let mut child = command
        .args(["console", "--config"])
        .arg(env.folder.path().join("console.yaml"))
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    let first = with_timeout("the console logs its address", lines.next_line()).await.unwrap().unwrap();
    let address = text(&serde_json::from_str::<Value>(&first).expect(&first)["address"]).to_owned();
    tokio::spawn(async move {
        while let Ok(Some(line)) = lines.next_line().await {
            println!("console: {line}");
        }
    });
    until("the console is ready", async || http_get(&address, "/readyz").await.0, |status| *status == 200).await;
    (child, address)
}

pub struct Session {
    pub url: String,
    pub cookies: String,
}

impl Session {
    pub async fn get(&self, path: &str) -> Reply {
        self.send("GET", path, "").await
    }

    /// As one of the console's own pages would.
    pub async fn send(&self, method: &str, path: &str, form: &str) -> Reply {
        request(method, &format!("{}/{path}", self.url), &[("Cookie", &self.cookies), ("Origin", &self.url)], form)
            .await
    }
}

pub fn user(login: &str) -> Value {
    json!({"kind": "User", "name": format!("{login}@example.com")})
}

/// Binds one of the chart's roles in `namespace` or, if that is empty, in all. Returns what deletes the binding by the
/// role's name.
pub async fn bind_role(env: &TestEnv, namespace: &str, role: &str, subjects: &[Value]) -> Objects {
    let kind = if namespace.is_empty() { "ClusterRoleBinding" } else { "RoleBinding" };
    let reference =
        json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": format!("yardmaster-{role}")});
    let bindings = Objects::new(env.hub_cluster(), RBAC, namespace, kind);
    bindings.apply(role, json!({"roleRef": reference, "subjects": subjects})).await;
    bindings
}
