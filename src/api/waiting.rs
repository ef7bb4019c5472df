//! `status.waiting`: why a release or a group cannot go on.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Why a release or a group cannot go on.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Waiting {
    /// The reason, as one word for programs, such as `Approval` or `CalendarClosed`.
    pub reason: String,
    /// The cause and the fix, for people.
    pub message: String,
    /// When this wait ends by itself, if that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Time>,
    /// The object name of the ReleaseEvent that is waited for, if there is one. In another namespace, it is
    /// `<namespace>/<name>`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub release: Option<String>,
    /// While the next stage needs approval: the digest that an Approve must name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    /// If the release needs an edit before its first stage: the calendar's revision when the hub found the mistake.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
}

/// `status.waiting.reason`. Each variant's name is its string in the API, so a test keeps the names from changing.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumIter, strum::IntoStaticStr)]
pub enum Reason {
    // A user's choice.
    Paused,
    CalendarPaused,
    Held,
    Deleting,
    Approval,
    Pinned,
    // The hub's own writes.
    Sealing,
    // The hub's own reads.
    WatchFailing,
    // Time.
    NotDue,
    Soaking,
    CalendarClosed,
    WindowClosed,
    Frozen,
    BatchWindow,
    // The release itself.
    Finally,
    Verifying,
    Inconclusive,
    // Other releases.
    Turn,
    Predecessor,
    PredecessorNotFound,
    PredecessorFailed,
    SharedStage,
    GroupMembers,
    MemberFailed,
    Cycle,
    // Something that is missing or wrong.
    CalendarNotFound,
    InvalidCalendar,
    NeverOpens,
    InvalidRunAfter,
    InvalidParams,
    TemplateNotFound,
    TemplateError,
    ConditionError,
    HolidaysUnreadable,
    ResultTooLarge,
    TooManyRuns,
    GroupNotFound,
    NoCluster,
    NoAuthor,
    AdmissionPolicyMissing,
    RevisionNotFound,
    ProviderNotFound,
    EnvironmentMoved,
    LaterVersion,
    // Placement.
    PolicyNotFound,
    InvalidPlacement,
    PlacementHeld,
    Unschedulable,
    Webhook,
    Moving,
    // The worker.
    ClusterNotFound,
    ClusterNotReady,
    ClusterPaused,
    NamespaceNotAllowed,
    NamespaceForbidden,
    Queued,
    NamespaceNotFound,
    RunConflict,
    Followers,
    ManagedByKueue,
    WorkerError,
    AwaitingTekton,
    Cancelling,
    StoppingTasks,
    CannotStop,
    TaskStuck,
}

impl Reason {
    /// Whether this is the reason of `waiting`.
    pub fn is(self, waiting: &Waiting) -> bool {
        waiting.reason == <&str>::from(self)
    }
}

impl Waiting {
    /// Whether only an edit can end the wait. Most missing objects do not count, since they may be on their way in the
    /// same `kubectl apply`.
    pub fn needs_an_edit(&self) -> bool {
        use Reason::*;
        let needing_an_edit = [
            Cycle,
            InvalidCalendar,
            NeverOpens,
            InvalidRunAfter,
            InvalidParams,
            TemplateError,
            ConditionError,
            ResultTooLarge,
            TooManyRuns,
            GroupNotFound,
            NoCluster,
            NoAuthor,
            RunConflict,
        ];
        needing_an_edit.iter().any(|reason| reason.is(self))
    }

    /// Whether the wait is neither planned nor one that normally ends within moments.
    pub fn is_stuck(&self) -> bool {
        let transient = [Reason::AwaitingTekton, Reason::StoppingTasks, Reason::Moving];
        !self.is_routine() && !transient.iter().any(|reason| reason.is(self))
    }

    /// Whether the wait is a normal part of a release, rather than a sign of trouble.
    pub fn is_routine(&self) -> bool {
        use Reason::*;
        let routine = [
            Paused,
            CalendarPaused,
            Deleting,
            Approval,
            Sealing,
            NotDue,
            Soaking,
            CalendarClosed,
            WindowClosed,
            Frozen,
            BatchWindow,
            Finally,
            Verifying,
            Pinned,
            Turn,
            Predecessor,
            SharedStage,
            GroupMembers,
            PlacementHeld,
            ClusterPaused,
            Queued,
            Cancelling,
        ];
        routine.iter().any(|reason| reason.is(self))
    }
}

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use super::*;

    #[test]
    fn reasons_keep_the_strings_that_users_match_on_and_each_is_documented() {
        let strings = "Paused CalendarPaused Held Deleting Approval Pinned Sealing WatchFailing NotDue Soaking \
                       CalendarClosed WindowClosed Frozen BatchWindow Finally Verifying Inconclusive Turn \
                       Predecessor PredecessorNotFound \
                       PredecessorFailed SharedStage GroupMembers MemberFailed Cycle CalendarNotFound \
                       InvalidCalendar NeverOpens InvalidRunAfter InvalidParams TemplateNotFound TemplateError \
                       ConditionError HolidaysUnreadable ResultTooLarge TooManyRuns GroupNotFound NoCluster NoAuthor \
                       AdmissionPolicyMissing RevisionNotFound ProviderNotFound EnvironmentMoved \
                       LaterVersion PolicyNotFound InvalidPlacement \
                       PlacementHeld Unschedulable Webhook Moving ClusterNotFound ClusterNotReady ClusterPaused \
                       NamespaceNotAllowed NamespaceForbidden Queued NamespaceNotFound RunConflict Followers \
                       ManagedByKueue WorkerError AwaitingTekton Cancelling StoppingTasks CannotStop TaskStuck";
        let reasons: Vec<&str> = Reason::iter().map(Into::into).collect();
        assert_eq!(reasons, Vec::from_iter(strings.split(' ')));

        let reference = include_str!("../../docs/reference/releaseevent.md");
        let undocumented: Vec<_> =
            reasons.iter().filter(|reason| !reference.contains(&format!("`{reason}`"))).collect();
        assert!(undocumented.is_empty(), "{undocumented:?}");
    }
}
