//! A node of the worker `eu`, with a stand-in for its kubelet, and tasks whose pods are on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use super::{Objects, TestEnv, items, text, tls};

/// What the step `leak` prints.
pub const SECRET: &str = "password=hunter2";

pub struct Node<'a> {
    env: &'a TestEnv,
    kubelet: Arc<Kubelet>,
    _server: AbortOnDropHandle<()>,
}

/// Serves logs. A step's name decides its log: see [`Self::log`]. The log of any other step repeats the request.
struct Kubelet {
    tls: TlsAcceptor,
    prints_more: watch::Sender<bool>,
    hanging_requests: AtomicUsize,
}

impl<'a> Node<'a> {
    pub async fn start(env: &'a TestEnv) -> Self {
        let (tls, _) = tls::loopback_acceptor();
        let kubelet =
            Arc::new(Kubelet { tls, prints_more: watch::Sender::new(false), hanging_requests: AtomicUsize::new(0) });
        let (listener, shared) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), kubelet.clone());

        let endpoints = json!({"kubeletEndpoint": {"Port": listener.local_addr().unwrap().port()}});
        let status =
            json!({"addresses": [{"type": "InternalIP", "address": "127.0.0.1"}], "daemonEndpoints": endpoints});
        let node = json!({"metadata": {"name": env.namespace}, "status": status});
        Objects::new(&env.eu.cluster, "v1", "", "Node").create(node).await;
        let server = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(shared.clone().serve(stream));
            }
        });
        Self { env, kubelet, _server: AbortOnDropHandle::new(server) }
    }

    /// Makes the step `count` print another line, and the step `compile` too if its log is being followed.
    pub fn print_more(&self) {
        self.kubelet.prints_more.send_replace(true);
    }

    /// How often the log of the step `hang` has been requested.
    pub fn hanging_requests(&self) -> usize {
        self.kubelet.hanging_requests.load(Ordering::Relaxed)
    }

    /// Adds a TaskRun and its pod to the run, labelled as by Tekton before 0.63. A container without an exit code is
    /// running.
    pub async fn add_task(&self, run: &str, name: &str, containers: &[(&str, Option<i32>)]) {
        let task = self.add_task_run(run, &self.env.eu.runs.get(run).await, name, containers).await;
        self.add_pod(run, &task, name, containers).await;
    }

    /// Relabels the TaskRun as if its template had overridden the label that names its run.
    pub async fn relabel(&self, run: &str, task: &str) {
        let labels = json!({"metadata": {"labels": {"tekton.dev/pipelineRun": "other"}}});
        self.env.eu.objects("tekton.dev/v1", "TaskRun").merge(task, labels).await;
        let child = json!({"apiVersion": "tekton.dev/v1", "kind": "TaskRun", "name": task, "pipelineTaskName": task});
        let mut children = items(&self.env.eu.runs.get(run).await["status"]["childReferences"]).to_vec();
        children.push(child);
        self.env.eu.runs.merge_status(run, json!({"childReferences": children})).await;
    }

    /// Adds two failed pods that have the run's labels but are not its own. One belongs to an earlier run of the same
    /// name. The other only has the pod name that one of the run's TaskRuns gives.
    pub async fn add_unrelated_pods(&self, run: &str) {
        let (own, containers) = (self.env.eu.runs.get(run).await, [("step-stranger", Some(1))]);
        let mut earlier = own.clone();
        earlier["metadata"]["uid"] = json!("earlier");
        let task = self.add_task_run(run, &earlier, "earlier", &containers).await;
        self.add_pod(run, &task, "earlier", &containers).await;
        self.add_task_run(run, &own, "namesake", &containers).await;
        self.add_pod(run, &task, "namesake", &containers).await;
    }

    /// Deletes the node and its pods, since other tests count the worker's nodes.
    pub async fn remove(self) {
        let pods = self.env.eu.objects("v1", "Pod");
        for pod in pods.list().await {
            let name = text(&pod["metadata"]["name"]);
            pods.merge_status(name, json!({"phase": "Succeeded"})).await;
            pods.delete(name).await;
        }
        Objects::new(&self.env.eu.cluster, "v1", "", "Node").delete(&self.env.namespace).await;
    }

    async fn add_task_run(&self, run: &str, owner: &Value, name: &str, containers: &[(&str, Option<i32>)]) -> Value {
        let codes: Option<Vec<_>> = containers.iter().map(|(_, code)| *code).collect();
        let verdict =
            codes.map_or("Unknown", |codes| if codes.iter().all(|code| *code == 0) { "True" } else { "False" });
        let tasks = self.env.eu.objects("tekton.dev/v1", "TaskRun");
        let task = tasks.apply(name, json!({"metadata": metadata(run, owner, name), "spec": {}})).await;
        let conditions = json!([{"type": "Succeeded", "status": verdict}]);
        tasks.merge_status(name, json!({"podName": format!("{name}-pod"), "conditions": conditions})).await;
        task
    }

    async fn add_pod(&self, run: &str, owner: &Value, task: &str, containers: &[(&str, Option<i32>)]) {
        let (pods, name) = (self.env.eu.objects("v1", "Pod"), format!("{task}-pod"));
        let specs = Value::from_iter(containers.iter().map(|(name, _)| json!({"name": name, "image": "i"})));
        let spec = json!({"nodeName": self.env.namespace, "restartPolicy": "Never", "containers": specs});
        pods.apply(&name, json!({"metadata": metadata(run, owner, task), "spec": spec})).await;
        let status = |(name, code): &(&str, Option<i32>)| {
            let state = code.map_or(json!({"running": {}}), |code| json!({"terminated": {"exitCode": code}}));
            json!({"name": name, "image": "i", "imageID": "", "ready": true, "restartCount": 0, "state": state})
        };
        let statuses = Value::from_iter(containers.iter().map(status));
        pods.merge_status(&name, json!({"phase": "Running", "containerStatuses": statuses})).await;
    }
}

