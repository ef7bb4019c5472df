//! What the checker has learned from the writes so far.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::Value;

use super::approval_log::ApprovalLog;
use super::ending_log::EndingLog;
use super::going_back_log::GoingBackLog;
use super::query::definitions::{definition_at, stage_in};
use super::query::going_back::goes_back;
use super::query::progress::record_of;
use super::query::series::{is_older, share_a_release_name};
use crate::release::tests::simulation::api_server::objects::{Kind, Objects};
use crate::release::tests::simulation::json::Json;
use crate::release::tests::simulation::names::Worker;

#[derive(Default)]
pub struct Facts {
    /// What the servers store.
    pub truth: Objects,
    /// Every object by its UID, as it is or last was.
    pub last_by_uid: BTreeMap<String, Arc<Value>>,
    /// The runs that a hub has started, as they then were.
    pub started: Vec<(Worker, Arc<Value>)>,
    /// The runs that have succeeded, in that order.
    pub succeeded: Vec<Arc<Value>>,
    /// By a run's UID: the hub that started it, and when it sent the start.
    pub start_senders: BTreeMap<String, (usize, Timestamp)>,
    /// Runs that the hub has decided to move.
    pub moved: BTreeSet<String>,
    /// Runs whose finalizer a user removed.
    pub erased: BTreeSet<String>,
    /// Runs that were given up while their worker was out of reach: by a Cancel, a Skip, a deletion or a failover.
    pub abandoned: BTreeSet<String>,
    /// Runs that a person gave up by force while their worker was in reach.
    pub left_running: BTreeSet<String>,
    /// Shared runs whose leader went while their worker was not registered.
    pub leaderless: BTreeSet<String>,
    /// Releases that were created with their `sealed` annotation, and whose `held` label nobody has removed.
    pub held: BTreeSet<String>,
    pub approvals: ApprovalLog,
    /// By a release's UID.
    pub endings: BTreeMap<String, EndingLog>,
    /// Each environment and release's UID that a DeploymentRecord has had as an entry.
    pub entries: BTreeSet<(String, String)>,
    pub going_back: GoingBackLog,
}

impl Facts {
    /// The release or group that a run belongs to, as it is or last was.
    pub fn owner_of(&self, run: &Value) -> &Value {
        &self.last_by_uid[run.hub_metadata("key")]
    }

    /// The stage that a run is of or undoes, and the definition that the run was made from.
    pub fn stage_of(&self, run: &Value) -> (&Value, &Value) {
        let owner = self.owner_of(run);
        let record = record_of(owner, run).filter(|record| record.has("revision")).unwrap_or(&owner["status"]);
        let definition = definition_at(record.text("revision"), &self.truth);
        (stage_in(definition, run.hub_metadata("stage")).unwrap_or(&Value::Null), definition)
    }

    /// The newer releases of this one's name that have entered the environment, even if they are deleted.
    pub fn newer_entrants<'a>(&'a self, release: &'a Value, environment: &'a str) -> impl Iterator<Item = &'a Value> {
        let entrants = self.entries.iter().filter(move |(entered, _)| entered == environment);
        let entrants = entrants.map(|(_, uid)| self.last_by_uid[uid].as_ref());
        // A release that goes back comes after those that have entered, and before those that wait.
        let is_newer = move |other: &Value| match !goes_back(release) && !goes_back(other) {
            true => is_older(release, other),
            false => self.going_back.entered_in_order(environment, release.uid(), other.uid()),
        };
        entrants.filter(move |other| share_a_release_name(release, other) && is_newer(other))
    }

    /// The runs that have started and have the same owner as this one.
    pub fn started_by_owner_of<'a>(&'a self, run: &'a Value) -> impl Iterator<Item = (Worker, &'a Value)> {
        let started = self.started.iter().map(|(worker, earlier)| (*worker, earlier.as_ref()));
        started.filter(|(_, earlier)| earlier.hub_metadata("key") == run.hub_metadata("key"))
    }

    /// Whether a run that was started may still be doing something.
    pub fn may_be_running(&self, worker: Worker, run: &Value) -> bool {
        let current = &self.last_by_uid[run.uid()];
        match self.truth.get(Kind::Task(worker), run.uid()) {
            Some(task) => task.outcome().is_none(),
            None => !current.has("spec.status") && !current.is_deleting(),
        }
    }

    /// Whether a run that nobody has given up may still be doing something.
    pub fn is_live(&self, worker: Worker, run: &Value) -> bool {
        self.may_be_running(worker, run) && !self.abandoned.contains(run.uid())
    }

    pub fn got_a_node(&self, worker: Worker, uid: &str) -> bool {
        self.truth.get(Kind::Task(worker), uid).is_some_and(|task| task.has("status.steps"))
    }
}
