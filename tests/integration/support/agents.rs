//! Workers that dial home, and running a test both with and without them.

use std::process::Stdio;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use yardmaster::sandbox::{AgentAddress, Balancer};

use super::deploy::{documents, find, render_chart_in};
use super::rbac::until_may;
use super::{Objects, TestEnv, Worker, text, until, yardmaster};

/// How the hub reaches its workers. A worker's relay is in front of its API server either way.
#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Direct,
    Tunnel,
}

/// Makes two tests of each function that takes a [`Route`].
macro_rules! test_on_each_route {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn direct() {
                super::$test($crate::support::agents::Route::Direct).await;
            }

            #[tokio::test]
            async fn through_a_tunnel() {
                super::$test($crate::support::agents::Route::Tunnel).await;
            }
        }
    )*};
}
pub(crate) use test_on_each_route;

pub struct Agent {
    _process: Child,
    log: Arc<Mutex<String>>,
}

impl Agent {
    pub fn spawn(command: &mut Command) -> Self {
        let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
        let (mut lines, log) =
            (BufReader::new(process.stderr.take().unwrap()).lines(), Arc::<Mutex<String>>::default());
        let written = log.clone();
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                println!("agent: {line}");
                written.lock().push_str(&(line + "\n"));
            }
        });
        Self { _process: process, log }
    }

    pub fn log(&self) -> String {
        self.log.lock().clone()
    }

    pub async fn until_logged(&self, part: &str) {
        until(&format!("the agent logs {part}"), async || self.log(), |log| log.contains(part)).await;
    }
}

impl TestEnv {
    /// As [`Self::new`]. With a tunnel, both workers have joined, and their agents wait for a hub.
    pub async fn reached_by(route: Route) -> Self {
        let mut env = Self::new().await;
        if route == Route::Tunnel {
            env.accept_agents().await;
            let hub = env.spawn_hub().await;
            let mut agents = Vec::new();
            for worker in [&env.eu, &env.us] {
                let name = worker.cluster.name();
                env.install_agent(worker, &env.invite(&format!("{name} --replace")).await).await;
                agents.push(Agent::spawn(&mut env.agent_command(worker, name)));
            }
            for agent in &agents {
                agent.until_logged("rotated the credential").await;
            }
            hub.kill().await;
            env.agents = agents;
        }
        env
    }

    /// Does what the chart's `tunnels.enabled` does, for the hubs that start from now on.
    pub async fn accept_agents(&mut self) {
        let address = AgentAddress::new(self.folder.path()).await.unwrap();
        let values = json!({"tunnels": {"enabled": true, "url": address.config["url"]}});
        let chart = render_chart_in(&self.hub_namespace, values).await.unwrap();
        let (hub, namespace) = (self.hub_cluster(), &self.hub_namespace);
        let roles = Objects::new(hub, "rbac.authorization.k8s.io/v1", namespace, "Role");
        roles.apply("yardmaster", find(&chart, "Role", "yardmaster").clone()).await;
        until_may(hub, &format!("{namespace}:yardmaster"), namespace, "update secrets").await;
        self.config["tunnels"] = address.config;
        self.agent_service = Some(address.balancer);
    }

    /// What agents dial. It leads to every running hub.
    pub fn agent_service(&self) -> &Balancer {
        self.agent_service.as_ref().unwrap()
    }

    /// Runs `cluster invite` once a hub has said where agents dial, and returns the manifests.
    pub async fn invite(&self, arguments: &str) -> Vec<Value> {
        self.secrets.until("yardmaster-tunnels", "exists", Value::is_object).await;
        documents(&self.cli(&format!("cluster invite {arguments}")).await.assert_exit(0, &["is invited"]).stdout)
    }

    /// Applies the agent's Secret and its rights to it in the test's own namespace, since tests share the workers.
    pub async fn install_agent(&self, worker: &Worker, manifests: &[Value]) {
        let is_wanted = |object: &&Value| ["Role", "RoleBinding", "Secret"].contains(&text(&object["kind"]));
        let mut name = "";
        for object in manifests.iter().filter(is_wanted) {
            let mut moved = object.clone();
            (name, moved["metadata"]) = (text(&object["metadata"]["name"]), json!({}));
            worker.objects(text(&object["apiVersion"]), text(&object["kind"])).apply(name, moved).await;
        }
        until_may(&worker.cluster, "yardmaster-worker:yardmaster", &self.namespace, &format!("update secrets {name}"))
            .await;
    }

    /// The command for an agent that [`Self::install_agent`] has installed.
    pub fn agent_command(&self, worker: &Worker, name: &str) -> Command {
        let mut command = self.command_on(worker);
        command.args(["agent", name, "--namespace", &self.namespace]);
        command
    }

    /// A `yardmaster` command that has only the hub's account on `worker`.
    pub fn command_on(&self, worker: &Worker) -> Command {
        let (file, mut command) = (self.folder.path().join(format!("agent-{}", worker.cluster.name())), yardmaster());
        if !file.exists() {
            std::fs::write(&file, worker.kubeconfig()).unwrap();
        }
        command.env("KUBECONFIG", file);
        command
    }
}
