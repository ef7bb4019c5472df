//! A pod's container, run from its spec as the kubelet and a container runtime would run it.
//!
//! `setpriv` changes the user for real before bubblewrap makes the root folder, so the files' modes count.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use yardmaster::sandbox::Cluster;

use super::account::{MOUNT_PATH, MountedAccount, Token, api_server};
use super::dockerfile::{Image, copy, under};
use super::network::{Network, POD_IP, port_of};
use super::volume::{File, Volume};
use crate::support::process::{command, try_run};
use crate::support::*;

const START_POD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/integration/image/start-pod");

/// A pod that is yet to start.
pub struct PodRequest<'a> {
    pub cluster: &'a Cluster,
    pub namespace: &'a str,
    pub name: &'a str,
    /// From a Deployment that the API server has stored, and so with its defaults.
    pub spec: Value,
    /// The URLs on loopback that the pod can reach, beside its API server.
    pub reaches: &'a [&'a str],
}

pub struct Pod {
    process: Child,
    spec: Value,
    network: Network,
    account: MountedAccount,
    first_token: Token,
    log: Arc<Mutex<Vec<String>>>,
    _folder: TempDir,
}

impl PodRequest<'_> {
    /// Returns once the pod's probes pass.
    pub async fn start(self) -> Pod {
        let (image, folder) = (Image::get().await, TempDir::new().unwrap());
        fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
        let root = folder.path().join("root");
        self.assert_supported();
        copy(&image.root, &root).await;
        fs::write(root.join("etc/hosts"), format!("127.0.0.1 localhost\n{POD_IP} {}\n", self.name)).unwrap();
        self.mount_volumes(&root).await;
        let account = self.account(&root);
        let first_token = account.mount_new_token().await;

        let (network, mut command) = self.isolate_network(image, folder.path()).await;
        self.add_user(image, &mut command);
        self.add_container(image, &root, &mut command);
        let mut process = command.stdin(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let log = collect_log(self.name, &mut process);
        let mut pod = Pod { process, spec: self.spec, network, account, first_token, log, _folder: folder };
        pod.until_probes_pass().await;
        pod
    }

    fn container(&self) -> &Value {
        &self.spec["containers"][0]
    }

    /// Fails rather than ignore a field that would change how the program runs.
    fn assert_supported(&self) {
        let unsupported = [
            "/automountServiceAccountToken",
            "/containers/0/envFrom",
            "/containers/0/workingDir",
            "/containers/1",
            "/initContainers",
        ];
        for pointer in unsupported {
            let value = self.spec.pointer(pointer);
            assert!(value.is_none_or(|value| *value == true), "teach this test what {pointer} does");
        }
    }

    /// A field of the container's `securityContext`, or else of the pod's.
    fn security(&self, field: &str) -> &Value {
        self.container()["securityContext"].get(field).unwrap_or(&self.spec["securityContext"][field])
    }

    fn id(&self, field: &str) -> Option<u32> {
        self.security(field).as_u64().map(|id| id.try_into().unwrap())
    }

    fn volume_at(&self, root: &Path, path: &str) -> Volume {
        Volume { folder: under(root, path), group: self.id("fsGroup") }
    }

    fn account(&self, root: &Path) -> MountedAccount {
        MountedAccount {
            cluster: self.cluster.clone(),
            namespace: self.namespace.to_owned(),
            name: text(&self.spec["serviceAccountName"]).to_owned(),
            volume: self.volume_at(root, MOUNT_PATH),
            run_as_user: self.id("runAsUser"),
        }
    }

    async fn mount_volumes(&self, root: &Path) {
        for mount in items(&self.container()["volumeMounts"]) {
            assert!(mount["subPath"].is_null(), "teach this test what subPath does");
            let volume = items(&self.spec["volumes"]).iter().find(|volume| volume["name"] == mount["name"]).unwrap();
            self.volume_at(root, text(&mount["mountPath"])).write(&self.files_of(volume).await);
        }
    }

    async fn files_of(&self, volume: &Value) -> Vec<File> {
        let (kind, source, name) = match (volume.get("configMap"), volume.get("secret")) {
            (Some(source), _) if source["items"].is_null() => ("ConfigMap", source, &source["name"]),
            (_, Some(source)) if source["items"].is_null() => ("Secret", source, &source["secretName"]),
            _ => panic!("teach this test to mount {volume}"),
        };
        let object = Objects::new(self.cluster, "v1", self.namespace, kind).get(text(name)).await;
        let file = |(name, value): (&String, &Value)| File {
            name: name.clone(),
            contents: if kind == "Secret" { BASE64_STANDARD.decode(text(value)).unwrap() } else { text(value).into() },
            mode: source["defaultMode"].as_u64().unwrap().try_into().unwrap(),
            owner: None,
        };
        object["data"].as_object().unwrap_or_else(|| panic!("there is no {kind} {name}")).iter().map(file).collect()
    }

    /// Returns a command that runs its further arguments in the pod's network.
    async fn isolate_network(&self, image: &Image, folder: &Path) -> (Network, Command) {
        let (mut network, mut ports_in, mut ports_out) = (Network::default(), String::new(), String::new());
        for port in items(&self.container()["ports"]).iter().map(|port| port["containerPort"].as_u64().unwrap()) {
            assert!(image.exposed_ports.contains(&port), "the Dockerfile's EXPOSE lacks {port}");
            network.let_in(folder, port.try_into().unwrap()).await;
            ports_in += &format!(" {port}");
        }
        for port in self.reaches.iter().map(|url| port_of(url)).chain([self.api_port()]) {
            network.let_out(folder, port);
            ports_out += &format!(" {port}");
        }
        let mut unshare = command("unshare");
        unshare.current_dir(folder).args(["--net", "--pid", "--mount-proc", "--kill-child"]);
        unshare.args(["sh", START_POD, POD_IP, &ports_in, &ports_out]);
        (network, unshare)
    }

    fn api_port(&self) -> u16 {
        port_of(text(&api_server(self.cluster)["server"]))
    }

    fn add_user(&self, image: &Image, command: &mut Command) {
        let user = self.id("runAsUser").unwrap_or(image.user.0);
        assert!(user != 0 && *self.security("runAsNonRoot") == true, "the pod may run as root");
        // A runtime gives the group 0 to a user that the image does not know.
        let group = self.id("runAsGroup").unwrap_or(if user == image.user.0 { image.user.1 } else { 0 });
        let further_group = self.id("fsGroup").unwrap_or(group);
        command.arg("setpriv");
        command.args([format!("--reuid={user}"), format!("--regid={group}"), format!("--groups={further_group}")]);
    }

    fn add_container(&self, image: &Image, root: &Path, command: &mut Command) {
        assert_eq!(*self.security("readOnlyRootFilesystem"), true, "the pod may write to its image");
        for folder in ["dev", "proc"] {
            fs::create_dir(root.join(folder)).unwrap();
        }
        command.args(["bwrap", "--ro-bind"]).arg(root).args(["/", "--dev", "/dev", "--proc", "/proc", "--chdir", "/"]);
        command.args(["--unshare-pid", "--unshare-uts", "--hostname", self.name, "--clearenv"]);
        // The first process gets only the signals that it has a handler for.
        if self.spec["shareProcessNamespace"] != true {
            command.arg("--as-pid-1");
        }
        for (name, value) in self.environment(image) {
            command.args(["--setenv", &name, &value]);
        }
        command.arg("--").args(self.command_line(image));
    }

    fn environment(&self, image: &Image) -> BTreeMap<String, String> {
        let port = self.api_port().to_string();
        let given =
            [("HOSTNAME", self.name), ("KUBERNETES_SERVICE_HOST", "127.0.0.1"), ("KUBERNETES_SERVICE_PORT", &port)];
        let declared = items(&self.container()["env"]).iter().map(|variable| {
            let value = match text(&variable["valueFrom"]["fieldRef"]["fieldPath"]) {
                _ if variable["valueFrom"].is_null() => text(&variable["value"]),
                "status.podIP" => POD_IP,
                "metadata.name" => self.name,
                "metadata.namespace" => self.namespace,
                _ => panic!("teach this test to set {variable}"),
            };
            (text(&variable["name"]), value)
        });
        let mut all = image.env.clone();
        all.extend(given.into_iter().chain(declared).map(|(name, value)| (name.to_owned(), value.to_owned())));
        all
    }

    /// A `command` replaces both the image's `ENTRYPOINT` and its `CMD`, and `args` replace its `CMD`.
    fn command_line(&self, image: &Image) -> Vec<String> {
        let words =
            |field: &str| serde_json::from_value::<Option<Vec<String>>>(self.container()[field].clone()).unwrap();
        match (words("command"), words("args")) {
            (Some(command), args) => [command, args.unwrap_or_default()].concat(),
            (None, args) => [image.entrypoint.clone(), args.unwrap_or_else(|| image.cmd.clone())].concat(),
        }
    }
}

