//! Whether a worker can be used and, if not, why.

use jiff::Timestamp;

use crate::runtime::client::ApiError;
use crate::runtime::object::Key;

/// The memory that one worker's runs may take in a cache. Ordinary runs reach it at about a
/// quarter of a million, which is more than etcd holds by default.
pub const MAX_RUN_BYTES: usize = 256 << 20;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Health {
    /// The first try to connect has not ended yet.
    #[default]
    Connecting,
    Ready,
    Down(Outage),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Outage {
    pub reason: OutageReason,
    pub message: String,
}

/// The reason of a `Ready` condition that is false.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum OutageReason {
    SecretNotFound,
    AwaitingAgent,
    BadCredentials,
    ExecFailed,
    CloudIdentityFailed,
    Unreachable,
    Unauthorized,
    Forbidden,
    NoTekton,
    TooManyRuns,
    IdentityChanged,
}

impl Outage {
    pub fn new(reason: OutageReason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    /// The outage as a release's status shows it. The message is left to the `WorkerCluster`, because it changes from
    /// try to try, and names the hub's Secrets, which are not a tenant's business.
    pub fn summary(&self, cluster: &str) -> String {
        let way_out = match self.reason {
            OutageReason::IdentityChanged => {
                "; `yardmaster release cancel --force` gives up a run that is under way there"
            }
            _ => "",
        };
        format!("worker {cluster} is not ready ({}): see `kubectl get workercluster {cluster}`{way_out}", self.reason)
    }

    pub fn awaiting_agent(expires_at: Timestamp) -> Self {
        let message = format!(
            "no agent has used the invitation, which is valid until {expires_at}: apply it on the worker and see the \
             agent's log there, or run `yardmaster cluster invite` again"
        );
        Self::new(OutageReason::AwaitingAgent, message)
    }

    pub fn identity_changed(missing: &Key) -> Self {
        let message = format!(
            "the credentials seem to lead to another cluster than the one with this worker's runs under way or to be \
             undone, such as PipelineRun {missing}: point the Secret back, \
             or give those runs up with `yardmaster release cancel --force`"
        );
        Self::new(OutageReason::IdentityChanged, message)
    }

    pub fn too_many_runs() -> Self {
        let limit = MAX_RUN_BYTES >> 20;
        Self::new(
            OutageReason::TooManyRuns,
            format!("this hub's runs there would take over {limit} MiB: prune finished ones"),
        )
    }

    pub fn no_tekton() -> Self {
        let message = "the worker does not serve tekton.dev/v1 PipelineRuns: install Tekton Pipelines 0.63 or later";
        Self::new(OutageReason::NoTekton, message)
    }

    /// The outage for a failed request to Tekton's API, where a 404 means that Tekton is not installed.
    pub fn from_tekton(error: ApiError) -> Self {
        if error.code() == Some(404) { Self::no_tekton() } else { error.into() }
    }
}

impl From<ApiError> for Outage {
    fn from(error: ApiError) -> Self {
        match error.code() {
            None if error == ApiError::ListTooLarge => Self::too_many_runs(),
            Some(401) => Self::new(OutageReason::Unauthorized, "the worker rejects the credentials"),
            Some(403) => {
                Self::new(OutageReason::Forbidden, format!("grant the credentials more on the worker: {error}"))
            }
            _ => Self::new(OutageReason::Unreachable, format!("cannot reach the worker: {error}")),
        }
    }
}
