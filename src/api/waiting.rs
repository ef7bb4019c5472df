//! `status.waiting`: why a release or a group cannot go on.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Why a release or a group cannot go on.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Waiting {
    /// The reason, as one word for programs, such as `Approval` or `CalendarClosed`.
    pub reason: String,
    /// The cause and the fix, for people.
    pub message: String,
    /// When this wait ends by itself, if that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Time>,
    /// The first time at which the stage is due, has soaked, and is neither closed nor frozen. Absent if no such time
    /// is known, and while a person must still act.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub goes_on_at: Option<Time>,
    /// Behind a wait for a time, a freeze or a paused calendar: what the stage also waits for, if that needs a person.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub also: Option<HiddenWait>,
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

/// A wait that the status would show if the one before it were over.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct HiddenWait {
    /// The reason, as one word for programs, such as `Approval` or `ClusterNotReady`.
    pub reason: String,
    /// The cause and the fix, for people.
    pub message: String,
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
    /// The wait in [`Self::also`].
    pub fn hidden(&self) -> Option<Self> {
        let HiddenWait { reason, message } = self.also.clone()?;
        Some(Self { reason, message, ..Self::default() })
    }

    /// Whether this wait, or the one behind it, [is stuck](Self::is_stuck).
    pub fn is_or_hides_a_fault(&self) -> bool {
        self.is_stuck() || self.hidden().is_some_and(|hidden| hidden.is_stuck())
    }

    /// Whether this wait, or the one behind it, is for an approval.
    pub fn is_or_hides_an_approval(&self) -> bool {
        Reason::Approval.is(self) || self.hidden().is_some_and(|hidden| Reason::Approval.is(&hidden))
    }

    /// Whether the wait is at a gate of time. Another may be closed when it opens, so `until` is no promise.
    pub fn is_timed(&self) -> bool {
        use Reason::*;
        [NotDue, Soaking, CalendarClosed, WindowClosed, Frozen, BatchWindow].iter().any(|reason| reason.is(self))
    }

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
