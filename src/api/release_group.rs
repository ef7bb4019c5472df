//! `ReleaseGroup`: releases that run their `LeaderOnly` stages once for all of them.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::execution::{EMPTY_EXECUTION, run_key};
use super::{ExecutionStatus, Phase, RunRecord, Waiting};

/// Which releases may be members.
#[derive(Clone, CustomResource, Debug, Deserialize, Eq, JsonSchema, Ord, PartialEq, PartialOrd, Serialize)]
#[kube(
    group = "yardmaster.dev",
    version = "v1alpha1",
    kind = "ReleaseGroup",
    doc = "Releases that share their LeaderOnly stages. Written by the hub.",
    namespaced,
    category = "yardmaster",
    status = "ReleaseGroupStatus",
    derive = "PartialEq",
    printcolumn(name = "Calendar", type_ = "string", json_path = ".spec.calendar"),
    printcolumn(name = "Group", type_ = "string", json_path = ".spec.group"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Stage", type_ = "string", json_path = ".status.stage"),
    printcolumn(name = "Leader", type_ = "string", json_path = ".status.leader"),
    printcolumn(name = "Waiting", type_ = "string", json_path = ".status.waiting.reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
pub struct ReleaseGroupSpec {
    /// The members' calendar.
    pub calendar: String,
    /// The members' `spec.group`, in lower case.
    pub group: String,
    /// Under `groupPolicy: Daily`, the local date of the members' `status.time`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub date: Option<String>,
    /// The group's number, from 1. Releases that one group cannot take form the next.
    pub number: i32,
}

/// The group's members, and how far its shared stages have come.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ReleaseGroupStatus {
    /// The phase of the shared stages.
    #[serde(default)]
    pub phase: Phase,
    /// The group's first UID, which a restore does not change. Its runs are named after it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub key: String,
    /// The releases in the group. No more join once the first shared stage starts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<Member>,
    /// The object name of the member whose params the shared stages get.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leader: Option<String>,
    /// The shared stage that is running or is next.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stage: Option<String>,
    /// What the shared stage waits for, unless that is just the end of a run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting: Option<Waiting>,
    /// True if the group stopped because all of its members were cancelled or superseded. It resumes if one is retried.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub called_off: bool,
    /// By each member's key: the `status.round` that the member must have reached to stop or resume the group. This
    /// keeps the hub from acting on an outdated copy of the member.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub member_rounds: BTreeMap<String, i32>,
    /// By each member's key: how many of its amendments the group has taken into account.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub member_amendments: BTreeMap<String, i32>,
    #[serde(flatten)]
    pub execution: ExecutionStatus,
}

/// One release in the group.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Member {
    /// The member's release name.
    pub name: String,
    /// The member's object name.
    pub id: String,
    /// The member's `status.key`.
    pub key: String,
    /// The member's `status.time`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<Time>,
    /// True if the member was deleted after the group stopped taking members.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub gone: bool,
}

impl ReleaseGroup {
    pub fn execution(&self) -> &ExecutionStatus {
        self.status.as_ref().map_or(&EMPTY_EXECUTION, |status| &status.execution)
    }

    pub fn phase(&self) -> Phase {
        self.status.as_ref().map_or(Phase::Pending, |status| status.phase)
    }

    /// The `status.key`, which the group's runs are named after and labelled with.
    pub fn run_key(&self) -> &str {
        run_key(self.status.as_ref().map(|status| &status.key), &self.metadata)
    }

    pub fn members(&self) -> &[Member] {
        self.status.as_ref().map_or(&[], |status| &status.members)
    }

    pub fn has_member(&self, run_key: &str) -> bool {
        self.members().iter().any(|member| member.key == run_key)
    }

    /// Whether a shared stage failed or was cancelled, which blocks the members until a Retry or Skip.
    pub fn has_failed(&self) -> bool {
        matches!(self.phase(), Phase::Failed | Phase::Cancelled)
            && !self.status.as_ref().is_some_and(|status| status.called_off)
    }

    /// Whether releases can still join, which they can until the first attempt is recorded.
    pub fn accepts_members(&self) -> bool {
        self.execution().pipeline_runs.is_empty()
    }

    /// The member whose params an attempt had. Records of format 1 do not say, so the current leader stands in.
    pub fn leader_of<'a>(&'a self, record: &'a RunRecord) -> Option<&'a String> {
        record.leader.as_ref().or_else(|| self.status.as_ref()?.leader.as_ref())
    }
}