fn metadata(run: &str, owner: &Value, task: &str) -> Value {
    let (name, uid) = (&owner["metadata"]["name"], &owner["metadata"]["uid"]);
    json!({
        "labels": {"tekton.dev/pipelineRun": run, "tekton.dev/pipelineTask": task},
        "ownerReferences": [{"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": name, "uid": uid}],
    })
}

impl Kubelet {
    async fn serve(self: Arc<Self>, stream: TcpStream) -> std::io::Result<()> {
        let (mut stream, mut head) = (BufReader::new(self.tls.accept(stream).await?), String::new());
        while stream.read_line(&mut head).await? > 2 {}
        let request = head.split(' ').nth(1).unwrap().rsplit('/').next().unwrap();
        if request.starts_with("step-hang") {
            self.hanging_requests.fetch_add(1, Ordering::Relaxed);
            return stream.read_line(&mut String::new()).await.map(drop);
        }
        stream.write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n").await?;
        stream.write_all(&self.log(request)).await?;
        stream.flush().await?;
        if request.contains("compile?follow=true") {
            self.prints_more.subscribe().wait_for(|prints_more| *prints_more).await.unwrap();
            stream.write_all(b"later, \xff and unended").await?;
        }
        stream.shutdown().await
    }

    /// As a kubelet does, it takes the last lines first, and then the first bytes of those.
    fn log(&self, request: &str) -> Vec<u8> {
        let (step, query) = request.split_once('?').unwrap_or((request, ""));
        let number = |key| query.split('&').find_map(|pair| pair.strip_prefix(key)?.parse::<usize>().ok());
        let counted = |line| match query.contains("timestamps=true") {
            true => format!("2027-01-01T00:00:0{line}.000000000Z line {line}\n").into_bytes(),
            false => format!("line {line}\n").into_bytes(),
        };
        let lines: Vec<Vec<u8>> = match step {
            "step-leak" => vec![[b"\x1b[31m", SECRET.as_bytes(), b"\x1b[0m \xff\x1b]0;title\x07\n"].concat()],
            "step-count" => (1..=2 + u8::from(*self.prints_more.borrow())).map(counted).collect(),
            "step-flood" | "step-flood-too" => {
                let long = format!("{}\n", "<".repeat(10_000)).into_bytes();
                std::iter::repeat_n(long, 300).chain([b"the end\n".to_vec()]).collect()
            }
            _ => vec![format!("\x1b[31m{request}\x1b[0m\x1b[2J\r\n").into_bytes()],
        };
        let mut log = lines[lines.len().saturating_sub(number("tailLines=").unwrap_or(usize::MAX))..].concat();
        log.truncate(number("limitBytes=").unwrap_or(usize::MAX));
        log
    }
}
