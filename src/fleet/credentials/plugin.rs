//! Running an exec plugin.
//!
//! kube would run it on the runtime's own thread, without a deadline, and quote its output in errors.

use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use rustix::process::{Pid, Signal, kill_process_group};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::decode::nonempty;
use super::exec::Invocation;
use super::login::{ExpiringLogin, Login};

/// Many times a certificate chain with its key.
const MAX_OUTPUT: usize = 256 << 10;

/// No message quotes what the plugin wrote.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("cannot be started ({0}): install it in the hub's image")]
    Start(std::io::ErrorKind),
    #[error("failed ({0}): run it in the hub's pod to see why")]
    Exit(String),
    #[error("did not end within {0:?}: run it in the hub's pod to see why, or raise workers.execTimeout")]
    Deadline(Duration),
    #[error("wrote more than {} KiB", MAX_OUTPUT >> 10)]
    TooMuchOutput,
    #[error("did not write an ExecCredential with a token, or with a certificate and its key")]
    Malformed,
    #[error("gave credentials that have expired: check the hub's clock")]
    Expired,
}

/// Plugins that run at once. A cloud's command line takes tens of megabytes, and at start-up every
/// worker wants its own.
static PERMITS: Semaphore = Semaphore::const_new(6);

/// Plugins that timed out the last time use these permits instead, so that they do not delay the others again.
static PERMITS_AFTER_A_HANG: Semaphore = Semaphore::const_new(2);

pub struct Plugin {
    invocation: Invocation,
    /// What the protocol puts in `KUBERNETES_EXEC_INFO`.
    request: String,
    deadline: Duration,
    has_hung: AtomicBool,
}

impl PartialEq for Plugin {
    fn eq(&self, other: &Self) -> bool {
        (&self.invocation, &self.request, self.deadline) == (&other.invocation, &other.request, other.deadline)
    }
}

impl Plugin {
    pub(super) fn new(invocation: Invocation, cluster: Value, deadline: Duration) -> Self {
        let spec = if invocation.provide_cluster_info {
            json!({"interactive": false, "cluster": cluster})
        } else {
            json!({"interactive": false})
        };
        let request = json!({"apiVersion": invocation.api_version, "kind": "ExecCredential", "spec": spec});
        Self { invocation, request: request.to_string(), deadline, has_hung: AtomicBool::new(false) }
    }

    pub fn explain(&self, failure: &Failure) -> String {
        format!("the exec plugin {} {failure}", self.invocation.command)
    }

    pub async fn run(&self) -> Result<ExpiringLogin, Failure> {
        let _permit =
            if self.has_hung.load(Ordering::Relaxed) { &PERMITS_AFTER_A_HANG } else { &PERMITS }.acquire().await;
        let output = timeout(self.deadline, self.output()).await;
        self.has_hung.store(output.is_err(), Ordering::Relaxed);
        parse(&output.map_err(|_| Failure::Deadline(self.deadline))??, Timestamp::now())
    }

    async fn output(&self) -> Result<Vec<u8>, Failure> {
        let Invocation { command, args, env, .. } = &self.invocation;
        let mut command = Command::new(command);
        command.args(args).envs(env).env("KUBERNETES_EXEC_INFO", &self.request);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0).kill_on_drop(true);
        let mut group = ProcessGroup(command.spawn().map_err(|error| Failure::Start(error.kind()))?);
        let broken = |error: std::io::Error| Failure::Exit(error.kind().to_string());

        let mut output = Vec::new();
        if let Some(stdout) = group.0.stdout.take() {
            stdout.take(MAX_OUTPUT as u64 + 1).read_to_end(&mut output).await.map_err(broken)?;
        }
        if output.len() > MAX_OUTPUT {
            return Err(Failure::TooMuchOutput);
        }
        let status = group.0.wait().await.map_err(broken)?;
        if status.success() { Ok(output) } else { Err(Failure::Exit(status.to_string())) }
    }
}

/// Kills the plugin's whole process group when dropped, since a plugin is often a script with children.
struct ProcessGroup(Child);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // A child has an id only until it is reaped, so this is never another process's.
        if let Some(leader) = self.0.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

fn parse(output: &[u8], now: Timestamp) -> Result<ExpiringLogin, Failure> {
    #[derive(Deserialize)]
    struct Reply {
        status: Status,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Status {
        token: Option<String>,
        client_certificate_data: Option<String>,
        client_key_data: Option<String>,
        expiration_timestamp: Option<Timestamp>,
    }
    let Reply { status } = serde_json::from_slice(output).map_err(|_| Failure::Malformed)?;
    let pem = |text| nonempty(text).map(String::into_bytes);
    let login = Login::new(status.token, pem(status.client_certificate_data), pem(status.client_key_data)).ok();
    let login = login.filter(|login| login.token.is_some() || login.key.is_some()).ok_or(Failure::Malformed)?;
    let expiring = ExpiringLogin { expires_at: status.expiration_timestamp.or_else(|| login.expiry()), login };
    if expiring.has_expired(now) { Err(Failure::Expired) } else { Ok(expiring) }
}