fn collect_log(name: &str, process: &mut Child) -> Arc<Mutex<Vec<String>>> {
    let (mut lines, log) = (BufReader::new(process.stderr.take().unwrap()).lines(), Arc::<Mutex<Vec<_>>>::default());
    let (name, collected) = (name.to_owned(), log.clone());
    tokio::spawn(async move {
        while let Ok(Some(line)) = lines.next_line().await {
            println!("{name}: {line}");
            collected.lock().push(line);
        }
    });
    log
}

impl Pod {
    /// The address on loopback that leads to a port, which is given by name or by number.
    pub fn address(&self, port: impl Into<Value>) -> String {
        let (wanted, ports) = (port.into(), items(&self.spec["containers"][0]["ports"]));
        let port = ports.iter().find(|port| port["name"] == wanted || port["containerPort"] == wanted).unwrap();
        self.network.addresses[&port["containerPort"].as_u64().unwrap().try_into().unwrap()].clone()
    }

    pub async fn until_probes_pass(&mut self) {
        for kind in ["livenessProbe", "readinessProbe"] {
            let Some(probe) = self.spec["containers"][0][kind].get("httpGet") else { continue };
            let (address, path) = (self.address(probe["port"].clone()), text(&probe["path"]));
            let passes = until(kind, async || status_of(&address, path).await, |status| *status == Some(200));
            tokio::select! {
                _ = passes => {}
                status = self.process.wait() => panic!("the container has ended: {status:?}"),
            }
        }
    }

