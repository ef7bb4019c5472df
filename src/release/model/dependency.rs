//! What a plan can depend on. When that changes, the controller plans again.

use super::series::{GroupKey, SeriesKey};
use super::watches::Watched;
use crate::fleet::RunKey;
use crate::follower::WorkerNamespace;
use crate::runtime::object::Key;

/// Something that a plan can read. A change to it wakes every object whose last plan read it.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Dependency {
    Release(Key),
    Group(Key),
    Action(Key),
    Calendar(Key),
    Run(RunKey),
    /// Whether the run with this namespace and UID has a report that shows its end.
    FinalReport(Key),
    /// Which release finds out when this namespace exists on this worker.
    MissingNamespace(WorkerNamespace),
    /// A `ReleaseRevision` and its Secret.
    Revision(String),
    /// A `DeploymentRecord`.
    DeploymentRecord(Key),
    /// Only the `environments` and `pins` of a `DeploymentRecord`.
    EnvironmentEntries(Key),
    /// Whether the followed definitions can be read.
    Followed,
    /// The followed definitions of one namespace.
    FollowedIn(String),
    AdmissionPolicies,
    /// One worker's labels, spec or health.
    Worker(String),
    /// The runs that take one worker's slots, and those that wait for one.
    Slots(String),
    /// The pending runs of the owner with this namespace and `status.key`.
    PendingRunsOf(Key),
    /// Any worker's labels, spec or health.
    Fleet,
    /// Any worker's free resources.
    Resources,
    /// A `PlacementPolicy` or, if the key has no namespace, a `ClusterPlacementPolicy`.
    Policy(Key),
    Profile(String),
    Webhook(String),
    Namespace(String),
    Freezes,
    Buckets,
    /// The health of the watches that every stage's gates read.
    Watches,
    /// The health of one watch that only some stages' gates read.
    Watch(Watched),
    /// Which releases are in a series, and each one's rank, phase, time and group, which environments it is
    /// ready for, and whether it is a waiting hotfix.
    Series(SeriesKey),
    /// Like `Series`, for the series of every calendar with this namespace and release name.
    ReleaseName(Key),
    /// Which runs of a series may still be active.
    RunsOfSeries(SeriesKey),
    /// Any release with this calendar and `spec.group`.
    GroupCandidates(GroupKey),
    /// Any `ReleaseGroup` with this calendar and `spec.group`.
    Groups(GroupKey),
    /// The undecided actions on a release.
    ActionsOn(Key),
    /// The actions that members have forwarded to a group.
    ActionsForwardedTo(Key),
}

impl Dependency {
    /// The dependency that covers the health of this watch.
    pub fn of_watch(watched: &Watched) -> Self {
        match watched {
            Watched::Templates(_) | Watched::Followed(_) | Watched::AdmissionPolicy(..) => Self::Watch(watched.clone()),
            _ => Self::Watches,
        }
    }
}
