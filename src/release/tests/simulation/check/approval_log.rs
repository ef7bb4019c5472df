//! The checker's own list of what approvers were shown, and who approved it.

use std::collections::BTreeMap;

use serde_json::Value;

use super::query::definitions::Params;

#[derive(Default)]
pub struct ApprovalLog {
    /// By digest, what the hub first showed it for.
    pub shown: BTreeMap<String, ApprovalScope>,
    pub given: Vec<Approval>,
    /// By an owner's UID, the versions at which it came to owe rollbacks.
    pub rollbacks: BTreeMap<String, Vec<usize>>,
}

/// What a release, or a group, would run.
#[derive(PartialEq)]
pub struct ApprovalScope {
    pub content: Value,
    /// By the release's name: one that is created again with the same params shows the same digest.
    pub params: BTreeMap<String, Params>,
}

pub struct Approval {
    /// The gate that the status says it is for.
    pub gate: String,
    pub stage: String,
    pub digest: String,
    pub by: String,
    /// The version of the write that applied the approval.
    pub version: usize,
    /// By release, how often each had been amended.
    pub amendments: BTreeMap<String, usize>,
}
