//! The kinds of action, and the record that a status keeps of each action that the hub has decided.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a ReleaseAction asks for.
#[derive(
    Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize, strum::Display, strum::IntoStaticStr,
)]
pub enum Verb {
    Approve,
    Cancel,
    Retry,
    Skip,
    Rollback,
    Expedite,
    Amend,
    Reject,
    GoBack,
    Unpin,
    Pause,
    Resume,
}

impl Verb {
    /// Whether the action changes nothing, and only records who has changed `spec.paused`.
    pub fn is_only_a_record(self) -> bool {
        matches!(self, Self::Pause | Self::Resume)
    }
}

/// The service that has written an object in a person's name.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize, strum::Display)]
pub enum Via {
    Console,
}

impl Via {
    /// Such as `through the console`.
    pub fn phrase(self) -> &'static str {
        match self {
            Self::Console => "through the console",
        }
    }

    /// Such as `alice, through the console`, or just `alice`.
    pub fn after_user(via: Option<Self>, user: &str) -> String {
        via.map_or_else(|| user.to_owned(), |via| format!("{user}, {}", via.phrase()))
    }
}

/// A ReleaseAction that the hub has applied or refused.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ActionRecord {
    /// The ReleaseAction's name.
    pub name: String,
    /// The ReleaseAction's UID.
    pub uid: String,
    pub action: Verb,
    /// The user who took the action.
    pub by: String,
    /// The action's `spec.via`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub via: Option<Via>,
    /// When the hub decided the action.
    pub time: Time,
    /// The stage that the action concerned.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stage: Option<String>,
    /// Up to eight of the workers that the action named. The ReleaseAction lists them all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub clusters: Vec<String>,
    /// For an Approve: the digest that it named.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    /// The action's `spec.reason`, cut short if it is long.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// True for a Cancel with `force`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub force: bool,
    /// Why the hub refused the action. Absent if it did not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refused: Option<String>,
    /// For an action on a shared stage: the ReleaseGroup that the action was forwarded to, and that decides it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// The `status.key` of `group`, so that a later group of the same name does not decide the action.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group_key: Option<String>,
}

impl ActionRecord {
    /// The action in a few words, such as `Retry of stage deploy by alice`.
    pub fn summary(&self) -> String {
        let stage = self.stage.as_ref().map(|stage| format!(" of stage {stage}")).unwrap_or_default();
        let force = if self.force { ", forced," } else { "" };
        format!("{}{stage}{force} by {}", self.action, Via::after_user(self.via, &self.by))
    }
}
