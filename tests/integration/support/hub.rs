//! The hub, as a process of its own.

use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use super::{text, until, with_timeout};

/// A command for the `yardmaster` program, without any settings that it would inherit from environment variables.
pub fn yardmaster() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_yardmaster"));
    let prefixes = ["YARDMASTER_", "AWS_", "AZURE_", "GCE_", "CLOUDSDK_"];
    let is_setting = |name: &str| prefixes.iter().any(|prefix| name.starts_with(prefix)) && name != "YARDMASTER_CACHE";
    for (name, _) in std::env::vars().filter(|(name, _)| is_setting(name) || name.to_lowercase().ends_with("_proxy")) {
        command.env_remove(name);
    }
    command.stdin(Stdio::null()).kill_on_drop(true);
    command
}

/// Returns the status code and the body.
pub async fn http_get(address: &str, path: &str) -> (u16, String) {
    let (mut stream, mut reply) = (TcpStream::connect(address).await.unwrap(), String::new());
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes()).await.unwrap();
    stream.read_to_string(&mut reply).await.unwrap();
    let (head, body) = reply.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
}

pub struct Hub {
    process: Child,
    address: String,
    /// Where it listens for agents, if it does.
    pub agents_address: Option<String>,
    log: Arc<Mutex<Vec<String>>>,
    _counted_by: Arc<()>,
}

impl Hub {
    /// Starts a hub, and waits until it listens. `config` must ask for JSON logs. The hub keeps `counted_by` until it
    /// is dropped, so that its owner can count the hubs that run.
    pub async fn spawn(config: &Path, counted_by: Arc<()>) -> Self {
        Self::spawn_with_variables(config, &[], counted_by).await
    }

    pub async fn spawn_with_variables(config: &Path, variables: &[(&str, String)], counted_by: Arc<()>) -> Self {
        let mut process = yardmaster()
            .envs(variables.iter().cloned())
            .arg("run")
            .arg("--config")
            .arg(config)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let (mut lines, log) =
            (BufReader::new(process.stderr.take().unwrap()).lines(), Arc::<Mutex<Vec<_>>>::default());
        let mut hub =
            Self { process, address: String::new(), agents_address: None, log: log.clone(), _counted_by: counted_by };
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                // The test runner shows this if the test fails.
                println!("hub: {line}");
                log.lock().push(line);
            }
        });
        let first = until("the hub logs its address", async || hub.log.lock().first().cloned(), Option::is_some).await;
        let first: Value = serde_json::from_str(&first.unwrap()).unwrap();
        hub.address = text(&first["address"]).to_owned();
        hub.agents_address = first["agents"].as_str().map(str::to_owned);
        hub
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn log(&self) -> String {
        self.log.lock().join("\n")
    }

    /// The status code and the body.
    pub async fn get(&self, path: &str) -> (u16, String) {
        http_get(&self.address, path).await
    }

    pub async fn until_readyz(&self, expected: &str) {
        until(
            "the hub is ready",
            async || self.get("/readyz").await,
            |(code, body)| *code == 200 && body.trim() == expected,
        )
        .await;
    }

    pub async fn metrics(&self) -> String {
        self.get("/metrics").await.1
    }

    /// The value of one series, written as `/metrics` writes it but without the common prefix.
    pub async fn metric(&self, series: &str) -> Option<f64> {
        let prefix = format!("yardmaster_{series} ");
        self.metrics().await.lines().find_map(|line| line.strip_prefix(&prefix)?.parse().ok())
    }

    pub async fn until_metric(&self, series: &str, test: impl Fn(f64) -> bool) {
        until(
            &format!("{series} is as expected"),
            async || self.metric(series).await,
            |value| value.is_some_and(&test),
        )
        .await;
    }

    /// Waits until the collector has made `count` more passes over a worker, which take about a second each. Tests that
    /// expect nothing to happen use this in place of a sleep, since it shows that the hub was at work meanwhile.
    pub async fn wait_for_collector_passes(&self, cluster: &str, count: u8) {
        let series = format!("cluster_sync_duration_seconds_count{{cluster=\"{cluster}\"}}");
        let before = self.metric(&series).await.unwrap_or(0.0);
        self.until_metric(&series, |passes| passes >= before + f64::from(count)).await;
    }

    pub async fn kill(mut self) {
        self.process.kill().await.unwrap();
    }

    pub async fn signal(&self, signal: &str) {
        let script = format!("kill -{signal} {}", self.process.id().unwrap());
        assert!(Command::new("sh").args(["-c", &script]).status().await.unwrap().success());
    }

    pub async fn until_exit(&mut self) -> ExitStatus {
        with_timeout("the hub exits", self.process.wait()).await.unwrap()
    }
}

/// Fails the test if the hub's log shows an RBAC refusal. The hub tolerates many of those, so the test itself might not
/// notice a missing permission.
impl Drop for Hub {
    fn drop(&mut self) {
        let is_refusal = |line: &&String| {
            let user = line.split_once("system:serviceaccount:").map_or("", |(_, rest)| rest);
            (user.starts_with("system-") || user.starts_with("yardmaster-worker:"))
                && user.split_once(':').is_some_and(|(_, name)| name.starts_with(r#"yardmaster\" cannot "#))
        };
        if let Some(line) = self.log.lock().iter().find(is_refusal).filter(|_| !std::thread::panicking()) {
            panic!("a role in deploy/ lacks a permission: {line}");
        }
    }
}
