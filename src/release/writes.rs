//! The writes to the hub cluster that a decision can call for.

use std::sync::Arc;

use crate::api::{
    OwnerKind, ReleaseAction, ReleaseActionStatus, ReleaseCalendar, ReleaseCalendarStatus, ReleaseEvent,
    ReleaseEventStatus, ReleaseGroup, ReleaseGroupStatus,
};
use crate::runtime::object::Key;
use crate::tekton::Run;

/// Each write to an object that exists is a compare-and-swap against the object as it was seen.
#[derive(Debug)]
pub enum Write {
    Release(Arc<ReleaseEvent>, Box<ReleaseEventStatus>),
    Group(Arc<ReleaseGroup>, Box<ReleaseGroupStatus>),
    Calendar(Arc<ReleaseCalendar>, ReleaseCalendarStatus),
    Action(Arc<ReleaseAction>, ReleaseActionStatus),
    CreateGroup(Box<ReleaseGroup>),
    DeleteGroup(Arc<ReleaseGroup>),
}

impl Write {
    pub fn release(seen: Arc<ReleaseEvent>, status: ReleaseEventStatus) -> Self {
        Self::Release(seen, Box::new(status))
    }

    pub fn create_group(group: ReleaseGroup) -> Self {
        Self::CreateGroup(Box::new(group))
    }
}

/// The object as a write left it.
pub enum Written {
    Release(Arc<ReleaseEvent>),
    Group(Arc<ReleaseGroup>),
    Calendar(Arc<ReleaseCalendar>),
    Action(Arc<ReleaseAction>),
    /// On this worker.
    Run(String, Arc<Run>),
    Nothing,
}

/// An object that the cache lacks. The cache may only be behind, so whatever rests on its absence is
/// done only once a live read agrees.
#[derive(Debug)]
pub enum Gone {
    /// With a `status.key`, a namesake that has another does not count.
    Owner(OwnerKind, Key, Option<String>),
    /// The release with this `status.key`, as long as it names the group.
    Member { release: Key, run_key: String, group: String },
    /// The action with this UID.
    Action(Key, String),
}