    /// Replaces the token that the pod started with, and returns once that is no longer valid.
    pub async fn rotate_token(&self) {
        self.account.rotate(&self.first_token).await;
    }

    /// Sends SIGTERM. Asserts that the program was still running, that it exits with 0 within its grace period, and
    /// that it was never refused by its API server or by its file system.
    pub async fn stop(mut self) {
        assert_eq!(self.process.try_wait().unwrap(), None, "the container has ended by itself");
        kill_process(self.program_id().await, Signal::TERM).unwrap();
        let grace = Duration::from_secs(self.spec["terminationGracePeriodSeconds"].as_u64().unwrap());
        let status = tokio::time::timeout(grace, self.process.wait()).await.expect("the program ignores SIGTERM");
        assert!(status.as_ref().unwrap().success(), "{status:?}");
        let log = self.log.lock().join("\n").to_lowercase();
        for refusal in ["unauthorized", "forbidden", "read-only file system", "permission denied"] {
            assert!(!log.contains(refusal), "the log has {refusal:?}");
        }
    }

    /// Follows the line of children that leads to the program, past those that are socat.
    async fn program_id(&self) -> Pid {
        let mut id = self.process.id().unwrap().to_string();
        while let Ok(child) = try_run(command("pgrep").args(["--parent", &id, "--exact", "sh|bwrap|yardmaster"])).await
        {
            id = child.trim().to_owned();
        }
        Pid::from_raw(id.parse().unwrap()).unwrap()
    }
}

/// `None` while nothing listens in the pod, when the connection is closed without a reply.
async fn status_of(address: &str, path: &str) -> Option<u16> {
    let (mut stream, mut line) = (TcpStream::connect(address).await.ok()?, String::new());
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {POD_IP}\r\n\r\n").as_bytes()).await.ok()?;
    BufReader::new(stream).read_line(&mut line).await.ok()?;
    line.split(' ').nth(1)?.parse().ok()
}
