//! Starting etcd and the API servers.

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{env, fs};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::endpoint::{self, ANY_PORT, Endpoint};
use super::guard::{GuardedFolder, Process};
use super::{Error, Programs};
use crate::runtime::secrets::random_bytes;

/// This is long, because a dozen servers may start at once on two cores. A server that dies is noticed at once, so only
/// one that hangs takes this long.
const START_DEADLINE: Duration = Duration::from_secs(180);
const PROBE_INTERVAL: Duration = Duration::from_millis(50);
pub const PROBE_DEADLINE: Duration = Duration::from_secs(5);

/// kube-apiserver cannot be handed a socket, so another process may take its port first.
pub const PORT_ATTEMPTS: usize = 5;

/// etcd asks for no credentials, so it listens on Unix sockets in the private folder. It insists
/// on file names that look like a host and a port.
const ETCD_SOCKET: &str = "localhost:2379";
const ETCD_PEER_SOCKET: &str = "localhost:2380";

const API_SERVER_FLAGS: [&str; 13] = [
    "--bind-address=127.0.0.1",
    "--advertise-address=127.0.0.1",
    // The default reconciler refuses to advertise a loopback address.
    "--endpoint-reconciler-type=none",
    "--service-cluster-ip-range=10.0.0.0/24",
    "--authorization-mode=RBAC",
    "--token-auth-file=tokens.csv",
    "--service-account-issuer=https://kubernetes.default.svc",
    // Without a controller manager, no namespace has the default ServiceAccount that this demands.
    "--disable-admission-plugins=ServiceAccount",
    // With this on, a watch that starts from resource version 0 fails under etcd 3.4.16.
    "--feature-gates=WatchList=false",
    // The rest is background work that nothing here needs.
    "--enable-priority-and-fairness=false",
    "--profiling=false",
    "--etcd-count-metric-poll-period=0",
    "--etcd-db-metric-poll-interval=0",
];

/// The sandbox's processes. Fields are in the order in which they must be dropped.
pub struct Servers {
    api_servers: Mutex<BTreeMap<SocketAddr, (Process, Vec<String>)>>,
    etcd: Mutex<Process>,
    folder: GuardedFolder,
    programs: Programs,
    admin_token: String,
    launches: AtomicUsize,
    /// These apply only to API servers that are added later.
    pub extra_api_server_flags: Vec<String>,
}

impl Servers {
    pub async fn start(programs: &Programs) -> Result<Self, Error> {
        let folder = GuardedFolder::create(unused_temp_path()?)?;
        let admin_token = random_text::<24>()?;
        write_file(&folder, "tokens.csv", &format!("{admin_token},admin,admin,system:masters\n"))?;

        let mut etcd = launch(&folder, "etcd", &programs.etcd(), "etcd", etcd_flags(), &[])?;
        let socket = folder.path().join(ETCD_SOCKET);
        await_ready(&mut etcd, || async { Ok(socket.exists()) }).await?;
        Ok(Self {
            api_servers: Mutex::default(),
            etcd: Mutex::new(etcd),
            folder,
            programs: programs.clone(),
            admin_token,
            launches: AtomicUsize::new(0),
            extra_api_server_flags: Vec::new(),
        })
    }

    pub fn dir(&self) -> &Path {
        self.folder.path()
    }

    pub fn admin_token(&self) -> &str {
        &self.admin_token
    }

    pub fn run(&self, name: &str, program: &Path, flags: Vec<String>, env: Environment) -> Result<Process, Error> {
        launch(&self.folder, name, program, &self.new_id("process"), flags, env)
    }

    pub async fn add_api_server(&self, cluster: &str) -> Result<Endpoint, Error> {
        retry_if_port_taken(|| async {
            let (endpoint, flags) = self.prepare_api_server(cluster)?;
            self.start_api_server(&endpoint, flags).await.map(|()| endpoint)
        })
        .await
    }

    /// Kills the API server, and starts another with the same port and data.
    pub async fn restart_api_server(&self, endpoint: &Endpoint) -> Result<(), Error> {
        let Some((process, flags)) = self.api_servers.lock().remove(&endpoint.address) else { return Ok(()) };
        drop(process);
        retry_if_port_taken(|| self.start_api_server(endpoint, flags.clone())).await
    }

    async fn start_api_server(&self, endpoint: &Endpoint, flags: Vec<String>) -> Result<(), Error> {
        let name = format!("kube-apiserver for {}", endpoint.cluster);
        let mut process = self.run(&name, &self.programs.api_server(), flags.clone(), &[])?;
        let client = endpoint.client(Some(&self.admin_token))?;
        await_ready(&mut process, || async {
            self.etcd.lock().check_running()?;
            // The first namespaces are made in the background, after the server calls itself ready.
            Ok(get_succeeds(&client, "/readyz").await && get_succeeds(&client, "/api/v1/namespaces/default").await)
        })
        .await?;
        self.api_servers.lock().insert(endpoint.address, (process, flags));
        Ok(())
    }

