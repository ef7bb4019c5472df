//! A real Prometheus that scrapes a hub.

use std::process::Stdio;

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Child;
use yardmaster::sandbox::Tool;

use super::hub::http_get;
use super::{Hub, deploy, items, process, until, with_timeout};

pub struct Prometheus {
    _process: Child,
    _folder: TempDir,
    pub address: String,
}

impl Prometheus {
    /// Starts Prometheus with the shipped alert rules, less their `for:` delays. The rules' own tests cover those.
    pub async fn scraping(hub: &Hub) -> Self {
        let folder = TempDir::new().unwrap();
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["alerts.yaml"],
            "scrape_configs": [{"job_name": "yardmaster", "static_configs": [{"targets": [hub.address()]}]}],
        });
        let rules = deploy::read("chart/monitoring/alerts.yaml");
        let rules: Vec<_> = rules.lines().filter(|line| !line.trim_start().starts_with("for:")).collect();
        std::fs::write(folder.path().join("alerts.yaml"), rules.join("\n")).unwrap();
        std::fs::write(folder.path().join("config.yaml"), config.to_string()).unwrap();

        let mut command = process::command(process::ensure_tool(Tool::PROMETHEUS).await);
        command.args(["--config.file=config.yaml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]);
        let mut process = command.current_dir(&folder).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(process.stderr.take().unwrap()).lines();
        let address = loop {
            let line =
                with_timeout("Prometheus listens", lines.next_line()).await.unwrap().expect("Prometheus stopped");
            println!("prometheus: {line}");
            if let Some((_, rest)) = line.split_once(" address=").filter(|_| line.contains("Listening on")) {
                break rest.split(' ').next().unwrap().to_owned();
            }
        };
        tokio::spawn(async move { while let Ok(Some(_)) = lines.next_line().await {} });
        until("Prometheus is ready", async || http_get(&address, "/-/ready").await, |(code, _)| *code == 200).await;
        Self { _process: process, _folder: folder, address }
    }

    /// The labels of each series in the answer. The query must be valid.
    pub async fn query(&self, query: &str) -> Vec<Value> {
        let escaped: String = query.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let (code, body) = http_get(&self.address, &format!("/api/v1/query?query={escaped}")).await;
        assert_eq!(code, 200, "{query}: {body}");
        let answer: Value = serde_json::from_str(&body).unwrap();
        items(&answer["data"]["result"]).iter().map(|series| series["metric"].clone()).collect()
    }

    pub async fn until_series(&self, query: &str, count: impl Fn(usize) -> bool) -> Vec<Value> {
        until(&format!("{query} is as expected"), async || self.query(query).await, |series| count(series.len())).await
    }
}
