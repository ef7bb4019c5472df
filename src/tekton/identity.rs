//! The labels and annotations by which the hub recognises its runs on a worker.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use crate::api::names::{MAX_LABEL, abridge, label_value};
use crate::api::{ExecutionStatus, OwnerKind, RunRecord, labels};

/// In bytes: a name of 253 characters, each of up to four bytes.
const MAX_ANNOTATION: usize = 253 * 4;

/// Which hub, owner, stage and attempt a run belongs to. It is stored in the run's labels and annotations.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunIdentity {
    pub hub: String,
    pub cluster: String,
    /// The owner's `status.key`.
    pub key: String,
    pub owner_kind: OwnerKind,
    /// The object name of the release or group.
    pub owner: String,
    pub calendar: String,
    /// The release name whose turn the run holds. Empty for a group's run, which holds no turn.
    pub release_name: String,
    /// The stage that the run performs or rolls back.
    pub stage: String,
    /// The name of the rollback's template, if the run is a rollback.
    pub rollback: Option<String>,
    pub attempt: i32,
    /// Which of the stage's runs it is, if there are several.
    pub replica: Option<i32>,
    /// The owner's `status.round`.
    pub round: i32,
    /// A digest of everything that the run was made from.
    pub digest: String,
}

impl RunIdentity {
    /// Selects the runs that one hub has dispatched to one worker.
    pub fn selector(hub: &str, cluster: &str) -> String {
        format!("{}={hub},{}={cluster}", labels::HUB, labels::CLUSTER)
    }

    pub fn has_same_owner(&self, other: &Self) -> bool {
        (&self.hub, &self.cluster, &self.key) == (&other.hub, &other.cluster, &other.key)
    }

    /// The `pipeline` field of the run's record: the rollback's template, or else the stage.
    pub fn pipeline(&self) -> &str {
        self.rollback.as_ref().unwrap_or(&self.stage)
    }

    pub(super) fn from_metadata(labels: &BTreeMap<String, String>, annotations: &BTreeMap<String, String>) -> Self {
        let label = |key| labels.get(key).map(|value| abridge(value, MAX_LABEL)).unwrap_or_default();
        let annotation = |key| annotations.get(key).map(|value| abridge(value, MAX_ANNOTATION));
        let number = |key| annotation(key).and_then(|text| text.parse().ok()).unwrap_or_default();
        let group = annotation(labels::GROUP);
        Self {
            hub: label(labels::HUB),
            cluster: label(labels::CLUSTER),
            key: label(labels::KEY),
            owner_kind: if group.is_some() { OwnerKind::Group } else { OwnerKind::Release },
            owner: group.or_else(|| annotation(labels::RELEASE)).unwrap_or_default(),
            calendar: annotation(labels::CALENDAR).unwrap_or_default(),
            release_name: annotation(labels::RELEASE_NAME).unwrap_or_default(),
            stage: annotation(labels::STAGE).unwrap_or_default(),
            rollback: annotation(labels::ROLLBACK),
            attempt: number(labels::ATTEMPT),
            replica: annotation(labels::REPLICA).and_then(|text| text.parse().ok()),
            round: number(labels::ROUND),
            digest: annotation(labels::DIGEST).unwrap_or_default(),
        }
    }

    pub(super) fn labels(&self) -> Map<String, Value> {
        let owner = label_value(&self.owner);
        non_empty_entries(&[
            (labels::HUB, &self.hub),
            (labels::CLUSTER, &self.cluster),
            (labels::KEY, &self.key),
            (self.owner_label(), &owner),
        ])
    }

    pub(super) fn annotations(&self) -> Map<String, Value> {
        non_empty_entries(&[
            (self.owner_label(), &self.owner),
            (labels::CALENDAR, &self.calendar),
            (labels::RELEASE_NAME, &self.release_name),
            (labels::STAGE, &self.stage),
            (labels::ROLLBACK, self.rollback.as_deref().unwrap_or_default()),
            (labels::ATTEMPT, &self.attempt.to_string()),
            (labels::REPLICA, &self.replica.map(|replica| replica.to_string()).unwrap_or_default()),
            (labels::ROUND, &self.round.to_string()),
            (labels::DIGEST, &self.digest),
        ])
    }

    /// The key of the label and the annotation that name the owner.
    fn owner_label(&self) -> &'static str {
        match self.owner_kind {
            OwnerKind::Release => labels::RELEASE,
            OwnerKind::Group => labels::GROUP,
        }
    }

    /// Whether `record` is an attempt at the same work: a stage, one of its replicas, or its rollback on one worker.
    pub fn is_same_work_as(&self, record: &RunRecord) -> bool {
        record.replica == self.replica && self.shares_attempt_numbers_with(record)
    }

    /// Whether the record's attempt number is taken for this work. A stage's only run has the same name as its first
    /// replica's, and an edit to its policy can turn one into the other.
    pub fn shares_attempt_numbers_with(&self, record: &RunRecord) -> bool {
        (record.stage(), record.is_rollback()) == (&self.stage, self.rollback.is_some())
            && record.replica.unwrap_or(0) == self.replica.unwrap_or(0)
            && (!record.is_rollback() || record.cluster == self.cluster)
    }

    /// The number of the next attempt at this work, or of the one that is open.
    pub fn next_attempt_in(&self, execution: &ExecutionStatus) -> i32 {
        let ended = execution.pipeline_runs.iter().filter(|record| record.status.has_ended());
        let earlier = ended.filter(|record| self.shares_attempt_numbers_with(record));
        earlier.map(|record| record.attempt).max().unwrap_or(0).saturating_add(1)
    }
}

fn non_empty_entries(pairs: &[(&str, &str)]) -> Map<String, Value> {
    pairs.iter().filter(|(_, value)| !value.is_empty()).map(|(key, value)| ((*key).to_owned(), json!(value))).collect()
}
