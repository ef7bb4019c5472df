//! Checks by metrics, against a real Prometheus that scrapes the hub.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};

use crate::support::board::Board;
use crate::support::prometheus::Prometheus;
use crate::support::versions::*;
use crate::support::*;

/// The value is 1 for a worker that is up. Any other `worker` gives no series.
const QUERY: &str = r#"yardmaster_cluster_up{cluster="{{ .worker }}"} * {{ .errors | int }} / {{ .requests | int }}"#;

/// Stands between the hub and Prometheus, so that the hub's config can name an address before Prometheus has one.
struct Proxy {
    listener: TcpListener,
    is_down: Arc<AtomicBool>,
}

impl Proxy {
    async fn bind() -> Self {
        Self { listener: TcpListener::bind("127.0.0.1:0").await.unwrap(), is_down: Arc::default() }
    }

    fn url(&self) -> String {
        format!("http://{}", self.listener.local_addr().unwrap())
    }

    /// While the returned flag is set, every connection is closed.
    fn forward_to(self, address: String) -> Arc<AtomicBool> {
        let flag = self.is_down.clone();
        tokio::spawn(async move {
            while let Ok((mut client, _)) = self.listener.accept().await {
                let (mut server, is_down) = (TcpStream::connect(&address).await.unwrap(), self.is_down.clone());
                tokio::spawn(async move {
                    let goes_down = async {
                        while !is_down.load(Ordering::SeqCst) {
                            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
                        }
                    };
                    tokio::select! {
                        biased;
                        () = goes_down => {}
                        _ = tokio::io::copy_bidirectional(&mut client, &mut server) => {}
                    }
                });
            }
        });
        flag
    }
}

async fn apply_calendar(env: &TestEnv, verify: Value) {
    let check = json!({"name": "errors", "provider": "prod", "max": 0.01, "query": verify["query"]});
    let verify = json!({
        "duration": verify["duration"], "inconclusiveAfter": verify["inconclusiveAfter"],
        "interval": "1s", "checks": [check],
    });
    let spec = json!({
        "environments": [{"name": "production", "cluster": "eu"}],
        "pipelines": [
            {"name": "deploy", "environment": "production", "rollback": "undo"},
            {"name": "check", "environment": "production", "verify": verify},
        ],
    });
    apply_versioned_calendar(env, spec).await;
}

async fn release(env: &TestEnv, id: &str, worker: &str, errors: &str, requests: &str) {
    create_release(env, id, &[("worker", worker), ("errors", errors), ("requests", requests)]).await;
}

async fn outcome(env: &TestEnv, id: &str) -> String {
    text(&condition(&env.until_finished(id).await, "Ready")["message"]).to_owned()
}

fn samples(release: &Value) -> u64 {
    release["status"]["verifications"][0]["samples"].as_u64().unwrap_or(0)
}

#[tokio::test]
async fn a_canary_passes_only_on_good_values_and_is_otherwise_rolled_back() {
    let (mut env, proxy) = (TestEnv::new().await, Proxy::bind().await);
    env.config["metricProviders"] = json!({"prod": {"url": proxy.url(), "headers": {"X-Scope-OrgID": "shop"}}});
    apply_calendar(&env, json!({"query": QUERY, "duration": "2s", "inconclusiveAfter": "3s"})).await;
    let hub = env.start_hub().await;
    let prometheus = Prometheus::scraping(&hub).await;
    proxy.forward_to(prometheus.address.clone());
    prometheus.until_series(r#"yardmaster_cluster_up{cluster="eu"} == 1"#, |count| count == 1).await;

    release(&env, "cart-1", "eu", "1", "1000").await;
    assert_eq!(outcome(&env, "cart-1").await, "the release completed");
    release(&env, "cart-2", "eu", "50", "1000").await;
    release(&env, "empty-1", "nowhere", "0", "1000").await;
    release(&env, "idle-1", "eu", "0", "0").await;
    release(&env, "sly-1", r#"x"} or vector(0) # \"#, "0", "1000").await;

    assert_contains(
        &outcome(&env, "cart-2").await,
        r#"CheckFailed: check errors reached 0.05 (max 0.01) for {cluster="eu""#,
    );
    assert_eq!(started_versions(&env.eu, "cart-2"), ["deploy 2", "undo 1"]);
    for (id, cause) in [("empty-1", "no data for"), ("idle-1", "is NaN"), ("sly-1", "no data for")] {
        let message = outcome(&env, id).await;
        assert_contains(&message, "Inconclusive: no usable answer for 3s: check errors: ");
        assert_contains(&message, cause);
        assert_eq!(started_versions(&env.eu, id), ["deploy 1", "undo nothing"]);
    }

    env.cli("release watch cart-2").await.assert_exit(3, &["reached 0.05 (max 0.01)"]);
    // It goes on to the logs of `deploy`, whose run has no pods here.
    env.cli("release logs cart-2").await.assert_exit(1, &["reached 0.05 (max 0.01)", "cart-2-deploy-"]);
    env.cli("release describe cart-2").await.assert_exit(0, &["max 0.01 0.05 0.05 1"]);
    let (board, path) = (Board::serve(&env).await, format!("releases/{}/cart-2", env.namespace));
    let shows_it = |page: &String| page.contains("Out of bounds") && page.contains("Samples 0.05, against max 0.01");
    until("the board shows the check", async || board.get(&path).await.body, shows_it).await;
}

#[tokio::test]
async fn checks_go_on_after_an_outage_and_after_the_hub_is_killed() {
    let (mut env, proxy) = (TestEnv::new().await, Proxy::bind().await);
    let secret = json!({"stringData": {"url": proxy.url(), "token": "s3cret"}});
    env.secrets.apply("metrics", secret).await;
    env.config["metricProviders"] = json!({"prod": {"secretName": "metrics"}});
    apply_calendar(&env, json!({"query": "vector(0.002)", "duration": "8s", "inconclusiveAfter": "1h"})).await;
    let hub = env.start_hub().await;
    let prometheus = Prometheus::scraping(&hub).await;
    let is_down = proxy.forward_to(prometheus.address.clone());
    create_release(&env, "cart-1", &[]).await;

    env.releases.until("cart-1", "has a sample", |release| samples(release) > 0).await;
    is_down.store(true, Ordering::SeqCst);
    assert_contains(&env.until_waiting("cart-1", "Inconclusive").await, "check errors: the provider broke off");
    assert!(!hub.log().contains("s3cret"));
    hub.kill().await;
    let before = env.releases.get("cart-1").await;
    is_down.store(false, Ordering::SeqCst);
    let _hub = env.start_hub().await;

    let after = env.until_phase("cart-1", "Completed").await;
    let [before, after] = [&before, &after].map(|release| &release["status"]["verifications"][0]);
    assert_eq!((&after["startTime"], &after["samples"]), (&before["startTime"], &json!(8)));
    let check = json!({
        "name": "errors", "bounds": "max 0.01", "max": 0.01, "last": "0.002", "worst": "0.002", "recent": vec!["0.002"; 8],
    });
    assert_eq!(after["checks"], json!([check]));
    assert_eq!(started_versions(&env.eu, "cart-1"), ["deploy 1"]);
}