    /// Writes a new server's keys, and returns its address and its flags.
    fn prepare_api_server(&self, cluster: &str) -> Result<(Endpoint, Vec<String>), Error> {
        let id = self.new_id("apiserver");
        let serving = endpoint::new_certificate()?;
        let signing = endpoint::new_key()?;
        let address = TcpListener::bind(ANY_PORT).and_then(|free| free.local_addr()).map_err(Error::Listen)?;

        let mut flags = Vec::from(API_SERVER_FLAGS.map(String::from));
        flags.extend_from_slice(&self.extra_api_server_flags);
        flags.push(format!("--secure-port={}", address.port()));
        flags.push(format!("--etcd-servers=unix://{ETCD_SOCKET}"));
        flags.push(format!("--etcd-prefix=/{id}"));
        for (flag, pem) in [
            ("tls-cert-file", serving.cert.pem()),
            // So that the server's own certificate is also a client certificate that it accepts.
            ("client-ca-file", serving.cert.pem()),
            ("tls-private-key-file", serving.signing_key.serialize_pem()),
            ("service-account-key-file", signing.public_key_pem()),
            ("service-account-signing-key-file", signing.serialize_pem()),
        ] {
            let file = format!("{id}-{flag}.pem");
            write_file(&self.folder, &file, &pem)?;
            flags.push(format!("--{flag}={file}"));
        }

        Ok((Endpoint { cluster: cluster.to_owned(), address, certificate: serving.cert }, flags))
    }

    /// A numbered ID for files and etcd prefixes, so that a cluster's name need be neither unique nor valid in a path.
    fn new_id(&self, kind: &str) -> String {
        format!("{kind}-{}", self.launches.fetch_add(1, Ordering::Relaxed))
    }
}

async fn retry_if_port_taken<T, F: Future<Output = Result<T, Error>>>(start: impl Fn() -> F) -> Result<T, Error> {
    for _ in 1..PORT_ATTEMPTS {
        match start().await {
            Err(Error::Exited { log, .. }) if log.contains("address already in use") => {}
            outcome => return outcome,
        }
    }
    start().await
}

fn etcd_flags() -> Vec<String> {
    vec![
        "--data-dir=etcd".to_owned(),
        "--unsafe-no-fsync".to_owned(),
        "--enable-grpc-gateway=false".to_owned(),
        format!("--listen-client-urls=unix://{ETCD_SOCKET}"),
        format!("--advertise-client-urls=unix://{ETCD_SOCKET}"),
        format!("--listen-peer-urls=unix://{ETCD_PEER_SOCKET}"),
        format!("--initial-advertise-peer-urls=unix://{ETCD_PEER_SOCKET}"),
        format!("--initial-cluster=default=unix://{ETCD_PEER_SOCKET}"),
    ]
}

pub type Environment<'a> = &'a [(&'a str, &'a str)];

/// Runs a server in `folder` with only `env` in its environment, so no proxy or `ETCD_*` setting reaches it.
pub fn launch(
    folder: &GuardedFolder,
    name: &str,
    program: &Path,
    id: &str,
    flags: Vec<String>,
    env: Environment,
) -> Result<Process, Error> {
    let mut command = Process::command(program);
    command.args(flags).current_dir(folder.path()).env_clear().envs(env.iter().copied());
    let keep_alive = folder.keep_alive().map_err(Error::spawning(name))?;
    Process::spawn(name, command, folder.path().join(format!("{id}.log")), keep_alive)
}

pub async fn await_ready<F>(process: &mut Process, is_ready: impl Fn() -> F) -> Result<(), Error>
where
    F: Future<Output = Result<bool, Error>>,
{
    let deadline = Instant::now() + START_DEADLINE;
    while Instant::now() < deadline {
        process.check_running()?;
        if is_ready().await? {
            return Ok(());
        }
        sleep(PROBE_INTERVAL).await;
    }
    Err(Error::AwaitReady { program: process.name().to_owned(), waited: START_DEADLINE, log: process.log_tail() })
}

async fn get_succeeds(client: &kube::Client, path: &str) -> bool {
    let Ok(request) = http::Request::get(path).body(Vec::new().into()) else {
        return false;
    };
    let reply = timeout(PROBE_DEADLINE, client.send(request)).await;
    matches!(reply, Ok(Ok(reply)) if reply.status().is_success())
}

pub fn write_file(folder: &GuardedFolder, name: &str, contents: &str) -> Result<(), Error> {
    let path = folder.path().join(name);
    fs::write(&path, contents).map_err(Error::writing(&path))
}

pub fn unused_temp_path() -> Result<PathBuf, Error> {
    let path = env::temp_dir().join(format!("yardmaster-{}", random_text::<12>()?));
    std::path::absolute(&path).map_err(Error::writing(&path))
}

fn random_text<const BYTES: usize>() -> Result<String, Error> {
    Ok(BASE64_URL_SAFE_NO_PAD.encode(random_bytes::<BYTES>().map_err(Error::making_keys)?))
}
