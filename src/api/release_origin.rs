//! Where a release comes from: who created it and when, and whether it was restored or re-created.

use jiff::Timestamp;
use kube::ResourceExt;

use super::{ReleaseEvent, Via, labels};

impl ReleaseEvent {
    /// When the release was first created. A restore resets `creationTimestamp`, so `status.firstSeen` then stands in.
    pub fn created(&self) -> Option<Timestamp> {
        let restored = self.status.as_ref().filter(|status| status.execution.restored.is_some());
        let first_seen = restored.and_then(|status| status.first_seen.as_ref());
        first_seen.or(self.metadata.creation_timestamp.as_ref()).map(|time| time.0)
    }

    /// The user who created the release. Anyone can create a release that looks re-created, under any name, so such a
    /// release has no creator until someone amends it.
    pub fn creator(&self) -> Option<&String> {
        match self.is_recreated() {
            true => self.amendments().first().map(|amendment| &amendment.by),
            false => self.spec.requested_by.as_ref(),
        }
    }

    /// What created the release in its creator's name. As with [`Self::creator`], a re-created one has none.
    pub fn created_via(&self) -> Option<Via> {
        self.spec.via.filter(|_| !self.is_recreated())
    }

    /// The creator, the authors, and everyone who amended the release. A name may repeat.
    pub fn authors(&self) -> impl Iterator<Item = &String> {
        let amenders = self.amendments().iter().map(|amendment| &amendment.by);
        self.spec.requested_by.iter().chain(&self.spec.authors).chain(amenders)
    }

    pub fn goes_back(&self) -> bool {
        self.spec.go_back.is_some()
    }

    pub fn is_imported(&self) -> bool {
        self.spec.imported.is_some()
    }

    /// Whether the release neither goes back nor is imported.
    pub fn is_ordinary(&self) -> bool {
        !self.goes_back() && !self.is_imported()
    }

    /// Whether the release was created with the sealed annotation already on it, as by a backup tool that drops
    /// statuses.
    pub fn is_recreated(&self) -> bool {
        self.status.as_ref().map_or_else(|| self.has_sealed_annotation(), |status| status.recreated)
    }

    /// Whether the annotation [`labels::SEALED`] names this release. A copy under another name does not count.
    pub fn has_sealed_annotation(&self) -> bool {
        self.annotations().get(labels::SEALED).is_some_and(|name| Some(name) == self.metadata.name.as_ref())
    }

    /// Whether the release has the label [`labels::HELD`], which keeps a restored release from starting anything.
    pub fn is_held(&self) -> bool {
        self.labels().contains_key(labels::HELD)
    }

    /// Whether the release was re-created without its status, and nobody has removed the held label yet.
    pub fn is_recreated_and_held(&self) -> bool {
        self.is_recreated() && self.is_held()
    }
}
