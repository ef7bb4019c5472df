//! A release name with all that a reader could find out about it.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::history::NameHistory;
use super::places::NameStatus;
use crate::api::ReleaseCalendar;

/// One release name in one calendar.
pub struct KnownName {
    pub history: NameHistory,
    /// `None` if the calendar is gone or no longer shared, or the user may not read it.
    pub calendar: Option<Arc<ReleaseCalendar>>,
    /// The names of all workers. `None` if the user may not list them.
    pub registered: Option<Arc<BTreeSet<String>>>,
    pub status: NameStatus,
}

impl KnownName {
    /// `calendar` is the object that the history names.
    pub fn new(
        history: NameHistory,
        calendar: Option<&Arc<ReleaseCalendar>>,
        registered: Option<Arc<BTreeSet<String>>>,
    ) -> Self {
        let calendar = calendar.filter(|it| history.calendar.may_use(it)).cloned();
        // The record of shared stages has no environments, and only some of the calendar's stages.
        let spec = calendar.as_ref().map(|calendar| &calendar.spec).filter(|_| !history.name.is_empty());
        let status = NameStatus::of(&history, spec, registered.as_deref());
        Self { history, calendar, registered, status }
    }
}
