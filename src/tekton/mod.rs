//! Tekton's wire format: how the hub reads a PipelineRun, and what it sends. Nothing here does I/O.

mod manifest;
pub mod patch;
mod run;
mod task_run;

pub use manifest::{Manifest, Stamp, too_large};
pub use run::Run;
pub use task_run::{TaskRun, Tasks};

pub const GROUP: &str = "tekton.dev";

/// The version in which runs are read and patched, whichever they were created in. It is the
/// stored one, so it stays readable while Tekton's conversion webhook is down.
pub const VERSION: &str = "v1";

/// The value of `spec.status` that keeps a run from starting.
const PENDING: &str = "PipelineRunPending";

/// The path of the PipelineRuns in `namespace`; in all namespaces if it is empty.
pub fn runs_path(namespace: &str) -> String {
    path(VERSION, namespace, "pipelineruns")
}

pub fn task_runs_path(namespace: &str) -> String {
    path(VERSION, namespace, "taskruns")
}

fn path(version: &str, namespace: &str, resource: &str) -> String {
    match namespace {
        "" => format!("/apis/{GROUP}/{version}/{resource}"),
        _ => format!("/apis/{GROUP}/{version}/namespaces/{namespace}/{resource}"),
    }
}
