//! Which `ReleaseRevision`s each kind of object refers to.

use std::collections::BTreeSet;

use crate::api::{
    DeploymentRecord, ReleaseCalendar, ReleaseCalendarStatus, ReleaseEvent, ReleaseEventStatus, ReleaseGroup,
    ReleaseGroupStatus,
};
use crate::retired::Outline;

pub trait RefersToRevisions {
    /// The names of the revisions. `None` if a later version wrote the object, which may refer to revisions in ways
    /// that this version cannot see.
    fn referenced_revisions(&self) -> Option<BTreeSet<&String>>;
}

impl RefersToRevisions for ReleaseEventStatus {
    fn referenced_revisions(&self) -> Option<BTreeSet<&String>> {
        (!self.execution.is_from_a_later_version()).then(|| self.revisions().collect())
    }
}

impl RefersToRevisions for Outline {
    fn referenced_revisions(&self) -> Option<BTreeSet<&String>> {
        (!self.shared.is_from_a_later_version).then(|| self.shared.revisions.iter().collect())
    }
}

impl RefersToRevisions for ReleaseGroupStatus {
    fn referenced_revisions(&self) -> Option<BTreeSet<&String>> {
        (!self.execution.is_from_a_later_version()).then(|| self.execution.revisions().collect())
    }
}

impl RefersToRevisions for ReleaseCalendarStatus {
    fn referenced_revisions(&self) -> Option<BTreeSet<&String>> {
        Some(self.revision.iter().collect())
    }
}

impl RefersToRevisions for DeploymentRecord {
    fn referenced_revisions(&self) -> Option<BTreeSet<&String>> {
        (!self.is_from_a_later_version()).then(|| self.revisions().collect())
    }
}

impl<T: RefersToRevisions> RefersToRevisions for Option<T> {
    fn referenced_revisions(&self) -> Option<BTreeSet<&String>> {
        self.as_ref().map_or(Some(BTreeSet::new()), T::referenced_revisions)
    }
}

impl RefersToRevisions for ReleaseEvent {
    fn referenced_revisions(&self) -> Option<BTreeSet<&String>> {
        self.status.referenced_revisions()
    }
}

impl RefersToRevisions for ReleaseGroup {
    fn referenced_revisions(&self) -> Option<BTreeSet<&String>> {
        self.status.referenced_revisions()
    }
}

impl RefersToRevisions for ReleaseCalendar {
    fn referenced_revisions(&self) -> Option<BTreeSet<&String>> {
        self.status.referenced_revisions()
    }
}
