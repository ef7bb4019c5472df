//! One run whose logs are to be printed, and how to print them.

use std::time::Duration;

use crate::api::{ReleaseEvent, RunRecord};
use crate::cli::colour::Tone;
use crate::cli::output::escape_controls;
use crate::operations::client::NamespacedClient;

pub struct LogSource<'a> {
    pub hub: &'a NamespacedClient,
    pub release: &'a ReleaseEvent,
    pub record: &'a RunRecord,
    /// Sets this run's lines apart from those of the stage's other runs.
    pub prefix: String,
    /// The user's own credentials for the worker, if the logs are to come from there.
    pub worker_config: Option<kube::Config>,
    pub follow: bool,
    pub tail: Option<u32>,
    /// How long to wait for each `RunLog`.
    pub timeout: Duration,
}

impl LogSource<'_> {
    pub fn line_prefix(&self, task: &str, step: &str) -> String {
        Tone::Busy.paint(&escape_controls(&format!("[{}{task} : {step}]", self.prefix)))
    }
}
