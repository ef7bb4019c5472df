//! Tekton's wire format: what the hub reads from a worker, and what it sends. Nothing here does I/O.
//!
//! Start with [`Run`], the hub's summary of a PipelineRun. The hub creates a run from a [`RunManifest`], recognises it
//! by its [`RunIdentity`], and starts or cancels it with a [`patch`]. A [`ChildSearch`] finds the run's TaskRuns and
//! other children, and a [`TasksSummary`] says how they stand.

mod child;
mod child_search;
mod expression;
mod identity;
mod manifest;
pub mod patch;
mod paths;
mod pipeline;
mod provenance;
mod run;
mod run_fields;
mod run_settings;
mod spec_status;
mod tasks_summary;
mod wire;

pub use child::{ChildKind, ChildRun, STUCK_AFTER};
pub use child_search::ChildSearch;
pub use expression::{variables, variables_in_document};
pub use identity::RunIdentity;
pub use manifest::{RunManifest, too_large_message};
pub use patch::is_immutable_spec_error;
pub use paths::{GROUP, VERSION, pipelines_path, runs_path};
pub use pipeline::declared_params;
pub use provenance::Provenance;
pub use run::{Run, TIMEOUT_REASON, WholeRun};
pub use run_fields::unknown_run_fields;
pub use run_settings::{apply_run_settings, check_run_settings, merge_run_settings};
pub use spec_status::StopMode;
pub use tasks_summary::TasksSummary;
pub use wire::PIPELINE_TASK_LABEL;
