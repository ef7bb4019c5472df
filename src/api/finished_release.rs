//! What history limits and retirement ask of a release and its actions.

use jiff::Timestamp;
use kube::ResourceExt;

use super::{ReleaseAction, ReleaseEvent, labels};

/// The condition that says whether a release is settled, and since when.
pub const FINISHED: &str = "Finished";

/// The labels and annotations by which Argo CD and Flux track the objects that they would recreate.
const GITOPS_KEYS: [&str; 5] = [
    "argocd.argoproj.io/tracking-id",
    "argocd.argoproj.io/instance",
    "app.kubernetes.io/instance",
    "kustomize.toolkit.fluxcd.io/name",
    "helm.toolkit.fluxcd.io/name",
];

impl ReleaseEvent {
    pub fn finished_at(&self) -> Option<Timestamp> {
        let finished = self.status.as_ref()?.conditions.iter().find(|condition| condition.type_ == FINISHED)?;
        (self.is_settled() && finished.status == "True").then_some(finished.last_transition_time.0)
    }

    /// Whether the release is settled and overtaken, so that not even an action can make it run again.
    pub fn is_final(&self) -> bool {
        self.is_settled() && self.overtaken_by().is_some()
    }

    /// The label [`labels::RETIRED`] alone is not enough, since a copy of a retired release has it too.
    pub fn is_retired(&self) -> bool {
        self.is_final() && self.labels().contains_key(labels::RETIRED)
    }

    /// The name of the schedule that created the release. Its `releaseName` must match too: if the label were enough, any
    /// release could be cancelled or deleted as one of the schedule's own.
    pub fn schedule(&self) -> Option<&String> {
        self.labels().get(labels::SCHEDULE).filter(|name| self.spec.release_name.as_ref() == Some(name))
    }

    /// A scheduled release never counts: its template often has the chart's labels, but no tool tracks the release.
    pub fn is_tracked_by_gitops(&self) -> bool {
        let has = |key: &&str| self.labels().contains_key(*key) || self.annotations().contains_key(*key);
        self.schedule().is_none() && GITOPS_KEYS.iter().any(has)
    }
}

impl ReleaseAction {
    pub fn is_retired(&self) -> bool {
        self.status.is_some() && self.labels().contains_key(labels::RETIRED)
    }
}
