//! The output of a preview.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use crate::api::{Check, ReleaseCalendar, ReleaseEvent, Waiting};
use crate::runtime::object::Key;

#[derive(Default)]
pub struct Forecast {
    /// The releases as they are when the preview ends.
    pub releases: BTreeMap<Key, Arc<ReleaseEvent>>,
    /// The calendars, with the last status that the hub gave each.
    pub calendars: BTreeMap<Key, Arc<ReleaseCalendar>>,
    /// What each stage waited for, in order, by release and stage.
    pub waits: BTreeMap<(Key, String), Vec<Waiting>>,
    /// The manifests of the PipelineRuns, by their names.
    pub runs: BTreeMap<String, Value>,
    /// Placement would have called a scheduler webhook. A preview calls none, and assumes that it has no preference.
    pub has_skipped_webhooks: bool,
    /// The checks whose queries did not render. Like all others, they were taken to pass.
    pub unrendered_queries: Vec<UnrenderedQuery>,
}

pub struct UnrenderedQuery {
    /// The release.
    pub owner: Key,
    pub check: Check,
    pub why: String,
}
